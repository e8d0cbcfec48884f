"""Users' data sets, read as numbered records."""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast import user_code
from abreast.data.keys import key
from abreast.data.located import BadRowError, Located
from abreast.data.order import shuffled
from abreast.errors import InputError

SHUFFLE_WINDOW = 1000
_CONVERSATIONS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_PREFERENCES = ("input", "preferred_output", "non_preferred_output")


class Record(NamedTuple):
    """A row as the user gave it, and its number from 0. `place` is its file and line, where those are known.

    A row that could not be read has no fields, and its `fault` names it and says why.
    """

    number: int
    fields: dict[str, Any]
    place: str = ""
    fault: str = ""

    @property
    def where(self) -> str:
        return self.place or f"row {self.number}"


class Table:
    """Rows that can be read in any order: a `datasets.Dataset`, a list of dicts, or anything with a length."""

    def __init__(self, name: str, rows: Any) -> None:
        self.name, self._rows = name, rows
        if not len(rows):
            raise InputError(f"{name} has no rows.")
        # As in a table, a row that lacks a column holds None there.
        dicts = (row for row in rows if isinstance(row, Mapping)) if isinstance(rows, list | tuple) else ()
        self._blank = dict.fromkeys(column for row in dicts for column in row)

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, numbers: Iterable[int]) -> list[Record]:
        numbers = list(numbers)
        in_bulk = numbers and hasattr(self._rows, "__getitems__")
        rows = self._rows.__getitems__(numbers) if in_bulk else _each(map(self._rows.__getitem__, numbers), self.name)
        numbered = zip(numbers, _without_arrow_nulls(self._rows, rows), strict=True)
        return [_record(self.name, number, row, self._blank) for number, row in numbered]


class Stream:
    """Rows that can only be read from the start: an `IterableDataset`, or any iterable of dicts."""

    def __init__(self, name: str, rows: Iterable[Any]) -> None:
        self.name, self._rows = name, rows
        self._begun: Iterator[Record] | None = None

    def peek(self, count: int) -> list[Record]:
        """The first rows. They are not used up, even where the stream can be read only once."""
        records = self.read(0, None)
        first = list(itertools.islice(records, count))
        if not first:
            raise InputError(f"{self.name} has no rows.")
        self._begun = itertools.chain(first, records)
        return first

    def read(self, epoch: int, seed: int | None) -> Iterator[Record]:
        """One pass. With a `seed`, rows are shuffled within windows."""
        records, self._begun = self._begun, None
        if records is None or epoch:
            if hasattr(self._rows, "set_epoch"):
                self._rows.set_epoch(epoch)
            rows = _without_arrow_nulls(self._rows, _each(user_code.call(self.name, iter, self._rows), self.name))
            records = (_record(self.name, number, row, {}) for number, row in enumerate(rows))
        if seed is None:
            yield from records
            return
        while window := list(itertools.islice(records, SHUFFLE_WINDOW)):
            order = shuffled(range(len(window)), len(window), key(seed, epoch, window[0].number))
            yield from (window[place] for place in order)


def open_source(name: str, data: Any) -> Table | Stream:
    if isinstance(data, Mapping):
        raise InputError(f"{name} is a mapping with the keys {list(data)}. Pass one split, or a list of dicts.")
    readable = isinstance(data, Iterable) or _indexable(data)
    if isinstance(data, str | bytes) or hasattr(data, "iloc") or not readable:
        raise InputError(f"{name} is a {type(data).__name__}. Pass a `datasets` object or a list of dicts.")
    return Table(name, data) if _indexable(data) else Stream(name, data)


def canonical(record: Record) -> bytes:
    """The record's content, the same in any process and whichever kind of data set held it."""
    return json.dumps(_plain(record.fields)).encode()


def fingerprint(records: Iterable[Record]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for record in records:
        digest.update(canonical(record))
    return digest.hexdigest()


def _indexable(data: Any) -> bool:
    streams = isinstance(data, torch.utils.data.IterableDataset)
    return hasattr(data, "__len__") and hasattr(data, "__getitem__") and not streams


def _each(rows: Iterator[Any], name: str) -> Iterator[Any]:
    """The rows, with its error in place of one that cannot be read."""
    while True:
        try:
            yield user_code.call(name, next, rows)
        except BadRowError as error:
            yield error
        except StopIteration:
            return


def _without_arrow_nulls(data: Any, rows: Iterable[Any]) -> Iterator[Any]:
    """Arrow gives each dict the keys of all others in its column. In tools and calls, a template would print them."""
    if not (hasattr(data, "features") and hasattr(data, "with_format")):
        return iter(rows)
    features, names = data.features or {}, ("tools", "functions", *_CONVERSATIONS, *_PREFERENCES)
    return (
        {**row, **{name: _bare(_listed(row[name]), features.get(name), name) for name in names if name in row}}
        for row in rows
    )


def _bare(value: Any, feature: Any, name: str, inside: bool = False) -> Any:
    """Nulls go from what is `inside` tools or arguments. A column of JSON has only the user's own, and keeps them."""
    inside = inside or name in ("tools", "functions", "arguments")
    if isinstance(value, list):
        return [_bare(item, getattr(feature, "feature", None), name, inside) for item in value]
    if not isinstance(value, dict) or not isinstance(feature, dict | None):
        return value
    kept = ((key, held) for key, held in value.items() if held is not None or not inside)
    return {key: _bare(held, (feature or {}).get(key), key, inside) for key, held in kept}


def _record(name: str, number: int, row: Any, blank: dict[str, None]) -> Record:
    if isinstance(row, BadRowError):
        return Record(number, {}, fault=str(row))
    if not isinstance(row, Mapping):
        fault = f"{name}, row {number} is a {type(row).__name__}. Each row must be a dict of columns."
        return Record(number, {}, fault=fault)
    fields = {**blank, **{column: _listed(value) for column, value in row.items()}}
    return Record(number, fields, row.place if isinstance(row, Located) else "")


def _listed(value: Any) -> Any:
    """A data set in NumPy format holds messages in arrays."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OU" else value


def _plain(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return sorted(([str(k), _plain(v)] for k, v in value.items() if v is not None), key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    # An arbitrary object's text holds its address, which differs from process to process.
    return _plain(value.tolist()) if hasattr(value, "tolist") else type(value).__name__
