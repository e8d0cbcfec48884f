"""A run's state to disk and back, without pickle, so that reading a checkpoint runs no code.

`to_plain` and `from_plain` convert between typed state and plain state: numbers, text, None, arrays and tensors, in
lists, tuples and dicts. `encode`, `write` and `read` store plain state as JSON with a safetensors file beside it.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, NamedTuple, TypeVar, Union, cast, get_args, get_origin, get_type_hints, is_typeddict

import numpy as np
import torch
from safetensors.torch import load_file

from abreast.errors import InputError
from abreast.metrics import Metric, pack, unpack
from abreast.model.saving import WriteTensors, write_safetensors

T = TypeVar("T")

_USE_PLAIN_TYPES = "Keep such state in numbers, text, lists, dicts and tensors."


def to_plain(value: object) -> object:
    """Turn dataclasses and NamedTuples into dicts of their fields, and metrics into lists, at any depth.

    Raises `InputError` for what `from_plain` could not rebuild, so that the first save fails and not a resume.
    """
    return _to_plain(value, None, type(value).__name__)


def from_plain(kind: type[T], plain: object) -> T:
    """Rebuild a `kind` from what `to_plain` made of one, by its type hints.

    Fields that `plain` lacks get their defaults. Tensors are copied, since those from `read` are mapped from a file.
    """
    return cast(T, _from_plain(plain, kind, _parse_hint(kind).cls.__name__))


class _Hint(NamedTuple):
    """A type hint without its `| None`. `cls` is `object` unless the hint names a single class."""

    cls: type
    args: tuple[object, ...] = ()

    def item(self, index: int) -> object:
        """The hint of an item in a list or a tuple, or with `index` 1 of a dict's values."""
        args = [arg for arg in self.args if arg is not Ellipsis]
        return args[min(index, len(args) - 1)] if args else object


def _parse_hint(hint: object) -> _Hint:
    if get_origin(hint) in (Union, UnionType):
        options = [option for option in get_args(hint) if option is not NoneType]
        return _parse_hint(options[0]) if len(options) == 1 else _Hint(object)
    cls = get_origin(hint) or hint
    if not isinstance(cls, type) or cls is Any or is_typeddict(cls):
        return _Hint(object)
    return _Hint(cls, get_args(hint))


def _has_fields(cls: type) -> bool:
    """Whether it is a dataclass or a NamedTuple."""
    return dataclasses.is_dataclass(cls) or (issubclass(cls, tuple) and hasattr(cls, "_fields"))


@functools.cache
def _field_hints(cls: type) -> dict[str, object]:
    try:
        hints = get_type_hints(cls)
    except NameError as error:
        raise InputError(
            f"A checkpoint cannot hold a {cls.__name__}, because its type hints cannot be read: {error}. "
            "Define the types that they name at the top level of a module."
        ) from None
    if dataclasses.is_dataclass(cls):
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return {name: hints.get(name, object) for name in getattr(cls, "_fields", ())}


