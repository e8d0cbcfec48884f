"""Finding a table's header, and how its cells are separated."""

import csv
import re
from typing import NamedTuple

from abreast.data.columns import folded
from abreast.data.files.text import composed
from abreast.errors import InputError

ONE_COLUMN = "\x1f"  # a separator that no file has, so that commas in a lone column stay text
_SEPARATORS = (ONE_COLUMN, ",", "\t", ";", "|")
_LONGEST = 2**16


class Header(NamedTuple):
    """`spaced` says that a space follows each separator."""

    line: int
    separator: str
    cells: list[str]
    spaced: bool
    known: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find(head: list[tuple[int, str]], expected: frozenset[str]) -> Header | None:
    """The first line that names an expected column, unless it is a title. Else the first with several cells."""
    known = {*map(folded, expected)}
    found = [_read(number, line, known) for number, line in head if line.strip(' \t\n,;|"')]
    for place, header in enumerate(found):
        titled = header.filled == 1 and any(_is_rich(later) for later in found[place + 1 : place + 2])
        if header.known and not titled:
            top = next((earlier for earlier in found[:place] if _heads(earlier, header)), header)
            return top._replace(spaced=_is_spaced(top, head[top.line :]))
    return next((header for header in found if header.filled > 1), found[0] if found else None)


def names(place: str, cells: list[str]) -> list[str]:
    """In lower case, with `_` for spaces. A column without a name has "", and those at the end are left off."""
    found = list(map(name_of, cells))
    seen = set()
    for name in filter(None, found):
        if folded(name) in seen:
            raise InputError(f"{place}: two columns are named {name!r:.40}. Rename or remove one of them.")
        seen.add(folded(name))
    while found and not found[-1]:
        found.pop()
    return found


def name_of(cell: str) -> str:
    return "_".join(composed(cell).lower().split())


def _is_rich(header: Header) -> bool:
    """Whether it can only be a header: a line of text may hold a known word between commas, but it also has spaces."""
    return header.known > 1 or (header.known == 1 and header.filled > 1 and not header.spaced)


def _heads(earlier: Header, line: Header) -> bool:
    """Whether a line with one known word is only a row, under a header of names that are not known."""
    alike = (earlier.separator, earlier.filled) == (line.separator, line.filled) and earlier.filled > 1
    return line.known == 1 and alike and not earlier.spaced and not re.search(r"\d{4}|^#", "".join(earlier.cells))


def _is_spaced(header: Header, below: list[tuple[int, str]]) -> bool:
    """The rows decide, since someone may have typed the header above those that a program wrote, or the reverse."""
    bare, separator = re.sub(r'"[^"]*"?', '"', "".join(line for _, line in below)[:_LONGEST]), header.separator
    if re.search(f'[{separator}][^{separator} "\n]', bare):
        return False
    return header.spaced or (f'{separator} "' in bare and f'{separator}"' not in bare)


def _read(number: int, line: str, known: set[str]) -> Header:
    """The line, split by the separator that makes most of it."""

    def split(separator: str) -> Header:
        cells = next(csv.reader([line[:_LONGEST]], delimiter=separator, skipinitialspace=True))
        spaced = 0 < line.count(separator) == line.count(f"{separator} ") + line.endswith(f"{separator}\n")
        spaced &= f"{separator} " in line
        return Header(number, separator, cells, spaced, len(known.intersection(map(folded, cells))))

    return max(map(split, _SEPARATORS), key=lambda header: (header.known, header.filled, len(header.cells)))
