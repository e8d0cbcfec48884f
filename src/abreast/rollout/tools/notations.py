"""The ways in which chat templates write a tool call. Each is learned from how one known call comes out."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from abreast.data.sample import common_length

NAME, ARGUMENTS = "zq_name", {"zq_first": "zq_one", "zq_second": "zq_two"}
Call = tuple[Any, Any]  # a name and its arguments, unless the model has erred


class Notation(Protocol):
    @property
    def opening(self) -> str:
        """What marks the start of a call. Where there is nothing, a call is the whole turn."""

    def read(self, text: str, schemas: list[dict[str, Any]]) -> list[Call]:
        """The calls in what follows one opening. Raises `ValueError` if there is none."""


def candidates(written: str) -> Iterator[Notation]:
    """Notations that may be the template's, given how it has `written` a call of `NAME` with `ARGUMENTS`."""
    before, _, after = written.partition(NAME)
    for start in (found.start() for found in re.finditer(r"\{", before)):
        with suppress(ValueError, StopIteration):
            members = _json_at_start(written[start:]).items()
            name, arguments = (next(key for key, value in members if value == known) for known in (NAME, ARGUMENTS))
            yield _Object(before[:start].rstrip().removesuffix("[").strip(), name, arguments)
    if before.strip():
        yield _NameThenObject(before.strip())
    parts = re.split("|".join(word for pair in ARGUMENTS.items() for word in pair), after)
    if before.strip() and len(parts) == 5:
        to_first, equals, to_second, _, closing = parts
        key_opening = _common(to_first[::-1], to_second[::-1])[::-1]
        value_closing = _common(to_second, closing)
        pair = rf"{re.escape(key_opening)}(\w+){re.escape(equals)}(.*?)(?={re.escape(value_closing)})"
        yield _Tags(before.strip(), re.compile(pair, re.DOTALL))


class _Object(NamedTuple):
    """`<call>{"name": "add", "arguments": {"a": 1}}`, or a list of such objects."""

    opening: str
    name: str
    arguments: str

    def read(self, text: str, schemas: list[dict[str, Any]]) -> list[Call]:
        found = _json_at_start(text)
        calls = found if isinstance(found, list) else [found]
        if not calls or not all(isinstance(call, dict) for call in calls):
            raise ValueError(text)
        return [(call.get(self.name), call.get(self.arguments, {})) for call in calls]


class _NameThenObject(NamedTuple):
    """`[CALL]add[ARGS]{"a": 1}`."""

    opening: str

    def read(self, text: str, schemas: list[dict[str, Any]]) -> list[Call]:
        return [(_name(text), _json_at_start(text[text.index("{") :]))]


class _Tags(NamedTuple):
    """`<call=add><key=a>1</key></call>`. Only a tool's schema says whether such a value is text."""

    opening: str
    pair: re.Pattern[str]

    def read(self, text: str, schemas: list[dict[str, Any]]) -> list[Call]:
        name = _name(text)
        tool: Any = next((schema["function"] for schema in schemas if schema["function"]["name"] == name), {})
        kinds = tool.get("parameters", {}).get("properties", {})
        return [(name, {key: _typed(value, kinds.get(key, {})) for key, value in self.pair.findall(text)})]


def _common(first: str, second: str) -> str:
    return first[: common_length(list(first), list(second))]


def _json_at_start(text: str) -> Any:
    return json.JSONDecoder(strict=False).raw_decode(text.lstrip())[0]


def _name(text: str) -> str | None:
    found = re.match(r"\s*([\w.-]+)", text)
    return found[1] if found else None


def _typed(value: str, schema: dict[str, Any]) -> Any:
    if schema.get("type") != "string":
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError):
                return json.loads(json.dumps(read(value.strip())))
    return value
