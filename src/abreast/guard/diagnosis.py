"""From the ranks' statuses to the first cause. Pure functions: any rank that has the statuses reaches the same one."""

from collections import defaultdict

from . import spans, timing, waits
from .call import ASPECTS, Call, difference
from .records import Ending, Fault, Status, View
from .waits import Waits

_SAME_PATH = "Look for a branch, an early return or a loop whose course depends on the rank or on its data."
_MISMATCHES = {
    "label": ("are in different exchanges", f"Every rank must make the same calls in the same order. {_SAME_PATH}"),
    "op": ("call different collectives", f"Every rank must make the same calls in the same order. {_SAME_PATH}"),
    "dtype": ("pass different dtypes", "Cast to one dtype on every rank. An empty list makes a float32 tensor."),
    "shape": (
        "pass different shapes",
        "If the size depends on each rank's data, reduce to a fixed size first (a sum and a count), or gather the "
        "sizes and pad. If the lines differ, the ranks are out of step: one of them skipped a collective.",
    ),
    "reduce_op": ("use different reduce ops", "Pass the same `op` on every rank."),
    "root": ("name different roots", "Pass the same `src` or `dst` on every rank."),
    "line": ("reduce from different lines", f"Unrelated values are probably being mixed. {_SAME_PATH}"),
}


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


def mismatch(lane: str, index: int, aspect: str, ranks: list[int]) -> Fault:
    what, advice = _MISMATCHES[aspect]
    return Fault("mismatch", f"The ranks {what}.", advice, ranks, lane, index)


def disagreement(lane: str, index: int, ranks: list[int]) -> Fault:
    """A mismatch known only by hashes. The ranks' answers to the alarm usually show more."""
    return Fault("mismatch", "The ranks' calls differ.", _MISMATCHES["op"][1], ranks, lane, index)


def lost(ranks: list[int]) -> Fault:
    advice = (
        "A process ends like this when it is killed (often for lack of memory: see `dmesg` or the scheduler's log), "
        "crashes in native code, or loses its host or its link. The launcher may print its signal."
    )
    return Fault("lost", f"{_subject(ranks)} died or became unreachable, without a word.", advice, ranks)


def store_lost() -> Fault:
    advice = "The host that keeps it (rank 0's, or the launcher's) is gone, or the link to it is cut. Look there."
    return Fault("store", "The process group's store no longer answers.", advice, [])


def slow(view: View) -> Fault | None:
    """Whom the ranks have long been waiting for. It is only a notice."""
    pending = waits.find(view)
    still = waits.standstills(view)
    long = [it for it in view.values() if still[it.rank] >= timing.NOTICE and _deadline(it, pending) < float("inf")]
    if (longest := max(long, key=lambda status: (status.rank in pending, status.idle), default=None)) is None:
        return None
    if longest.rank in pending:
        ranks = _holdouts(pending, longest.rank)
        headline = f"Still waiting for {spans.named(ranks)}, after {longest.idle:.0f} s."
    else:
        ranks = _alike(view, pending, longest)
        headline = f"{_subject(ranks)} made no progress for {longest.idle:.0f} s{_inside(longest)}."
    limit = f"The run ends after {_deadline(longest, pending):.0f} s without progress."
    return Fault("stuck", f"{headline} {limit}", "", ranks)


def _holdouts(pending: Waits, rank: int) -> list[int]:
    """The ranks at the far end of this rank's waits."""
    reached = waits.awaited(pending, [rank])
    return sorted(reached - pending.keys() or reached)


def _mismatch(view: View, strict: bool) -> Fault | None:
    made: dict[tuple[int, str], dict[Call, list[int]]] = defaultdict(lambda: defaultdict(list))
    for status in view.values():
        for lane, position in status.positions.items():
            for number, call in position.calls.items() if not position.pair else ():
                made[int(number), lane][call].append(status.rank)
    for (index, lane), callers in sorted(made.items()):
        usual = max(callers, key=lambda call: len(callers[call]))
        odd = {call: aspect for call in callers if (aspect := difference(usual, call)) and (strict or aspect != "line")}
        if odd:
            aspect = min(odd.values(), key=[*ASPECTS, "line"].index)
            return mismatch(lane, index, aspect, sorted(rank for call in odd for rank in callers[call]))
    return None


def _lost(view: View) -> Fault | None:
    ranks = sorted(rank for rank, status in view.items() if status.lost)
    return lost(ranks) if ranks else None


