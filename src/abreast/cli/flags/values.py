"""A flag's words, read by the type of its field."""

import enum
import json
import math
import types
import typing
from typing import Any

from abreast.cli.flags.words import Given
from abreast.errors import InputError

_SWITCHES = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_NEEDS = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object", str: "text"}


def read(given: Given, hint: Any) -> Any:
    kinds = _kinds(hint)
    if not given.values:
        if bool in kinds:
            return True
        raise InputError(f"{given.origin} needs a value: {describe(hint)}.")
    if len(given.values) > 1 and list not in kinds:
        raise InputError(f"{given.origin} takes one value, but {given.values[1]!r} follows {given.values[0]!r}.")
    value = given.values if len(given.values) > 1 else given.values[0]
    try:
        return _convert(value, hint)
    except (ValueError, RecursionError):
        raise InputError(f"{given.origin} needs {describe(hint)}, not {_brief(value)}.") from None


def is_switch(hint: Any) -> bool:
    return bool in _kinds(hint)


def describe(hint: Any) -> str:
    kinds = _kinds(hint)
    needs = [need for kind, need in _NEEDS.items() if kind in kinds]
    return " or ".join(needs or [f"a list, each {describe(kinds.get(list, str))}"])


def _brief(value: Any) -> str:
    """YAML's aliases can make a small file into a value that is too large to print."""
    return f"{value!r:.60}" if isinstance(value, str | None) else f"this {type(value).__name__}"


def _kinds(hint: Any) -> dict[Any, Any]:
    """The types that a field takes. For a list, also the type of its items."""
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return {kind: item for part in typing.get_args(hint) for kind, item in _kinds(part).items()}
    kind = typing.get_origin(hint) or hint
    if kind in (list, tuple):
        return {list: next(iter(typing.get_args(hint)), str)}
    is_enum = isinstance(kind, type) and issubclass(kind, enum.Enum)
    return {kind if kind in (*_NEEDS, types.NoneType) and not is_enum else str: None}


def _convert(value: Any, hint: Any) -> Any:
    kinds = _kinds(hint)
    if isinstance(value, str | int | float):
        return _word(str(value), kinds)
    if isinstance(value, list) and list in kinds:
        return [_convert(item, kinds[list]) for item in value]
    if type(value) not in kinds:
        raise ValueError(value)
    return value


def _word(word: str, kinds: dict[Any, Any]) -> Any:
    # Where text is taken, "none" is a choice like any other, as in `--report_to none`.
    if types.NoneType in kinds and (word in ("None", "null") or (word == "none" and str not in kinds)):
        return None
    if word.lstrip()[:1] == "{" and dict in kinds:
        return json.loads(word)
    if word.lstrip()[:1] == "[" and list in kinds:
        return [_convert(item, kinds[list]) for item in json.loads(word)]
    if bool in kinds and word.lower() in (("true", "false") if str in kinds else _SWITCHES):
        return _SWITCHES[word.lower()]
    if (number := _number(word, kinds)) is not None:
        return number
    if str in kinds:
        return word
    if list in kinds:
        return [_convert(word, kinds[list])]
    raise ValueError(word)


def _number(word: str, kinds: dict[Any, Any]) -> int | float | None:
    try:
        number = float(word)
    except ValueError:
        return None
    if int in kinds and number.is_integer():
        return int(word) if word.isdecimal() else int(number)
    return number if float in kinds and not math.isnan(number) else None
