"""From the ranks' statuses to the root cause. Pure functions, so every rank with the same statuses finds the same."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import inf

from abreast.guard import config
from abreast.guard.records import (
    MATCHED_FIELDS,
    Call,
    CommStatus,
    Exit,
    Fault,
    Status,
    Statuses,
    name_ranks,
    parse_ranks,
)

_BRANCH_ADVICE = "Look for a branch, an early return or a loop whose course depends on the rank or on its data."
_ORDER_ADVICE = f"Every rank must make the same calls in the same order. {_BRANCH_ADVICE}"
_MISMATCH_TEXTS = {
    "label": ("are in different exchanges", _ORDER_ADVICE),
    "op": ("call different collectives", _ORDER_ADVICE),
    "dtype": ("pass different dtypes", "Cast to one dtype on every rank. An empty list makes a float32 tensor."),
    "shape": (
        "pass different shapes",
        "If the size depends on each rank's data, reduce to a fixed size first (a sum and a count), or gather the "
        "sizes and pad. If the lines differ, the ranks are out of step: one of them skipped a collective.",
    ),
    "reduce_op": ("use different reduce ops", "Pass the same `op` on every rank."),
    "root": ("name different roots", "Pass the same `src` or `dst` on every rank."),
    "line": ("reduce from different lines", f"Unrelated values are probably being mixed. {_BRANCH_ADVICE}"),
}


@dataclass(frozen=True)
class Wait:
    """A rank's last call in a communicator, which the `missing` ranks have not made yet."""

    comm: str
    status: CommStatus
    missing: frozenset[int]


WaitGraph = dict[int, list[Wait]]  # by rank, for the ranks that wait


def diagnose(statuses: Statuses, *, strict: bool) -> Fault | None:
    """The fault that these statuses show, if any. Causes are looked for before their symptoms."""
    waits = build_wait_graph(statuses)
    return (
        _find_mismatch(statuses, strict)
        or _find_lost(statuses)
        or _find_exception(statuses)
        or _find_early_exit(statuses, waits)
        or _find_deadlock(statuses, waits)
        or _find_stuck(statuses, waits)
        or _find_transport_error(statuses)
    )


def find_slow(statuses: Statuses) -> Fault | None:
    """The ranks that have long held up the run. This is printed as a notice, and the run goes on."""
    waits, stall_times = build_wait_graph(statuses), _stall_times(statuses)
    stalled = [
        status
        for status in statuses.values()
        if stall_times[status.rank] >= config.SLOW_NOTICE_AFTER and _deadline(status, waits) < inf
    ]
    if not stalled:
        return None
    longest = max(stalled, key=lambda status: (status.rank in waits, status.idle))
    ranks = _find_stragglers(statuses, waits, longest)
    if longest.rank in waits:
        headline = f"Still waiting for {name_ranks(ranks)}, after {longest.idle:.0f} s."
    else:
        headline = _describe_stall(ranks, longest)
    return Fault(
        "stuck", f"{headline} The run ends after {_deadline(longest, waits):.0f} s without progress.", "", ranks
    )


def build_wait_graph(statuses: Statuses) -> WaitGraph:
    """Which ranks wait for which, from their sequence numbers in each communicator."""
    waits: WaitGraph = {}
    missing: dict[tuple[str, int], frozenset[int]] = {}  # shared, so that the work is not quadratic in the ranks
    for status in statuses.values():
        for comm, comm_status in status.comms.items():
            # A program may post an `irecv` that it never expects to be answered.
            if status.lost or (comm_status.p2p and not comm_status.blocked and not _waits_on_async_work(status)):
                continue
            key = (comm, comm_status.seq)
            if key not in missing:
                missing[key] = _ranks_behind(statuses, status, comm)
            if missing[key]:
                waits.setdefault(status.rank, []).append(Wait(comm, comm_status, missing[key]))
    return waits


def _ranks_behind(statuses: Statuses, status: Status, comm: str) -> frozenset[int]:
    ours = status.comms[comm]

    def is_behind(peer: Status) -> bool:
        same_start = peer.prior_calls.get(ours.group) == status.prior_calls.get(ours.group)
        comparable = same_start and not (ours.p2p and peer.any_source)
        return comparable and peer.seq(comm) < ours.seq

    ranks = parse_ranks(ours.ranks)
    smaller = statuses if len(statuses) < len(ranks) else ranks
    return frozenset(rank for rank in smaller if rank in statuses and rank in ranks and is_behind(statuses[rank]))


def _waits_on_async_work(status: Status) -> bool:
    """Whether the main thread has long been in `Work.wait` or `backward`. The dispatcher does not see such waits."""
    if not status.stacks or status.idle < config.STALL_THRESHOLD:
        return False
    frames = status.stacks[0].frames
    in_torch = any(frame.function in ("_engine_run_backward", "wait_tensor") for frame in frames[-2:])
    return in_torch or any(".wait(" in frame.code for frame in frames[-1:])


