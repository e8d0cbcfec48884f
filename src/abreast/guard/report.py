"""Builds, formats and saves the fault report. Its JSON is a public format, which docs/hangs.md describes."""

import json
import re
import textwrap
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from abreast.guard import config
from abreast.guard.diagnosis import WaitGraph, build_wait_graph, describe_exit
from abreast.guard.records import (
    Call,
    Error,
    Fault,
    Frame,
    Stack,
    Status,
    Statuses,
    format_ranks,
    name_ranks,
    parse_ranks,
    to_json,
)

VERSION = 1
_WIDTH = 116
_MAX_HOSTS = 8  # named in the text; the JSON has all
_MAX_LIBRARY_FRAMES = 8  # shown below the user's innermost one


@dataclass(frozen=True)
class Row:
    """What some ranks were doing."""

    ranks: list[int]
    doing: str
    line: str = ""
    call: Call | None = None
    error: Error | None = None
    stacks: list[Stack] | None = None


@dataclass(frozen=True)
class AgreedCall:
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
    last_agreed: AgreedCall | None
    advice: str
    hosts: dict[str, str] = field(default_factory=dict)  # each one's ranks
    run: str = ""


def build_report(fault: Fault, statuses: Statuses, world_size: int, run_id: str = "") -> Report:
    ranks_by_host = defaultdict(list)
    for rank, status in sorted(statuses.items()):
        ranks_by_host[status.host].append(rank)
    return Report(
        version=VERSION,
        time=datetime.now(UTC).isoformat(timespec="seconds"),
        world_size=world_size,
        kind=fault.kind,
        headline=fault.headline,
        culprits=fault.ranks,
        rows=_build_rows(fault, statuses, world_size),
        last_agreed=_find_last_agreed(fault, statuses),
        advice=fault.advice,
        hosts={host: format_ranks(ranks) for host, ranks in ranks_by_host.items() if host},
        run=run_id,
    )


def _build_rows(fault: Fault, statuses: Statuses, world_size: int) -> list[Row]:
    """One row for each set of ranks that were doing the same."""
    waits, culprits = build_wait_graph(statuses), set(fault.ranks)
    rows: dict[str, Row] = {}
    for rank in sorted(statuses.keys() | range(world_size) if world_size > 1 else statuses):
        status = statuses.get(rank)
        row = _build_row(fault, status, waits, rank in culprits) if status else Row([], "not heard from")
        rows.setdefault(to_json(row), row).ranks.append(rank)
    return list(rows.values())


def _build_row(fault: Fault, status: Status, waits: WaitGraph, is_culprit: bool) -> Row:
    """A rank's row, with `ranks` still empty."""
    comm_status, exit = status.comms.get(fault.comm), status.exit
    if comm_status and (call := comm_status.calls.get(str(fault.seq))):
        return Row([], str(call), call.line, call)
    within = f", in {' > '.join(status.watches)}" if status.watches else ""
    if status.lost:
        return Row([], "dead or unreachable" + within, stacks=status.stacks or None)

    lost_a_peer = status.transport_error and fault.kind != "transport"
    is_bystander = exit is None or lost_a_peer or (exit.how == "terminated" and not is_culprit)
    if is_bystander and status.rank in waits:
        wait = max(waits[status.rank], key=lambda wait: (wait.status.blocked, wait.comm == fault.comm))
        call = wait.status.last_call
        return Row([], f"waits for {name_ranks(wait.missing)} in {call}", call.line, call)
    if exit and lost_a_peer:
        return Row([], "could not reach a peer", exit.line)
    if exit and exit.how != "terminated":
        return Row([], describe_exit(exit), exit.line, error=exit.error)

    if exit and is_culprit:
        doing = describe_exit(exit)
    elif not exit and status.silent > 2 * config.HEARTBEAT_INTERVAL:
        doing = "silent (holding the GIL, or stopped)"
    else:
        doing = "in a collective" if status.in_collective else "running"
    user_frames = [frame for stack in status.stacks[:1] for frame in stack.frames if frame.user]
    line = f"{user_frames[-1].file}:{user_frames[-1].line}" if user_frames else ""
    return Row([], doing + within, line, stacks=status.stacks if is_culprit else None)


def _find_last_agreed(fault: Fault, statuses: Statuses) -> AgreedCall | None:
    """The last call that all ranks made alike: in the fault's communicator, or else in the largest and busiest."""
    by_comm = defaultdict(list)
    for status in statuses.values():
        for comm, comm_status in status.comms.items():
            if not comm_status.p2p and not status.lost:
                by_comm[comm].append(comm_status)
    if not by_comm or (fault.kind == "mismatch" and not fault.seq):
        return None
    comm = fault.comm
    if comm not in by_comm:
        comm = max(by_comm, key=lambda name: (len(by_comm[name]), by_comm[name][0].seq))
    ranks = parse_ranks(by_comm[comm][0].ranks)
    alive = [statuses[rank] for rank in ranks if rank in statuses and not statuses[rank].lost]
    seq = min(status.seq(comm) for status in alive)
    if fault.seq:
        seq = min(seq, fault.seq - 1)
    elif len(alive) < len(ranks):
        seq -= 1  # the ranks that were not heard from may not have made the last call
    for comm_status in by_comm[comm]:
        if call := comm_status.calls.get(str(seq)):
            return AgreedCall(seq, format_ranks(ranks), call)
    return None


