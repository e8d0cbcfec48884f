"""The thread that keeps a rank's watch from the moment it joins a process group until it may leave."""

import os
import threading
from dataclasses import replace
from typing import NoReturn

from torch.distributed import DistError, TCPStore

from . import diagnosis, faults, near_gate, processes, timing
from .alarm import Alarm
from .board import Board, base_store
from .lookout import Lookout
from .pulse import Pulse
from .rank import Rank
from .records import Ending, Status


class Watchdog(threading.Thread):
    def __init__(self, rank: Rank, board: Board, run: str) -> None:
        super().__init__(name="abreast.guard watchdog", daemon=True)
        self.rank, self.board, self._run, self._clock = rank, board, run, rank.activity.clock
        self._pulse = Pulse(rank, board)
        self.lookout = Lookout(rank, board, self._pulse)
        self.alarm = Alarm(rank, board, self._pulse, run)
        self.offline = False  # the store has gone with a rank 0 that left in good order
        self._tcp = isinstance(base_store(board.store), TCPStore)
        self._rank_0_hosts = self._tcp and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._joined_at = self._clock.now()
        self._left_at: float | None = None
        board.count("joined", 1)
        board.post(rank.status())

    def leave(self, ending: Ending, timeout: float | None = None) -> None:
        """Return when this rank may go. If there is a fault, the process ends instead."""
        self.rank.ending = self.rank.ending or ending
        self.rank.changed.set()
        if threading.current_thread() is not self.alarm.cleanup:
            self.join(timeout)

    def hold(self, seconds: float) -> None:
        """Keep the calling thread while the watchdog looks for a fault, and for good if it finds one."""
        self.rank.changed.set()
        self.join(seconds)
        if self.alarm.sounding:
            self.join()

    def needs_answers(self) -> bool:
        """Whether a store that does not answer means a lost host, rather than a stopped process on this one."""
        host = self.board.known.get(0)
        hosted_here = self._rank_0_hosts and host is not None and processes.is_local(host.process)
        return self.is_alive() and self._tcp and not (self.offline or hosted_here)

    def report_lost_store(self) -> NoReturn:
        host = getattr(base_store(self.board.store), "host", "a file server")
        self.alarm.report_alone(faults.store_lost(host))

    def run(self) -> None:
        try:
            self._watch()
        except DistError:
            self._on_lost_store()
        near_gate.remove(self._run)
        while self.offline and self._watch_offline():
            self._sleep(timing.TICK)

    def _watch(self) -> None:
        while not self.offline:
            if self._host_is_dead():  # a request would only have torch print a page of native stack
                raise DistError
            leaving = self.rank.ending
            if fault := self.lookout.look():
                self.alarm.respond(fault)
            if leaving and self._may_go(leaving):
                break
            self.offline = self.rank.number != 0 and 0 in self.board.known and self.board.known[0].closing
            self._sleep(0 if self.offline else timing.poll(self.rank.world_size) if leaving else timing.TICK)
        self._pulse.stop()
        self.board.count("gone", 1)

    def _may_go(self, ending: Ending) -> bool:
        """A rank stays until its neighbours leave too, but not long. The store's host stays until all let go of it."""
        if ending.how == "raised" or (ending.error and ending.error.transport):
            return False  # it ends in a report
        self._left_at = self._clock.now() if self._left_at is None else self._left_at
        lingered = self._clock.now() - self._left_at > timing.LINGER
        if not self._rank_0_hosts or self.rank.number != 0:
            return lingered or self.lookout.neighbours_have_left()
        if lingered and ending.how == "terminated":
            return True
        self.rank.closing = lingered
        return self.board.count("gone") + 1 >= (self.board.count("joined") if lingered else self.rank.world_size)

    def _host_is_dead(self) -> bool:
        process = self.board.known[0].process if self._rank_0_hosts and 0 in self.board.known else None
        return process is not None and processes.is_local(process) and not processes.is_alive(process)

    def _on_lost_store(self) -> None:
        host = self.board.known.get(0) if self.rank.number else Status(0, 0)
        unguarded = host is None and self._clock.now() - self._joined_at > timing.LINGER
        ending = self.rank.ending
        done = ending is not None and not ending.error and ending.how != "terminated"
        if unguarded or done or (host and host.ending):
            self.offline = True
        elif self._rank_0_hosts and self.rank.number:
            self.board.known[0] = replace(host or Status(0, 0), lost=True)
            self.alarm.report_alone(faults.lost([0]))
        else:
            self.report_lost_store()

    def _watch_offline(self) -> bool:
        """All that can still be seen is a call that needs rank 0, which has left. False once this rank leaves too."""
        if 0 not in self.board.known:
            return False
        me = self.rank.status()
        view = {0: self.board.known[0], me.rank: me}
        if fault := diagnosis.diagnose(view, strict=self.rank.settings.strict):
            self.alarm.report_alone(fault)
        return me.ending is None

    def _sleep(self, seconds: float) -> None:
        self.rank.changed.wait(seconds)
        self.rank.changed.clear()
