"""Each kind of fault in words: its headline, and its likely cause and remedy."""

from . import spans
from .records import Ending, Error, Fault, Status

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


def store_lost(host: str) -> Fault:
    advice = f"The host that keeps it, {host}, is gone, or the link to it is cut. Look there."
    return Fault("store", "The process group's store no longer answers.", advice, [])


def raised(ranks: list[int], error: Error) -> Fault:
    advice = "Fix the error, or catch it in a way that keeps every rank on the same path."
    return Fault("raised", f"{_subject(ranks)} raised {error.message}", advice, ranks)


def left(ranks: list[int], ending: Ending, lane: str) -> Fault:
    advice = f"Every rank must stay until the last collective. {_SAME_PATH}"
    return Fault("left", f"{_subject(ranks)} {describe(ending)} before the others were done.", advice, ranks, lane)


def cycle(ranks: list[int]) -> Fault:
    advice = "Ranks that share several groups, or send to each other, must make those calls in an order that agrees."
    return Fault("cycle", f"{_subject(ranks)} wait for each other, in a cycle.", advice, ranks)


def stuck(ranks: list[int], first: Status, lane: str) -> Fault:
    advice = (
        "The stack shows where it stands. If that work is only slow, raise the limit (`ddp_timeout`, `--timeout` or "
        "the process group's), or call `abreast.guard.advance()` as it goes."
    )
    return Fault("stuck", _no_progress(ranks, first), advice, ranks, lane)


def slow(ranks: list[int], witness: Status, deadline: float, *, waiting: bool) -> Fault:
    waited = f"Still waiting for {spans.named(ranks)}, after {witness.idle:.0f} s."
    headline = waited if waiting else _no_progress(ranks, witness)
    return Fault("stuck", f"{headline} The run ends after {deadline:.0f} s without progress.", "", ranks)


def transport(ranks: list[int]) -> Fault:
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


def _no_progress(ranks: list[int], status: Status) -> str:
    where = f" in {status.watches[-1]}" if status.watches else ""
    return f"{_subject(ranks)} made no progress for {status.idle:.0f} s{where}."


def _subject(ranks: list[int]) -> str:
    return spans.named(ranks).capitalize()
