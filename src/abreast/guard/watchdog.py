"""The thread that posts this rank's status, looks at its neighbours', and sees it out of the group.

In a healthy run its work does not depend on the number of ranks. Only when ranks stand still does one of them at a
time read every status.
"""

import os
import threading
import time
import zlib
from dataclasses import replace

from torch.distributed import DistError, TCPStore

from . import diagnosis, output, processes, report, spans, text, timing, waits
from .alarm import Alarm
from .audit import Audit
from .board import Board, base_store
from .call import Call
from .lane import Lane
from .pulse import Pulse
from .rank import Rank
from .records import Ending, Fault, Status, View


class Watchdog(threading.Thread):
    def __init__(self, rank: Rank, board: Board, run: str) -> None:
        super().__init__(name="abreast.guard watchdog", daemon=True)
        self.rank, self._board, self._clock = rank, board, rank.activity.clock
        self._pulse = Pulse(board, self._clock)
        self._audit = Audit(rank.number, self.warn_of_lines)
        self.alarm = Alarm(rank, board, self._pulse, run, self._post)
        self._tcp = isinstance(base_store(board.store), TCPStore)
        self._rank_0_hosts = self._tcp and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._warnings: dict[str, str] = {}
        self._warned: set[str] = set()
        self._left_at: float | None = None
        self._closing = False
        self.beat = 0
        self.offline = False  # the store has gone with a rank that left in good order
        board.count("joined", 1)
        self._post()

    # Called from other threads.

    def leave(self, ending: Ending, timeout: float | None = None) -> None:
        """Return when this rank may go. If there is a fault, the process ends instead."""
        self.rank.ending = self.rank.ending or ending
        self.rank.changed.set()
        if threading.current_thread() is not self.alarm.cleanup:
            self.join(timeout)

    def hold(self, seconds: float) -> None:
        """Keep a thread that met a broken connection from raising until the cause has had time to show."""
        self.join(seconds)
        if self.alarm.sounding:
            self.join()

    def warn_of_lines(self, ours: Call, theirs: Call) -> None:
        self._warnings.setdefault("lines", text.other_line(ours, theirs))

    def needs_answers(self) -> bool:
        """Whether a store that is slow to answer means a lost host, rather than a stopped process on this one."""
        host = self._board.known.get(0)
        stopped_here = self._rank_0_hosts and (self.rank.number == 0 or (host and processes.is_local(host.process)))
        return self.is_alive() and self._tcp and not (self.offline or stopped_here)

    # The thread itself.

    def run(self) -> None:
        try:
            self._watch()
        except DistError:
            time.sleep(0.2)  # for a process that has closed its sockets to finish dying
            if fault := self.alarm.without_store(self._rank_0_hosts):
                self.alarm.report_alone(fault)
            self.offline = True
        while self.offline and self._watch_offline():
            self._sleep(timing.TICK)

    def _watch(self) -> None:
        while not self.offline:
            if fault := self.look():
                self.alarm.respond(fault)
            if self._may_go():
                break
            self._sleep(timing.poll(self.rank.world_size) if self.rank.ending else timing.TICK)
        self._pulse.stop()
        self._board.count("gone", 1)

    def look(self) -> Fault | None:
        """One round: post, read the neighbours, and judge."""
        me, neighbours = self._post(), self._neighbours()
        view = self._board.read(neighbours | {0})
        if fault := self._board.alarm or self.rank.fault:
            return fault
        self.offline = self.rank.number != 0 and 0 in view and view[0].closing
        view = self._pulse.mark_lost(view, neighbours) | {me.rank: me}
        fault = self._compare(view) or self._judge(me, view)
        self._say_warnings()
        return fault

    def _post(self, alarm: Fault | None = None) -> Status:
        self.beat += 1
        status = replace(self.rank.status(alarm), beat=self.beat, pongs=self._pulse.pongs, closing=self._closing)
        self._board.post(status)
        self._posted = status
        return status

    def _neighbours(self) -> set[int]:
        # A rank that talks to every other in turn keeps an eye only on those that it may be waiting for.
        lanes = [lane for lane in list(self.rank.lanes.values()) if not lane.pair or self._may_wait_in(lane)]
        return self.rank.ring().union(*(lane.neighbours(self.rank.number) for lane in lanes))

    def _may_wait_in(self, lane: Lane) -> bool:
        peers = [self._board.known.get(peer) for peer in lane.neighbours(self.rank.number)]
        done = [peer.positions[lane.name].count for peer in peers if peer and lane.name in peer.positions]
        return lane.blocked and max(done, default=0) < lane.last.number

    def _compare(self, view: View) -> Fault | None:
        now, strict = self._clock.now(), self.rank.settings.strict
        for lane in list(self.rank.lanes.values()):
            for peer in (view[rank] for rank in lane.neighbours(self.rank.number) if rank in view):
                if peer.late.get(lane.group) != self.rank.late.get(lane.group):
                    self._warnings.setdefault("late", text.late_start(lane.group))
                if fault := self._audit.compare(lane, peer, now, strict=strict):
                    return fault
        return None

    def _judge(self, me: Status, view: View) -> Fault | None:
        fault = diagnosis.diagnose(view, strict=self.rank.settings.strict)
        if fault and self._audit.disputes and fault.kind not in ("raised", "lost"):
            return None  # the audit is about to find the first call that differs, which says more
        if fault and fault.kind != "stuck":  # a neighbour that seems stuck may wait for a rank that advances
            return fault
        waiting = me.inside or me.rank in waits.find(view)
        long = (
            me.idle >= min(timing.STANDSTILL, timing.NOTICE)
            if waiting
            else bool(me.watches) and me.idle >= timing.NOTICE
        )
        return self._census(me) if (fault or long) and self._board.take_turn() else None

    def _census(self, me: Status) -> Fault | None:
        view = self._board.read(range(self.rank.world_size)) | {me.rank: me}
        if fault := diagnosis.diagnose(view, strict=self.rank.settings.strict):
            return fault
        if slow := diagnosis.slow(view):
            holdout = view[slow.ranks[0]]
            episode = (spans.fold(slow.ranks), holdout.watches, [it.count for it in holdout.positions.values()])
            rows = report.rows(slow, view, self.rank.world_size)
            self._warnings.setdefault(f"slow/{zlib.crc32(repr(episode).encode())}", text.notice(slow.headline, rows))
        return None

    def _say_warnings(self) -> None:
        for key in self._warnings.copy().keys() - self._warned:
            self._warned.add(key)
            if self._board.once(key):
                output.say(self._warnings[key])

    def _may_go(self) -> bool:
        """A rank that leaves stays until its neighbours do, but not long. The store's host stays until all let go."""
        ending = self._posted.ending
        if ending is None or ending.how == "raised" or (ending.error and ending.error.transport):
            return False
        self._left_at = self._clock.now() if self._left_at is None else self._left_at
        lingered = self._clock.now() - self._left_at > timing.LINGER
        if self._rank_0_hosts and self.rank.number == 0:
            return self._all_let_go(lingered, hurry=ending.how == "terminated")
        peers = [self._board.known.get(rank) for rank in self._neighbours()]
        return lingered or (all(peer and peer.ending for peer in peers) and not self._audit.disputes)

    def _all_let_go(self, lingered: bool, *, hurry: bool) -> bool:
        others = (self._board.count("joined") if lingered else self.rank.world_size) - 1
        self._closing = lingered and not hurry
        return self._board.count("gone") >= others or (lingered and hurry)

    def _watch_offline(self) -> bool:
        """All that can still be seen is a call that needs rank 0, which has left. False once this rank leaves too."""
        me = self.rank.status()
        view = {0: self._board.known[0], me.rank: me}
        if fault := diagnosis.diagnose(view, strict=self.rank.settings.strict):
            self.alarm.report_alone(fault)
        return me.ending is None

    def _sleep(self, seconds: float) -> None:
        self.rank.changed.wait(seconds)
        self.rank.changed.clear()
