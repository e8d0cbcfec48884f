"""The data loader: from a user's data set to batches of items.

Each rank encodes its slice of the rows, and every rank gets the whole batch. A batch is a function of its epoch and
index, so those two numbers are all that a checkpoint needs to know of the loader.
"""

import dataclasses
import hashlib
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from abreast import guard, threads
from abreast.data.image_reader import ImageReader
from abreast.data.images import Picture
from abreast.data.keys import key, permutation
from abreast.data.source import Items, Record, Stream, Table, fingerprint, open_source, record_bytes
from abreast.errors import InputError
from abreast.log import count, logger
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks

Encoded = TypeVar("Encoded")
Item = TypeVar("Item")
_Position = tuple["Order", int, int]  # a batch, by its order of rows, epoch and index

# A data set within both limits is encoded and checked in full before the first step.
MAX_EAGER_ROWS = 100_000
MAX_EAGER_BYTES = 2**28
SKIPPED = "Skipped "  # starts the warning that lists a bad row
_SAMPLE_ROWS = 1024  # of a larger data set, for its fingerprint
_MAX_LEADING_BAD_ROWS = 10_000  # an endless stream of bad rows must not be read for ever


class Preprocessor(Protocol[Encoded, Item]):
    """Turns rows into the items that an algorithm trains on."""

    @property
    def regroups(self) -> bool:
        """Whether rows and items are not one to one, as in packing."""

    def encode(self, row: dict[str, Any]) -> Encoded:
        """Tokenize one row. It runs on one rank, and raises `InputError` for a bad row."""

    def finish(self, records: list[Record], encoded: list[Encoded], name: str) -> list[Item]:
        """Make items of encoded rows, on every rank. `name` is the data set's, or empty if these are one batch."""


@dataclass(frozen=True)
class Order:
    """Batches of `size` items. With a `seed`, each epoch is shuffled anew."""

    size: int
    seed: int | None = None
    drop_last: bool = False

    def sizes(self, total: int) -> tuple[int, int]:
        """The number of full batches in `total` items, and the size of a short last one."""
        return total // self.size, 0 if self.drop_last else total % self.size

    def indices(self, total: int, epoch: int, index: int) -> list[int]:
        """Which of `total` items are in batch `index` of the epoch."""
        positions = range(total)[index * self.size : (index + 1) * self.size]
        if self.seed is None:
            return list(positions)
        return permutation(positions, total, key(self.seed, "order", epoch))

    def makes_batch(self, num_items: int) -> bool:
        return num_items >= (self.size if self.drop_last else 1)


class Batch(NamedTuple, Generic[Item]):
    """A global batch."""

    items: list[Item]
    fingerprint: str = ""  # of its rows; empty where the loader's own fingerprint covers every row
    skipped: bool = False  # all its rows are bad, so it gives no step
    pictures: tuple[Picture, ...] = ()  # that its items refer to, where the loader does not hold them


class DataLoader(ABC, Generic[Item]):
    """A data set that is ready for training."""

    fingerprint: str  # of the rows: all of them, or a sample of a large data set or a stream
    items: list[Item] | None = None  # None where they are encoded a batch at a time

    def __init__(self, source: Table | Stream, preprocessor: Preprocessor[Any, Item], skips_bad_rows: bool) -> None:
        self.source, self.preprocessor, self.skips_bad_rows = source, preprocessor, skips_bad_rows
        self.streams = isinstance(source, Stream)  # whether the rows can only be read from the start

    def take(self, indices: list[int]) -> list[Item]:
        """These of `items`."""
        raise NotImplementedError

    @abstractmethod
    def sizes(self, order: Order) -> tuple[int, int] | None:
        """The number of full batches in an epoch, and the size of a short last one. None for a stream."""

    @abstractmethod
    def batch(self, order: Order, epoch: int, index: int) -> Batch[Item] | None:
        """Batch `index` of the epoch, or None past its end. All ranks must call it."""


