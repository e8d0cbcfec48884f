"""Nested state as JSON, with its arrays in a safetensors file beside it. Reading it runs no code."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

from abreast.errors import InputError
from abreast.model import tensor_files


class Encoded(NamedTuple):
    """State as JSON values, which name its `tensors`."""

    values: Any
    tensors: dict[str, torch.Tensor]


def encode(state: Any, name: str) -> Encoded:
    tensors: dict[str, torch.Tensor] = {}
    return Encoded(_encode(state, name, tensors), tensors)


def dump(state: Encoded, stem: Path, fetch: Callable[[str], torch.Tensor]) -> None:
    """`fetch` gives a tensor of the state whole, by its name. Only one is held at a time."""
    stem.with_suffix(".json").write_text(json.dumps(state.values))
    tensor_files.write(stem.with_suffix(".safetensors"), state.tensors, ((name, fetch(name)) for name in state.tensors))


def load(stem: Path) -> Any:
    """Tensors stay mapped from the file, so that a rank reads only its part of them. Copy those that are kept."""
    return _decode(json.loads(stem.with_suffix(".json").read_text()), load_file(stem.with_suffix(".safetensors")))


def _encode(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.ndarray):
        tensors[path] = torch.tensor(value)
        return {"$array": path}
    if isinstance(value, torch.Tensor):
        tensors[path] = value.detach()
        return {"$tensor": path}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}/{number}", tensors) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if not isinstance(value, Mapping):
        raise InputError(
            f"A checkpoint cannot hold the {type(value).__name__} at {path}. "
            "Keep such state in numbers, text, lists, dicts and tensors."
        )
    encoded = {key: _encode(item, f"{path}/{key}", tensors) for key, item in value.items()}
    if all(isinstance(key, str) and not key.startswith("$") for key in encoded):
        return encoded
    return {"$pairs": [[_encode(key, path, tensors), item] for key, item in encoded.items()]}


def _decode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match value:
        case {"$array": path}:
            return tensors[path].numpy().copy()
        case {"$tensor": path}:
            return tensors[path]
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case {"$pairs": pairs}:
            return dict(_decode(pairs, tensors))
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value
