"""Reading tool calls, in the notations that chat templates use."""

import pytest

from abreast import InputError
from abreast.rollout.tools.dialect import Dialect
from tests import tiny

CALLS = {
    "object": "{% for c in calls %}\n<call>\n{{ c.function | tojson }}\n</call>{% endfor %}",
    "list": "[CALLS]{{ calls | map(attribute='function') | list | tojson }}",
    "name, then object": (
        "{% for c in calls %}[CALL]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    ),
    "tags": (
        "{% for c in calls %}<call={{ c.function.name }}>{% for key, value in c.function.arguments.items() %}"
        "<key={{ key }}>{{ value }}</key>{% endfor %}</call>{% endfor %}"
    ),
    "bare": '{"name": "{{ calls[0].function.name }}", "parameters": {{ calls[0].function.arguments | tojson }}}',
    "python": "{% for c in calls %}!{{ c.function.name }}(**{{ c.function.arguments | dictsort }}){% endfor %}",
}
KINDS = {"a": {"type": "integer"}, "b": {"type": "string"}}
SCHEMAS = [{"function": {"name": "add", "parameters": {"properties": KINDS}}}]
ASKED = [
    {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}} for a, b in ((1, "2"), (3, "{"))
]


def tokenizer(notation):
    """Like some real templates, it writes the last turn otherwise than the earlier ones."""
    return tiny.tokenizer(
        chat_template="{% for m in messages %}{% set calls = m.tool_calls %}"
        "{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}"
        "{% if calls %}" + CALLS[notation] + "{% endif %}<|end|>{{ '\n' if not loop.last }}"
        "{# reasoning_content #}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def read(tokenizer, text):
    return Dialect(tokenizer, {tiny.END}, {}).message([tiny.ASSISTANT], tokenizer.encode(text), SCHEMAS)


@pytest.mark.parametrize("notation", [name for name in CALLS if name != "python"])
def test_what_a_template_writes_is_read_back(notation):
    message = {"role": "assistant", "content": "so", "tool_calls": ASKED}
    message |= {"content": "", "tool_calls": ASKED[:1]} if notation == "bare" else {}
    text = tokenizer(notation).apply_chat_template([message], tokenize=False).removeprefix("<|assistant|>")
    assert read(tokenizer(notation), text) == message


@pytest.mark.parametrize(
    "text", ["<call>{", "<call>[]", "<call>7</call>", '<call>{"name": 7}', '<call>{"name": "a", "arguments": 1}']
)
def test_a_malformed_call_is_text(text):
    assert read(tokenizer("object"), f"{text}<|end|>") == {"role": "assistant", "content": text}


def test_a_call_that_is_only_thought_of_is_not_made():
    thought = '<call>{"name": "add"}</call>'
    assert read(tokenizer("object"), f"<think>{thought}</think> no<|end|>") == {
        "role": "assistant",
        "reasoning_content": thought,
        "content": "no",
    }


def test_results_start_right_after_the_end_of_the_turn():
    results = [{"role": "tool", "name": "add", "content": content} for content in "34"]
    tokens = Dialect(tokenizer("tags"), {tiny.END}, {}).results(results)
    assert tokenizer("tags").decode(tokens) == "\n<|user|>3<|end|>\n<|user|>4<|end|><|assistant|>"


def test_another_notation_needs_a_response_template():
    own = tokenizer("python")
    with pytest.raises(InputError, match=r"writes a call as .*zq_name.*response_template"):
        read(own, "")
    call = {
        "open_pattern": r"!(?P<name>\w+)\(\*\*",
        "close": ")",
        "repeats": True,
        "content": "json",
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    fields = {"tool_calls": call, "content": {"close": "<|end|>"}}
    own.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    expected = {"role": "assistant", "content": "so", "tool_calls": ASKED[:1]}
    assert read(own, 'so!add(**{"a": 1, "b": "2"})<|end|>') == expected