def format_report(report: Report) -> str:
    last_agreed = "none is known"
    if agreed := report.last_agreed:
        where = f" at {_relative(agreed.call.line)}" if agreed.call.line else ""
        last_agreed = f"{agreed.call}{where}, number {agreed.number} of ranks {agreed.members}"
    return _join_paragraphs(
        f"abreast.guard: {report.headline}",
        _format_table(report.rows),
        _format_hosts(report),
        *_format_tracebacks(report.rows, report.headline),
        f"Last collective on which all agreed: {last_agreed}." if report.world_size > 1 else "",
        textwrap.fill(f"Likely cause and remedy: {report.advice}", _WIDTH),
    )


def format_slow_notice(slow: Fault, statuses: Statuses, world_size: int) -> str:
    rows = _build_rows(slow, statuses, world_size)
    tracebacks = _format_tracebacks(rows, slow.headline)
    return _join_paragraphs(f"abreast.guard: {slow.headline}", _format_table(rows), *tracebacks)


def format_lines_warning(ours: Call, theirs: Call) -> str:
    return _join_paragraphs(
        f"abreast.guard: warning: ranks joined one {ours} from different lines, {_relative(ours.line)} and "
        f"{_relative(theirs.line)}. If those reduce different things, the result mixes them. "
        "--strict makes this an error."
    )


def format_late_install_warning(group: str) -> str:
    return _join_paragraphs(
        f"abreast.guard: warning: the ranks had made different numbers of calls in process group {group} when the "
        "guard was installed, so it cannot compare their calls there. Install it before `init_process_group`."
    )


def _join_paragraphs(*paragraphs: str) -> str:
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    # An exception's message may hold anything, and must not drive the terminal.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def _format_table(rows: list[Row]) -> str:
    table = [("rank", "doing", "where"), *((format_ranks(row.ranks), row.doing, _relative(row.line)) for row in rows)]
    ranks_width = max(len(ranks) for ranks, _, _ in table)
    doing_width = max(len(doing) for _, doing, _ in table)
    lines = [f"  {ranks:{ranks_width}}  {doing:{doing_width}}  {where}".rstrip() for ranks, doing, where in table]
    return "\n".join(lines)


def _format_hosts(report: Report) -> str:
    """The culprits' hosts, if the job has several."""
    locations = []
    for host, ranks in report.hosts.items():
        if culprits := parse_ranks(ranks).intersection(report.culprits):
            locations.append(f"{name_ranks(culprits)} on {host}")
    if len(report.hosts) < 2 or not locations:
        return ""
    more = f"; and {len(locations) - _MAX_HOSTS} more hosts" if len(locations) > _MAX_HOSTS else ""
    return textwrap.fill(f"Look at {'; '.join(locations[:_MAX_HOSTS])}{more}.", _WIDTH, break_on_hyphens=False)


def _format_tracebacks(rows: list[Row], headline: str) -> list[str]:
    paragraphs = []
    for row in rows:
        subject = name_ranks(row.ranks).capitalize()
        if row.error:
            paragraphs.append(f"{subject}, traceback:\n{_format_error(row.error, headline)}")
        paragraphs += [f"{subject}, {stack.owner}:\n{_format_frames(stack.frames)}" for stack in row.stacks or []]
    return paragraphs


def _format_error(error: Error, headline: str) -> str:
    message = "" if error.message in headline else textwrap.indent(error.message, "  ")
    cause = f"Caused by:\n{_format_error(error.cause, '')}" if error.cause else ""
    return "\n".join(filter(None, [_format_frames(error.frames), message, cause]))


def _format_frames(frames: list[Frame]) -> str:
    """The user's frames, and the innermost of the library code that the last of them called."""
    last_user = max((index for index, frame in enumerate(frames) if frame.user), default=-1)
    shown = [frame for frame in frames if frame.user] + frames[last_user + 1 :][-_MAX_LIBRARY_FRAMES:]
    return "\n".join(
        f"  {_relative(frame.file)}:{frame.line} in {frame.function}\n    {frame.code}".rstrip() for frame in shown
    )


def _relative(path: str) -> str:
    try:
        return path.removeprefix(f"{Path.cwd()}/")
    except OSError:  # the working folder has been removed
        return path


def publish_report(report: Report, folder: Path, *, partial: bool = False) -> None:
    """Save and print. A `partial` report, from a host that is cut off, does not replace another host's of this run."""
    text = format_report(report)
    json_path, text_path = folder / "fault-report.json", folder / "fault-report.txt"
    if partial and _read_run_id(json_path) == report.run:
        print_stderr(f"{text}\nAnother host's report is saved as {text_path}")
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write_atomically(json_path, to_json(report, indent=2) + "\n")
        _write_atomically(text_path, text)
        print_stderr(f"{text}\nSaved as {text_path}")
    except OSError as error:
        print_stderr(f"{text}\nThis report could not be saved: {error}")


def print_stderr(message: str) -> None:
    # Not through `sys.stderr`: torch's excepthook swaps it for a buffer, and a stuck thread may hold its lock.
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"\n{message}\n".encode())


def _read_run_id(path: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())["run"]
    return None


def _write_atomically(path: Path, content: str) -> None:
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    temporary.write_text(content, encoding="utf-8")
    temporary.replace(path)
