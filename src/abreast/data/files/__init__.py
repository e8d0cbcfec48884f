"""Rows from JSON, CSV and text files, as people save them. A file is read in one pass, and never held whole."""

from collections.abc import Iterator
from pathlib import Path

from abreast.data.files import objects, tables, text
from abreast.data.files.text import Reading
from abreast.data.located import Located
from abreast.errors import InputError

__all__ = ["READERS", "Reading", "read", "suffix"]

READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), objects.read),
    **dict.fromkeys((".csv", ".tsv"), tables.read),
    ".txt": text.read,
}


def suffix(path: Path) -> str:
    """The ending that tells the format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, reading: Reading) -> Iterator[Located]:
    rows = READERS[suffix(path)](path, reading)
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} has no rows.")
    yield first
    yield from rows
