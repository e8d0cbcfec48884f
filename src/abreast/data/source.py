"""A user's data set as numbered records: reading them, fingerprinting them, and reporting those that are lost."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch

from abreast import user_code
from abreast.data import image_rows, pixels
from abreast.data.images import Picture
from abreast.data.keys import key, shuffle
from abreast.data.rows import BadRowError, LocatedRow
from abreast.errors import InputError
from abreast.log import count, logger

T = TypeVar("T")

SHUFFLE_WINDOW = 1000  # rows
_MIN_IMAGE_BYTES = 2**16
_TOOL_COLUMNS = ("tools", "functions")
_MESSAGE_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "rejected")
_OPENAI_COLUMNS = ("input", "preferred_output", "non_preferred_output")


class Record(NamedTuple):
    """One row of a data set, as the user gave it.

    Attributes:
        number: Its index in the data set, from 0.
        fields: Its columns. A row that could not be read has none.
        place: Its file and line, where those are known.
        fault: For a row that could not be read, the error message, which names it.
        pictures: Its images, once it has been encoded. Tokens only refer to them, so this is what keeps them.
    """

    number: int
    fields: dict[str, Any]
    place: str = ""
    fault: str = ""
    pictures: tuple[Picture, ...] = ()

    @property
    def where(self) -> str:
        """How messages refer to the row."""
        return self.place or f"row {self.number}"


class Items(list[T]):
    """Items that each come from one row. `records` reads those rows. Packs, which mix rows, come in a plain list."""

    def __init__(self, items: Iterable[T], records: Callable[[], list[Record]]) -> None:
        super().__init__(items)
        self.records = records

    @classmethod
    def of(cls, pairs: Iterable[tuple[Record, T]]) -> Self:
        pairs = list(pairs)
        return cls((item for _, item in pairs), lambda: [record for record, _ in pairs])


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


class Table:
    """A data set with random access: a `datasets.Dataset`, a list of dicts, or anything with a length and indices."""

    def __init__(self, name: str, dataset: Indexable) -> None:
        self.name = name
        self._dataset = without_decoding(dataset)
        if not len(dataset):
            raise InputError(f"{name} has no rows.")
        # In a list, as in a table, a row that lacks a column holds None there.
        rows = dataset if isinstance(dataset, list | tuple) else ()
        self._defaults = dict.fromkeys(column for row in rows if isinstance(row, Mapping) for column in row)

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, indices: Iterable[int]) -> list[Record]:
        indices = list(indices)
        if indices and hasattr(self._dataset, "__getitems__"):
            rows = self._dataset.__getitems__(indices)
        else:
            rows = _rows_or_errors(self.name, map(self._dataset.__getitem__, indices))
        rows = _strip_arrow_nulls(self._dataset, rows)
        return [_make_record(self.name, index, row, self._defaults) for index, row in zip(indices, rows, strict=True)]


class Stream:
    """A data set that can only be read from the start: an `IterableDataset`, or any iterable of dicts."""

    def __init__(self, name: str, dataset: Iterable[object]) -> None:
        self.name = name
        self._dataset = without_decoding(dataset)
        self._peeked: Iterator[Record] | None = None

    def peek(self, size: int) -> list[Record]:
        """Return the first records. The next `read` gives them again, even if the stream can be read only once."""
        records = self.read(0, None)
        head = list(itertools.islice(records, size))
        if not head:
            raise InputError(f"{self.name} has no rows.")
        self._peeked = itertools.chain(head, records)
        return head

    def look_ahead(self) -> Iterator[Record]:
        """The records from the start. `read` still gives them all, even if the stream can be read only once."""
        if not isinstance(self._dataset, Iterator):
            return self._open(0)
        self._peeked, records = itertools.tee(self._peeked or self._open(0))
        return records

    def read(self, epoch: int, seed: int | None) -> Iterator[Record]:
        """Yield one epoch's records. With a `seed`, they are shuffled within windows."""
        records, self._peeked = self._peeked, None
        if records is None or epoch:
            records = self._open(epoch)
        if seed is None:
            yield from records
            return
        while window := list(itertools.islice(records, SHUFFLE_WINDOW)):
            yield from shuffle(window, key(seed, epoch, window[0].number))

    def _open(self, epoch: int) -> Iterator[Record]:
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        iterator: Iterator[object] = user_code.call(self.name, iter, self._dataset)
        rows = _strip_arrow_nulls(self._dataset, _rows_or_errors(self.name, iterator))
        return (_make_record(self.name, index, row, {}) for index, row in enumerate(rows))


def open_source(name: str, dataset: object) -> Table | Stream:
    """Wrap what the user passed as the argument `name`, such as "train_dataset"."""
    if isinstance(dataset, Mapping):
        raise InputError(f"{name} is a mapping with the keys {list(dataset)}. Pass one split, or a list of dicts.")
    # Text and pandas' frames have a length and can be iterated, but not by rows.
    if not isinstance(dataset, str | bytes) and not hasattr(dataset, "iloc"):
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        if hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not is_stream:
            return Table(name, dataset)
        if isinstance(dataset, Iterable):
            return Stream(name, dataset)
    raise InputError(f"{name} is a {type(dataset).__name__}. Pass a `datasets` object or a list of dicts.")


def serialize_record(record: Record) -> bytes:
    """Return a record's content, which is the same in any process and whichever kind of data set held it."""
    stored = (
        source.get("bytes") if isinstance(source, Mapping) else source for source in image_rows.sources(record.fields)
    )
    digests = (pixels.digest(image) for image in stored if isinstance(image, bytes) or pixels.is_pil(image))
    return json.dumps(_to_canonical(record.fields)).encode() + b"".join(digests)


