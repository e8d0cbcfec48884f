"""Data sets that are put together from others without being copied."""

import bisect
import itertools
import marshal
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from abreast.data.located import Located

_IN_MEMORY = 2**26  # bytes of a spool, past which it goes to a temporary file

Change = Callable[[Located], Located]


@dataclass(frozen=True)
class Rows:
    """Rows that can be read in any order."""

    size: int
    columns: tuple[str, ...]
    read: Callable[[int], Located]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, number: int) -> Located:
        return self.read(range(self.size)[number])

    def __iter__(self) -> Iterator[Located]:
        return map(self.read, range(self.size))

    def map(self, change: Change) -> "Rows":
        return Rows(self.size, self.columns, lambda number: change(self.read(number)))

    def first(self, size: int) -> "Rows":
        return Rows(min(size, self.size), self.columns, self.read)

    def split(self, numbers: Iterable[int]) -> tuple["Rows", "Rows"]:
        """The rows without these `numbers`, and those with them. Both keep their order."""
        held = sorted(numbers)
        kept_before = [number - place for place, number in enumerate(held)]
        return (
            Rows(self.size - len(held), self.columns, lambda n: self.read(n + bisect.bisect_right(kept_before, n))),
            Rows(len(held), self.columns, lambda n: self.read(held[n])),
        )


@dataclass(frozen=True)
class Flow:
    """Rows that can only be read from the start."""

    start: Callable[[], Iterator[Located]]

    def __iter__(self) -> Iterator[Located]:
        return self.start()

    def map(self, change: Change) -> "Flow":
        return Flow(lambda: map(change, self))


def spooled(rows: Iterable[Located]) -> Rows:
    """Read all the rows once, and put them by. Memory holds only where each starts."""
    spool = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
    starts, lock = array("q", [0]), threading.Lock()
    blank: dict[str, None] = {}

    def read(number: int) -> Located:
        with lock:
            spool.seek(starts[number])
            place, fields = marshal.loads(spool.read(starts[number + 1] - starts[number]))
        return Located(place, fields)

    weakref.finalize(read, spool.close)
    for row in rows:
        starts.append(starts[-1] + spool.write(marshal.dumps((row.place, dict(row)))))
        blank.update(dict.fromkeys(row))
    return Rows(len(starts) - 1, tuple(blank), read)


def joined(parts: list[Rows] | list[Flow]) -> Rows | Flow:
    """One after another. As in a table, a row that lacks a column holds None there."""
    tables = [part for part in parts if isinstance(part, Rows)]
    if not tables:
        return Flow(lambda: itertools.chain(*parts))
    starts = [0, *itertools.accumulate(map(len, tables))]
    blank = dict.fromkeys(column for table in tables for column in table.columns)

    def read(number: int) -> Located:
        part = bisect.bisect_right(starts, number) - 1
        row = tables[part].read(number - starts[part])
        return Located(row.place, blank | row)

    return Rows(starts[-1], tuple(blank), read)
