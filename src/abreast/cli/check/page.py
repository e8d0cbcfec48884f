"""The findings, for a terminal. Users' text goes in as `Text`, so it is never read as markup."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.text import Text

from abreast.log import count, inert

Lines = Iterator[str | Text]
_LONGEST = 400  # characters of one text
_BAR = 30
_RANKS = 8


def show(found: dict[str, Any]) -> None:
    console = Console(soft_wrap=True, highlight=False)
    sections = {
        "Rows": _rows,
        "Lengths": _lengths,
        "Truncation": _truncation,
        "Plan": _plan,
        "Memory": _memory,
        "Rewards": _samples,
        "Skipped": lambda found: iter(found["skipped"]),
        "Warnings": lambda found: iter(found["warnings"]),
    }
    for title, section in sections.items():
        if lines := list(section(found)):
            console.print(Text("\n" * (title != "Rows") + title, "bold"))
            for line in lines:
                text = Text(inert(line)) if isinstance(line, str) else line
                text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
                console.print(Text("  ") + text)


def _rows(found: dict[str, Any]) -> Lines:
    data, spans = found["data"], [span for row in found["rows"] for one in row["sequences"] for span in one["spans"]]
    held_out = f", and {data['eval_rows']:,} to evaluate on" if data["eval_rows"] else ""
    marks = "The score is read at «this»." if found["method"] == "reward" else "Trained tokens are in «these marks»."
    total = "A stream" if data["rows"] is None else count(data["rows"], "row")
    yield f"{total}{held_out}. {marks * any(span['trained'] for span in spans)}".strip()
    for row in found["rows"]:
        cut = f", {row['lost_tokens']:,} cut from the row" * bool(row["lost_tokens"])
        for one in row["sequences"]:
            name, loss = one["name"] and f", {one['name']}", ", left out" if row["left_out"] else cut
            yield Text(inert(f"{row['place']}{name}: {count(one['tokens'], 'token')}{loss}"), "dim")
            yield Text("  ") + Text().join(map(_span, one["spans"]))


def _span(span: dict[str, Any]) -> Text:
    return Text(f"«{_brief(span['text'])}»", "green") if span["trained"] else Text(_brief(span["text"]))


def _brief(text: str) -> str:
    half, hidden = _LONGEST // 2, len(text) - _LONGEST
    return inert(text if hidden < half else f"{text[:half]} [{hidden:,} more characters] {text[-half:]}")


def _lengths(found: dict[str, Any]) -> Lines:
    lengths, data = found["lengths"], found["data"]
    sample = f", in a sample of {count(data['measured'], 'row')}" * (
        data["measured"] + len(found["skipped"]) != data["rows"]
    )
    yield (
        f"From {lengths['min']:,} to {lengths['max']:,} tokens{sample}. Half have at most {lengths['median']:,}, "
        f"90% at most {lengths['p90']:,}, and 99% at most {lengths['p99']:,}."
    )
    most, digits = max(part["rows"] for part in lengths["histogram"]), len(f"{lengths['histogram'][-1]['to']:,}")
    for part in lengths["histogram"]:
        bar = "#" * -(-_BAR * part["rows"] // most)
        yield f"{part['from']:>{digits},} to {part['to']:>{digits},}  {bar:<{_BAR}}  {part['rows']:,}"


def _truncation(found: dict[str, Any]) -> Lines:
    loss = found["truncation"]
    if not loss["first"]:
        yield "Nothing is cut" + (f" at {loss['max_length']:,} tokens." if loss["max_length"] else ".")
        return
    yield (
        f"At {loss['max_length']:,} tokens, of {count(found['data']['measured'], 'row')}: {loss['shortened_rows']:,} "
        f"shortened, and {loss['left_out_rows']:,} left out. The first is {loss['first']}."
    )
    yield (
        f"That loses {loss['lost_tokens']:,} of {count(loss['tokens'], 'token')}, and {loss['lost_trained_tokens']:,} "
        f"of the {loss['trained_tokens']:,} that are trained. --max_length {found['lengths']['max']} would keep all."
    )


def _plan(found: dict[str, Any]) -> Lines:
    plan, sampled = found["plan"], found["memory"]["parts"]["sampler"] > 0
    steps = "Steps to the stream's end" if plan["steps"] is None else count(plan["steps"], "step")
    epoch = f", {plan['steps_per_epoch']:,} to an epoch" if plan["steps_per_epoch"] else ""
    batch = count(plan["global_batch_size"], "completion" if sampled else "row")
    yield f"{steps} of {batch}{epoch}, on {count(plan['processes'], 'process', 'processes')}."
    if not plan["pinned"]:
        yield f"The batch grows with the processes. To pin it, add --global_batch_size {plan['global_batch_size']}."
    tokens = "at most " * sampled + count(plan["tokens"], "token")
    yield f"The first update has {tokens}, {plan['trained_tokens']:,} trained:"
    for rank, share in enumerate(plan["ranks"][:_RANKS]):
        batches = count(share["micro_batches"], "micro-batch", "micro-batches")
        yield f"  rank {rank}: {count(share['rows'], 'row')} in {batches}, at most {count(share['tokens'], 'token')}"
    if len(plan["ranks"]) > _RANKS:
        yield f"  and {count(len(plan['ranks']) - _RANKS, 'more rank')}"


def _memory(found: dict[str, Any]) -> Lines:
    memory = found["memory"]
    yield (
        f"About {_size(memory['peak'])} for each process, besides Python and torch. "
        f"{memory['trained_parameters']:,} of {count(memory['parameters'], 'parameter')} are trained."
    )
    yield ", ".join(f"{name.replace('_', ' ')} {_size(size)}" for name, size in memory["parts"].items() if size)
    if memory["sharded"]:
        yield "That is before sharding, which divides weights, gradients or optimizer between the processes."


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(1, size / 2**20):.0f} MiB"


def _samples(found: dict[str, Any]) -> Lines:
    for sample in found["samples"] or ():
        yield Text(inert(f"{sample['place']}: "), "dim") + Text(_brief(sample["prompt"]))
        for line, times in Counter(map(_scored, sample["completions"])).items():
            yield line + f"  ({times} times)" * (times > 1)


def _scored(completion: dict[str, Any]) -> str:
    parts = ", ".join(f"{name} {_reward(value)}" for name, value in completion["rewards"].items())
    notes = " [cut off]" * completion["truncated"] + f"  ({parts})" * (len(completion["rewards"]) > 1)
    return f"{_reward(completion['reward']):>7}  {_brief(completion['text'])}{notes}"


def _reward(value: float | None) -> str:
    return "none" if value is None else f"{value:.3g}"
