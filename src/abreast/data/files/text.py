"""What all readers share; and plain text, with a row on each line."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from abreast.data.files import decoding
from abreast.data.located import Located
from abreast.errors import InputError

ROW_LIMIT = 2**24  # characters


@dataclass(frozen=True)
class Reading:
    """A table's header is found by the `expected` names. A line of plain text goes in the `plain` column."""

    encoding: str | None = None
    expected: frozenset[str] = frozenset()
    plain: str = "text"
    warnings: decoding.Warnings = field(default_factory=decoding.Warnings)


def read(path: Path, reading: Reading) -> Iterator[Located]:
    for number, line in lines(path, reading):
        if line.strip():
            yield Located(f"{path}, line {number}", {reading.plain: line.rstrip()})


def lines(path: Path, reading: Reading, *, verbatim: bool = False) -> Iterator[tuple[int, str]]:
    for number, line in decoding.pieces(path, reading.encoding, ROW_LIMIT + 1, reading.warnings, verbatim=verbatim):
        if len(line) > ROW_LIMIT:
            raise too_long(f"{path}, line {number}")
        yield number, line


def too_long(place: str) -> InputError:
    return InputError(f"{place}: the row has over {ROW_LIMIT:,} characters. Split it, or close what it leaves open.")