def create_loader(
    name: str, dataset: object, preprocessor: Preprocessor[Encoded, Item], *, skip_bad_rows: bool = False
) -> DataLoader[Item]:
    """Open a data set, and check that all ranks have the same one. `name` is what messages call it."""
    source = open_source(name, dataset)
    if isinstance(source, Stream):
        with guard.watch(f"reading {name}"):
            sample = source.peek(_SAMPLE_ROWS if preprocessor.regroups else 1)
            return _LazyLoader(source, preprocessor, sample, skip_bad_rows)

    sample = source.take(range(0, len(source), math.ceil(len(source) / _SAMPLE_ROWS)))
    bytes_per_row = sum(map(record_bytes, sample)) / len(sample)
    if len(source) > MAX_EAGER_ROWS or bytes_per_row * len(source) > MAX_EAGER_BYTES:
        return _LazyLoader(source, preprocessor, sample, skip_bad_rows)
    return _EagerLoader(source, preprocessor, skip_bad_rows)


class _EagerLoader(DataLoader[Item]):
    """Encodes every row up front, and holds the items in memory."""

    items: list[Item]
    source: Table

    def __init__(self, source: Table, preprocessor: Preprocessor[Encoded, Item], skip: bool) -> None:
        super().__init__(source, preprocessor, skip)
        name, records = source.name, source.take(range(len(source)))
        rows = _gather_rows(name, preprocessor, lambda: _encode_slice(name, preprocessor, records, skip))
        if not rows.records:
            raise _no_usable_row(name, rows.faults)
        if rows.faults:
            _warn_of_skipped(rows.faults)
            logger.warning(f"{name}: skip_bad_rows leaves out {len(rows.faults):,} of {count(len(records), 'row')}.")
        items = preprocessor.finish(rows.records, rows.encoded, name)
        # The rows themselves are let go, and read again if a hook or a view asks for them.
        self._row_numbers = [record.number for record in items.records()] if isinstance(items, Items) else None
        self.items, self._pictures = list(items), rows.pictures
        self.fingerprint = f"{len(records)} rows, {rows.fingerprint}"

    def sizes(self, order: Order) -> tuple[int, int]:
        return order.sizes(len(self.items))

    def batch(self, order: Order, epoch: int, index: int) -> Batch[Item] | None:
        items = self.take(order.indices(len(self.items), epoch, index))
        return Batch(items) if order.makes_batch(len(items)) else None

    def take(self, indices: list[int]) -> list[Item]:
        items, numbers = [self.items[index] for index in indices], self._row_numbers
        return items if numbers is None else Items(items, lambda: self.source.take(numbers[i] for i in indices))


