"""Records to JSON and back. Whatever comes from the store is only ever parsed as JSON."""

import json
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

Record = TypeVar("Record")


def encode(record: object, indent: int | None = None) -> str:
    return json.dumps(record, indent=indent, default=lambda it: {f.name: getattr(it, f.name) for f in fields(it)})


def decode(kind: type[Record], text: str | bytes) -> Record:
    return _builder(kind)(json.loads(text))  # type: ignore[arg-type]


@cache
def _builder(kind: Any) -> Callable[[Any], Any]:
    """The function that makes a `kind` from parsed JSON. A union must be of the form `X | None`."""
    origin, parts = get_origin(kind), get_args(kind)
    if is_dataclass(kind) and isinstance(kind, type):
        builders = {name: _builder(hint) for name, hint in get_type_hints(kind).items()}
        return lambda data: kind(**{name: builders[name](value) for name, value in data.items()})
    if origin is list:
        return lambda data: list(map(_builder(parts[0]), data))
    if origin is dict:
        return lambda data: {key: _builder(parts[1])(value) for key, value in data.items()}
    if origin in (Union, UnionType):
        return lambda data: None if data is None else _builder(parts[0])(data)
    return lambda data: data
