"""Bytes from every rank to every rank, moving at most about twice their total.

torch's `all_gather_object` always takes two collectives, and pads every rank's bytes to the longest.
"""

import gc
import pickle
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from abreast.ranks import world

HEAD = 128  # bytes that every rank sends first: its parcel's length, and its start. Most parcels end within them.
_LENGTH = 8
_ROOM = HEAD - _LENGTH


def gather(parcel: bytes) -> list[bytes]:
    heads = _gather_even(len(parcel).to_bytes(_LENGTH, "little") + parcel[:_ROOM], HEAD)
    lengths = [int.from_bytes(head[:_LENGTH], "little") for head in heads]
    starts = [bytes(head[_LENGTH : _LENGTH + length]) for head, length in zip(heads, lengths, strict=True)]
    sizes = [max(0, length - _ROOM) for length in lengths]
    if not any(sizes):
        return starts
    even = max(sizes) * len(sizes) <= 2 * sum(sizes)  # padding then costs less than a sum, which moves each byte twice
    rests = _gather_even(parcel[_ROOM:], max(sizes)) if even else _gather_uneven(parcel[_ROOM:], sizes)
    return [start + rest[:size] for start, rest, size in zip(starts, rests, sizes, strict=True)]


def opened(parcels: list[bytes]) -> list[Any]:
    """The collector would walk the whole heap again and again while thousands of objects are made."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return [pickle.loads(parcel) for parcel in parcels]
    finally:
        if collecting:
            gc.enable()


def _gather_even(own: bytes, width: int) -> list[memoryview]:
    everyone = torch.empty(world.size() * width, dtype=torch.uint8, device=world.wire())
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
    all_gather(everyone, _placed(own, 0, width))
    return _split(everyone, [width] * world.size())


def _gather_uneven(own: bytes, sizes: list[int]) -> list[memoryview]:
    """Each rank fills its own stretch of zeros, so the sum holds them all."""
    everyone = _placed(own, sum(sizes[: world.rank()]), sum(sizes))
    dist.all_reduce(everyone)
    return _split(everyone, sizes)


def _placed(content: bytes, start: int, total: int) -> torch.Tensor:
    flat = np.zeros(total, np.uint8)
    flat[start : start + len(content)] = np.frombuffer(content, np.uint8)
    return torch.from_numpy(flat).to(world.wire())


def _split(flat: torch.Tensor, sizes: list[int]) -> list[memoryview]:
    whole, ends = flat.cpu().numpy().data, np.cumsum(sizes).tolist()
    return [whole[end - size : end] for end, size in zip(ends, sizes, strict=True)]
