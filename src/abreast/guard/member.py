"""This process as a member of a process group: what happens around each of its collectives."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.distributed import DistError, PrefixStore, ProcessGroup, Work

from . import faults, frames, groups, timing
from .activity import Activity
from .board import Board, connect, fresh_corner
from .call import Call, Fingerprint
from .gate import FOREVER, Gate
from .lane import Lane
from .near_gate import NearGate
from .ops import Arguments, Op
from .rank import Rank
from .settings import Settings
from .watchdog import Watchdog

Launch = Callable[[], Any]


class Member:
    def __init__(self, world: ProcessGroup, settings: Settings, activity: Activity) -> None:
        store, timeout = groups.store_of(world), groups.timeout_of(world, world._device_types[0])
        run = fresh_corner(store, world.rank())
        self._activity, self._lanes = activity, groups.Lanes(world)
        self._rank = Rank(world.rank(), world.size(), timeout, settings, activity, self._lanes.all, self._lanes.late)
        self._gate = Gate(PrefixStore(run, connect(store)))
        self._near_gate = NearGate(run, world.rank(), world.size())
        board = Board(PrefixStore(run, connect(store)), world.rank(), activity.clock)
        self.watchdog = Watchdog(self._rank, board, run)
        self.watchdog.start()

    def run(self, op: Op, arguments: Arguments, launch: Launch) -> Any:
        tensors = op.tensors(arguments)
        if not tensors or tensors[0].is_meta:  # torch refuses it, or is only tracing
            return launch()
        if (found := self._lanes.of_group(ProcessGroup.unbox(arguments["process_group"]), tensors[0].device)) is None:
            return launch()
        lane, members = found
        self._activity.progress += 1
        call = op.describe(arguments, members, self._activity.thread.exchange, *frames.user_line())
        if op.name not in ("send", "recv"):
            return self._collective(lane, call, arguments, launch)
        if not op.peer:
            self._rank.wildcard = True
        elif 0 <= arguments[op.peer] < len(members):
            ends = (self._rank.number, members[arguments[op.peer]])
            pair = self._lanes.of_pair(lane, *(ends if op.name == "send" else ends[::-1]))
            pair.append(call, blocking=_within_blocking_transfer(), aside=_on_a_side_thread())
        return launch()

    def _collective(self, lane: Lane, call: Call, arguments: Arguments, launch: Launch) -> Any:
        blocking = not arguments.get("async_op", False)
        number = lane.append(call, blocking=blocking, aside=_on_a_side_thread())
        if lane.on_host or call.label:
            self._check(lane, number, call)
        if not lane.on_host:
            if call.label:
                self._assemble(lane)
            return launch()
        # The guard's deadline takes the place of gloo's, which cannot tell a peer that advances from one that hangs.
        if (blocking or call.label) and arguments.get("timeout") == -1 and lane.timeout >= self._rank.deadline(lane):
            arguments["timeout"], lane.patient = int(FOREVER.total_seconds() * 1000), True
        return self._complete(lane, launch) if blocking else launch()

    def _check(self, lane: Lane, number: int, call: Call) -> None:
        own = call.fingerprint
        first = self._near_gate.first(lane.name, number, own, self._ask_store)
        if first != own and first.conflicts(own, strict=self._rank.settings.strict):
            self._rank.fault = faults.disagreement(lane.name, number, [self._rank.number])
            self.watchdog.hold(FOREVER.total_seconds())
            raise RuntimeError(f"{call} at {call.line} differs from another rank's call.")

    def _ask_store(self, lane: str, number: int, own: Fingerprint) -> Fingerprint:
        with suppress(DistError):  # the watchdog deals with a lost store
            return own if self.watchdog.offline else self._gate.first(lane, number, own)
        return own

    def _assemble(self, lane: Lane) -> None:
        """Wait for the others at an exchange's first call, where no timeout of NCCL's is running yet."""
        thread = self._activity.thread
        if thread.assembled or self.watchdog.offline:
            return
        thread.assembled = lane.inside = lane.patient = True
        try:
            with suppress(DistError):
                self._gate.assemble(lane.name, len(lane.members))
        finally:
            lane.inside = False

    def _complete(self, lane: Lane, launch: Launch) -> Any:
        """Wait here, so that the guard knows that this rank waits, and is the first to hear of a broken connection."""
        lane.inside = True
        try:
            result = launch()
            if result is not None:
                Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        except RuntimeError as error:
            if frames.transport(error) == "broken":
                self.watchdog.hold(timing.CAUSE)
            raise
        finally:
            self._activity.progress += 1
            lane.inside = lane.blocked = False
        return result


def _on_a_side_thread() -> bool:
    """Whether the main thread goes on meanwhile. It does not while autograd's threads work for it."""
    return threading.get_ident() != threading.main_thread().ident and torch._C._current_graph_task_id() == -1


def _within_blocking_transfer() -> bool:
    """`dist.send` and `dist.recv` reach the dispatcher just as `isend` and `irecv` do, and then wait."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("abreast.guard.", "torch.distributed.")):
        frame = frame.f_back
        if frame.f_code.co_name in ("send", "recv") and frame.f_globals.get("__package__") == "torch.distributed":
            return True
    return False
