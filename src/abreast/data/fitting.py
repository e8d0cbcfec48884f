"""Fitting examples to `max_length`, by truncation or packing, with an account of what that loses."""

from dataclasses import dataclass
from typing import Any

from abreast.data import packing
from abreast.data.examples import Examples
from abreast.data.order import shuffled
from abreast.data.sequence import Row, Sequence, count_targets
from abreast.data.source import Record
from abreast.errors import InputError
from abreast.log import count, logger


@dataclass(frozen=True)
class Fitted:
    """Supervised rows, ready for batching."""

    examples: Examples
    max_length: int | None
    keep_end: bool = False
    packing: str | None = None
    shuffle_seed: int | None = None

    @property
    def packs(self) -> bool:
        return self.packing is not None

    def encode(self, row: dict[str, Any]) -> Row:
        return self.examples.encode(row)

    def finish(self, records: list[Record], encoded: list[Row], name: str) -> list[Row]:
        """Truncate, filter and pack. A `name` says that these are all the data set's rows."""
        rows = [tuple(map(self._truncate, row)) for row in encoded]
        self._account(records, encoded, rows, name)
        # A row that came with nothing to learn keeps its place: only what truncation emptied is dropped.
        rows = [new for old, new in zip(encoded, rows, strict=True) if count_targets([new]) or not count_targets([old])]
        return self._pack(rows, self.max_length) if self.packing and self.max_length else rows

    def _truncate(self, sequence: Sequence) -> Sequence:
        if self.max_length is None or len(sequence) <= self.max_length or self.packing in ("bfd_split", "wrapped"):
            return sequence
        start = len(sequence) - self.max_length if self.keep_end else 0
        return sequence.cut(start, start + self.max_length)

    def _pack(self, rows: list[Row], length: int) -> list[Row]:
        if self.shuffle_seed is not None:
            rows = [rows[place] for place in shuffled(range(len(rows)), len(rows), self.shuffle_seed)]
        sequences = [sequence for row in rows for sequence in row]
        if self.packing == "wrapped":
            return packing.wrapped(sequences, length)
        pieces = [piece for sequence in sequences for piece in packing.pieces(sequence, length)]
        return packing.best_fit([piece for piece in pieces if len(piece.targets)], length)

    def _account(self, records: list[Record], before: list[Row], after: list[Row], name: str) -> None:
        targets = [(count_targets([old]), count_targets([new])) for old, new in zip(before, after, strict=True)]
        barren = [record.number for record, (old, _) in zip(records, targets, strict=True) if not old]
        emptied = [record.number for record, (old, new) in zip(records, targets, strict=True) if old and not new]
        shortened = sum(0 < new < old for old, new in targets)
        where = name or "This step"
        cause = f"truncation to {self.max_length} tokens leaves nothing to learn in"
        if name and len(barren) + len(emptied) == len(records):
            if emptied:
                raise InputError(f"{name}: {cause} any of its {count(len(records), 'row')}. Raise max_length.")
            raise InputError(
                f"{name}: none of its {count(len(records), 'row')} has a token to learn. Check the labels."
            )
        if emptied:
            logger.warning(
                f"{where}: {cause} {_some(emptied, records)}, which are left out. Raise max_length to keep them."
            )
        if barren:
            logger.warning(f"{where}: there is no token to learn in {_some(barren, records)}.")
        if name and shortened:
            logger.info(f"{name}: truncation to {self.max_length} tokens shortens {count(shortened, 'row')}.")


def _some(numbers: list[int], records: list[Record]) -> str:
    return f"{len(numbers):,} of {count(len(records), 'row')} (the first is row {numbers[0]})"
