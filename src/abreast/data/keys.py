"""Randomness keyed by identity: the same key gives the same numbers on any rank, in any order."""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
Integers = TypeVar("Integers", np.ndarray, Tensor)

_FEISTEL_ROUNDS = 6


def key(*identity: int | str) -> int:
    """Return a 63-bit key for what `identity` names, as in `key(seed, "dropout", step, unit)`."""
    text = "/".join(map(str, identity))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def uniform(keys: Tensor, counters: Tensor) -> Tensor:
    """Return a float64 strictly between 0 and 1 for each pair of key and counter. The two tensors broadcast."""
    return (_shift_right(splitmix64(keys, counters), 12).double() + 0.5) / 2**52


def permutation(positions: range, total: int, seed: int) -> list[int]:
    """Return the entries at `positions` of a random permutation of `range(total)`, without computing the others.

    A Feistel network permutes the next power of four, and is applied again to whatever lands past the end.
    """
    half_bits = max(3, ((total - 1).bit_length() + 1) // 2)
    shift, mask = half_bits, 2**half_bits - 1
    round_keys = [key(seed, index) for index in range(_FEISTEL_ROUNDS)]
    values = np.arange(positions.start, positions.stop, dtype=np.int64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> shift, values[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (splitmix64(round_key, right) & mask)
        values[pending] = (left << shift) | right
        pending = values >= total
    return values.tolist()


def shuffle(items: Sequence[T], seed: int) -> list[T]:
    """Return the items in the order of `permutation`."""
    return [items[index] for index in permutation(range(len(items)), len(items), seed)]


@contextmanager
def fork_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch, for dropout or a user's function. Restore them on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def splitmix64(keys: Integers | int, counters: Integers) -> Integers:
    """Return output number `counter` of the SplitMix64 stream that starts at `key`, for each pair.

    Its bits are those of the unsigned algorithm, since signed 64-bit products wrap alike.
    """
    x = keys + (counters + 1) * (0x9E3779B97F4A7C15 - 2**64)
    x = (x ^ _shift_right(x, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    x = (x ^ _shift_right(x, 27)) * (0x94D049BB133111EB - 2**64)
    return x ^ _shift_right(x, 31)


def _shift_right(x: Integers, bits: int) -> Integers:
    """With zeros coming in, not the sign."""
    return (x >> bits) & (2 ** (64 - bits) - 1)
