"""Randomness keyed by identity: the same key gives the same numbers on any rank, in any order."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def key(*identity: int | str) -> int:
    """A 63-bit key for what `identity` names, as in `key(seed, "dropout", step, unit)`."""
    text = "/".join(map(str, identity))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def bits(keys: np.ndarray | int, counters: np.ndarray) -> np.ndarray:
    """Number `counter` of the SplitMix64 stream that starts at `key`, for every pair."""
    x = np.asarray(keys, np.uint64) + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniform(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Numbers strictly between 0 and 1."""
    return ((bits(keys, counters) >> np.uint64(12)) + 0.5) / 2**52


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Key the global generators, for dropout and for users' functions, and put them back afterwards."""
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