class _LazyLoader(DataLoader[Item], Generic[Encoded, Item]):
    """Reads and encodes each batch in a background thread, while the step before it runs."""

    def __init__(
        self, source: Table | Stream, preprocessor: Preprocessor[Encoded, Item], sample: list[Record], skip: bool
    ) -> None:
        super().__init__(source, preprocessor, skip)
        name = source.name
        rows = _gather_rows(name, preprocessor, lambda: _encode_slice(name, preprocessor, sample, skip))
        if not rows.records and (preprocessor.regroups or not self.streams):
            raise _no_usable_row(name, rows.faults)
        length = f"{len(source)} rows" if isinstance(source, Table) else "a stream"
        self.fingerprint = f"{length}, {rows.fingerprint}"
        self._rows_per_item = 1.0
        if preprocessor.regroups:
            self._rows_per_item = len(sample) / len(preprocessor.finish(rows.records, rows.encoded, name))

        self._reader = threads.Pool(1)
        # Each holds at most one entry, for the batch that is expected next.
        self._prefetched: dict[_Position, Future[_LocalRows[Encoded]]] = {}
        self._stream_cursor: dict[_Position, Iterator[Record]] = {}
        self._leading_faults: list[str] | None = None  # None once the epoch has had a good row

    def sizes(self, order: Order) -> tuple[int, int] | None:
        return self._row_order(order).sizes(len(self.source)) if isinstance(self.source, Table) else None

    def batch(self, order: Order, epoch: int, index: int) -> Batch[Item] | None:
        order = self._row_order(order)
        prefetched, self._prefetched = self._prefetched, {}
        reading = prefetched.get((order, epoch, index)) or self._start_reading(order, epoch, index)
        rows = _gather_rows(self.source.name, self.preprocessor, reading.result)

        epoch_ended = not order.makes_batch(len(rows.records) + len(rows.faults))
        self._require_good_row(rows, index, epoch_ended)
        if epoch_ended:
            return None
        self._prefetched = {(order, epoch, index + 1): self._start_reading(order, epoch, index + 1)}
        if epoch == 0:
            _warn_of_skipped(rows.faults)
        items = self.preprocessor.finish(rows.records, rows.encoded, "")
        return Batch(items, rows.fingerprint, skipped=not rows.records, pictures=rows.pictures)

    def _row_order(self, order: Order) -> Order:
        """The order in which to read rows, so that a batch gives about `order.size` items."""
        return replace(order, size=max(1, round(order.size * self._rows_per_item)))

    def _require_good_row(self, rows: "_Rows[Encoded]", index: int, epoch_ended: bool) -> None:
        """Without this, a run on nothing but bad rows would succeed, or never end."""
        if rows.records:
            self._leading_faults = None
        elif index == 0:
            self._leading_faults = []
        if self._leading_faults is None:
            return
        self._leading_faults += rows.faults
        if self._leading_faults and (epoch_ended or len(self._leading_faults) >= _MAX_LEADING_BAD_ROWS):
            raise _no_usable_row(self.source.name, self._leading_faults)

    def _start_reading(self, order: Order, epoch: int, index: int) -> "Future[_LocalRows[Encoded]]":
        return self._reader.submit(
            lambda: _encode_slice(
                self.source.name, self.preprocessor, self._read(order, epoch, index), self.skips_bad_rows
            )
        )

    def _read(self, order: Order, epoch: int, index: int) -> list[Record]:
        if isinstance(self.source, Table):
            return self.source.take(order.indices(len(self.source), epoch, index))
        records = self._stream_cursor.get((order, epoch, index))
        if records is None:
            records = self.source.read(epoch, order.seed)
            for _ in itertools.islice(records, index * order.size):
                guard.advance()
        self._stream_cursor = {(order, epoch, index + 1): records}
        return list(itertools.islice(records, order.size))


@dataclass(frozen=True)
class Skipped:
    """Stands for a bad row among encoded ones. `fault` says which row, and what is wrong with it."""

    fault: str


def encode_record(
    name: str, preprocessor: Preprocessor[Encoded, Item], record: Record, *, skip: bool
) -> Encoded | Skipped:
    """Encode one row of the data set `name`. A bad row raises an error that names it, or with `skip` is `Skipped`."""
    return encode_with_pictures(name, preprocessor, record, skip=skip)[0]


def encode_with_pictures(
    name: str, preprocessor: Preprocessor[Encoded, Item], record: Record, *, skip: bool
) -> tuple[Encoded | Skipped, tuple[Picture, ...]]:
    """As `encode_record`, with the pictures that the tokens refer to, which the caller must hold."""
    fault, reader = record.fault, _image_reader(preprocessor)
    if not fault:
        try:
            row, pictures = reader.read_row(record.fields) if reader else (record.fields, ())
            encoded = preprocessor.encode(row)
            if not all(any(picture.key[0] in tokens for tokens in _token_arrays(encoded)) for picture in pictures):
                raise InputError("an image is in no text that is read. Put it in 'prompt', 'messages' or 'text'.")
            return encoded, pictures
        except InputError as error:
            location = record.place or f"{name}, {record.where}"
            fault = f"{location}: {error}"
    if not skip:
        raise InputError(fault)
    return Skipped(fault), ()


