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
from abreast.log import count, logger
from abreast.ranks import world
from abreast.ranks.together import together

# A data set within both limits is prepared and checked whole, before the first step.
WHOLE_ROWS = 100_000
WHOLE_BYTES = 2**28
SKIPPED = "Skipped "  # starts the warning that lists a bad row
_SAMPLE = 1024
_MOST_BAD_AT_START = 10_000  # rows of a stream, past which a good one is not waited for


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
    """`mark` identifies the rows, where the data set's own fingerprint is only a sample.

    A batch is `skipped` if all its rows are bad. It feeds no step.
    """

    items: list[Any]
    mark: str = ""
    skipped: bool = False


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


def prepare(name: str, data: Any, recipe: Recipe, *, skip: bool = False) -> Feed:
    """Check a data set, and make sure that all ranks have the same one. With `skip`, bad rows are left out."""
    source = open_source(name, data)
    if isinstance(source, Stream):
        with guard.watch(f"reading {name}"):
            return _Lazy(source, recipe, source.peek(_SAMPLE if recipe.regroups else 1), skip)
    sample = source.take(range(0, len(source), -(-len(source) // _SAMPLE)))
    if len(source) > WHOLE_ROWS or sum(map(len, map(canonical, sample))) / len(sample) * len(source) > WHOLE_BYTES:
        return _Lazy(source, recipe, sample, skip)
    records = source.take(range(len(source)))
    encoded, mark = _share(name, lambda: _encode(name, recipe, records, skip))
    good, encoded, faults = _sift(records, encoded)
    if not good:
        raise _all_bad(name, len(faults), faults[0])
    _list_skipped(faults)
    if faults:
        logger.warning(f"{name}: skip_bad_rows leaves out {len(faults):,} of {count(len(records), 'row')}.")
    return _Whole(recipe.finish(good, encoded, name), f"{len(records)} rows, {mark}")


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

    def __init__(self, source: Table | Stream, recipe: Recipe, sample: list[Record], skip: bool) -> None:
        self._source, self._recipe, self.streams = source, recipe, isinstance(source, Stream)
        encoded, mark = _share(source.name, lambda: _encode(source.name, recipe, sample, skip))
        self.fingerprint = f"{len(source)} rows, {mark}" if isinstance(source, Table) else f"a stream, {mark}"
        good, encoded, faults = _sift(sample, encoded)
        if not good and (recipe.regroups or not self.streams):
            raise _all_bad(source.name, len(faults), faults[0])
        self._rows_per_item = len(sample) / len(recipe.finish(good, encoded, source.name)) if recipe.regroups else 1
        self._skip = skip
        self._bad_start: list[str] | None = None  # the faults so far, while an epoch has had no good row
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
        good, encoded, faults = _sift(records, encoded)
        self._require_a_good_row(number, bool(good), faults, ended=not order.accepts(len(records)))
        if not order.accepts(len(records)):
            return None
        self._ahead = self._start(order, epoch, number + 1)
        if not epoch:
            _list_skipped(faults)
        return Batch(self._recipe.finish(good, encoded, ""), mark, skipped=not good)

    def _require_a_good_row(self, number: int, found: bool, faults: list[str], *, ended: bool) -> None:
        """Or a run on nothing but bad rows would succeed, or wait for ever."""
        self._bad_start = None if found else self._bad_start if number else []
        if self._bad_start is not None:
            self._bad_start += faults
            if self._bad_start and (ended or len(self._bad_start) >= _MOST_BAD_AT_START):
                raise _all_bad(self._source.name, len(self._bad_start), self._bad_start[0])

    def _raw(self, order: Order) -> Order:
        return Order(max(1, round(order.size * self._rows_per_item)), order.seed, order.drop_last)

    def _start(self, order: Order, epoch: int, number: int) -> tuple[tuple[Order, int, int], "Future[_Share]"]:
        name, place = self._source.name, (order, epoch, number)
        return place, self._reader.submit(lambda: _encode(name, self._recipe, self._read(*place), self._skip))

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


@dataclass(frozen=True)
class Skipped:
    """Stands for a bad row among the encoded ones."""

    fault: str


def encode(name: str, recipe: Recipe, record: Record, *, skip: bool = False) -> Any:
    """One row of the data set `name`. A bad one is an error that says which, or with `skip` is `Skipped`."""
    fault = record.fault
    if not fault:
        try:
            return recipe.encode(record.fields)
        except InputError as error:
            fault = f"{record.place or f'{name}, {record.where}'}: {error}"
    if not skip:
        raise InputError(fault)
    return Skipped(fault)


def _sift(records: list[Record], encoded: list[Any]) -> tuple[list[Record], list[Any], list[str]]:
    """The good records, what they were encoded to, and the faults of the others."""
    good = [record for record, one in zip(records, encoded, strict=True) if not isinstance(one, Skipped)]
    faults = [one.fault for one in encoded if isinstance(one, Skipped)]
    return good, [one for one in encoded if not isinstance(one, Skipped)], faults


def _list_skipped(faults: list[str]) -> None:
    for fault in faults:
        logger.warning(SKIPPED + fault)


def _all_bad(name: str, rows: int, first: str) -> InputError:
    return InputError(f"{name}: none of the {count(rows, 'row')} that were read can be used. The first is {first}")


def _encode(name: str, recipe: Recipe, records: list[Record], skip: bool) -> _Share:
    encoded = []
    for record in records[world.share(len(records))]:
        encoded.append(encode(name, recipe, record, skip=skip))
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
