"""`trainer.train_dataset` and `eval_dataset`: the user's rows with their token ids, made only when they are read."""

import importlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, overload

from torch.utils.data import DataLoader as TorchLoader
from torch.utils.data import IterableDataset

from abreast.algorithms.interface import Item
from abreast.data.collators import Example
from abreast.data.examples import Format
from abreast.data.source import Items, Record, Stream, Table
from abreast.loader import DataLoader, Order, Skipped, encode_record
from abreast.ranks import world

_Row = dict[str, Any]


class View(Generic[Item]):
    """Of a stream. `original` is what the user passed, which also serves any attribute that the view lacks."""

    def __init__(self, original: object, loader: DataLoader[Item], form: Format[Item], keeps_columns: bool) -> None:
        self.original, self.loader, self._format, self._keeps_columns = original, loader, form, keeps_columns

    @property
    def column_names(self) -> list[str]:
        return list(next(iter(self)))

    def __iter__(self) -> Iterator[_Row]:
        assert isinstance(self.loader.source, Stream)
        return itertools.chain.from_iterable(map(self._encode, self.loader.source.look_ahead()))

    def take(self, n: int) -> Iterable[_Row]:
        return list(itertools.islice(self, n))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "original":  # as while it is copied
            raise AttributeError(name)
        return getattr(self.original, name)

    def _encode(self, record: Record) -> list[_Row]:
        """The examples that one row gives. A row that is left out gives none."""
        loader = self.loader
        encoded = encode_record(loader.source.name, loader.preprocessor, record, skip=loader.skips_bad_rows)
        items = [] if isinstance(encoded, Skipped) else loader.preprocessor.finish([record], [encoded], "")
        return [self._example(item, record.fields) for item in items]

    def _example(self, item: Item, row: _Row) -> _Row:
        return self._format.example(item, row if self._keeps_columns else {})


class TableView(View[Item]):
    """Of a data set with a length. It is indexed like a `datasets.Dataset`, and has that class's methods.

    It shows what is trained on: rows after truncation, or packs. Of a data set that is too large to be held, it shows
    the rows one by one, and a row that is left out has no token ids.
    """

    def __len__(self) -> int:
        assert isinstance(self.loader.source, Table)
        return len(self.loader.source if self.loader.items is None else self.loader.items)

    def __iter__(self) -> Iterator[_Row]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: str) -> list[Any]: ...
    @overload
    def __getitem__(self, index: int | slice | Iterable[int]) -> _Row: ...
    def __getitem__(self, index: str | int | slice | Iterable[int]) -> list[Any] | _Row:
        """A row by its number, a column by its name, or the columns of several rows."""
        if isinstance(index, str):
            if index not in self.column_names:
                raise KeyError(f"There is no column {index!r}, only {', '.join(map(repr, self.column_names))}.")
            return [row.get(index) for row in self]
        if isinstance(index, slice):
            return _as_columns(self.__getitems__(range(len(self))[index]))
        return _as_columns(self.__getitems__(index)) if isinstance(index, Iterable) else self.__getitems__([index])[0]

    def __getitems__(self, indices: Iterable[int]) -> list[_Row]:
        source, indices = self.loader.source, [range(len(self))[index] for index in indices]
        if self.loader.items is None:
            assert isinstance(source, Table)
            return [[*self._encode(record), record.fields][0] for record in source.take(indices)]
        items = self.loader.take(indices)
        rows = [record.fields for record in items.records()] if isinstance(items, Items) else [{}] * len(items)
        return [self._example(item, row) for item, row in zip(items, rows, strict=True)]

    def select(self, indices: Iterable[int]) -> Any:
        """These rows, as a `datasets.Dataset`."""
        return _dataset_class().from_dict(_as_columns(self.__getitems__(indices)))

    def take(self, n: int) -> Iterable[_Row]:
        return self.select(range(min(n, len(self))))

    def __getattr__(self, name: str) -> Any:
        own_kind = isinstance(vars(self).get("original"), list | tuple | _dataset_class())
        if own_kind and not name.startswith("__") and hasattr(_dataset_class(), name):
            return getattr(self._whole, name)
        return super().__getattr__(name)

    def __repr__(self) -> str:
        return f"Dataset({{features: {self.column_names}, num_rows: {len(self)}}})"

    @cached_property
    def _whole(self) -> Any:
        return self.select(range(len(self)))


def create_view(
    dataset: object, loader: DataLoader[Item], form: Format[Item], keeps_columns: bool = True
) -> View[Item]:
    return (View if loader.streams else TableView)(dataset, loader, form, keeps_columns)


def create_dataloader(rows: Any, order: Order, collate: Callable[[list[Example]], object]) -> TorchLoader[Example]:
    """A torch loader of every n-th batch, for n ranks. A stream keeps its own order."""
    if not hasattr(type(rows), "__len__"):
        return TorchLoader(_Share(rows, order.size), order.size, collate_fn=collate)
    numbers = range(world.rank(), math.ceil(len(rows) / order.size), world.size())
    return TorchLoader(rows, batch_sampler=[order.indices(len(rows), 0, n) for n in numbers], collate_fn=collate)


@dataclass
class _Share(IterableDataset[Example]):
    rows: Iterable[Example]
    batch_size: int

    def __iter__(self) -> Iterator[Example]:
        return (row for index, row in enumerate(self.rows) if index // self.batch_size % world.size() == world.rank())


def _as_columns(rows: list[_Row]) -> _Row:
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}


def _dataset_class() -> Any:
    """A trainer never needs `datasets`, which takes a second to import."""
    return importlib.import_module("datasets").Dataset
