"""Parsing a model's tool calls, and encoding their results, both as its chat template writes them.

A template's call format is inferred from how it renders one probe call, and is then checked on a second.
"""

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from abreast.data.fields import Message, Messages, shared_length
from abreast.data.images import token_ids
from abreast.data.sample import common_length
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError

# A tool's JSON schema, as chat templates take it.
ToolSchema = dict[str, Any]
# A tool's name and its arguments as the model wrote them, which may be of any type.
_Call = tuple[object, object]

# Words that no template contains.
_PROBE_NAME = "zq_name"
_PROBE_ARGUMENTS = {"zq_first": "zq_one", "zq_second": "zq_two"}
_PROBE_RESULT = "zq_result"
_CALL_ID = "000000000"  # some templates insist on an id of nine characters

_CHECK_ARGUMENTS = {"count": 3, "digits": "007", "items": [1, 2], "words": 'a "b"\n c'}
_CHECK_TYPES = {"count": "integer", "digits": "string", "items": "array", "words": "string"}
_CHECK_PROPERTIES = {name: {"type": json_type} for name, json_type in _CHECK_TYPES.items()}
_CHECK_SCHEMA = {"function": {"name": _PROBE_NAME, "parameters": {"properties": _CHECK_PROPERTIES}}}


class ToolParser:
    """Parses with the tokenizer's `response_template` if it has one, and else with the inferred call format."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, stop_tokens: Collection[int], template_options: dict[str, object]
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = Encoder(tokenizer)
        self._stop_tokens = stop_tokens
        self._template_options = template_options
        try:
            probe = self.encode_results([{"role": "tool", "name": _PROBE_NAME, "content": _PROBE_RESULT}])
        except InputError as error:
            raise InputError(f"tools cannot be used with this model: {error}") from None
        if _PROBE_RESULT not in self._decode(probe):
            raise InputError("tools cannot be used with this model: its chat template drops the results of tools.")
        self.call_format = None if getattr(tokenizer, "response_template", None) else self._infer_format()
        self._has_reasoning_field = "reasoning_content" in str(tokenizer.chat_template)
        special = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special_tokens = re.compile("|".join(special))

    def parse_turn(self, prefix: list[int], turn: list[int], schemas: list[ToolSchema]) -> Message:
        """The assistant's message in `turn`, which follows `prefix`. A turn with a malformed call is plain text."""
        try:
            if self.call_format:
                text = self._decode(turn[: self._find_stop(turn, len(turn) - 1)])
                return self._parse_text(self.call_format, text, schemas)
            parsed = self._tokenizer.parse_response(turn, prefix=token_ids(prefix).tolist(), tools=list(schemas))
            functions = [call.get("function", call) for call in parsed.pop("tool_calls", None) or []]
            calls = [(function.get("name"), function.get("arguments") or {}) for function in functions]
            content = self._strip_special(parsed.get("content") or "")
            return {**parsed, "role": "assistant", "content": content, **_tool_calls_field(calls)}
        except (ValueError, TypeError, AttributeError, RecursionError):
            return {"role": "assistant", "content": self._strip_special(self._decode(turn))}

    def encode_results(self, results: Messages, **template_options: object) -> list[int]:
        """The tokens between the end of a turn that called tools and the start of the next, given their messages.

        They are cut from a made-up conversation. The real one is never rendered again, since a template may render a
        turn differently from how the model wrote it. `template_options` are the row's.
        """
        name = results[0]["name"]
        results = [{**result, "tool_call_id": _CALL_ID} for result in results]
        tokens = self._render([_calling_turn(name, _PROBE_ARGUMENTS), *results], template_options, reply=True)
        other_call = self._render([_calling_turn(name, _CHECK_ARGUMENTS), results[0]], template_options)
        if _PROBE_ARGUMENTS["zq_first"] not in self._decode(tokens):
            raise InputError("its chat template writes no tool calls. Set `tokenizer.chat_template` to one that does.")
        stop = self._find_stop(tokens, common_length(tokens, other_call))
        if stop == len(tokens):
            raise InputError("no token that stops generation follows a call. List the template's in eos_token_id.")
        return tokens[stop + 1 :]

    def _parse_text(self, call_format: "_CallFormat", text: str, schemas: list[ToolSchema]) -> Message:
        reasoning, think_end, content = text.rpartition("</think>")
        calls = _parse_calls(call_format, content if call_format.marker else self._strip_special(content), schemas)
        if calls:
            content = content.partition(call_format.marker)[0].rstrip() if call_format.marker else ""
        message: Message = {"role": "assistant"}
        if think_end and self._has_reasoning_field:
            message["reasoning_content"] = self._strip_special(reasoning).replace("<think>", "", 1).strip()
            message["content"] = self._strip_special(content).lstrip()
        else:
            message["content"] = self._strip_special(reasoning + think_end + content)
        return message | _tool_calls_field(calls)

    def _infer_format(self) -> "_CallFormat":
        check = self._render_call(_CHECK_ARGUMENTS)
        for call_format in _candidate_formats(self._render_call(_PROBE_ARGUMENTS)):
            with suppress(ValueError):
                if _parse_calls(call_format, check, [_CHECK_SCHEMA]) == [(_PROBE_NAME, _CHECK_ARGUMENTS)]:
                    return call_format
        raise InputError(
            f"tools cannot be used with this model as it is: its chat template writes a call as {check!r}, which "
            "abreast cannot read. Set `tokenizer.response_template`, with which transformers parses a model's turns."
        )

    def _render_call(self, arguments: Mapping[str, object]) -> str:
        """What the model would write to call the probe tool."""
        tokens = self._render([_calling_turn(_PROBE_NAME, arguments)], {})
        start = common_length(tokens, self._render([{"role": "assistant", "content": _PROBE_RESULT}], {}))
        return self._decode(tokens[start : self._find_stop(tokens, start)])

    def _render(self, messages: Messages, options: dict[str, object], *, reply: bool = False) -> list[int]:
        question = {"role": "user", "content": "a"}
        return self._encoder.encode_unchecked([question, *messages], self._template_options | options, reply=reply)

    def _find_stop(self, tokens: list[int], start: int) -> int:
        """The index of the first stop token from `start` on, or `len(tokens)`."""
        return next((index for index in range(start, len(tokens)) if tokens[index] in self._stop_tokens), len(tokens))

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids(tokens).tolist(), clean_up_tokenization_spaces=False))

    def _strip_special(self, text: str) -> str:
        return self._special_tokens.sub("", text)


