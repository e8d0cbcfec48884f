"""What a rank does once there is a fault: tell its side, see the report written by one of the ranks, and exit."""

import atexit
import threading
import time
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from torch.distributed import DistError

from . import diagnosis, near_gate, output, processes, report, spans, timing, waits
from .board import Board
from .pulse import Pulse
from .rank import Rank
from .records import Fault, Status, View


class Alarm:
    def __init__(self, rank: Rank, board: Board, pulse: Pulse, run: str) -> None:
        self._rank, self._board, self._pulse, self._run = rank, board, pulse, run
        self._pause = max(0.05, timing.poll(rank.world_size))
        self._concluding = threading.Lock()
        self.sounding = False
        self.cleanup = threading.Thread(target=atexit._run_exitfuncs, daemon=True)

    def respond(self, fault: Fault) -> NoReturn:
        self.sounding = True
        with suppress(DistError):
            reporter = self._board.sound(fault)
            fault = self._board.alarm or fault
            if self._report(fault) if reporter else self._await_report(fault):
                self._let_go()
        if not self._board.reported:
            self.report_alone(fault)
        self._exit(fault)

    def report_alone(self, fault: Fault) -> NoReturn:
        """Report what this rank knows, when there is no store to ask the others through."""
        self.sounding = True
        with self._concluding:  # the sentry may come here too
            if output.first_on_this_machine(self._run):
                recent = {rank: it for rank, it in self._board.known.items() if rank in self._rank.ring() | {0}}
                if fault.kind == "store":  # where the others were last seen says nothing of where they are
                    recent = {rank: it for rank, it in recent.items() if it.ending}
                self._publish(fault, recent | {self._rank.number: self._rank.status(fault)}, partial=True)
            else:
                time.sleep(timing.TICK)
            self._exit(fault)

    def _report(self, fault: Fault) -> bool:
        until = time.monotonic() + timing.GATHER
        while True:
            self._board.post(self._rank.status(fault))
            view = self._board.read(range(self._rank.world_size))
            lost = fault.ranks if fault.kind == "lost" else []
            view |= {rank: replace(view[rank], lost=True) for rank in lost}
            if time.monotonic() > until or _all_have_told(fault, view, self._rank.world_size):
                break
            time.sleep(self._pause)
        self._publish(fault, self._pulse.mark_dead_here(_with_lost_hosts(view)))
        self._board.mark_reported()
        return True

    def _await_report(self, fault: Fault) -> bool:
        until = time.monotonic() + timing.REPORT
        while not self._board.reported and time.monotonic() < until:
            self._board.post(self._rank.status(fault))
            time.sleep(self._pause)
            self._board.read(self._rank.ring())
        return self._board.reported

    def _publish(self, fault: Fault, view: View, *, partial: bool = False) -> None:
        # The ranks' answers show more than the one that raised the alarm could see.
        found = diagnosis.diagnose(view, strict=self._rank.settings.strict) or fault
        # But of two different exceptions, the one that raised the alarm came first.
        fault = fault if fault.kind == found.kind == "raised" and fault.ranks[0] not in found.ranks else found
        record = report.build(fault, view, self._rank.world_size, self._run)
        output.publish(record, self._rank.settings.output_dir, partial=partial)

    def _let_go(self) -> None:
        """The store may live in rank 0, so it goes last."""
        self._pulse.stop()
        self._board.count("gone", 1)
        until = time.monotonic() + (2 * timing.TICK if self._rank.number == 0 else 0)
        while time.monotonic() < until and self._board.count("gone") < self._rank.world_size:
            time.sleep(self._pause)

    def _exit(self, fault: Fault) -> NoReturn:
        near_gate.remove(self._run)
        self._kill_the_silent()
        if self._rank.ending and self._rank.ending.how == "raised":
            # Python would have run these, and trackers and data loaders count on it.
            with suppress(RuntimeError):
                self.cleanup.start()
                self.cleanup.join(timing.CLEANUP)
        if fault.kind == "raised" and self._rank.number not in fault.ranks:
            time.sleep(timing.TICK)  # a launcher blames the rank that exits first
        output.end()

    def _kill_the_silent(self) -> None:
        """A rank whose GIL is held cannot end itself, and there may be no launcher to do it."""
        for rank, status in self._board.known.items():
            if status.process and status.silent > timing.GATHER and not status.ending and rank != self._rank.number:
                processes.kill(status.process)


def _with_lost_hosts(view: View) -> View:
    """Only a rank's neighbours see it go. If no other on its machine answers either, they have gone with it."""
    machines = {rank: status.process.machine for rank, status in view.items() if status.process}
    gone = {machine for rank, machine in machines.items() if view[rank].lost}
    gone -= {machine for rank, machine in machines.items() if view[rank].answered or view[rank].ending}
    return view | {rank: replace(view[rank], lost=True) for rank, machine in machines.items() if machine in gone}


def _all_have_told(fault: Fault, view: View, world_size: int) -> bool:
    """Whether every rank has answered, and is somewhere that it will not move on from."""
    pending = waits.find(view)

    def settled(status: Status) -> bool:
        position = status.positions.get(fault.lane)
        if fault.index and position and status.rank in spans.unfold(position.members):
            return position.count >= fault.index
        return status.rank in pending or status.inside or status.idle > timing.GATHER

    told = (status.lost or status.ending or (status.answered and settled(status)) for status in view.values())
    return len(view) == world_size and all(told)