def _image_reader(preprocessor: object) -> ImageReader | None:
    return getattr(getattr(preprocessor, "encoder", None), "images", None)


class _LocalRows(NamedTuple, Generic[Encoded]):
    """All the rows that this rank read, their fingerprint, and the encodings of its slice of them."""

    records: list[Record]
    fingerprint: str
    encoded: list[tuple[Encoded | Skipped, tuple[Picture, ...]]]


class _Rows(NamedTuple, Generic[Encoded]):
    """The good rows with their encodings, the faults of the bad ones, and the fingerprint of both."""

    records: list[Record]
    encoded: list[Encoded]
    faults: list[str]
    fingerprint: str

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(picture for record in self.records for picture in record.pictures)


def _encode_slice(
    name: str, preprocessor: Preprocessor[Encoded, Item], records: list[Record], skip: bool
) -> _LocalRows[Encoded]:
    encoded = []
    for record in records[world.share(len(records))]:
        encoded.append(encode_with_pictures(name, preprocessor, record, skip=skip))
        guard.advance()
    return _LocalRows(records, fingerprint(records), encoded)


def _gather_rows(name: str, preprocessor: object, read: Callable[[], _LocalRows[Encoded]]) -> _Rows[Encoded]:
    """Join all ranks' encodings, after checking that they read the same rows."""
    records: list[Record] = []

    def work() -> tuple[int, str, list[tuple[Encoded | Skipped, tuple[Picture, ...]]]]:
        with guard.watch(f"reading {name}"):
            local = read()
        records.extend(local.records)  # every rank has read them, so they are not sent
        return len(local.records), local.fingerprint, local.encoded

    lengths, fingerprints, slices = zip(*run_on_all_ranks(f"share {name}", work), strict=True)
    for rank, rank_fingerprint in enumerate(fingerprints):
        if rank_fingerprint != fingerprints[0]:
            raise InputError(
                f"{name} differs between rank 0 and rank {rank}, which read {lengths[0]:,} and {lengths[rank]:,} rows. "
                "Give every rank the same rows in the same order: seed any shuffle, and do not shard by rank."
            )

    rows: _Rows[Encoded] = _Rows([], [], [], fingerprints[0])
    reader = _image_reader(preprocessor)
    for record, (encoded, pictures) in zip(records, itertools.chain.from_iterable(slices), strict=True):
        if isinstance(encoded, Skipped):
            rows.faults.append(encoded.fault)
        else:
            if reader:
                reader.locate(record.fields, pictures)
            rows.records.append(record._replace(pictures=pictures) if pictures else record)
            rows.encoded.append(encoded)
    return rows


def _warn_of_skipped(faults: list[str]) -> None:
    for fault in faults:
        logger.warning(SKIPPED + fault)


def _no_usable_row(name: str, faults: list[str]) -> InputError:
    return InputError(
        f"{name}: none of the {count(len(faults), 'row')} that were read can be used. The first is {faults[0]}"
    )


def digest_tokens(items: Iterable[object]) -> str:
    """A digest of the items' token ids, loss positions and grouping. A resume compares it with the checkpoint's."""
    digest = hashlib.blake2b(digest_size=8)
    for item in items:
        for array in _token_arrays(item):
            digest.update(array.size.to_bytes(8) + array.astype("<i4", copy=False).tobytes())
        digest.update(b"\xff")
        guard.advance()
    return digest.hexdigest()


def _token_arrays(value: object) -> Iterator[np.ndarray]:
    """The arrays in sequences and dataclasses, in order.

    Mappings are left out. They hold a user's row, which has its own fingerprint, and per-token values such as
    log-probs, which round differently from one machine to the next.
    """
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _token_arrays(element)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _token_arrays(getattr(value, field.name))
