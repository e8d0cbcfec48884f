"""The CPU time to prepare conversations, and the share of it that checking them takes.

    python benchmarks/preparing.py ROWS.jsonl [--tokenizer NAME] [--template FILE.jinja]

The file has a `question` and an `answer` in each row, as GSM8K does. The digest is of all tokens and targets, so that
two versions can be compared: run the other with its `src` on PYTHONPATH.
"""

import argparse
import hashlib
import json
import random
import re
import time
from pathlib import Path

import transformers

from abreast.data import tokenizer as encoding
from abreast.data.examples import Examples
from abreast.data.fitting import Fitted
from abreast.data.preferences import Pairs
from abreast.data.prompts import Prompts
from abreast.loop import feed

PARAMETERS = {"type": "object", "properties": {"sum": {"type": "string", "description": "Such as 2+3."}}}
TOOLS = [
    {"type": "function", "function": {"name": "add_up", "description": "Work out a sum.", "parameters": PARAMETERS}}
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(row):
    return [turn("user", row["question"]), turn("assistant", row["answer"])]


def with_tools(row):
    """Each <<sum=value>> of the answer becomes a call and its result."""
    messages = [turn("user", row["question"])]
    for asked, value in re.findall(r"<<(.*?)=(.*?)>>", row["answer"]):
        call = {"type": "function", "function": {"name": "add_up", "arguments": {"sum": asked}}}
        messages += [turn("assistant", "", tool_calls=[call]), turn("tool", value, name="add_up")]
    return [*messages, turn("assistant", row["answer"])]


def workloads(rows, encoder, size, calls):
    draw = random.Random(0)
    chats = [
        {"messages": [one for row in draw.sample(rows, draw.randint(1, 4)) for one in exchange(row)]} for _ in rows
    ]
    pairs = [{"prompt": exchange(row)[:1], "completion": exchange(row)[1:]} for row in rows]
    judged = [{**row, "chosen": row["completion"], "rejected": draw.choice(pairs)["completion"]} for row in pairs]
    whole, spoken = (Fitted(Examples(encoder, size, assistant_only=only), 1024) for only in (False, True))
    yield "SFT, prompt and completion", whole, pairs
    yield "SFT, 1 to 4 exchanges", whole, chats
    yield "SFT, the same, assistant only", spoken, chats
    if calls:
        tools = [{"messages": with_tools(row), "tools": TOOLS} for row in rows]
        yield "SFT, tool calls", whole, tools
        yield "SFT, the same, assistant only", spoken, tools
        runs = [[one for row in draw.sample(tools, 4) for one in row["messages"]] for _ in rows[::4]]
        yield "SFT, 4 of those in a row", whole, [{"messages": messages, "tools": TOOLS} for messages in runs]
    yield "DPO", Pairs(encoder, size, 1024), judged
    yield "Prompts", Prompts(encoder, size, None, {}), pairs


class Meter:
    """Adds up the time in a method."""

    def __init__(self, owner, name):
        self.seconds, method = 0.0, getattr(owner, name)

        def timed(*arguments):
            started = time.process_time()
            try:
                return method(*arguments)
            finally:
                self.seconds += time.process_time() - started

        setattr(owner, name, timed)


def digest(items):
    found = hashlib.blake2b(digest_size=6)
    for item in items:
        for sequence in (item,) if hasattr(item, "tokens") else getattr(item, "sequences", item):
            found.update(sequence.tokens.tobytes() + getattr(sequence, "places", sequence.tokens).tobytes())
    return found.hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", type=Path, help="a chat template that writes tool calls, which adds such rows")
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.rows.read_text(encoding="utf-8").splitlines()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    if args.template:
        tokenizer.chat_template = args.template.read_text(encoding="utf-8")
    # All that follows the rendering of a row's text: its shape, a new shape's trials, and finding each piece.
    check = Meter(encoding.Writer, "_check") if hasattr(encoding, "Writer") else None
    print(f"{len(rows):,} rows{'':<22}  CPU seconds   check  digest")
    for name, recipe, data in workloads(rows, encoding.Encoder(tokenizer), len(tokenizer), bool(args.template)):
        started, before = time.process_time(), check.seconds if check else 0
        items = feed.prepare("rows", data, recipe).items
        seconds = time.process_time() - started
        share = f"{(check.seconds - before) / seconds:.1%}" if check else "-"
        print(f"{name:<32}{seconds:>13.2f}{share:>8}  {digest(items)}")


if __name__ == "__main__":
    main()
