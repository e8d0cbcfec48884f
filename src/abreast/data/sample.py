"""`Sample`, the token sequence that every method trains on, and `Row`, the samples that a batch counts as one."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from abreast.data.images import cut_after, cut_before
from abreast.errors import InputError

_MIN_CLIP_LENGTH = 2**16  # tokens


class Clipped(NamedTuple):
    """How many tokens and targets of a very long text were discarded right after tokenisation."""

    tokens: int = 0
    targets: int = 0


@dataclass(frozen=True, eq=False)
class Sample:
    """One unpadded token sequence, and the predictions in it that count towards the loss.

    The model's output at `loss_positions[i]` is scored against `targets[i]`. So a forward pass gives one log-prob for
    each target, and none for the other tokens. Build a sample with `Sample.of`:

        >>> sample = Sample.of([11, 12, 13, 14], [False, False, True, True])
        >>> sample.loss_positions.tolist(), sample.targets.tolist()
        ([1, 2], [13, 14])

    Attributes:
        tokens: [length] int32. The input ids, of prompt and completion together. An image's are negative: see
            `data.images`.
        loss_positions: [targets] int32, ascending. The positions in `tokens` whose outputs are scored.
        targets: [targets] int32. The id to predict at each of those positions, which is usually the next token.
        clipped: What `of_long_text` discarded. It serves only to report a row's true length.
        per_token: Named arrays of shape [targets], such as advantages or reference log-probs. See `with_values`.
    """

    tokens: np.ndarray
    loss_positions: np.ndarray
    targets: np.ndarray
    clipped: Clipped = Clipped()  # noqa: RUF009
    per_token: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, tokens: ArrayLike, trained: ArrayLike, labels: ArrayLike | None = None) -> Self:
        """Build a sample from token ids and a loss mask. The arguments line up with each other: do not shift them.

        Args:
            tokens: [length] The input ids.
            trained: [length] True for each token that the model should learn to predict. The first entry has no
                effect, since no output comes before the first token. Nor have those of an image's tokens.
            labels: [length] The ids to predict in place of `tokens`, where they differ.
        """
        tokens = np.asarray(tokens, np.int32)
        labels = tokens if labels is None else np.asarray(labels, np.int32)
        loss_positions = np.flatnonzero(np.logical_and(np.asarray(trained)[1:], tokens[1:] >= 0)).astype(np.int32)
        return cls(tokens, loss_positions, labels[loss_positions + 1])

    @classmethod
    def of_long_text(
        cls, tokens: np.ndarray, trained: np.ndarray, max_length: int | None, *, keep_end: bool = False
    ) -> Self:
        """As `of`, but to save memory, discard what lies far past the `max_length` that it will be truncated to."""
        # Twice the length, because KTO moves a completion to another, shorter prompt.
        limit = max(2 * max_length, _MIN_CLIP_LENGTH) if max_length else len(tokens)
        if len(tokens) <= limit:
            return cls.of(tokens, trained)
        window = slice(cut_after(tokens, len(tokens) - limit), None) if keep_end else slice(cut_before(tokens, limit))
        sample = cls.of(tokens[window].copy(), trained[window])
        all_targets = int(np.count_nonzero(np.logical_and(trained[1:], tokens[1:] >= 0)))
        return replace(sample, clipped=Clipped(len(tokens) - len(sample), all_targets - len(sample.targets)))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def full_length(self) -> int:
        """The number of tokens, with those that were clipped."""
        return len(self) + self.clipped.tokens

    @property
    def full_targets(self) -> int:
        """The number of targets, with those that were clipped."""
        return len(self.targets) + self.clipped.targets

    def digest(self) -> bytes:
        """Equal for samples with the same tokens and targets."""
        arrays = ([len(self)], self.tokens, self.loss_positions, self.targets)
        return hashlib.blake2b(np.concatenate(arrays).astype("<i4").tobytes(), digest_size=16).digest()

    def with_values(self, **per_token: np.ndarray) -> Self:
        """Return a copy with these arrays added to `per_token`, as in `sample.with_values(advantages=advantages)`.

        Each array has shape [targets], or else this raises `InputError`. It replaces an earlier array of its name.
        """
        for name, values in per_token.items():
            if len(values) != len(self.targets):
                raise InputError(f"{name} has {len(values)} values for a sample of {len(self.targets)} targets.")
        return replace(self, per_token={**self.per_token, **per_token})

    def crop(self, start: int, stop: int) -> Self:
        """Return `tokens[start:stop]` as a sample, with the targets among them and their `per_token` values.

        An image that lies only partly inside is left out.
        """
        start, stop = cut_after(self.tokens, start), cut_before(self.tokens, stop)
        inside = (self.loss_positions >= start) & (self.loss_positions < stop - 1)
        return type(self)(
            self.tokens[start:stop].copy(),
            self.loss_positions[inside] - start,
            self.targets[inside],
            per_token={name: values[inside] for name, values in self.per_token.items()},
        )

    def truncate(self, max_length: int | None, *, keep_end: bool = False) -> Self:
        """Return the first `max_length` tokens as a sample, or with `keep_end` the last."""
        if max_length is None or len(self) <= max_length:
            return self
        start = len(self) - max_length if keep_end else 0
        return self.crop(start, start + max_length)

    def __reduce__(self) -> tuple[Callable[..., "Sample"], tuple[object, ...]]:
        """Pickle compactly, because every rank is sent every sample."""
        if self.per_token:
            return type(self), tuple(vars(self).values())
        count = len(self.loss_positions)
        first = int(self.loss_positions[0]) if count else 0
        is_contiguous = np.array_equal(self.loss_positions, np.arange(first, first + count))
        predicts_next_tokens = np.array_equal(self.targets, self.tokens[first + 1 : first + 1 + count])
        if is_contiguous and predicts_next_tokens and not self.clipped.tokens:
            return _from_span, (_to_bytes(self.tokens), first, count)
        return _from_arrays, (self.clipped, *map(_to_bytes, (self.tokens, self.loss_positions, self.targets)))


# What a batch size counts: one example, both sides of a pair, or a pack. A row is never split between micro-batches.
Row = tuple[Sample, ...]


def count_tokens(rows: Iterable[Row]) -> int:
    return sum(len(sample) for row in rows for sample in row)


def count_targets(rows: Iterable[Row]) -> int:
    return sum(len(sample.targets) for row in rows for sample in row)


def common_length(first: ArrayLike, *others: ArrayLike) -> int:
    """Return the length of the longest common prefix of token sequences. It does not end inside an image."""
    prefix = tokens = np.asarray(first)
    for other in map(np.asarray, others):
        prefix = prefix[: len(other)]
        differs = prefix != other[: len(prefix)]
        if differs.any():
            prefix = prefix[: differs.argmax()]
    return cut_before(tokens, len(prefix))


def suffix_mask(start: int, length: int) -> np.ndarray:
    """Return a mask of shape [length] that is true from `start` on."""
    mask = np.ones(length, bool)
    mask[:start] = False
    return mask


_Buffer = tuple[bytes, str]  # an array's data and dtype


def _to_bytes(array: np.ndarray) -> _Buffer:
    fits_16_bits = not len(array) or (array.min() >= 0 and array.max() < 2**16)
    dtype = "<u2" if fits_16_bits else "<i4"
    return array.astype(dtype).tobytes(), dtype


def _from_bytes(buffer: _Buffer) -> np.ndarray:
    return np.frombuffer(*buffer).astype(np.int32)


def _from_arrays(clipped: Clipped, tokens: _Buffer, loss_positions: _Buffer, targets: _Buffer) -> Sample:
    return Sample(_from_bytes(tokens), _from_bytes(loss_positions), _from_bytes(targets), clipped)


def _from_span(buffer: _Buffer, first: int, count: int) -> Sample:
    tokens = _from_bytes(buffer)
    return Sample(tokens, np.arange(first, first + count, dtype=np.int32), tokens[first + 1 : first + 1 + count])
