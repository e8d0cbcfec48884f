"""Tokenising a text of any length in bounded memory.

A fast tokenizer takes about 250 bytes for each character that it is given at once. So a long text is read in
overlapping windows, which are joined where both give the same tokens.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

WINDOW = 2**16  # characters
_OVERLAP = 2**11
# In a run of one character, a window that starts out of step never agrees with the one before. One of these is in step.
_SHIFTS = 64


def token_ids(tokenizer: Any, text: str) -> np.ndarray:
    """The ids of `text`, without the special tokens that the tokenizer would add."""
    if len(text) <= WINDOW or not tokenizer.is_fast:
        return np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int32)
    return _gathered(part[:, 0] for part in _parts(tokenizer, text))


def token_offsets(tokenizer: Any, text: str) -> np.ndarray:
    """[token, 2]: where in `text` each of those tokens starts and stops. It needs a fast tokenizer."""
    return _gathered(part[:, 1:] for part in _parts(tokenizer, text)).reshape(-1, 2)


def _gathered(parts: Iterable[np.ndarray]) -> np.ndarray:
    numbers = bytearray()  # it grows in place, where joining arrays would hold all twice
    for part in parts:
        numbers += part.astype(np.int32).tobytes()
    return np.frombuffer(numbers, np.int32)


def _parts(tokenizer: Any, text: str) -> Iterator[np.ndarray]:
    """The text's tokens, about a window's at a time."""
    start, stop, done = 0, WINDOW, 0  # the window, and the character up to which tokens have been given
    window = _read(tokenizer, text, start, stop)
    while stop < len(text):
        if joined := _following(tokenizer, text, window, stop):
            seam = stop - _OVERLAP // 2
            yield _between(window, done, seam)
            (start, window), stop, done = joined, stop + WINDOW, seam
        else:
            stop += stop - start
            window = _read(tokenizer, text, start, stop)
    yield _between(window, done, len(text) + 1)


def _following(tokenizer: Any, text: str, window: np.ndarray, stop: int) -> tuple[int, np.ndarray] | None:
    """The start and tokens of a next window that agrees with `window` in the middle of their overlap."""
    middle = stop - _OVERLAP * 3 // 4, stop - _OVERLAP // 4
    expected = _between(window, *middle)
    if not len(expected):
        return None
    first = int(_between(window, stop - _OVERLAP, stop)[0, 1])
    for start in range(first, first + _SHIFTS):
        if np.array_equal(_between(_read(tokenizer, text, start, stop), *middle), expected):
            following = _read(tokenizer, text, start, stop + WINDOW)
            return (start, following) if np.array_equal(_between(following, *middle), expected) else None
    return None


def _read(tokenizer: Any, text: str, start: int, stop: int) -> np.ndarray:
    """[token, 3]: each token's id, and where in `text` it starts and stops."""
    found = tokenizer(text[start:stop], add_special_tokens=False, verbose=False, return_offsets_mapping=True)
    offsets = np.array(found["offset_mapping"], np.int64).reshape(-1, 2) + start
    return np.column_stack([np.array(found["input_ids"], np.int64), offsets])


def _between(window: np.ndarray, start: int, stop: int) -> np.ndarray:
    return window[(window[:, 1] >= start) & (window[:, 1] < stop)]
