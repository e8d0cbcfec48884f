"""What a model is trained on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from abreast.errors import InputError

_NEVER_CLIPPED = 2**16  # tokens


class Clipped(NamedTuple):
    """How much of a very long text was let go as soon as it was tokenised."""

    tokens: int = 0
    targets: int = 0


@dataclass(frozen=True, eq=False)
class Sample:
    """Tokens, and what is to be predicted: the output at `places[i]` should give `targets[i]`."""

    tokens: np.ndarray
    loss_positions: np.ndarray
    targets: np.ndarray
    clipped: Clipped = Clipped()  # noqa: RUF009
    per_token: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: ArrayLike, trained: ArrayLike, labels: ArrayLike | None = None) -> Self:
        """Learn the tokens (or their `labels`) where `trained` is true. Nothing predicts the first."""
        ids = np.asarray(tokens, np.int32)
        places = np.flatnonzero(np.asarray(trained)[1:]).astype(np.int32)
        return cls(ids, places, (ids if labels is None else np.asarray(labels, np.int32))[places + 1])

    @classmethod
    def bounded(cls, tokens: np.ndarray, trained: np.ndarray, length: int | None, *, keep_end: bool = False) -> Self:
        """As `of`, but without what lies far past the `length` that it will be truncated to."""
        most = max(2 * length, _NEVER_CLIPPED) if length else len(tokens)  # KTO moves an answer to a shorter prompt
        if len(tokens) <= most:
            return cls.of(tokens, trained)
        part = slice(-most, None) if keep_end else slice(most)
        kept = cls.of(tokens[part].copy(), trained[part])
        lost = Clipped(len(tokens) - most, int(np.count_nonzero(trained[1:])) - len(kept.targets))
        return cls(kept.tokens, kept.loss_positions, kept.targets, lost)

    @property
    def full_length(self) -> int:
        return len(self) + self.clipped.tokens

    @property
    def full_targets(self) -> int:
        return len(self.targets) + self.clipped.targets

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        """Every rank is sent every sequence, so leave out what follows from the tokens, and use few bytes for those."""
        if self.per_token:
            return type(self), tuple(vars(self).values())
        places, first = self.loss_positions, int(self.loss_positions[0]) if len(self.loss_positions) else 0
        whole = np.array_equal(places, np.arange(first, first + len(places)))
        plain = np.array_equal(self.targets, self.tokens[first + 1 : first + 1 + len(places)])
        if self.clipped.tokens or not (whole and plain):
            return _from_arrays, (self.clipped, *map(_packed, (self.tokens, places, self.targets)))
        return _from_span, (_packed(self.tokens), first, len(places))

    def with_values(self, **per_token: np.ndarray) -> Self:
        """A copy that also holds these arrays, each with one value for each target."""
        for name, values in per_token.items():
            if len(values) != len(self.targets):
                raise InputError(f"{name} has {len(values)} values for a sample of {len(self.targets)} targets.")
        return replace(self, per_token={**self.per_token, **per_token})

    def cut(self, start: int, stop: int) -> Self:
        """Tokens `start` to `stop`, with the targets that lie among them."""
        kept = (self.loss_positions >= start) & (self.loss_positions < stop - 1)
        return type(self)(self.tokens[start:stop].copy(), self.loss_positions[kept] - start, self.targets[kept])

    def truncated(self, length: int | None, *, keep_end: bool = False) -> Self:
        if length is None or len(self) <= length:
            return self
        return self.cut(len(self) - length, len(self)) if keep_end else self.cut(0, length)


_Packed = tuple[bytes, str]


def _packed(numbers: np.ndarray) -> _Packed:
    small = not len(numbers) or (numbers.min() >= 0 and numbers.max() < 2**16)
    kind = "<u2" if small else "<i4"
    return numbers.astype(kind).tobytes(), kind


def _unpacked(packed: _Packed) -> np.ndarray:
    return np.frombuffer(*packed).astype(np.int32)


def _from_arrays(clipped: Clipped, tokens: _Packed, places: _Packed, targets: _Packed) -> Sample:
    return Sample(_unpacked(tokens), _unpacked(places), _unpacked(targets), clipped)


def _from_span(packed: _Packed, first: int, count: int) -> Sample:
    tokens = _unpacked(packed)
    return Sample(tokens, np.arange(first, first + count, dtype=np.int32), tokens[first + 1 : first + 1 + count])


# Sequences that count as one row of a batch and stay in one micro-batch: an example, or a pack of them.
Row = tuple[Sample, ...]


def count_tokens(rows: Iterable[Row]) -> int:
    return sum(len(sequence) for row in rows for sequence in row)


def count_targets(rows: Iterable[Row]) -> int:
    return sum(len(sequence.targets) for row in rows for sequence in row)


def common_length(first: ArrayLike, *others: ArrayLike) -> int:
    """The length of the longest start that all share."""
    start = np.asarray(first)
    for other in map(np.asarray, others):
        start = start[: len(other)]
        differs = start != other[: len(start)]
        start = start[: differs.argmax()] if differs.any() else start
    return len(start)


def trained_from(start: int, length: int) -> np.ndarray:
    """A mask of `length` tokens that is true from `start` on."""
    mask = np.ones(length, bool)
    mask[:start] = False
    return mask