def _to_plain(value: object, hint: object, path: str) -> object:
    """`hint` is the declared type of `value`. It is None outside any dataclass, where there is none to check."""
    cls: type = type(value)
    declared = _parse_hint(hint)

    def convert_item(item: object, name: object, index: int) -> object:
        return _to_plain(item, None if hint is None else declared.item(index), f"{path}/{name}")

    if isinstance(value, Metric):
        if hint is not None and not issubclass(declared.cls, Metric):
            raise _cannot_hold(value, path, "Declare it as Metric, so that a resume can rebuild it.")
        packed = pack({path: value})
        try:
            unpack(packed)
        except KeyError:
            raise _cannot_hold(value, path, "Use one of abreast's own metrics.") from None
        return packed[path]
    if _has_fields(cls):
        if hint is not None and declared.cls is not cls:
            raise _cannot_hold(value, path, f"Declare it as {cls.__name__}, so that a resume can rebuild it.")
        hints = _field_hints(cls)
        return {name: _to_plain(getattr(value, name), hints[name], f"{path}/{name}") for name in hints}
    if isinstance(value, Mapping):
        if issubclass(declared.cls, dict) and declared.cls is not dict:  # it would come back as a plain one
            raise _cannot_hold(value, path, "Use a dict.")
        return {key: convert_item(item, key, 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [convert_item(item, index, index) for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str | int | float | None | np.generic | np.ndarray | torch.Tensor):
        raise _cannot_hold(value, path, _USE_PLAIN_TYPES)
    return value


def _from_plain(plain: object, hint: object, path: str) -> object:
    declared = _parse_hint(hint)
    if plain is None:
        return None
    if isinstance(plain, list) and issubclass(declared.cls, Metric):
        return unpack({path: [_from_plain(item, object, path) for item in plain]})[path]
    if _has_fields(declared.cls):
        return _from_fields(plain, declared.cls, path)
    if isinstance(plain, Mapping):
        return {key: _from_plain(item, declared.item(1), f"{path}/{key}") for key, item in plain.items()}
    if isinstance(plain, list | tuple):
        items = [_from_plain(item, declared.item(index), f"{path}/{index}") for index, item in enumerate(plain)]
        return items if isinstance(plain, list) else tuple(items)
    return plain.clone() if isinstance(plain, torch.Tensor) else plain


def _from_fields(plain: object, cls: type, path: str) -> object:
    """Rebuild a dataclass or a NamedTuple. Its class may have been edited since the checkpoint was saved."""

    def mismatch(reason: object) -> InputError:
        return InputError(
            f"The checkpoint's {path} does not fit this run's {cls.__name__}: {reason}. Undo the change to that class, "
            "or start a new run by passing the checkpoint as the model."
        )

    if not isinstance(plain, Mapping):
        raise mismatch(f"it is a {type(plain).__name__}")
    hints = _field_hints(cls)
    if unknown := [name for name in plain if name not in hints]:
        raise mismatch(f"it has a field {unknown[0]}")
    values = {name: _from_plain(item, hints[name], f"{path}/{name}") for name, item in plain.items()}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    set_later = {field.name: values.pop(field.name) for field in fields if not field.init and field.name in values}
    try:
        instance = cls(**values)
    except TypeError as error:
        raise mismatch(error) from None
    for name, value in set_later.items():
        object.__setattr__(instance, name, value)  # the dataclass may be frozen
    return instance


def _cannot_hold(value: object, path: str, remedy: str) -> InputError:
    return InputError(f"A checkpoint cannot hold the {type(value).__name__} at {path}. {remedy}")


class EncodedState(NamedTuple):
    """Plain state as JSON `values`, which refer to the `tensors` by name."""

    values: object
    tensors: dict[str, torch.Tensor]


def encode(state: object, name: str) -> EncodedState:
    """`name` starts each tensor's name, and the path in an error."""
    tensors: dict[str, torch.Tensor] = {}
    return EncodedState(_encode(state, name, tensors), tensors)


def write(
    state: EncodedState,
    path: Path,
    fetch: Callable[[str], torch.Tensor],
    write_tensors: WriteTensors = write_safetensors,
) -> None:
    """Write the JSON file `path`, and the tensors beside it. `fetch` gives each tensor unsharded, one at a time."""
    path.write_text(json.dumps(state.values))
    tensors = ((name, fetch(name)) for name in state.tensors)
    write_tensors(path.with_suffix(".safetensors"), state.tensors, tensors)


def read(path: Path) -> Any:
    """The state that `write` stored. Its tensors are mapped from the file, so that a rank reads only its shard."""
    tensors = load_file(path.with_suffix(".safetensors"))

    def decode(value: dict[str, object]) -> object:
        match value:
            case {"$array": str(name)}:
                return tensors[name].numpy().copy()
            case {"$tensor": str(name)}:
                return tensors[name]
            case {"$tuple": list(items)}:
                return tuple(items)
            case {"$pairs": list(pairs)}:
                return dict(pairs)
        return value

    return json.loads(path.read_text(), object_hook=decode)


def _encode(value: object, path: str, tensors: dict[str, torch.Tensor]) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": _add_tensor(torch.from_numpy(value.copy()), path, tensors)}
    if isinstance(value, torch.Tensor):
        return {"$tensor": _add_tensor(value.detach(), path, tensors)}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if not isinstance(value, Mapping):
        raise _cannot_hold(value, path, _USE_PLAIN_TYPES)
    encoded = {key: _encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
    if all(isinstance(key, str) and not key.startswith("$") for key in encoded):
        return encoded
    return {"$pairs": [[_encode(key, path, tensors), item] for key, item in encoded.items()]}


def _add_tensor(tensor: torch.Tensor, path: str, tensors: dict[str, torch.Tensor]) -> str:
    while path in tensors:  # the keys 1 and "1" give the same path
        path += "'"
    tensors[path] = tensor
    return path
