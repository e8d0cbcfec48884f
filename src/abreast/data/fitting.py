"""Fitting examples to `max_length`, by truncation or packing."""

from dataclasses import dataclass
from typing import Any

from abreast.data import packing
from abreast.data.account import account
from abreast.data.examples import Examples
from abreast.data.order import shuffled
from abreast.data.sample import Row, Sample, count_targets
from abreast.data.source import Record


@dataclass(frozen=True)
class Fitted:
    """Supervised rows, ready for batching."""

    examples: Examples
    max_length: int | None
    keep_end: bool = False
    packing: str | None = None
    shuffle_seed: int | None = None

    @property
    def regroups(self) -> bool:
        return self.packing is not None

    @property
    def _splits(self) -> bool:
        return self.packing in ("bfd_split", "wrapped")

    def encode(self, row: dict[str, Any]) -> Row:
        return self.examples.encode(row, None if self._splits else self.max_length, keep_end=self.keep_end)

    def finish(self, records: list[Record], encoded: list[Row], name: str) -> list[Row]:
        """Truncate, filter and pack. A `name` says that these are all the data set's rows."""
        rows = [tuple(map(self._truncate, row)) for row in encoded]
        before = [sum(sequence.full_targets for sequence in row) for row in encoded]
        targets = [(old, count_targets([row])) for old, row in zip(before, rows, strict=True)]
        account(name, records, targets, f"truncation to {self.max_length} tokens")
        # A row that came with nothing to learn keeps its place: only what truncation emptied is dropped.
        rows = [row for row, (old, new) in zip(rows, targets, strict=True) if new or not old]
        return self._pack(rows, self.max_length) if self.packing and self.max_length else rows

    def _truncate(self, sequence: Sample) -> Sample:
        return sequence if self._splits else sequence.truncated(self.max_length, keep_end=self.keep_end)

    def _pack(self, rows: list[Row], length: int) -> list[Row]:
        if self.shuffle_seed is not None:
            rows = [rows[place] for place in shuffled(range(len(rows)), len(rows), self.shuffle_seed)]
        sequences = [sequence for row in rows for sequence in row]
        if self.packing == "wrapped":
            return packing.wrapped(sequences, length)
        pieces = [piece for sequence in sequences for piece in packing.pieces(sequence, length)]
        return packing.best_fit([piece for piece in pieces if len(piece.targets)], length)
