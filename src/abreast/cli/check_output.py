"""The output of `abreast check`: the schema of `--json`, and the same result as a page for a terminal.

The JSON is a stored format. Keys may be added, and changing one raises `FORMAT`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, TypedDict

from rich.console import Console
from rich.text import Text

from abreast.log import count, escape_controls

FORMAT = 1

_MAX_TEXT_CHARS = 400
_MAX_SHOWN_RANKS = 8
_BAR_WIDTH = 30


class DataSizes(TypedDict):
    rows: int | None  # None for a stream
    measured: int
    eval_rows: int | None


class Span(TypedDict):
    text: str
    tokens: int
    trained: bool


class ShownSequence(TypedDict):
    name: str  # such as "chosen", or "" in a row of one sequence
    tokens: int
    spans: list[Span]


class ShownImage(TypedDict):
    name: str
    size: list[int]  # width and height
    tokens: int


class ShownRow(TypedDict):
    place: str
    left_out: bool
    lost_tokens: int
    images: list[ShownImage]
    sequences: list[ShownSequence]


HistogramBin = TypedDict("HistogramBin", {"from": int, "to": int, "rows": int})


class Lengths(TypedDict):
    """Tokens in each row's longest sequence, before truncation."""

    min: int
    median: int
    p90: int
    p99: int
    max: int
    histogram: list[HistogramBin]


class Truncation(TypedDict):
    max_length: int | None
    shortened_rows: int
    left_out_rows: int
    first: str | None  # the place of the first row that loses tokens
    tokens: int
    lost_tokens: int
    trained_tokens: int
    lost_trained_tokens: int


class RankAssignment(TypedDict):
    rows: int
    micro_batches: int
    tokens: int


class Plan(TypedDict):
    """`ranks`, `tokens` and `trained_tokens` are those of the first update."""

    processes: int
    global_batch_size: int
    pinned: bool  # whether the batch is the same on any number of processes
    steps: int | None  # None for a stream without a known end
    steps_per_epoch: int | None
    ranks: list[RankAssignment]
    tokens: int
    trained_tokens: int


MemoryPart = Literal[
    "weights", "gradients", "optimizer", "reference", "reward_models", "context", "activations", "sampler"
]


class Suggestion(TypedDict):
    flags: list[str]
    least_peak: int


class Memory(TypedDict):
    """Sizes are bytes in one process, before any sharding.

    A run takes `peak` on a device of `limit`, where it spends spare memory on speed, and can do with `least_peak`.
    """

    parameters: int
    trained_parameters: int
    micro_batch_tokens: int
    sharded: bool
    parts: dict[MemoryPart, int]
    peak: int
    least_peak: int
    limit: int
    fits_with: list[Suggestion]


class SampledCompletion(TypedDict):
    text: str
    truncated: bool
    reward: float | None
    rewards: dict[str, float | None]  # by reward function


class SampledGroup(TypedDict):
    place: str
    prompt: str
    completions: list[SampledCompletion]


class CheckResult(TypedDict):
    format: int
    method: str
    model: str
    data: DataSizes
    rows: list[ShownRow]
    lengths: Lengths
    truncation: Truncation
    plan: Plan
    memory: Memory
    samples: list[SampledGroup] | None
    skipped: list[str]
    warnings: list[str]


def print_result(result: CheckResult) -> None:
    """Every line is printed as `Text`, so that a user's text is never read as markup."""
    console = Console(soft_wrap=True, highlight=False)
    sections: dict[str, Iterable[str | Text]] = {
        "Rows": _format_rows(result),
        "Lengths": _format_lengths(result),
        "Truncation": _format_truncation(result),
        "Plan": _format_plan(result["plan"], generates=result["memory"]["parts"]["sampler"] > 0),
        "Memory": _format_memory(result["memory"]),
        "Rewards": _format_samples(result["samples"] or []),
        "Skipped": result["skipped"],
        "Warnings": result["warnings"],
    }
    for index, (title, section) in enumerate(sections.items()):
        lines = list(section)
        if lines:
            console.print(Text(f"\n{title}" if index else title, "bold"))
        for line in lines:
            text = Text(escape_controls(line)) if isinstance(line, str) else line
            text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
            console.print(Text("  ") + text)


def _format_rows(result: CheckResult) -> Iterator[str | Text]:
    data, rows = result["data"], result["rows"]
    summary = "A stream" if data["rows"] is None else count(data["rows"], "row")
    if data["eval_rows"]:
        summary += f", and {data['eval_rows']:,} to evaluate on"
    if not any(span["trained"] for row in rows for sequence in row["sequences"] for span in sequence["spans"]):
        yield f"{summary}."
    elif result["method"] == "reward":
        yield f"{summary}. The score is read at «this»."
    else:
        yield f"{summary}. Trained tokens are in «these marks»."

    for row in rows:
        cut = f", {row['lost_tokens']:,} cut from the row" if row["lost_tokens"] else ""
        note = ", left out" if row["left_out"] else cut
        for sequence in row["sequences"]:
            label = f"{row['place']}, {sequence['name']}" if sequence["name"] else row["place"]
            yield Text(escape_controls(f"{label}: {count(sequence['tokens'], 'token')}{note}"), "dim")
            yield Text("  ") + Text().join(map(_format_span, sequence["spans"]))
        for image in row["images"]:
            size = "{:,} x {:,}".format(*image["size"])
            yield Text(escape_controls(f"  {image['name']}: {size} pixels, {count(image['tokens'], 'token')}"), "dim")


