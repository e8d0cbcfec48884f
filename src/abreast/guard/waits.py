"""Who waits for whom, worked out from how many calls each rank has made in each lane."""

from collections.abc import Iterable
from dataclasses import dataclass

from . import spans, timing
from .records import Position, Status, View


@dataclass(frozen=True)
class Wait:
    lane: str
    position: Position
    absent: frozenset[int]  # the members that have not made the call


Waits = dict[int, list[Wait]]


def find(view: View) -> Waits:
    """The waits of every rank that has one."""
    waits: Waits = {}
    absent: dict[tuple[str, int], frozenset[int]] = {}  # shared, so that the work is not quadratic in the ranks
    for status in view.values():
        for lane, position in status.positions.items():
            # A program may post an `irecv` that it never expects to be answered.
            if status.lost or (position.pair and not position.blocked):
                continue
            if (lane, position.count) not in absent:
                absent[lane, position.count] = _behind(view, status, lane)
            if ranks := absent[lane, position.count]:
                waits.setdefault(status.rank, []).append(Wait(lane, position, ranks))
    return waits


def awaited(waits: Waits, ranks: Iterable[int]) -> set[int]:
    """These ranks, those they wait for, those that they wait for in turn, and so on."""
    found = frontier = set(ranks)
    while frontier:
        sets = {wait.absent for rank in frontier for wait in waits.get(rank, [])}
        frontier = set().union(*sets) - found
        found = found | frontier
    return found


def deadlocked(view: View, waits: Waits) -> set[int]:
    """The ranks that are blocked on each other in a cycle, or on such a cycle."""
    blocked = {
        rank: [wait.absent for wait in own if wait.position.blocked]
        for rank, own in waits.items()
        if view[rank].idle - view[rank].silent >= timing.STANDSTILL
    }
    ranks = set(blocked)
    while free := {rank for rank in ranks if all(absent.isdisjoint(ranks) for absent in blocked[rank])}:
        ranks -= free
    return ranks


def standstills(view: View) -> dict[int, float]:
    """For each rank, the seconds since it advanced, or since a peer made a call that may have ended its wait."""
    latest: dict[str, float] = {}
    for status in view.values():
        for lane, position in status.positions.items():
            latest[lane] = min(position.age + status.silent, latest.get(lane, float("inf")))
    return {rank: min([status.idle, *(latest[lane] for lane in status.positions)]) for rank, status in view.items()}


def _behind(view: View, status: Status, lane: str) -> frozenset[int]:
    position = status.positions[lane]
    members = spans.unfold(position.members)
    peers = [view[rank] for rank in (view if len(view) < len(members) else members) if rank in view and rank in members]
    return frozenset(it.rank for it in peers if _countable(status, it, position) and it.count(lane) < position.count)


def _countable(status: Status, peer: Status, position: Position) -> bool:
    same_start = peer.late.get(position.group) == status.late.get(position.group)
    return same_start and not (position.pair and peer.wildcard)
