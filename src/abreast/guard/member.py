"""This process as a member of a process group: what happens around each of its collectives."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch.distributed import PrefixStore, ProcessGroup, Work

from . import diagnosis, frames, groups, timing
from .activity import Activity
from .board import Board, connect, fresh_corner
from .call import Call, difference
from .gate import FOREVER, Gate
from .lane import Lane
from .ops import Arguments, Op
from .rank import Rank
from .settings import Settings
from .watchdog import Watchdog


class Member:
    def __init__(self, world: ProcessGroup, settings: Settings, activity: Activity) -> None:
        store, timeout = groups.store_of(world), groups.timeout_of(world, world._device_types[0])
        run = fresh_corner(store, world.rank())
        self._activity, self._lanes = activity, groups.Lanes(world)
        self._rank = Rank(world.rank(), world.size(), timeout, settings, activity, self._lanes.all, self._lanes.late)
        self._gate = Gate(PrefixStore(run, connect(store)))
        board = Board(PrefixStore(run, connect(store)), world.rank(), activity.clock)
        self.watchdog = Watchdog(self._rank, board, run)
        self.watchdog.start()

    def run(self, op: Op, arguments: Arguments, launch: Callable[[], Any]) -> Any:
        tensor = op.first_tensor(arguments)
        if tensor is None or tensor.is_meta:  # torch refuses it, or is only tracing
            return launch()
        if (found := self._lanes.of_group(ProcessGroup.unbox(arguments["process_group"]), tensor.device)) is None:
            return launch()
        lane, members = found
        self._activity.progress += 1
        if op.name == "recv from any rank":
            self._rank.wildcard = True
            return launch()
        call = op.describe(arguments, members, self._activity.thread.exchange, *frames.user_line())
        if op.peer:
            self._point_to_point(lane, call, members, arguments[op.peer])
            return launch()
        return self._collective(lane, call, arguments, launch)

    def _point_to_point(self, parent: Lane, call: Call, members: list[int], peer: int) -> None:
        if 0 <= peer < len(members):
            ends = (self._rank.number, members[peer])
            lane = self._lanes.of_pair(parent, *(ends if call.op == "send" else ends[::-1]))
            self._record(lane, call, blocking=_within_blocking_transfer())

    def _collective(self, lane: Lane, call: Call, arguments: Arguments, launch: Callable[[], Any]) -> Any:
        blocking = not arguments.get("async_op", False)
        number = self._record(lane, call, blocking=blocking)
        if lane.on_host or call.label:
            self._check(lane, number, call)
        if not lane.on_host:
            self._assemble(lane, call)
            return launch()
        # The guard's deadline takes the place of gloo's, which cannot tell a peer that advances from one that hangs.
        if (blocking or call.label) and arguments.get("timeout") == -1 and lane.timeout >= self._rank.deadline(lane):
            arguments["timeout"] = int(FOREVER.total_seconds() * 1000)
        return self._complete(lane, launch) if blocking else launch()

    def _record(self, lane: Lane, call: Call, *, blocking: bool) -> int:
        lane.threaded |= threading.get_ident() != threading.main_thread().ident and call.direct
        lane.blocked = False
        number = lane.append(call)
        lane.blocked = blocking
        return number

    def _check(self, lane: Lane, number: int, call: Call) -> None:
        first = call
        with suppress(RuntimeError):  # the watchdog deals with a lost store
            first = call if self.watchdog.offline else self._gate.first(lane.name, number, call)
        if first is call or not (aspect := difference(first, call)):
            return
        if aspect == "line" and not self._rank.settings.strict:
            self.watchdog.warn_of_lines(call, first)
            return
        self._rank.fault = diagnosis.mismatch(lane.name, number, aspect, [self._rank.number])
        self._rank.changed.set()
        self.watchdog.join()  # the watchdog ends the process
        raise RuntimeError(f"This rank calls {call} at {call.line}, where another calls {first} at {first.line}.")

    def _assemble(self, lane: Lane, call: Call) -> None:
        thread = self._activity.thread
        if call.label and not thread.assembled and not self.watchdog.offline:
            thread.assembled = self._rank.inside = True
            try:
                with suppress(RuntimeError):
                    self._gate.assemble(lane.name, len(lane.members))
            finally:
                self._rank.inside = False

    def _complete(self, lane: Lane, launch: Callable[[], Any]) -> Any:
        """Wait here, so that the guard knows that this rank waits, and is the first to hear of a broken connection."""
        self._rank.inside = True
        try:
            result = launch()
            if result is not None:
                Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
        except RuntimeError as error:
            if frames.transport(error) == "broken":
                self._rank.changed.set()
                self.watchdog.hold(timing.CAUSE)
            raise
        finally:
            self._rank.inside = lane.blocked = False
            self._activity.progress += 1
        return result


def _within_blocking_transfer() -> bool:
    """`dist.send` and `dist.recv` reach the dispatcher just as `isend` and `irecv` do, and then wait."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("abreast.guard.", "torch.distributed.")):
        frame = frame.f_back
        if frame.f_code.co_name in ("send", "recv") and frame.f_globals.get("__package__") == "torch.distributed":
            return True
    return False
