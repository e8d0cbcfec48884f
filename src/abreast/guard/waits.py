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
            if status.lost or (position.pair and not position.blocked and not _awaits_work(status)):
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
    ranks = {rank for rank in waits if view[rank].idle - view[rank].silent >= timing.STANDSTILL}
    while free := {rank for rank in ranks if not _held_by(ranks, view[rank], waits[rank])}:
        ranks -= free
    return ranks


def standstills(view: View) -> dict[int, float]:
    """For each rank, the seconds since it advanced, or since a peer made a call that may have ended its wait."""
    latest: dict[str, float] = {}
    for status in view.values():
        for lane, position in status.positions.items():
            latest[lane] = min(position.age + status.silent, latest.get(lane, float("inf")))
    return {rank: min([status.idle, *(latest[lane] for lane in status.positions)]) for rank, status in view.items()}


def _held_by(ranks: set[int], status: Status, own: list[Wait]) -> bool:
    """Whether a rank can do nothing until one of these moves."""
    if any(wait.position.blocked and not wait.absent.isdisjoint(ranks) for wait in own):
        return True
    # Which of its async calls it waits for is not known, so each of them must be held.
    return _awaits_work(status) and not status.wildcard and all(not wait.absent.isdisjoint(ranks) for wait in own)


def _awaits_work(status: Status) -> bool:
    """Whether its main thread has long been where async calls are waited for. Those waits pass no dispatcher."""
    frames = status.stacks[0].frames[-2:] if status.stacks and status.idle >= timing.STANDSTILL else []
    in_torch = any(frame.function in ("_engine_run_backward", "wait_tensor") for frame in frames)
    return in_torch or any(".wait(" in frame.code for frame in frames[-1:])


def _behind(view: View, status: Status, lane: str) -> frozenset[int]:
    position = status.positions[lane]
    members = spans.unfold(position.members)
    peers = [view[rank] for rank in (view if len(view) < len(members) else members) if rank in view and rank in members]
    return frozenset(it.rank for it in peers if _countable(status, it, position) and it.count(lane) < position.count)


def _countable(status: Status, peer: Status, position: Position) -> bool:
    same_start = peer.late.get(position.group) == status.late.get(position.group)
    return same_start and not (position.pair and peer.wildcard)