def _raised(view: View) -> Fault | None:
    errors = {
        rank: ending.error
        for rank, status in sorted(view.items(), key=lambda item: -item[1].idle)
        if (ending := status.ending) and ending.how == "raised" and ending.error and not ending.error.transport
    }
    if not errors:
        return None
    first = next(iter(errors.values()))
    ranks = sorted(rank for rank, error in errors.items() if error.message == first.message)
    advice = "Fix the error, or catch it in a way that keeps every rank on the same path."
    return Fault("raised", f"{_subject(ranks)} raised {first.message}", advice, ranks)


def _left(view: View, pending: Waits) -> Fault | None:
    gone = {rank: status.ending for rank, status in view.items() if status.ending and not _is_victim(status)}
    needed, lane = set[int](), ""
    for rank, own in pending.items():
        for wait in own if rank not in gone else ():
            if absent := wait.absent & gone.keys():
                needed, lane = needed | absent, wait.lane
    if any(_transport_of(status) == "broken" for status in view.values()):
        needed = needed or set(gone)
    failed = {rank for rank, ending in gone.items() if ending.how != "terminated" and (ending.status or ending.error)}
    if any(ending.how == "terminated" for ending in gone.values()):  # by a launcher, because of these
        needed = failed or needed
    if not needed:
        return None
    first = gone[min(needed & failed or needed)]
    ranks = sorted(rank for rank in needed if gone[rank] == first)
    advice = f"Every rank must stay until the last collective. {_SAME_PATH}"
    return Fault("left", f"{_subject(ranks)} {describe(first)} before the others were done.", advice, ranks, lane)


def _cycle(view: View, pending: Waits) -> Fault | None:
    if not (ranks := sorted(waits.deadlocked(view, pending))):
        return None
    advice = "Ranks that share several groups, or send to each other, must make those calls in an order that agrees."
    return Fault("cycle", f"{_subject(ranks)} wait for each other, in a cycle.", advice, ranks)


def _stuck(view: View, pending: Waits) -> Fault | None:
    still = waits.standstills(view)
    cleared: set[tuple[float, frozenset[frozenset[int]]]] = set()
    for rank, status in sorted(view.items()):
        own, deadline = pending.get(rank, []), _deadline(status, pending)
        timed_out = _transport_of(status) == "timeout" and bool(own)
        case = (deadline, frozenset(wait.absent for wait in own))
        if not timed_out and (still[rank] < deadline or case in cleared):
            continue
        if timed_out or all(still[other] >= deadline for other in waits.awaited(pending, [rank])):
            return _stuck_fault(view, _holdouts(pending, rank) if own else _alike(view, pending, status), own)
        cleared.add(case)
    return None


def _deadline(status: Status, pending: Waits) -> float:
    """How long this rank may stand still, given what it is in."""
    if status.ending:
        return float("inf")
    if own := pending.get(status.rank):
        return min(wait.position.deadline for wait in own)
    return status.deadline if status.watches or status.inside else float("inf")


def _alike(view: View, pending: Waits, status: Status) -> list[int]:
    others = (other for other in view.values() if other.rank not in pending and not other.ending)
    return sorted(other.rank for other in others if other.watches == status.watches and other.idle > status.idle / 2)


def _stuck_fault(view: View, ranks: list[int], own: list[waits.Wait]) -> Fault:
    first = view[ranks[0]]
    advice = (
        "The stack shows where it stands. If that work is only slow, raise the limit (`ddp_timeout`, `--timeout` or "
        "the process group's), or call `abreast.guard.advance()` as it goes."
    )
    headline = f"{_subject(ranks)} made no progress for {first.idle:.0f} s{_inside(first)}."
    return Fault("stuck", headline, advice, ranks, own[0].lane if own else "")


def _transport(view: View) -> Fault | None:
    waited = (status for status in view.values() if _is_victim(status) and status.idle >= timing.CAUSE)
    if not (ranks := sorted(status.rank for status in waited)):
        return None
    advice = "No rank is known to have died or left. Check the network, and any point-to-point calls."
    return Fault("transport", f"Communication failed on {spans.named(ranks)}.", advice, ranks)


def describe(ending: Ending) -> str:
    how = {
        "raised": "raised an exception",
        "exited": f"exited with status {ending.status}",
        "finished": "reached the end of the script",
        "destroyed": "destroyed the process group",
        "interrupted": "got a KeyboardInterrupt",
        "terminated": "got a SIGTERM",
    }[ending.how]
    if ending.error and ending.how in ("exited", "destroyed"):
        return f"raised {ending.error.message.splitlines()[0]}, and {how}"
    return how


def _transport_of(status: Status) -> str | None:
    return status.ending.error.transport if status.ending and status.ending.error else None


def _is_victim(status: Status) -> bool:
    return _transport_of(status) is not None


def _inside(status: Status) -> str:
    return f" in {status.watches[-1]}" if status.watches else ""


def _subject(ranks: list[int]) -> str:
    return spans.named(ranks).capitalize()
