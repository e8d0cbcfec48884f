"""Rows that know their file and line, and lazy data sets of them."""

import bisect
import itertools
import marshal
import re
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.errors import InputError

MAX_ROW_CHARS = 2**24
_PLACE = re.compile(r", (line \d|row \d|split ).*", re.DOTALL)  # what follows the file's name
_MAX_SPOOL_BYTES_IN_MEMORY = 2**26


class LocatedRow(dict[str, Any]):
    """A row and its `place`, such as "train.csv, line 12", which errors give instead of the row's number."""

    def __init__(self, place: str, fields: Mapping[str, object]) -> None:
        super().__init__(fields)
        self.place = place

    @property
    def folder(self) -> Path:
        """Where the row's own paths start: at its file, or else at the working folder."""
        path = Path(_PLACE.sub("", self.place))
        return path.parent if path.is_file() else path if path.is_dir() else Path()


class BadRowError(InputError):
    """An error in one row, which the message names. The rows after it can still be read."""


def row_too_long_error(place: str) -> InputError:
    return InputError(
        f"{place}: the row has over {MAX_ROW_CHARS:,} characters. Split it, or close what it leaves open."
    )


@dataclass(frozen=True)
class RowDataset:
    """A map-style data set: `read(index)` returns a row. Its methods return views, and copy no rows."""

    size: int
    columns: tuple[str, ...]
    read: Callable[[int], LocatedRow]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> LocatedRow:
        return self.read(range(self.size)[index])

    def __iter__(self) -> Iterator[LocatedRow]:
        return map(self.read, range(self.size))

    def map(self, transform: Callable[[LocatedRow], LocatedRow]) -> "RowDataset":
        return RowDataset(self.size, self.columns, lambda index: transform(self.read(index)))

    def take(self, size: int) -> "RowDataset":
        return RowDataset(min(size, self.size), self.columns, self.read)

    def split(self, test_indices: Iterable[int]) -> tuple["RowDataset", "RowDataset"]:
        """Return the train rows and the test rows, each in their original order."""
        test = sorted(test_indices)
        train_rows_before = [index - position for position, index in enumerate(test)]

        def read_train(index: int) -> LocatedRow:
            return self.read(index + bisect.bisect_right(train_rows_before, index))

        return (
            RowDataset(self.size - len(test), self.columns, read_train),
            RowDataset(len(test), self.columns, lambda index: self.read(test[index])),
        )


@dataclass(frozen=True)
class RowStream:
    """An iterable data set: `start()` begins a new pass over the rows."""

    start: Callable[[], Iterator[LocatedRow]]

    def __iter__(self) -> Iterator[LocatedRow]:
        return self.start()

    def map(self, transform: Callable[[LocatedRow], LocatedRow]) -> "RowStream":
        return RowStream(lambda: map(transform, self))


def spool(rows: Iterable[LocatedRow]) -> RowDataset:
    """Read `rows` once, for random access. Past 64 MiB they go to a temporary file, and memory holds only offsets."""
    file = tempfile.SpooledTemporaryFile(_MAX_SPOOL_BYTES_IN_MEMORY)  # noqa: SIM115
    lock = threading.Lock()
    offsets = array("q", [0])
    columns: dict[str, None] = {}

    def read(index: int) -> LocatedRow:
        with lock:
            file.seek(offsets[index])
            place, fields = marshal.loads(file.read(offsets[index + 1] - offsets[index]))
        return LocatedRow(place, fields)

    weakref.finalize(read, file.close)
    for row in rows:
        size = file.write(marshal.dumps((row.place, dict(row))))
        offsets.append(offsets[-1] + size)
        columns.update(dict.fromkeys(row))
    return RowDataset(len(offsets) - 1, tuple(columns), read)


def concatenate(parts: Sequence[RowDataset | RowStream]) -> RowDataset | RowStream:
    """Join data sets, or streams, end to end. In a data set, a row that lacks a column holds None there."""
    datasets = [part for part in parts if isinstance(part, RowDataset)]
    if not datasets:
        return RowStream(lambda: itertools.chain(*parts))
    offsets = [0, *itertools.accumulate(map(len, datasets))]
    empty_row = dict.fromkeys(column for dataset in datasets for column in dataset.columns)

    def read(index: int) -> LocatedRow:
        part = bisect.bisect_right(offsets, index) - 1
        row = datasets[part].read(index - offsets[part])
        return LocatedRow(row.place, empty_row | row)

    return RowDataset(offsets[-1], tuple(empty_row), read)
