"""Compares this rank's calls with its two neighbours' in each lane. If all neighbours agree, all ranks do.

Ranks post only a running digest, so the store's load does not depend on how many calls they make. When digests
differ, the rank that notices shows its calls since they last agreed, and the other finds the first that differs.
"""

from collections.abc import Callable

from . import faults, timing
from .call import Call, difference
from .lane import Lane
from .records import Fault, Position, Status


class Audit:
    def __init__(self, rank: int, on_other_line: Callable[[Call, Call], None]) -> None:
        self._rank, self._on_other_line = rank, on_other_line
        self._agreed: dict[tuple[str, int], int] = {}
        self.disputes: dict[tuple[str, int], float] = {}  # by lane and neighbour: since when

    def compare(self, lane: Lane, peer: Status, now: float, *, strict: bool) -> Fault | None:
        if lane.pair or (position := peer.positions.get(lane.name)) is None:
            return None
        # A rank that has left cannot be asked, but has posted its last few calls.
        patience = 2 * timing.TICK if peer.ending else timing.STANDSTILL
        overdue = now - self.disputes.get((lane.name, peer.rank), now) > patience
        if (position.disputed or overdue) and (fault := self._compare_calls(lane, peer.rank, position, strict)):
            return fault
        if overdue:
            lane.fussy = False
        if self._compare_digests(lane, peer.rank, position, now) or not overdue:
            return None
        return faults.disagreement(lane.name, 0, sorted([self._rank, peer.rank]))

    def _compare_calls(self, lane: Lane, peer: int, position: Position, strict: bool) -> Fault | None:
        for index in sorted(map(int, position.calls)):
            theirs, entry = position.calls[str(index)], lane.entry(index)
            if entry is None or entry.call.fingerprint == theirs.fingerprint:
                continue
            aspect = difference(entry.call, theirs)
            if aspect and (strict or aspect != "line"):
                return faults.mismatch(lane.name, index, aspect, sorted([self._rank, peer]))
            if aspect:
                self._on_other_line(entry.call, theirs)
            lane.fussy = False
        return None

    def _compare_digests(self, lane: Lane, peer: int, position: Position, now: float) -> bool:
        """Open or close a dispute. False if there is one."""
        key = (lane.name, peer)
        if (entry := lane.entry(position.count)) is None:  # it is ahead, and does the comparing
            return True
        lane.fussy &= position.fine_digest is not None
        if entry.digest == position.digest and (not lane.fussy or entry.fine_digest == position.fine_digest):
            self._agreed[key] = position.count
            if self.disputes.pop(key, None) is not None:
                lane.disputed = range(0)
            return True
        self.disputes.setdefault(key, now)
        start = min(self._agreed.get(key, 0), lane.disputed.start if lane.disputed else position.count)
        lane.disputed = range(start, max(position.count + 1, lane.disputed.stop))
        return False
