"""What all readers share; and plain text, with a row on each line."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from abreast.data.files import decoding
from abreast.data.located import Located
from abreast.errors import InputError

ROW_LIMIT = 2**24  # characters
_LOOSE_ACCENTS = re.compile(r"\w[\u0300-\u036f\u3099\u309a]+")


@dataclass(frozen=True)
class Reading:
    """A table's header is found by the `expected` names. A line of plain text goes in the `plain` column."""

    encoding: str | None = None
    expected: frozenset[str] = frozenset()
    plain: str = "text"


def read(path: Path, reading: Reading) -> Iterator[Located]:
    for number, line in lines(path, reading):
        if line.strip():
            yield Located(f"{path}, line {number}", {reading.plain: composed(line.rstrip())})


def lines(path: Path, reading: Reading) -> Iterator[tuple[int, str]]:
    for number, line in decoding.pieces(path, reading.encoding, ROW_LIMIT + 1):
        if len(line) > ROW_LIMIT:
            raise too_long(f"{path}, line {number}")
        yield number, line


def composed(text: str) -> str:
    """Join accents to their letters. Stored apart, they look the same and give other tokens."""
    return text if text.isascii() else _LOOSE_ACCENTS.sub(lambda found: unicodedata.normalize("NFC", found[0]), text)


def too_long(place: str) -> InputError:
    return InputError(f"{place}: the row has over {ROW_LIMIT:,} characters. Split it, or close what it leaves open.")