def _format_span(span: Span) -> Text:
    text = _shorten(span["text"])
    return Text(f"«{text}»", "green") if span["trained"] else Text(text)


def _format_lengths(result: CheckResult) -> Iterator[str]:
    lengths, data = result["lengths"], result["data"]
    measured_all = data["measured"] + len(result["skipped"]) == data["rows"]
    scope = "" if measured_all else f", in a sample of {count(data['measured'], 'row')}"
    yield (
        f"From {lengths['min']:,} to {lengths['max']:,} tokens{scope}. Half have at most {lengths['median']:,}, "
        f"90% at most {lengths['p90']:,}, and 99% at most {lengths['p99']:,}."
    )
    histogram = lengths["histogram"]
    tallest = max(bucket["rows"] for bucket in histogram)
    digits = len(f"{histogram[-1]['to']:,}")
    for bucket in histogram:
        bar = "#" * math.ceil(_BAR_WIDTH * bucket["rows"] / tallest)
        yield f"{bucket['from']:>{digits},} to {bucket['to']:>{digits},}  {bar:<{_BAR_WIDTH}}  {bucket['rows']:,}"


def _format_truncation(result: CheckResult) -> Iterator[str]:
    truncation = result["truncation"]
    max_length = truncation["max_length"]
    if not truncation["first"]:
        yield f"Nothing is cut at {max_length:,} tokens." if max_length else "Nothing is cut."
        return
    yield (
        f"At {max_length:,} tokens, of {count(result['data']['measured'], 'row')}: "
        f"{truncation['shortened_rows']:,} shortened, and {truncation['left_out_rows']:,} left out. "
        f"The first is {truncation['first']}."
    )
    yield (
        f"That loses {truncation['lost_tokens']:,} of {count(truncation['tokens'], 'token')}, "
        f"and {truncation['lost_trained_tokens']:,} of the {truncation['trained_tokens']:,} that are trained. "
        f"--max_length {result['lengths']['max']} would keep all."
    )


def _format_plan(plan: Plan, *, generates: bool) -> Iterator[str]:
    steps = "Steps to the stream's end" if plan["steps"] is None else count(plan["steps"], "step")
    epoch = f", {plan['steps_per_epoch']:,} to an epoch" if plan["steps_per_epoch"] else ""
    batch = count(plan["global_batch_size"], "completion" if generates else "row")
    yield f"{steps} of {batch}{epoch}, on {count(plan['processes'], 'process', 'processes')}."
    if not plan["pinned"]:
        yield f"The batch grows with the processes. To pin it, add --global_batch_size {plan['global_batch_size']}."
    bound = "at most " if generates else ""
    yield f"The first update has {bound}{count(plan['tokens'], 'token')}, {plan['trained_tokens']:,} trained:"
    for rank, sizes in enumerate(plan["ranks"][:_MAX_SHOWN_RANKS]):
        batches = count(sizes["micro_batches"], "micro-batch", "micro-batches")
        yield f"  rank {rank}: {count(sizes['rows'], 'row')} in {batches}, at most {count(sizes['tokens'], 'token')}"
    if len(plan["ranks"]) > _MAX_SHOWN_RANKS:
        yield f"  and {count(len(plan['ranks']) - _MAX_SHOWN_RANKS, 'more rank')}"


def _format_memory(memory: Memory) -> Iterator[str]:
    yield (
        f"About {_format_bytes(memory['peak'])} for each process, besides Python and torch. "
        f"{memory['trained_parameters']:,} of {count(memory['parameters'], 'parameter')} are trained."
    )
    yield ", ".join(f"{name.replace('_', ' ')} {_format_bytes(size)}" for name, size in memory["parts"].items() if size)
    if memory["sharded"]:
        yield "That is before sharding, which divides weights, gradients or optimizer between the processes."
    fits = memory["least_peak"] <= memory["limit"]
    if memory["limit"]:
        least, limit = _format_bytes(memory["least_peak"]), _format_bytes(memory["limit"])
        yield f"It needs at least {least}, and {'fits' if fits else 'does not fit'} in {limit}."
    for suggestion in memory["fits_with"]:
        yield f"It would fit with {' '.join(suggestion['flags'])} ({_format_bytes(suggestion['least_peak'])})."
    if memory["limit"] and not (fits or memory["fits_with"]):
        yield "No setting makes it fit one device. Shard it with --fsdp, or lower --max_length."


def _format_bytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(1, size / 2**20):.0f} MiB"


def _format_samples(groups: list[SampledGroup]) -> Iterator[str | Text]:
    for group in groups:
        yield Text(escape_controls(f"{group['place']}: "), "dim") + Text(_shorten(group["prompt"]))
        for line, repeats in Counter(map(_format_completion, group["completions"])).items():
            yield f"{line}  ({repeats} times)" if repeats > 1 else line


def _format_completion(completion: SampledCompletion) -> str:
    line = f"{_format_reward(completion['reward']):>7}  {_shorten(completion['text'])}"
    if completion["truncated"]:
        line += " [cut off]"
    if len(completion["rewards"]) > 1:
        rewards = ", ".join(f"{name} {_format_reward(value)}" for name, value in completion["rewards"].items())
        line += f"  ({rewards})"
    return line


def _format_reward(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"


def _shorten(text: str) -> str:
    """Drop the middle of a long text, and escape its control characters."""
    half, hidden = _MAX_TEXT_CHARS // 2, len(text) - _MAX_TEXT_CHARS
    return escape_controls(text if hidden < half else f"{text[:half]} [{hidden:,} more characters] {text[-half:]}")
