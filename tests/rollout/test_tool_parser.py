"""Parsing tool calls, in the formats that chat templates use."""

import pytest

from abreast import InputError
from abreast.rollout.tool_parser import ToolParser
from tests import tiny

FORMATS = {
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
PROPERTIES = {"a": {"type": "integer"}, "b": {"type": "string"}}
SCHEMAS = [{"function": {"name": "add", "parameters": {"properties": PROPERTIES}}}]
TOOL_CALLS = [
    {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}} for a, b in ((1, "2"), (3, "{"))
]


def make_tokenizer(call_format):
    """Like some real templates, it renders the last turn differently from the earlier ones."""
    return tiny.tokenizer(
        chat_template="{% for m in messages %}{% set calls = m.tool_calls %}"
        "{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' }}{{ m.content }}"
        "{% if calls %}" + FORMATS[call_format] + "{% endif %}<|end|>{{ '\n' if not loop.last }}"
        "{# reasoning_content #}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def parse(tokenizer, text):
    return ToolParser(tokenizer, {tiny.END}, {}).parse_turn([tiny.ASSISTANT], tokenizer.encode(text), SCHEMAS)


@pytest.mark.parametrize("call_format", [name for name in FORMATS if name != "python"])
def test_a_call_that_the_template_renders_is_parsed_back(call_format):
    message = {"role": "assistant", "content": "so", "tool_calls": TOOL_CALLS}
    message |= {"content": "", "tool_calls": TOOL_CALLS[:1]} if call_format == "bare" else {}
    text = make_tokenizer(call_format).apply_chat_template([message], tokenize=False).removeprefix("<|assistant|>")
    assert parse(make_tokenizer(call_format), text) == message


@pytest.mark.parametrize(
    "text", ["<call>{", "<call>[]", "<call>7</call>", '<call>{"name": 7}', '<call>{"name": "a", "arguments": 1}']
)
def test_a_malformed_call_is_text(text):
    assert parse(make_tokenizer("object"), f"{text}<|end|>") == {"role": "assistant", "content": text}


def test_a_call_inside_reasoning_is_ignored():
    thought = '<call>{"name": "add"}</call>'
    assert parse(make_tokenizer("object"), f"<think>{thought}</think> no<|end|>") == {
        "role": "assistant",
        "reasoning_content": thought,
        "content": "no",
    }


def test_results_start_right_after_the_end_of_the_turn():
    results = [{"role": "tool", "name": "add", "content": content} for content in "34"]
    tokens = ToolParser(make_tokenizer("tags"), {tiny.END}, {}).encode_results(results)
    assert make_tokenizer("tags").decode(tokens) == "\n<|user|>3<|end|>\n<|user|>4<|end|><|assistant|>"


def test_an_unknown_format_needs_a_response_template():
    tokenizer = make_tokenizer("python")
    with pytest.raises(InputError, match=r"writes a call as .*zq_name.*response_template"):
        parse(tokenizer, "")
    call = {
        "open_pattern": r"!(?P<name>\w+)\(\*\*",
        "close": ")",
        "repeats": True,
        "content": "json",
        "transform": {"name": "{name}", "arguments": "{content}"},
    }
    fields = {"tool_calls": call, "content": {"close": "<|end|>"}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    expected = {"role": "assistant", "content": "so", "tool_calls": TOOL_CALLS[:1]}
    assert parse(tokenizer, 'so!add(**{"a": 1, "b": "2"})<|end|>') == expected
