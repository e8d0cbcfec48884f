"""Batches of prepared rows. Each rank encodes its share, and all get the whole batch.

A batch is a function of its epoch and number, so a run's place in the data is those two numbers.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from abreast import guard, threads
from abreast.data.keys import key
from abreast.data.order import shuffled
from abreast.data.source import Record, Stream, Table, canonical, fingerprint, open_source
from abreast.errors import InputError
from abreast.ranks import world
from abreast.ranks.together import together

# A data set within both limits is prepared and checked whole, before the first step.
WHOLE_ROWS = 100_000
WHOLE_BYTES = 2**28
_SAMPLE = 1024


class Recipe(Protocol):
    """How a method reads rows."""

    @property
    def regroups(self) -> bool:
        """Whether rows and items are not one to one, as in packing."""

    def encode(self, row: dict[str, Any]) -> Any:
        """The costly part, for one row."""

    def finish(self, records: list[Record], encoded: list[Any], name: str) -> list[Any]:
        """The items that rows give. `name` is the data set's where these are all its rows, and else empty."""


@dataclass(frozen=True)
class Order:
    """Batches of `size` items, shuffled anew in each epoch where there is a `seed`."""

    size: int
    seed: int | None = None
    drop_last: bool = False

    def sizes(self, total: int) -> tuple[int, int]:
        """The number of full batches, and the items in a short last one."""
        return total // self.size, 0 if self.drop_last else total % self.size

    def numbers(self, total: int, epoch: int, number: int) -> list[int]:
        places = range(total)[number * self.size : (number + 1) * self.size]
        return list(places) if self.seed is None else shuffled(places, total, key(self.seed, "order", epoch))

    def accepts(self, found: int) -> bool:
        return found >= (self.size if self.drop_last else 1)


class Batch(NamedTuple):
    """`mark` identifies the rows, where the data set's own fingerprint is only a sample."""

    items: list[Any]
    mark: str = ""


class Feed(ABC):
    """A data set, ready for training."""

    fingerprint: str
    items: list[Any] | None = None  # where the data set is held whole
    streams = False

    @abstractmethod
    def sizes(self, order: Order) -> tuple[int, int] | None:
        """The number of full batches in an epoch, and the size of a short last one. None for a stream."""

    @abstractmethod
    def batch(self, order: Order, epoch: int, number: int) -> Batch | None:
        """None past the epoch's end."""


def prepare(name: str, data: Any, recipe: Recipe) -> Feed:
    """Check a data set, and make sure that all ranks have the same one."""
    source = open_source(name, data)
    if isinstance(source, Stream):
        with guard.watch(f"reading {name}"):
            return _Lazy(source, recipe, source.peek(_SAMPLE if recipe.regroups else 1))
    sample = source.take(range(0, len(source), -(-len(source) // _SAMPLE)))
    if len(source) > WHOLE_ROWS or sum(map(len, map(canonical, sample))) / len(sample) * len(source) > WHOLE_BYTES:
        return _Lazy(source, recipe, sample)
    records = source.take(range(len(source)))
    encoded, mark = _share(name, lambda: _encode(name, recipe, records))
    return _Whole(recipe.finish(records, encoded, name), f"{len(records)} rows, {mark}")


class _Whole(Feed):
    items: list[Any]

    def __init__(self, items: list[Any], fingerprint: str) -> None:
        self.items, self.fingerprint = items, fingerprint

    def sizes(self, order: Order) -> tuple[int, int]:
        return order.sizes(len(self.items))

    def batch(self, order: Order, epoch: int, number: int) -> Batch | None:
        numbers = order.numbers(len(self.items), epoch, number)
        return Batch([self.items[number] for number in numbers]) if order.accepts(len(numbers)) else None


class _Lazy(Feed):
    """Each batch is a window of raw rows, read and encoded while the step before it runs."""

    def __init__(self, source: Table | Stream, recipe: Recipe, sample: list[Record]) -> None:
        self._source, self._recipe, self.streams = source, recipe, isinstance(source, Stream)
        encoded, mark = _share(source.name, lambda: _encode(source.name, recipe, sample))
        self.fingerprint = f"{len(source)} rows, {mark}" if isinstance(source, Table) else f"a stream, {mark}"
        self._rows_per_item = len(sample) / len(recipe.finish(sample, encoded, source.name)) if recipe.regroups else 1
        self._ahead: tuple[tuple[Order, int, int], Future[_Share]] | None = None
        self._reader = threads.Pool(1)  # one read at a time
        self._cursor: tuple[tuple[Order, int, int], Iterator[Record]] | None = None

    def sizes(self, order: Order) -> tuple[int, int] | None:
        return self._raw(order).sizes(len(self._source)) if isinstance(self._source, Table) else None

    def batch(self, order: Order, epoch: int, number: int) -> Batch | None:
        order = self._raw(order)
        ahead, self._ahead = self._ahead, None
        if ahead is None or ahead[0] != (order, epoch, number):
            ahead = self._start(order, epoch, number)
        encoded, mark = _share(self._source.name, ahead[1].result)
        records = ahead[1].result().records
        if not order.accepts(len(records)):
            return None
        self._ahead = self._start(order, epoch, number + 1)
        return Batch(self._recipe.finish(records, encoded, ""), mark)

    def _raw(self, order: Order) -> Order:
        return Order(max(1, round(order.size * self._rows_per_item)), order.seed, order.drop_last)

    def _start(self, order: Order, epoch: int, number: int) -> tuple[tuple[Order, int, int], "Future[_Share]"]:
        place = order, epoch, number
        return place, self._reader.submit(lambda: _encode(self._source.name, self._recipe, self._read(*place)))

    def _read(self, order: Order, epoch: int, number: int) -> list[Record]:
        if isinstance(self._source, Table):
            return self._source.take(order.numbers(len(self._source), epoch, number))
        if self._cursor and self._cursor[0] == (order, epoch, number):
            records = self._cursor[1]
        else:
            records = self._source.read(epoch, order.seed)
            for _ in itertools.islice(records, number * order.size):
                guard.advance()
        self._cursor = (order, epoch, number + 1), records
        return list(itertools.islice(records, order.size))


class _Share(NamedTuple):
    records: list[Record]
    mark: str
    encoded: list[Any]


def encode(name: str, recipe: Recipe, record: Record) -> Any:
    """One row of the data set `name`. An error says which."""
    try:
        return recipe.encode(record.fields)
    except InputError as error:
        place = record.place or f"{name}, {record.where}"
        raise InputError(f"{place}: {error}") from None


def _encode(name: str, recipe: Recipe, records: list[Record]) -> _Share:
    encoded = []
    for record in records[world.share(len(records))]:
        encoded.append(encode(name, recipe, record))
        guard.advance()
    return _Share(records, fingerprint(records), encoded)


def _share(name: str, work: Callable[[], _Share]) -> tuple[list[Any], str]:
    """All ranks' encoded rows, and the fingerprint of the raw ones."""

    def local() -> tuple[int, str, list[Any]]:
        with guard.watch(f"reading {name}"):
            share = work()
        return len(share.records), share.mark, share.encoded

    shares = together(f"share {name}", local)
    for rank, (rows, mark, _) in enumerate(shares):
        if mark != shares[0][1]:
            raise InputError(
                f"{name} differs between rank 0 and rank {rank}, which read {shares[0][0]:,} and {rows:,} rows. "
                "Give every rank the same rows in the same order: seed any shuffle, and do not shard by rank."
            )
    return [item for _, _, encoded in shares for item in encoded], shares[0][1]
