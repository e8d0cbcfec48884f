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
            return header._replace(spaced=header.spaced and _goes_on_spaced(head[header.line :], header.separator))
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


def _goes_on_spaced(below: list[tuple[int, str]], separator: str) -> bool:
    """Someone may have typed the header above rows that a program wrote."""
    unquoted = re.sub(r'"[^"]*"?', " ", "".join(line for _, line in below)[:_LONGEST])
    return not re.search(f"[{separator}][^{separator} \n]", unquoted)


def _read(number: int, line: str, known: set[str]) -> Header:
    """The line, split by the separator that makes most of it."""

    def split(separator: str) -> Header:
        cells = next(csv.reader([line[:_LONGEST]], delimiter=separator, skipinitialspace=True))
        spaced = 0 < line.count(separator) == line.count(f"{separator} ") + line.endswith(f"{separator}\n")
        spaced &= f"{separator} " in line
        return Header(number, separator, cells, spaced, len(known.intersection(map(folded, cells))))

    return max(map(split, _SEPARATORS), key=lambda header: (header.known, header.filled, len(header.cells)))