def record_bytes(record: Record) -> int:
    """What holding a record costs. An image that is in a file counts too, since checking it takes time."""

    def size(source: object) -> int:
        data = source.get("bytes") if isinstance(source, Mapping) else source
        return 3 * data.width * data.height if pixels.is_pil(data) else len(data) if isinstance(data, bytes) else 0

    return len(serialize_record(record)) + sum(
        max(size(source), _MIN_IMAGE_BYTES) for source in image_rows.sources(record.fields)
    )


def fingerprint(records: Iterable[Record]) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for record in records:
        digest.update(serialize_record(record))
    return digest.hexdigest()


def report_lost_targets(name: str, records: list[Record], targets: list[tuple[int, int]], cause: str) -> None:
    """Log the rows that have nothing to learn, or that lose targets to `cause`. Raise if a data set keeps none.

    `targets` has each record's count before and after `cause`. `name` is the data set's if these are all its records,
    and empty if they are one step's.
    """
    empty = [record for record, (before, _) in zip(records, targets, strict=True) if not before]
    emptied = [record for record, (before, after) in zip(records, targets, strict=True) if before and not after]
    shortened = sum(0 < after < before for before, after in targets)
    subject, rows = name or "This step", count(len(records), "row")
    if name and len(empty) + len(emptied) == len(records):
        if emptied:
            raise InputError(f"{name}: {cause} leaves nothing to learn in any of its {rows}. Raise max_length.")
        raise InputError(f"{name}: none of its {rows} has a token to learn. Check the labels.")
    if emptied:
        logger.warning(
            f"{subject}: {cause} leaves nothing to learn in {len(emptied):,} of {rows} "
            f"(the first is {emptied[0].where}), which are left out. Raise max_length to keep them."
        )
    if empty:
        logger.warning(
            f"{subject}: there is no token to learn in {len(empty):,} of {rows} (the first is {empty[0].where})."
        )
    if name and shortened:
        logger.info(f"{name}: {cause} shortens {count(shortened, 'row')}.")


def without_decoding(dataset: Any) -> Any:
    """`datasets` would decode every image of every row on every rank. Return a copy that gives them as stored."""

    def find_images(feature: Any) -> list[Any]:
        if isinstance(feature, dict):
            return [image for child in feature.values() for image in find_images(child)]
        if hasattr(feature, "feature"):
            return find_images(feature.feature)
        return [feature] if type(feature).__name__ == "Image" and feature.decode else []

    if not (hasattr(type(dataset), "features") and hasattr(dataset, "with_format") and find_images(dataset.features)):
        return dataset
    if hasattr(dataset, "decode"):  # a stream
        return dataset.decode(False)
    if dataset.format["type"] == "custom":  # the user's transform expects them decoded
        return dataset
    dataset = dataset.with_format(None, dataset.format["columns"])
    for image in find_images(dataset.info.features):
        image.decode = False
    return dataset


def _rows_or_errors(name: str, rows: Iterator[object]) -> Iterator[object]:
    """Yield the rows, with its `BadRowError` in place of one that cannot be read."""
    while True:
        try:
            yield user_code.call(name, next, rows)
        except BadRowError as error:
            yield error
        except StopIteration:
            return


def _strip_arrow_nulls(dataset: object, rows: Iterable[Any]) -> Iterator[object]:
    """Arrow gives each dict the keys of all others in its column. In tools and calls, a template would print them."""
    if not (hasattr(type(dataset), "features") and hasattr(dataset, "with_format")):
        return iter(rows)
    features = dataset.features or {}  # type: ignore[attr-defined]

    def strip(row: Mapping[str, object]) -> dict[str, object]:
        names = [name for name in (*_TOOL_COLUMNS, *_MESSAGE_COLUMNS, *_OPENAI_COLUMNS) if name in row]
        return {**row, **{name: _strip_nulls(_to_list(row[name]), features.get(name), name) for name in names}}

    return map(strip, rows)


def _strip_nulls(value: object, feature: object, name: str, in_tool: bool = False) -> object:
    """Remove the nulls inside tools and arguments. `feature` is the schema of `value`, which is stored under `name`."""
    in_tool = in_tool or name in (*_TOOL_COLUMNS, "arguments")
    if isinstance(value, list):
        return [_strip_nulls(item, getattr(feature, "feature", None), name, in_tool) for item in value]
    # A dict that is stored as JSON, and not as a struct, has only the user's own nulls.
    if not isinstance(value, dict) or not isinstance(feature, dict | None):
        return value
    return {
        field: _strip_nulls(item, (feature or {}).get(field), field, in_tool)
        for field, item in value.items()
        if item is not None or not in_tool
    }


def _make_record(name: str, index: int, row: object, defaults: dict[str, None]) -> Record:
    if isinstance(row, BadRowError):
        return Record(index, {}, fault=str(row))
    if not isinstance(row, Mapping):
        fault = f"{name}, row {index} is a {type(row).__name__}. Each row must be a dict of columns."
        return Record(index, {}, fault=fault)
    fields = defaults | {column: _to_list(value) for column, value in row.items()}
    return Record(index, fields, row.place if isinstance(row, LocatedRow) else "")


def _to_list(value: object) -> object:
    """A data set in NumPy format holds messages in arrays."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OU" else value


def _to_canonical(value: object) -> object:
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        pairs = [(str(name), _to_canonical(item)) for name, item in value.items() if item is not None]
        return sorted(pairs, key=lambda pair: pair[0])
    if isinstance(value, list | tuple):
        return [_to_canonical(item) for item in value]
    # An arbitrary object's repr holds its address, which differs from process to process.
    return _to_canonical(value.tolist()) if hasattr(value, "tolist") else type(value).__name__