def _calling_turn(name: str, arguments: Mapping[str, object]) -> Message:
    call = {"type": "function", "id": _CALL_ID, "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _tool_calls_field(calls: list[_Call]) -> Message:
    """A message's `tool_calls` field, or nothing without calls. Raises `ValueError` if one is malformed."""
    tool_calls = []
    for name, arguments in calls:
        if not (isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)):
            raise ValueError(calls)
        tool_calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
    return {"tool_calls": tool_calls} if tool_calls else {}


class _JsonFormat(NamedTuple):
    """`<call>{"name": "add", "arguments": {"a": 1}}`, or a list of such objects."""

    marker: str
    name_key: str
    arguments_key: str

    def parse(self, text: str, schemas: list[ToolSchema]) -> list[_Call]:
        value = _leading_json(text)
        calls = value if isinstance(value, list) else [value]
        if not calls or not all(isinstance(call, dict) for call in calls):
            raise ValueError(text)
        return [(call.get(self.name_key), call.get(self.arguments_key, {})) for call in calls]


class NameThenJsonFormat(NamedTuple):
    """`[CALL]add[ARGS]{"a": 1}`."""

    marker: str

    def parse(self, text: str, schemas: list[ToolSchema]) -> list[_Call]:
        return [(_leading_name(text), _leading_json(text[text.index("{") :]))]


class TagFormat(NamedTuple):
    """`<call=add><key=a>1</key></call>`. Only the tool's schema says whether such a value is a string."""

    marker: str
    argument: re.Pattern[str]

    def parse(self, text: str, schemas: list[ToolSchema]) -> list[_Call]:
        name = _leading_name(text)
        functions = {schema["function"]["name"]: schema["function"] for schema in schemas}
        properties = functions.get(name, {}).get("parameters", {}).get("properties", {})
        arguments = {}
        for key, value in self.argument.findall(text):
            is_string = properties.get(key, {}).get("type") == "string"
            arguments[key] = value if is_string else _parse_literal(value)
        return [(name, arguments)]


# `marker` is the text that starts a call. If it is empty, a call is the whole turn.
# `parse` returns the calls in the text after one marker, and raises `ValueError` if there is none.
_CallFormat = _JsonFormat | NameThenJsonFormat | TagFormat


def _parse_calls(call_format: _CallFormat, text: str, schemas: list[ToolSchema]) -> list[_Call]:
    parts = text.split(call_format.marker)[1:] if call_format.marker else [text]
    return [call for part in parts for call in call_format.parse(part, schemas)]


def _candidate_formats(probe: str) -> Iterator[_CallFormat]:
    """The formats that could have produced `probe`, the template's rendering of the probe call."""
    before_name, _, after_name = probe.partition(_PROBE_NAME)
    for brace in re.finditer(r"\{", before_name):
        with suppress(ValueError, StopIteration):
            members = _leading_json(probe[brace.start() :]).items()
            name_key = next(key for key, value in members if value == _PROBE_NAME)
            arguments_key = next(key for key, value in members if value == _PROBE_ARGUMENTS)
            marker = before_name[: brace.start()].rstrip().removesuffix("[").strip()
            yield _JsonFormat(marker, name_key, arguments_key)

    marker = before_name.strip()
    if not marker:
        return
    yield NameThenJsonFormat(marker)

    separators = re.split("|".join(word for pair in _PROBE_ARGUMENTS.items() for word in pair), after_name)
    if len(separators) == 5:
        before_first_key, after_key, before_second_key, _, after_last_value = separators
        key_start = _common_prefix(before_first_key[::-1], before_second_key[::-1])[::-1]
        value_end = _common_prefix(before_second_key, after_last_value)
        argument = rf"{re.escape(key_start)}(\w+){re.escape(after_key)}(.*?)(?={re.escape(value_end)})"
        yield TagFormat(marker, re.compile(argument, re.DOTALL))


def _common_prefix(first: str, second: str) -> str:
    return first[: shared_length(first, second)]


def _leading_json(text: str) -> Any:
    return json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]


def _leading_name(text: str) -> str | None:
    match = re.match(r"\s*([\w.-]+)", text)
    return match[1] if match else None


def _parse_literal(text: str) -> object:
    """The JSON value that `text` spells in JSON or in Python, or else the text itself."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            return json.loads(json.dumps(parse(text.strip())))
    return text
