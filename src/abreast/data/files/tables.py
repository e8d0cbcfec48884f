"""CSV and TSV. Every cell stays the text that it is, so `007` and `NA` do; an empty one is None."""

import csv
import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from abreast.data.files import header
from abreast.data.files.header import Header
from abreast.data.files.text import ROW_LIMIT, Reading, lines, too_long
from abreast.data.located import Located
from abreast.errors import InputError
from abreast.log import count

HEADER_WITHIN = 20  # lines
_FENCE = "```"
_QUOTE = "Put the cell in double quotes, and double any inside it."


class _Record(NamedTuple):
    """A row's cells, the place where it starts, and its `text` in the file without the last line end."""

    place: str
    cells: list[str]
    text: str


def read(path: Path, reading: Reading) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    rest = lines(path, reading, verbatim=True)
    head = list(itertools.islice(rest, HEADER_WITHIN))
    if (top := header.find(head, reading.expected)) is None:
        return
    above = [text for _, line in head[: top.line - 1] if (text := line.lstrip("\ufeff").strip())]
    warn = functools.partial(reading.warnings.once, path)
    if above:
        warn(str(path), f"the header is in line {top.line}. Left out: {count(len(above), 'line')} above it.")
    records = _records(path, itertools.chain(head[top.line - 1 :], rest), top)
    first = next(records)
    names = header.names(first.place, first.cells)
    records = (record for record in records if not _is_blank(record))
    if any(text.startswith(_FENCE) for text in above):  # the table was copied from Markdown
        records = _without_closing_fence(records)
    for record in records:
        if _repeats(names, record.cells):
            warn(record.place, "the row repeats the header, and is left out, as are any others that do.")
            continue
        if "\r" in record.text:
            warn(record.place, "a cell holds a carriage return, which is kept. Remove it if it is not meant.")
        if '"' not in record.text and any(cell[:1] == " " == cell[-1:] for cell in record.cells):
            warn(record.place, "a cell has spaces at both ends, which are kept. Remove them if they are padding.")
        yield _row(record, names)


def _records(path: Path, source: Iterator[tuple[int, str]], top: Header) -> Iterator[_Record]:
    """A quoted cell may hold line ends, so a record may span lines."""
    taken: list[str] = []
    place, size = "", 0

    def watched() -> Iterator[str]:
        nonlocal place, size
        for number, line in source:
            if not taken:
                # Files that were joined end to end have a byte-order mark at each join.
                place, size, line = f"{path}, line {number}", 0, line.removeprefix("\ufeff")
            if (size := size + len(line)) > ROW_LIMIT:
                raise too_long(place)
            taken.append(line)
            yield line

    reader = csv.reader(watched(), delimiter=top.separator, skipinitialspace=top.spaced, strict=True)
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _unquoted(place, taken, top.separator, str(error))
        text = "".join(taken).rstrip("\r\n")
        yield _Record(place, _unpadded(cells, text) if top.padded else cells, text)


def _unquoted(place: str, taken: list[str], separator: str, fault: str) -> list[str]:
    """TSV and lone columns are often written without quoting, and a cell may then start with a quotation."""
    if len(taken) > 1 or "end of data" in fault:
        raise InputError(f"{place}: a quote opens in this row, and no cell ends where it closes. {_QUOTE}")
    if separator not in ("\t", header.ONE_COLUMN):
        raise InputError(f"{place}: a cell goes on after its closing quote. {_QUOTE}")
    return taken[0].rstrip("\r\n").split(separator)


def _unpadded(cells: list[str], text: str) -> list[str]:
    """Without the spaces after cells that are not quoted. `csv` does not say which those are, so follow the `text`."""
    found = []
    for cell in cells:
        text = text.lstrip(" ")
        quoted = text.startswith('"')
        found.append(cell if quoted else cell.rstrip(" "))
        text = text[len(cell) + quoted * (cell.count('"') + 2) + 1 :]
    return found


def _is_blank(record: _Record) -> bool:
    """White space in quotes is text."""
    content = "".join(record.cells)
    return not content or (content.isspace() and '"' not in record.text)


def _without_closing_fence(records: Iterator[_Record]) -> Iterator[_Record]:
    for record, following in itertools.pairwise(itertools.chain(records, [None])):
        if record and (following or record.text.strip() != _FENCE):
            yield record


def _repeats(names: list[str], cells: list[str]) -> bool:
    """Whether a row is the header again, as where files were joined."""
    if len(names) < 2 or len(cells) < len(names):
        return False
    return all(header.name_of(cell) == name for name, cell in zip(names, cells, strict=False))


def _row(record: _Record, names: list[str]) -> Located:
    place, cells, _ = record
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        raise InputError(
            f"{place}: the row has {count(len(cells), 'cell')}, and the header {len(names)}. "
            "Give it one for each column, in double quotes if it holds a separator or a line end."
        )
    return Located(place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name})
