"""One round of a rank's watch: post its status, read its neighbours', and judge.

In a healthy run, a round's work depends neither on the number of ranks nor on the rate of collectives. Only when
ranks stand still does one of them at a time read every status.
"""

import zlib

from . import diagnosis, output, report, text, timing, waits
from .audit import Audit
from .board import Board
from .call import Call
from .lane import Lane
from .pulse import Pulse
from .rank import Rank
from .records import Fault, Status, View


class Lookout:
    def __init__(self, rank: Rank, board: Board, pulse: Pulse) -> None:
        self._rank, self._board, self._pulse = rank, board, pulse
        self._audit = Audit(rank.number, self._warn_of_lines)
        self._warnings: dict[str, str] = {}
        self._warned: set[str] = set()

    def look(self) -> Fault | None:
        me, neighbours = self._rank.status(), self._neighbours()
        self._board.post(me)
        view = self._board.read(neighbours | {0})
        if fault := self._board.alarm or self._rank.fault:
            return fault
        view = self._pulse.mark_lost(view, neighbours) | {me.rank: me}
        fault = self._compare(view) or self._judge(me, view)
        self._say_warnings()
        return fault

    def _warn_of_lines(self, ours: Call, theirs: Call) -> None:
        if "lines" not in self._warnings:
            self._warnings["lines"] = text.other_line(ours, theirs)

    def neighbours_have_left(self) -> bool:
        peers = [self._board.known.get(rank) for rank in self._neighbours()]
        return all(peer and peer.ending for peer in peers) and not self._audit.disputes

    def _neighbours(self) -> set[int]:
        lanes = [lane for lane in list(self._rank.lanes.values()) if not lane.pair or self._may_wait_in(lane)]
        return self._rank.ring().union(*(lane.neighbours(self._rank.number) for lane in lanes))

    def _may_wait_in(self, pair: Lane) -> bool:
        """A rank that has sent to every other in turn need not go on reading them all."""
        peers = [self._board.known.get(peer) for peer in pair.neighbours(self._rank.number)]
        return pair.blocked and all(not peer or peer.count(pair.name) < pair.last.number for peer in peers)

    def _compare(self, view: View) -> Fault | None:
        now, strict = self._rank.activity.clock.now(), self._rank.settings.strict
        for lane in list(self._rank.lanes.values()):
            for peer in (view[rank] for rank in lane.neighbours(self._rank.number) if rank in view):
                if peer.late.get(lane.group) != self._rank.late.get(lane.group):
                    self._warnings.setdefault("late", text.late_start(lane.group))
                if fault := self._audit.compare(lane, peer, now, strict=strict):
                    return fault
        return None

    def _judge(self, me: Status, view: View) -> Fault | None:
        fault = diagnosis.diagnose(view, strict=self._rank.settings.strict)
        if fault and self._audit.disputes and fault.kind not in ("raised", "lost"):
            return None  # the audit is about to find the first call that differs, which says more
        if fault and fault.kind not in ("stuck", "cycle"):  # those depend on whom else the neighbours wait for
            return fault
        waits_long = me.idle >= min(timing.STANDSTILL, timing.NOTICE) and (me.inside or me.rank in waits.find(view))
        watches_long = me.idle >= timing.NOTICE and me.watches
        return self._census(me) if (fault or waits_long or watches_long) and self._board.take_turn() else None

    def _census(self, me: Status) -> Fault | None:
        view = self._board.read(range(self._rank.world_size)) | {me.rank: me}
        if fault := diagnosis.diagnose(view, strict=self._rank.settings.strict):
            return fault
        if slow := diagnosis.slow(view):
            holdout = view[slow.ranks[0]]
            episode = repr((slow.ranks, holdout.watches, [it.count for it in holdout.positions.values()]))
            notice = text.notice(slow.headline, report.rows(slow, view, self._rank.world_size))
            self._warnings.setdefault(f"slow/{zlib.crc32(episode.encode())}", notice)
        return None

    def _say_warnings(self) -> None:
        for key in self._warnings.copy().keys() - self._warned:
            self._warned.add(key)
            if self._board.once(key):
                output.say(self._warnings[key])
