"""A tiny model that calls tools by chance: each call is one token, and it may draw only a few tokens."""

import json

from tests import runs, tiny

TEMPLATE = (
    "{% if tools %}<|bos|>{% for tool in tools %}{{ tool.function.name }} {% endfor %}{% endif %}"
    "{% for message in messages %}<|{{ 'assistant' if message.role == 'assistant' else 'user' }}|>{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


def call(name, **arguments):
    return f"<call>{json.dumps({'name': name, 'arguments': arguments})}</call>"


def chats(count):
    return [{**row, "prompt": tiny.turn("user", row["prompt"])} for row in tiny.prompts(count)]


def size(completion_ids, **_):
    return [len(ids) / 10 + sum(ids) % 7 / 7 for ids in completion_ids]


def model(kind="llama"):
    return tiny.model(kind, vocab_size=tiny.VOCABULARY + 8, initializer_range=0.1)


def grpo(calls, data=None, kind="llama", arguments=None, **config):
    """The model chooses among `calls`, one word, and the end of its turn."""
    tokenizer = tiny.tokenizer(chat_template=TEMPLATE)
    tokenizer.add_tokens(calls)
    allowed = {tiny.END, 100, *tokenizer.convert_tokens_to_ids(calls)}
    suppressed = [token for token in range(tiny.VOCABULARY + 8) if token not in allowed]
    arguments = {"processing_class": tokenizer, "reward_funcs": size, **(arguments or {})}
    defaults = {"generation_kwargs": {"suppress_tokens": suppressed}, "max_completion_length": 40, "max_steps": 2}
    return runs.grpo(chats(5) if data is None else data, model(kind), arguments, **{**defaults, **config})
