"""From the ranks' statuses to the first cause. Pure functions: any rank that has the statuses reaches the same one."""

from collections import Counter, defaultdict
from math import inf

from . import faults, timing, waits
from .call import ASPECTS, Call, difference
from .records import Fault, Status, View
from .waits import Waits


def diagnose(view: View, *, strict: bool) -> Fault | None:
    pending = waits.find(view)
    return (
        _mismatch(view, strict)
        or _lost(view)
        or _raised(view)
        or _left(view, pending)
        or _cycle(view, pending)
        or _stuck(view, pending)
        or _transport(view)
    )


def slow(view: View) -> Fault | None:
    """Whom the ranks have long been waiting for. It is only a notice."""
    pending, still = waits.find(view), waits.standstills(view)
    long = [it for it in view.values() if still[it.rank] >= timing.NOTICE and _deadline(it, pending) < inf]
    if (witness := max(long, key=lambda status: (status.rank in pending, status.idle), default=None)) is None:
        return None
    ranks = _holdouts(view, pending, witness)
    return faults.slow(ranks, witness, _deadline(witness, pending), waiting=witness.rank in pending)


def _mismatch(view: View, strict: bool) -> Fault | None:
    made: dict[tuple[int, str], dict[Call, list[int]]] = defaultdict(lambda: defaultdict(list))
    for status in view.values():
        for lane, position in status.positions.items():
            for number, call in position.calls.items() if not position.pair else ():
                made[int(number), lane][call].append(status.rank)
    # Ranks that have left may no longer show the call in question. In a tie, the one seen more often elsewhere wins.
    seen = Counter(call for callers in made.values() for call in callers)
    for (index, lane), callers in sorted(made.items()):
        usual = max(callers, key=lambda call: (len(callers[call]), seen[call]))
        odd = {call: aspect for call in callers if (aspect := difference(usual, call)) and (strict or aspect != "line")}
        if odd:
            aspect = min(odd.values(), key=[*ASPECTS, "line"].index)
            return faults.mismatch(lane, index, aspect, sorted(rank for call in odd for rank in callers[call]))
    return None


def _lost(view: View) -> Fault | None:
    ranks = sorted(rank for rank, status in view.items() if status.lost)
    return faults.lost(ranks) if ranks else None


def _raised(view: View) -> Fault | None:
    errors = {
        rank: ending.error
        for rank, status in view.items()
        if (ending := status.ending) and ending.how == "raised" and ending.error and not ending.error.transport
    }
    if not errors:
        return None
    first = errors[min(errors)]
    return faults.raised(sorted(rank for rank, error in errors.items() if error.message == first.message), first)


def _left(view: View, pending: Waits) -> Fault | None:
    gone = {rank: status.ending for rank, status in view.items() if status.ending and not _transport_of(status)}
    failed = {rank for rank, ending in gone.items() if ending.how != "terminated" and (ending.status or ending.error)}
    vain = [wait for rank in pending.keys() - gone.keys() for wait in pending[rank] if not wait.absent.isdisjoint(gone)]
    needed = {rank for absent in {wait.absent for wait in vain} for rank in absent if rank in gone}
    if any(_transport_of(status) == "broken" for status in view.values()):
        needed = needed or set(gone)
    if any(ending.how == "terminated" for ending in gone.values()):  # by a launcher, because of those that failed
        needed = failed or needed
    if not needed:
        return None
    first = gone[min(needed & failed or needed)]
    return faults.left(sorted(rank for rank in needed if gone[rank] == first), first, vain[0].lane if vain else "")


def _cycle(view: View, pending: Waits) -> Fault | None:
    ranks = sorted(waits.deadlocked(view, pending))
    return faults.cycle(ranks) if ranks else None


def _stuck(view: View, pending: Waits) -> Fault | None:
    still = waits.standstills(view)
    cleared: set[tuple[float, frozenset[frozenset[int]]]] = set()  # most ranks wait for the same few
    for rank, status in sorted(view.items()):
        own, deadline = pending.get(rank, []), _deadline(status, pending)
        timed_out = _transport_of(status) == "timeout" and bool(own)
        case = (deadline, frozenset(wait.absent for wait in own))
        if not timed_out and (still[rank] < deadline or case in cleared):
            continue
        if timed_out or all(still[other] >= deadline for other in waits.awaited(pending, [rank])):
            ranks = _holdouts(view, pending, status)
            return faults.stuck(ranks, view[ranks[0]], own[0].lane if own else "")
        cleared.add(case)
    return None


def _transport(view: View) -> Fault | None:
    ranks = sorted(rank for rank, status in view.items() if _transport_of(status) and status.idle >= timing.CAUSE)
    return faults.transport(ranks) if ranks else None


def _deadline(status: Status, pending: Waits) -> float:
    """How long this rank may stand still, given what it is in."""
    if status.ending:
        return inf
    if own := pending.get(status.rank):
        return min(wait.position.deadline for wait in own)
    return status.deadline if status.watches or status.inside else inf


def _holdouts(view: View, pending: Waits, status: Status) -> list[int]:
    """The ranks at the far end of this rank's waits. If it waits for none: itself, and those that stand as it does."""
    if status.rank in pending:
        reached = waits.awaited(pending, [status.rank])
        return sorted(reached - pending.keys() or reached)
    others = (other for other in view.values() if other.rank not in pending and not other.ending)
    return sorted(other.rank for other in others if other.watches == status.watches and other.idle > status.idle / 2)


def _transport_of(status: Status) -> str | None:
    """How the connection to a peer failed, if that is what ended this rank."""
    return status.ending.error.transport if status.ending and status.ending.error else None