def _reachable(waits: WaitGraph, rank: int) -> set[int]:
    """This rank, those that it waits for, those that they wait for, and so on."""
    reached = frontier = {rank}
    while frontier:
        missing_sets = {wait.missing for waiter in frontier for wait in waits.get(waiter, [])}
        frontier = set().union(*missing_sets) - reached
        reached = reached | frontier
    return reached


def _stall_times(statuses: Statuses) -> dict[int, float]:
    """For each rank, the seconds since it made progress, or since a peer made a call that may have ended its wait."""
    ages: dict[str, float] = {}
    for status in statuses.values():
        for comm, comm_status in status.comms.items():
            ages[comm] = min(comm_status.age + status.silent, ages.get(comm, inf))
    return {rank: min([status.idle, *(ages[comm] for comm in status.comms)]) for rank, status in statuses.items()}


def _deadline(status: Status, waits: WaitGraph) -> float:
    """How long this rank may stall. A rank that neither waits nor is inside `guard.watch` has no limit."""
    if status.exit:
        return inf
    if status.rank in waits:
        return min(wait.status.deadline for wait in waits[status.rank])
    return status.deadline if status.watches or status.in_collective else inf


def _find_stragglers(statuses: Statuses, waits: WaitGraph, stalled: Status) -> list[int]:
    """The ranks at the far end of this rank's waits. If it waits for none: itself, and those stalled as it is."""
    if stalled.rank in waits:
        reached = _reachable(waits, stalled.rank)
        return sorted(reached - waits.keys() or reached)
    running = (status for status in statuses.values() if status.rank not in waits and not status.exit)
    return sorted(peer.rank for peer in running if peer.watches == stalled.watches and peer.idle > stalled.idle / 2)


def _find_mismatch(statuses: Statuses, strict: bool) -> Fault | None:
    callers_at: dict[tuple[int, str], dict[Call, list[int]]] = defaultdict(lambda: defaultdict(list))
    for status in statuses.values():
        for comm, comm_status in status.comms.items():
            if not comm_status.p2p:
                for seq, call in comm_status.calls.items():
                    callers_at[int(seq), comm][call].append(status.rank)
    # Ranks that have exited may no longer show the call in question. In a tie, the one seen more often elsewhere wins.
    occurrences = Counter(call for callers in callers_at.values() for call in callers)
    for (index, comm), callers in sorted(callers_at.items()):
        majority = max(callers, key=lambda call: (len(callers[call]), occurrences[call]))
        differences = {
            call: difference
            for call in callers
            if (difference := majority.first_difference(call)) and (strict or difference != "line")
        }
        if differences:
            first = min(differences.values(), key=[*MATCHED_FIELDS, "line"].index)
            return mismatch_fault(comm, index, first, sorted(rank for call in differences for rank in callers[call]))
    return None


def _find_lost(statuses: Statuses) -> Fault | None:
    ranks = sorted(rank for rank, status in statuses.items() if status.lost)
    return lost_fault(ranks) if ranks else None


def _find_exception(statuses: Statuses) -> Fault | None:
    messages = {
        rank: status.exit.error.message
        for rank, status in statuses.items()
        if status.exit and status.exit.how == "raised" and status.exit.error and not status.transport_error
    }
    if not messages:
        return None
    message = messages[min(messages)]
    ranks = sorted(rank for rank in messages if messages[rank] == message)
    advice = "Fix the error, or catch it in a way that keeps every rank on the same path."
    return Fault("raised", f"{_subject(ranks)} raised {message}", advice, ranks)


def _find_early_exit(statuses: Statuses, waits: WaitGraph) -> Fault | None:
    exits = {rank: status.exit for rank, status in statuses.items() if status.exit and not status.transport_error}
    failed = {rank for rank, exit in exits.items() if exit.how != "terminated" and (exit.code or exit.error)}
    running_waits = [wait for rank in waits.keys() - exits.keys() for wait in waits[rank]]
    endless_waits = [wait for wait in running_waits if not wait.missing.isdisjoint(exits)]
    culprits = {rank for missing in {wait.missing for wait in endless_waits} for rank in missing if rank in exits}
    if any(status.transport_error == "broken" for status in statuses.values()):
        culprits = culprits or set(exits)
    if any(exit.how == "terminated" for exit in exits.values()):  # by a launcher, because of those that failed
        culprits = failed or culprits
    if not culprits:
        return None
    first = exits[min(culprits & failed or culprits)]
    ranks = sorted(rank for rank in culprits if exits[rank] == first)
    headline = f"{_subject(ranks)} {describe_exit(first)} before the others were done."
    advice = f"Every rank must stay until the last collective. {_BRANCH_ADVICE}"
    return Fault("left", headline, advice, ranks, endless_waits[0].comm if endless_waits else "")


