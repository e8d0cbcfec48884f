"""A digest of the tokens that a feed gives, by which a resume knows that rows are read as before."""

import dataclasses
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from abreast import guard

# A row as the user gave it has its own fingerprint, and log-probs round differently from one machine to the next.
_NOT_TOKENS = ("record", "reference")


def digest(items: Iterable[Any]) -> str:
    """Of any method's items: their token ids, which of those are trained, and how they are grouped."""
    found = hashlib.blake2b(digest_size=8)
    for item in items:
        for array in _arrays(item):
            found.update(array.size.to_bytes(8) + array.astype("<i4", copy=False).tobytes())
        found.update(b"\xff")
        guard.advance()
    return found.hexdigest()


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _arrays(part)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            if field.name not in _NOT_TOKENS:
                yield from _arrays(getattr(value, field.name))
