"""CSV and TSV. Every cell stays text, so `007` and `NA` are what they were; an empty one is None."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path

from abreast.data.files import header
from abreast.data.files.header import Header
from abreast.data.files.text import ROW_LIMIT, Reading, composed, lines, too_long
from abreast.data.located import Located
from abreast.errors import InputError
from abreast.log import count, logger

HEADER_WITHIN = 20  # lines
_QUOTE = "Put the cell in double quotes, and double any inside it."


def read(path: Path, reading: Reading) -> Iterator[Located]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    rest = lines(path, reading)
    head = list(itertools.islice(rest, HEADER_WITHIN))
    if (top := header.find(head, reading.expected)) is None:
        return
    if above := sum(bool(line.strip()) for _, line in head[: top.line - 1]):
        logger.warning(f"{path}: the header is in line {top.line}. Left out: {count(above, 'line')} above it.")
    records = _records(path, itertools.chain(head[top.line - 1 :], rest), top)
    names = header.names(*next(records))
    for place, cells in records:
        # Blank rows, the end of a code fence, and the header again, where files were joined.
        if "".join(cells).strip() and cells != ["```"] and not _repeats(names, cells):
            yield _row(place, names, cells)


def _records(path: Path, source: Iterator[tuple[int, str]], top: Header) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, and the place where it starts: a quoted cell may hold line ends."""
    taken: list[str] = []
    place, size = "", 0

    def watched() -> Iterator[str]:
        nonlocal place, size
        for number, line in source:
            place, size = (place, size + len(line)) if taken else (f"{path}, line {number}", len(line))
            if size > ROW_LIMIT:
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
        yield place, cells


def _unquoted(place: str, taken: list[str], separator: str, fault: str) -> list[str]:
    """TSV and lone columns are often written without quoting, and a cell may then start with a quotation."""
    if len(taken) > 1 or "end of data" in fault:
        raise InputError(f"{place}: a quote opens in this row, and no cell ends where it closes. {_QUOTE}")
    if separator not in ("\t", header.ONE_COLUMN):
        raise InputError(f"{place}: a cell goes on after its closing quote. {_QUOTE}")
    return taken[0].removesuffix("\n").split(separator)


def _repeats(names: list[str], cells: list[str]) -> bool:
    if len(names) < 2 or len(cells) < len(names):
        return False
    return all(header.name_of(cell) == name for name, cell in zip(names, cells, strict=False))


def _row(place: str, names: list[str], cells: list[str]) -> Located:
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        raise InputError(
            f"{place}: the row has {count(len(cells), 'cell')}, and the header {len(names)}. "
            "Give it one for each column, in double quotes if it holds a separator or a line end."
        )
    return Located(place, {name: _value(cell) for name, cell in zip(names, cells, strict=False) if name})


def _value(cell: str) -> str | None:
    """Spaces at both ends are padding. At one end they are meant, as in the completion " blue"."""
    padded = cell.startswith(" ") and cell.endswith(" ") and "\n" not in cell
    return composed(cell.strip(" ") if padded else cell) or None
