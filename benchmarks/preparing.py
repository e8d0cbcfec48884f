"""The CPU time to prepare conversations, and the share of it that checking them takes.

    python benchmarks/preparing.py ROWS.jsonl [--tokenizer NAME] [--template FILE.jinja]

The file has a `question` and an `answer` in each row, as GSM8K does. The digest is of all tokens and targets, so that
two versions can be compared.
"""

import argparse
import json
import random
import re
import time
from pathlib import Path

import transformers

from abreast.data.chat import ChatRenderer
from abreast.data.preferences import DPOPreprocessor
from abreast.data.prompts import PromptPreprocessor
from abreast.data.sft import SFTPreprocessor
from abreast.data.tokenizer import Encoder
from abreast.loader import create_loader, digest_tokens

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
    for expression, value in re.findall(r"<<(.*?)=(.*?)>>", row["answer"]):
        call = {"type": "function", "function": {"name": "add_up", "arguments": {"sum": expression}}}
        messages += [turn("assistant", "", tool_calls=[call]), turn("tool", value, name="add_up")]
    return [*messages, turn("assistant", row["answer"])]


def workloads(rows, encoder, vocab_size, calls):
    rng = random.Random(0)
    chats = [
        {"messages": [message for row in rng.sample(rows, rng.randint(1, 4)) for message in exchange(row)]}
        for _ in rows
    ]
    pairs = [{"prompt": exchange(row)[:1], "completion": exchange(row)[1:]} for row in rows]
    preferences = [{**row, "chosen": row["completion"], "rejected": rng.choice(pairs)["completion"]} for row in pairs]
    all_tokens = SFTPreprocessor(encoder, vocab_size, 1024)
    assistant_only = SFTPreprocessor(encoder, vocab_size, 1024, assistant_only=True)
    yield "SFT, prompt and completion", all_tokens, pairs
    yield "SFT, 1 to 4 exchanges", all_tokens, chats
    yield "SFT, the same, assistant only", assistant_only, chats
    if calls:
        tools = [{"messages": with_tools(row), "tools": TOOLS} for row in rows]
        yield "SFT, tool calls", all_tokens, tools
        yield "SFT, the same, assistant only", assistant_only, tools
        runs = [[message for row in rng.sample(tools, 4) for message in row["messages"]] for _ in rows[::4]]
        yield "SFT, 4 of those in a row", all_tokens, [{"messages": messages, "tools": TOOLS} for messages in runs]
    yield "DPO", DPOPreprocessor(encoder, vocab_size, 1024), preferences
    yield "Prompts", PromptPreprocessor(encoder, vocab_size, None, {}), pairs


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
    check = Meter(ChatRenderer, "_check")
    print(f"{len(rows):,} rows{'':<22}  CPU seconds   check  digest")
    for name, preprocessor, data in workloads(rows, Encoder(tokenizer), len(tokenizer), bool(args.template)):
        started, before = time.process_time(), check.seconds
        items = create_loader("rows", data, preprocessor, skip_bad_rows=False).items
        seconds = time.process_time() - started
        share = (check.seconds - before) / seconds
        print(f"{name:<32}{seconds:>13.2f}{share:>8.1%}  {digest_tokens(items)}")


if __name__ == "__main__":
    main()
