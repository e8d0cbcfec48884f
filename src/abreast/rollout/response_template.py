"""A `response_template` for transformers' parser, made from how the chat template writes a turn.

abreast's trainers need none: `ToolParser` reads the same formats by itself.
"""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from abreast.data.chat.marking import ProcessingClass, load_template, supports_tool_calling, tokenizer_of
from abreast.data.chat.skeleton import END_THINK, THINK
from abreast.data.chat.template import Template
from abreast.data.fields import REASONING_KEYS, Message
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.rollout import tool_parser
from abreast.rollout.tool_parser import ToolParser, ToolSchema

P = TypeVar("P", bound=ProcessingClass)
Spec = dict[str, object]

_QUESTION: Message = {"role": "user", "content": "zq_question"}
_ANSWER: Message = {"role": "assistant", "content": "zq_answer"}
_FUNCTION = {"name": "zq_name", "arguments": {"zq_count": 3, "zq_words": "zq_one zq_two"}}
_CALLER: Message = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": _FUNCTION}]}
_TWO_CALLS: Message = _ANSWER | {"tool_calls": 2 * _CALLER["tool_calls"]}


def add_response_schema(processing_class: P) -> P:
    """Set the tokenizer's `response_template`, so that its `parse_response` reads reasoning and tool calls.

    It is first tried on an answer and on calls, as the chat template writes them. One that misreads is refused.
    """
    template, tokenizer = load_template(processing_class), copy.copy(tokenizer_of(processing_class))
    tokenizer.chat_template, tokenizer.response_template = processing_class.chat_template, None
    stop = "|".join(map(re.escape, template.stop_tokens.all))
    prompt = template.render([_QUESTION], {}, add_generation_prompt=True)
    # What the prompt has after the question. A reasoning block that it opens belongs to the turn.
    anchor = prompt.rpartition(_QUESTION["content"])[2].partition(THINK)[0]
    anchor = re.split(stop, anchor, maxsplit=1)[-1].lstrip() or anchor
    if not (anchor and stop):
        raise InputError("The chat template has no tokens around a turn. Set `tokenizer.response_template` yourself.")

    fields: dict[str, Spec] = {"content": {"close_pattern": rf"(?:{stop})\s*"}}
    if END_THINK in str(tokenizer.chat_template):
        key = next((key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", str(tokenizer.chat_template))), None)
        fields[key or REASONING_KEYS[0]] = {"open": THINK, "close": END_THINK}
    turns = [(_ANSWER, *_split_turn(template, anchor, _ANSWER))]
    if supports_tool_calling(tokenizer):
        prompt, call = _split_turn(template, anchor, _CALLER)
        fields["tool_calls"] = _calls_field(_create_parser(tokenizer), re.split(stop, call)[0], stop)
        turns.append((_CALLER, prompt, call))
        with suppress(InputError):  # a template may take only one call in a turn, or no content beside it
            prompt, calls = _split_turn(template, anchor, _TWO_CALLS)
            if calls.count("zq_name") == 2 and _ANSWER["content"] in calls:
                turns.append((_TWO_CALLS, prompt, calls))

    spec = {"defaults": {"role": "assistant"}, "start_anchor": anchor, "fields": fields}
    for expected, prompt, text in turns:
        try:
            parsed = tokenizer.parse_response(text, spec, prefix=prompt)
        except (ValueError, KeyError):
            parsed = {}
        if {"content": "", **parsed} != expected:
            raise InputError(
                f"The chat template writes a turn as {text!r}, for which abreast cannot make a response_template. "
                "Set `tokenizer.response_template` yourself. GRPOTrainer may read its calls without one."
            )
    tokenizer_of(processing_class).response_template = spec
    return processing_class


def parse_response(
    tokenizer: PreTrainedTokenizerBase,
    ids: Sequence[int],
    prefix: Sequence[int] = (),
    tools: Sequence[ToolSchema | Callable[..., object]] | None = None,
) -> Message:
    """The assistant's message in the tokens `ids`, which follow `prefix`. A malformed call is read as plain text."""
    schemas = [tool if isinstance(tool, dict) else get_json_schema(tool) for tool in tools or ()]
    templates = repr((tokenizer.chat_template, getattr(tokenizer, "response_template", None)))
    if parser := _cached_parser(tokenizer, templates):
        return parser.parse_turn(list(prefix), list(ids), schemas)
    return {"content": "", **tokenizer.parse_response(list(ids), prefix=list(prefix))}


@functools.lru_cache(maxsize=1)
def _cached_parser(tokenizer: PreTrainedTokenizerBase, templates: str) -> ToolParser | None:
    """Making one copies the tokenizer. `templates` is in the key because a script may change them."""
    return _create_parser(tokenizer) if supports_tool_calling(tokenizer) else None


def _create_parser(tokenizer: PreTrainedTokenizerBase) -> ToolParser:
    return ToolParser(tokenizer, Encoder(tokenizer).stop_tokens(), {})


def _split_turn(template: Template, anchor: str, message: Message) -> tuple[str, str]:
    """A prompt's end, from `anchor` on, and what a model would write after it to give `message`."""
    turn = template.render([_QUESTION, message], {}).partition(_QUESTION["content"])[2].partition(anchor)[2]
    return anchor + THINK * turn.startswith(END_THINK), turn


def _calls_field(parser: ToolParser, call: str, stop: str) -> Spec:
    """Say in transformers' terms what `parser` has found out. `call` is the probe call, up to the stop token."""
    call_format = parser.call_format
    assert call_format
    marker = re.escape(call_format.marker)
    opening, function = rf"{marker}\s*(?P<name>[\w.-]+)", {"name": "{name}", "arguments": "{content}"}
    tail = call.rpartition("}")[2].strip()  # what closes a call
    field: Spec = {"content": "json", "repeats": True}
    if isinstance(call_format, tool_parser.TagFormat):
        pattern = call_format.argument.pattern.replace(r"(\w+)", r"(?P<key>\w+)").replace("(.*?)", "(?P<value>.*?)")
        pattern = re.sub(r"</?\)$", ")", pattern)  # it looks ahead into the next tag, which the last value lacks
        values = {"name": "json", "args": {"allow_non_json": True}}
        field |= {"content": "xml-inline", "content_args": {"tag_pattern": pattern, "value_parser": values}}
        tail = call[call.rfind("<") :].strip()
    elif isinstance(call_format, tool_parser.NameThenJsonFormat):
        opening += r"[^{]*(?=\{)"
    else:
        is_list, tail = tail.startswith("]"), tail.removeprefix("]").strip()
        keys = {"name": call_format.name_key, "arguments": call_format.arguments_key}
        function = {name: f"{{{key}}}" if is_list else f"{{content.{key}}}" for name, key in keys.items()}
        opening = marker or rf'(?=\{{\s*"{re.escape(call_format.name_key)}")'
        field |= {"repeats": not is_list, "transform_each": is_list}
    closing = rf"{re.escape(tail)}\s*" if tail else f"(?={'|'.join(filter(None, (stop, marker)))})"
    transform = {"type": "function", "function": function}
    return field | {"open_pattern": opening, "close_pattern": closing, "transform": transform}
