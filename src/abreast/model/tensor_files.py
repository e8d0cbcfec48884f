"""Tensors to disk one at a time. safetensors' own writer needs them all in memory at once."""

import functools
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch


def write(path: Path, shapes: Mapping[str, torch.Tensor], tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """A safetensors file. Of `shapes`, only sizes and types are read. `tensors` gives the values, in any order."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # The widest types first, so that each tensor is aligned when the file is mapped.
    for name, like in sorted(shapes.items(), key=lambda named: -named[1].element_size()):
        starts[name], end = end, end + like.numel() * like.element_size()
        header[name] = {"dtype": _type_name(like.dtype), "shape": list(like.shape), "data_offsets": [starts[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors:
            assert (tensor.shape, tensor.dtype) == (shapes[name].shape, shapes[name].dtype), name
            file.seek(first + starts.pop(name))
            file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    assert not starts, starts


@functools.cache
def _type_name(dtype: torch.dtype) -> str:
    ((_, stored),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype)}))
    return stored["dtype"]


class Spill:
    """Tensors by name, in a file that has none. It goes with the process, even one that is killed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._spans: dict[str, tuple[int, int]] = {}

    def put(self, name: str, tensor: torch.Tensor) -> None:
        start = self._file.seek(0, 2)
        self._spans[name] = start, self._file.write(safetensors.torch.save({name: tensor.contiguous()}))
        self._file.flush()

    def get(self, name: str) -> torch.Tensor:
        start, length = self._spans[name]
        self._file.seek(start)
        return safetensors.torch.load(self._file.read(length))[name]

    def close(self) -> None:
        self._file.close()
