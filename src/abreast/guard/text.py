"""The report, the notice and the warning, as people read them."""

import re
import textwrap
from pathlib import Path

from . import spans
from .call import Call
from .records import Error, Frame
from .report import Report, Row

_WIDTH = 116
_HOSTS = 8  # named in the text; the JSON has all
_LIBRARY_FRAMES = 8  # shown below the user's innermost one


def report(it: Report) -> str:
    agreed = "none is known"
    if it.last_agreed:
        call = it.last_agreed.call
        agreed = f"{call}{_at(call.line)}, number {it.last_agreed.number} of ranks {it.last_agreed.members}"
    return _page(
        f"abreast.guard: {it.headline}",
        _table(it.rows),
        _hosts(it),
        *_details(it.rows, it.headline),
        f"Last collective on which all agreed: {agreed}." if it.world_size > 1 else "",
        textwrap.fill(f"Likely cause and remedy: {it.advice}", _WIDTH),
    )


def notice(headline: str, rows: list[Row]) -> str:
    return _page(f"abreast.guard: {headline}", _table(rows), *_details(rows, headline))


def other_line(ours: Call, theirs: Call) -> str:
    return _page(
        f"abreast.guard: warning: ranks joined one {ours} from different lines, {_short(ours.line)} and "
        f"{_short(theirs.line)}. If those reduce different things, the result mixes them. --strict makes this an error."
    )


def late_start(group: str) -> str:
    return _page(
        f"abreast.guard: warning: the ranks had made different numbers of calls in process group {group} when the "
        "guard was installed, so it cannot compare their calls there. Install it before `init_process_group`."
    )


def _page(*paragraphs: str) -> str:
    text = "\n\n".join(filter(None, paragraphs)) + "\n"
    # An exception's message may hold anything, and must not drive the terminal.
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def _table(rows: list[Row]) -> str:
    cells = [("rank", "doing", "where"), *((spans.fold(row.ranks), row.doing, _short(row.line)) for row in rows)]
    first, second = (max(len(line[column]) for line in cells) for column in (0, 1))
    return "\n".join(f"  {ranks:{first}}  {doing:{second}}  {where}".rstrip() for ranks, doing, where in cells)


def _hosts(it: Report) -> str:
    """Where the ranks to look at are, in a job on several."""
    culprits = set(it.culprits) if len(it.hosts) > 1 else set()
    places = [
        f"{spans.named(held)} on {host}" for host, ranks in it.hosts.items() if (held := spans.unfold(ranks) & culprits)
    ]
    more = f"; and {len(places) - _HOSTS} more hosts" if len(places) > _HOSTS else ""
    return (
        textwrap.fill(f"Look at {'; '.join(places[:_HOSTS])}{more}.", _WIDTH, break_on_hyphens=False) if places else ""
    )


def _details(rows: list[Row], headline: str) -> list[str]:
    details = []
    for row in rows:
        who = spans.named(row.ranks).capitalize()
        if row.error:
            details.append(f"{who}, traceback:\n{_error(row.error, headline)}")
        details += [f"{who}, {stack.owner}:\n{_frames(stack.frames)}" for stack in row.stacks or []]
    return details


def _error(error: Error, headline: str) -> str:
    message = "" if error.message in headline else textwrap.indent(error.message, "  ")
    cause = f"Caused by:\n{_error(error.cause, '')}" if error.cause else ""
    return "\n".join(filter(None, [_frames(error.frames), message, cause]))


def _frames(frames: list[Frame]) -> str:
    """The user's frames, and the innermost of the library code that the last of them called."""
    last = max((at for at, frame in enumerate(frames) if frame.user), default=-1)
    shown = [frame for frame in frames if frame.user] + frames[last + 1 :][-_LIBRARY_FRAMES:]
    lines = (f"  {_short(frame.file)}:{frame.line} in {frame.function}\n    {frame.code}".rstrip() for frame in shown)
    return "\n".join(lines)


def _at(line: str) -> str:
    return f" at {_short(line)}" if line else ""


def _short(path: str) -> str:
    try:
        return path.removeprefix(f"{Path.cwd()}/")
    except OSError:  # the working folder has been removed
        return path
