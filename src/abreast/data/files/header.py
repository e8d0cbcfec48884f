"""Finding a table's header, and how its cells are separated."""

import csv
import re
import unicodedata
from typing import NamedTuple

from abreast.data.columns import folded
from abreast.errors import InputError

ONE_COLUMN = "\x1f"  # a separator that no file has, so that commas in a lone column stay text
_SEPARATORS = (ONE_COLUMN, ",", "\t", ";", "|")
_LONGEST = 2**16
_MOST_TITLES = 3  # lines of one shape, one after another. More of them are a table.
_NAME = re.compile(r"(\S+( \S+){0,3}(?<![.?!]))?")
_NOTE = re.compile(r"^#.|\b\d{4}\b|:$")

Lines = list[tuple[int, str]]


class Header(NamedTuple):
    """A line, read as a header. `known` counts its cells that name an expected column.

    `spaced` says that a space follows each separator, and `padded` that one also comes before it.
    """

    line: int
    separator: str
    cells: list[str]
    spaced: bool
    padded: bool
    known: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find(head: Lines, expected: frozenset[str]) -> Header | None:
    """The first line that names an expected column, if it is no title or row. Else the first with several cells."""
    head = [(number, line.removeprefix("\ufeff").rstrip("\r\n")[:_LONGEST] + "\n") for number, line in head]
    known = {*map(folded, expected)}
    found = [_read(number, line, known) for number, line in head if line.strip(' \t\n,;|"')]
    if not found:
        return None
    for place, header in enumerate(found):
        titled = header.filled == 1 and any(_starts_a_table(later, head) for later in found[place + 1 : place + 2])
        if header.known and not titled:
            top = next((earlier for earlier in found[:place] if _heads(earlier, header, head)), header)
            break
    else:
        top = next((line for line in found if line.filled > 1 and not line.cells[0].startswith("# ")), found[0])
    spaced = _is_spaced(top, head[top.line :])
    return top._replace(spaced=spaced, padded=spaced and top.padded)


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
    return "_".join(unicodedata.normalize("NFC", cell).lower().split())


def _is_rich(header: Header) -> bool:
    """Whether it can only be a header: a line of text may hold a known word between commas, but it also has spaces."""
    return header.known > 1 or (header.known == 1 and header.filled > 1 and not header.spaced)


def _starts_a_table(header: Header, head: Lines) -> bool:
    below = (text for _, text in head[header.line :] if text.strip())
    first = next(csv.reader(below, delimiter=header.separator, skipinitialspace=True), [])
    return _is_rich(header) and (header.known > 1 or len(first) == len(header.cells))


def _heads(earlier: Header, line: Header, head: Lines) -> bool:
    """Whether a `line` that holds a known word is only data, under an `earlier` header whose names are not known."""
    reader = csv.reader(
        (text for _, text in head[earlier.line :]), delimiter=earlier.separator, skipinitialspace=earlier.spaced
    )
    rows, start = [], earlier.line + 1  # down to the row that `line` is in, and where that starts
    for cells in reader:
        rows.append(cells)
        if earlier.line + reader.line_num >= line.line:
            break
        start = earlier.line + reader.line_num + 1
    filled = [cells for cells in rows if "".join(cells).strip()]
    if any(len(cells) != len(earlier.cells) for cells in filled) or earlier.cells[0].startswith("# "):
        return False
    unbroken = len(filled) == len(rows)
    if earlier.filled == 1:
        return unbroken and len(rows) > _MOST_TITLES and not _is_rich(line)
    if start != line.line or (unbroken and len(rows) > _MOST_TITLES):
        return True
    if line.known > 1 or any(_NOTE.search(cell) for cell in earlier.cells):
        return False
    return not all(_NAME.fullmatch(cell.strip()) for cell in rows[-1]) or (unbroken and earlier.spaced == line.spaced)


def _is_spaced(header: Header, below: Lines) -> bool:
    """The rows decide, since someone may have typed the header above those that a program wrote, or the reverse."""
    bare, separator = re.sub(r'"[^"]*"?', '"', "".join(line for _, line in below)[:_LONGEST]), header.separator
    if re.search(f'[{separator}][^{separator} "\n]', bare):
        return False
    return header.spaced or (f'{separator} "' in bare and f'{separator}"' not in bare)


def _read(number: int, line: str, known: set[str]) -> Header:
    """The line, split by the separator that makes most of it."""

    def split(separator: str) -> Header:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        spaced = 0 < line.count(separator) == line.count(f"{separator} ") + line.endswith(f"{separator}\n")
        spaced &= f"{separator} " in line
        padded = f" {separator} " in line
        return Header(number, separator, cells, spaced, padded, len(known.intersection(map(folded, cells))))

    return max(map(split, _SEPARATORS), key=lambda header: (header.known, header.filled, len(header.cells)))