def _find_deadlock(statuses: Statuses, waits: WaitGraph) -> Fault | None:
    """Drops the stalled ranks that could still move, until only those on or behind a cycle remain."""
    stalled = {rank for rank in waits if statuses[rank].idle - statuses[rank].silent >= config.STALL_THRESHOLD}
    while free := {rank for rank in stalled if not _is_blocked_by(stalled, statuses[rank], waits[rank])}:
        stalled -= free
    if not stalled:
        return None
    ranks = sorted(stalled)
    advice = "Ranks that share several groups, or send to each other, must make those calls in an order that agrees."
    return Fault("cycle", f"{_subject(ranks)} wait for each other, in a cycle.", advice, ranks)


def _is_blocked_by(ranks: set[int], status: Status, waits: list[Wait]) -> bool:
    """Whether the rank with this status and these waits can do nothing until one of `ranks` moves."""
    if any(wait.status.blocked and not wait.missing.isdisjoint(ranks) for wait in waits):
        return True
    if status.any_source or not _waits_on_async_work(status):
        return False
    # Which of its async calls it waits for is not known, so each of them must be blocked.
    return all(not wait.missing.isdisjoint(ranks) for wait in waits)


def _find_stuck(statuses: Statuses, waits: WaitGraph) -> Fault | None:
    stall_times = _stall_times(statuses)
    cleared: set[tuple[float, frozenset[frozenset[int]]]] = set()  # a cache, since most ranks wait for the same few
    for rank, status in sorted(statuses.items()):
        rank_waits, deadline = waits.get(rank, []), _deadline(status, waits)
        timed_out = status.transport_error == "timeout" and bool(rank_waits)
        case = (deadline, frozenset(wait.missing for wait in rank_waits))
        if not timed_out and (stall_times[rank] < deadline or case in cleared):
            continue
        if timed_out or all(stall_times[peer] >= deadline for peer in _reachable(waits, rank)):
            ranks = _find_stragglers(statuses, waits, status)
            advice = (
                "The stack shows where it stands. If that work is only slow, raise the limit (`ddp_timeout`, "
                "`--timeout` or the process group's), or call `abreast.guard.advance()` as it goes."
            )
            comm = rank_waits[0].comm if rank_waits else ""
            return Fault("stuck", _describe_stall(ranks, statuses[ranks[0]]), advice, ranks, comm)
        cleared.add(case)
    return None


def _find_transport_error(statuses: Statuses) -> Fault | None:
    ranks = sorted(
        rank for rank, status in statuses.items() if status.transport_error and status.idle >= config.LOST_RANK_TIMEOUT
    )
    advice = "No rank is known to have died or left. Check the network, and any point-to-point calls."
    return Fault("transport", f"Communication failed on {name_ranks(ranks)}.", advice, ranks) if ranks else None


def mismatch_fault(comm: str, seq: int, difference: str, ranks: list[int]) -> Fault:
    predicate, advice = _MISMATCH_TEXTS[difference]
    return Fault("mismatch", f"The ranks {predicate}.", advice, ranks, comm, seq)


def hash_mismatch_fault(comm: str, seq: int, ranks: list[int]) -> Fault:
    """A mismatch known only by hashes. The statuses that the ranks post in reply usually show more."""
    return Fault("mismatch", "The ranks' calls differ.", _ORDER_ADVICE, ranks, comm, seq)


def lost_fault(ranks: list[int]) -> Fault:
    advice = (
        "A process ends like this when it is killed (often for lack of memory: see `dmesg` or the scheduler's log), "
        "crashes in native code, or loses its host or its link. The launcher may print its signal."
    )
    return Fault("lost", f"{_subject(ranks)} died or became unreachable, without a word.", advice, ranks)


def store_fault(host: str) -> Fault:
    advice = f"The host that keeps it, {host}, is gone, or the link to it is cut. Look there."
    return Fault("store", "The process group's store no longer answers.", advice, [])


def describe_exit(exit: Exit) -> str:
    predicate = {
        "raised": "raised an exception",
        "exited": f"exited with status {exit.code}",
        "finished": "reached the end of the script",
        "destroyed": "destroyed the process group",
        "interrupted": "got a KeyboardInterrupt",
        "terminated": "got a SIGTERM",
    }[exit.how]
    if exit.error and exit.how in ("exited", "destroyed"):
        return f"raised {exit.error.message.splitlines()[0]}, and {predicate}"
    return predicate


def _describe_stall(ranks: list[int], status: Status) -> str:
    where = f" in {status.watches[-1]}" if status.watches else ""
    return f"{_subject(ranks)} made no progress for {status.idle:.0f} s{where}."


def _subject(ranks: list[int]) -> str:
    return name_ranks(ranks).capitalize()
