"""The report as a record: what each rank was doing, with equal ranks folded. Its JSON is a public format."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from . import faults, spans, timing, waits, wire
from .call import Call
from .records import Error, Fault, Stack, Status, View
from .waits import Waits

VERSION = 1


@dataclass(frozen=True)
class Row:
    ranks: list[int]
    doing: str
    line: str = ""
    call: Call | None = None
    error: Error | None = None
    stacks: list[Stack] | None = None


@dataclass(frozen=True)
class Agreed:
    number: int
    members: str
    call: Call


@dataclass(frozen=True)
class Report:
    version: int
    time: str
    world_size: int
    kind: str
    headline: str
    culprits: list[int]
    rows: list[Row]
    last_agreed: Agreed | None
    advice: str
    hosts: dict[str, str] = field(default_factory=dict)  # each one's ranks
    run: str = ""


def build(fault: Fault, view: View, world_size: int, run: str = "") -> Report:
    time = datetime.now(UTC).isoformat(timespec="seconds")
    table, agreed, hosts = rows(fault, view, world_size), _agreed(fault, view), _hosts(view)
    return Report(
        VERSION, time, world_size, fault.kind, fault.headline, fault.ranks, table, agreed, fault.advice, hosts, run
    )


def rows(fault: Fault, view: View, world_size: int) -> list[Row]:
    pending, culprits = waits.find(view), set(fault.ranks)
    folded: dict[str, Row] = {}
    for rank in sorted(view.keys() | range(world_size) if world_size > 1 else view):
        row = _row(fault, view[rank], pending, rank in culprits) if rank in view else Row([], "not heard from")
        folded.setdefault(wire.encode(row), row).ranks.append(rank)
    return list(folded.values())


def _row(fault: Fault, status: Status, pending: Waits, culprit: bool) -> Row:
    position, ending = status.positions.get(fault.lane), status.ending
    if position and (call := position.calls.get(str(fault.index))):
        return Row([], str(call), call.line, call)
    if status.lost:
        return Row([], "dead or unreachable" + _within(status), stacks=status.stacks or None)
    victim = ending and ending.error and ending.error.transport and fault.kind != "transport"
    bystander = ending is None or victim or (ending.how == "terminated" and not culprit)
    if bystander and (own := pending.get(status.rank)):
        wait = max(own, key=lambda wait: (wait.position.blocked, wait.lane == fault.lane))
        call = wait.position.last
        return Row([], f"waits for {spans.named(wait.absent)} in {call}", call.line, call)
    if ending and victim:
        return Row([], "could not reach a peer", ending.line)
    if ending and ending.how != "terminated":
        return Row([], faults.describe(ending), ending.line, error=ending.error)
    doing = "got a SIGTERM" if ending and culprit else "in a collective" if status.inside else "running"
    if status.silent > 2 * timing.TICK and not ending:
        doing = "silent (holding the GIL, or stopped)"
    return Row([], doing + _within(status), _line(status), stacks=status.stacks if culprit else None)


def _hosts(view: View) -> dict[str, str]:
    hosts = defaultdict(list)
    for rank, status in sorted(view.items()):
        hosts[status.host].append(rank)
    return {host: spans.fold(ranks) for host, ranks in hosts.items() if host}


def _within(status: Status) -> str:
    return f", in {' > '.join(status.watches)}" if status.watches else ""


def _line(status: Status) -> str:
    frames = [frame for stack in status.stacks[:1] for frame in stack.frames if frame.user]
    return f"{frames[-1].file}:{frames[-1].line}" if frames else ""


def _agreed(fault: Fault, view: View) -> Agreed | None:
    """The last call that all members made alike: in the fault's lane, or else in the largest and busiest."""
    lanes = defaultdict(list)
    for status in view.values():
        for lane, position in status.positions.items():
            if not position.pair and not status.lost:
                lanes[lane].append(position)
    if not lanes or (fault.kind == "mismatch" and not fault.index):
        return None
    lane = fault.lane if fault.lane in lanes else max(lanes, key=lambda it: (len(lanes[it]), lanes[it][0].count))
    positions, members = lanes[lane], lanes[lane][0].members
    heard = [view[rank] for rank in spans.unfold(members) if rank in view and not view[rank].lost]
    number = min(status.count(lane) for status in heard)
    if fault.index:
        number = min(number, fault.index - 1)
    elif len(heard) < len(spans.unfold(members)):
        number -= 1  # the ranks that cannot say may not have made the last one
    call = next((position.calls[str(number)] for position in positions if str(number) in position.calls), None)
    return Agreed(number, members, call) if call else None
