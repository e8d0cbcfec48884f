"""Reading CSV and TSV: finding the header and the dialect, then parsing the rows with `csv`.

Cells stay text, so `007` and `NA` do not change. An empty cell is None.
"""

import csv
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from abreast.data.columns import normalize_name
from abreast.data.rows import MAX_ROW_CHARS, LocatedRow, row_too_long_error
from abreast.errors import InputError
from abreast.log import count

NumberedLine = tuple[int, str]

_NO_DELIMITER = "\x1f"  # in no file, so that the commas in a table of one column stay text
_DELIMITERS = (_NO_DELIMITER, ",", "\t", ";", "|")
_HEADER_SEARCH_LINES = 20
_HEADER_SEARCH_CHARS = 2**16
_MAX_TITLE_LINES = 3  # more consecutive lines of one shape are a table
_COLUMN_NAME = re.compile(r"(\S+( \S+){0,3}(?<![.?!]))?")  # up to four words that are not a sentence
_TITLE_CELL = re.compile(r"^#.|\b\d{4}\b|:$")  # a comment, a year or a label
_CODE_FENCE = "```"
_QUOTING_ADVICE = "Put the cell in double quotes, and double any inside it."


class _Header(NamedTuple):
    """A line, parsed as if it were the header."""

    line_number: int
    delimiter: str
    cells: list[str]
    space_after: bool  # each delimiter, as in `a, b`
    space_around: bool  # as in `a | b`
    num_expected: int  # cells that name an expected column

    @property
    def num_filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("# ")

    @property
    def is_unambiguous(self) -> bool:
        """Whether it can only be a header. Prose may hold a column's name between commas, but has spaces after them."""
        return self.num_expected > 1 or (self.num_expected == 1 and self.num_filled > 1 and not self.space_after)


class _Record(NamedTuple):
    place: str  # of its first line
    cells: list[str]
    text: str  # as in the file, without the last line end


def read_table(
    path: Path, lines: Iterator[NumberedLine], expected_columns: frozenset[str], warn: Callable[[str, str], None]
) -> Iterator[LocatedRow]:
    """Yield the rows in `lines`, which have their original line ends. `warn` takes a place and a message."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    header = _find_header(head, expected_columns)
    if header is None:
        return
    header_index = header.line_number - 1
    preamble = [text for _, line in head[:header_index] if (text := line.lstrip("\ufeff").strip())]
    if preamble:
        left_out = count(len(preamble), "line")
        warn(str(path), f"the header is in line {header.line_number}. Left out: {left_out} above it.")

    records = _parse_records(path, itertools.chain(head[header_index:], lines), header)
    names = _column_names(next(records))
    records = (record for record in records if not _is_blank(record))
    if any(text.startswith(_CODE_FENCE) for text in preamble):  # the table was copied from Markdown
        records = _drop_closing_fence(records)
    for record in records:
        if _repeats_header(record, names):
            warn(record.place, "the row repeats the header, and is left out, as are any others that do.")
            continue
        if "\r" in record.text:
            warn(record.place, "a cell holds a carriage return, which is kept. Remove it if it is not meant.")
        if '"' not in record.text and any(cell[:1] == " " == cell[-1:] for cell in record.cells):
            warn(record.place, "a cell has spaces at both ends, which are kept. Remove them if they are padding.")
        yield _to_row(record, names)


# Finding the header


def _find_header(head: list[NumberedLine], expected_columns: frozenset[str]) -> _Header | None:
    """Return the header among a file's first lines, with the dialect of the rows. None if all are blank."""
    lines = [line.removeprefix("\ufeff").rstrip("\r\n")[:_HEADER_SEARCH_CHARS] + "\n" for _, line in head]
    expected = set(map(normalize_name, expected_columns))
    candidates = [
        _parse_header(number, line, expected)
        for (number, _), line in zip(head, lines, strict=True)
        if line.strip(' \t\n,;|"')
    ]
    if not candidates:
        return None
    header = _choose_header(candidates, lines)
    space_after = _rows_have_space_after(header, lines[header.line_number :])
    return header._replace(space_after=space_after, space_around=space_after and header.space_around)


def _parse_header(line_number: int, line: str, expected: set[str]) -> _Header:
    """Split `line` by the delimiter that gives the most expected names, and then the most cells."""

    def split(delimiter: str) -> _Header:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        num_spaced = line.count(f"{delimiter} ")
        num_trailing = int(line.endswith(f"{delimiter}\n"))
        return _Header(
            line_number,
            delimiter,
            cells,
            space_after=num_spaced > 0 and num_spaced + num_trailing == line.count(delimiter),
            space_around=f" {delimiter} " in line,
            num_expected=len(expected.intersection(map(normalize_name, cells))),
        )

    return max(map(split, _DELIMITERS), key=lambda header: (header.num_expected, header.num_filled, len(header.cells)))


def _choose_header(candidates: list[_Header], lines: list[str]) -> _Header:
    """The first line that names an expected column, unless it is a title or a row. Else the first of several cells."""
    for index, candidate in enumerate(candidates):
        is_last = index + 1 == len(candidates)
        is_title = candidate.num_filled == 1 and not is_last and _starts_table(candidates[index + 1], lines)
        if candidate.num_expected and not is_title:
            return next((above for above in candidates[:index] if _is_row_under(above, candidate, lines)), candidate)
    return next((line for line in candidates if line.num_filled > 1 and not line.is_comment), candidates[0])


def _starts_table(header: _Header, lines: list[str]) -> bool:
    below = (line for line in lines[header.line_number :] if line.strip())
    first_row = next(csv.reader(below, delimiter=header.delimiter, skipinitialspace=True), [])
    return header.is_unambiguous and (header.num_expected > 1 or len(first_row) == len(header.cells))


def _is_row_under(header: _Header, candidate: _Header, lines: list[str]) -> bool:
    """Whether `candidate`, which holds an expected name, is only data under an earlier `header` of unknown names."""
    reader = csv.reader(lines[header.line_number :], delimiter=header.delimiter, skipinitialspace=header.space_after)
    rows = []  # down to the one that the candidate is in
    last_row_start = header.line_number + 1
    for cells in reader:
        rows.append(cells)
        row_end = header.line_number + reader.line_num
        if row_end >= candidate.line_number:
            break
        last_row_start = row_end + 1

    filled_rows = [cells for cells in rows if "".join(cells).strip()]
    if header.is_comment or any(len(cells) != len(header.cells) for cells in filled_rows):
        return False
    contiguous = len(filled_rows) == len(rows)
    too_many_for_titles = contiguous and len(rows) > _MAX_TITLE_LINES
    if header.num_filled == 1:
        return too_many_for_titles and not candidate.is_unambiguous
    inside_quoted_cell = last_row_start != candidate.line_number
    if inside_quoted_cell or too_many_for_titles:
        return True
    if candidate.num_expected > 1 or any(_TITLE_CELL.search(cell) for cell in header.cells):
        return False
    looks_like_names = all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in rows[-1])
    return not looks_like_names or (contiguous and header.space_after == candidate.space_after)


def _rows_have_space_after(header: _Header, rows: list[str]) -> bool:
    """The rows decide, since someone may have typed the header above rows that a program wrote, or the reverse."""
    delimiter = header.delimiter
    text = re.sub(r'"[^"]*"?', '"', "".join(rows)[:_HEADER_SEARCH_CHARS])  # each quoted cell becomes one quote
    if re.search(f'[{delimiter}][^{delimiter} "\n]', text):
        return False
    return header.space_after or (f'{delimiter} "' in text and f'{delimiter}"' not in text)


# Parsing the rows


def _parse_records(path: Path, lines: Iterator[NumberedLine], header: _Header) -> Iterator[_Record]:
    """A quoted cell may hold line ends, so a record may span several lines."""
    record_lines: list[str] = []
    place = ""

    def track_lines() -> Iterator[str]:
        nonlocal place
        size = 0
        for number, line in lines:
            if not record_lines:
                place, size = f"{path}, line {number}", 0
                line = line.removeprefix("\ufeff")  # joined files have a byte-order mark at each join
            size += len(line)
            if size > MAX_ROW_CHARS:
                raise row_too_long_error(place)
            record_lines.append(line)
            yield line

    reader = csv.reader(track_lines(), delimiter=header.delimiter, skipinitialspace=header.space_after, strict=True)
    while True:
        record_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _split_without_quoting(place, record_lines, header.delimiter, error)
        text = "".join(record_lines).rstrip("\r\n")
        yield _Record(place, _strip_padding(cells, text) if header.space_around else cells, text)


def _split_without_quoting(place: str, lines: list[str], delimiter: str, error: csv.Error) -> list[str]:
    """TSV and single columns are often written without quoting, and a cell may then start with a quotation."""
    if len(lines) > 1 or "end of data" in str(error):
        raise InputError(f"{place}: a quote opens in this row, and no cell ends where it closes. {_QUOTING_ADVICE}")
    if delimiter not in ("\t", _NO_DELIMITER):
        raise InputError(f"{place}: a cell goes on after its closing quote. {_QUOTING_ADVICE}")
    return lines[0].rstrip("\r\n").split(delimiter)


def _strip_padding(cells: list[str], text: str) -> list[str]:
    """Strip the spaces after unquoted cells. `csv` does not say which those are, so this follows the raw `text`."""
    stripped = []
    for cell in cells:
        text = text.lstrip(" ")
        if text.startswith('"'):
            stripped.append(cell)
            raw_length = len(cell) + cell.count('"') + 2
        else:
            stripped.append(cell.rstrip(" "))
            raw_length = len(cell)
        text = text[raw_length + 1 :]
    return stripped


def _column_names(header: _Record) -> list[str]:
    """Return a name for each column: "" where it has none, and nothing for such columns at the end."""
    names = [_column_name(cell) for cell in header.cells]
    seen = set()
    for name in filter(None, names):
        if normalize_name(name) in seen:
            raise InputError(f"{header.place}: two columns are named {name!r:.40}. Rename or remove one of them.")
        seen.add(normalize_name(name))
    while names and not names[-1]:
        names.pop()
    return names


def _column_name(cell: str) -> str:
    return "_".join(unicodedata.normalize("NFC", cell).lower().split())


def _is_blank(record: _Record) -> bool:
    """White space in quotes counts as text."""
    content = "".join(record.cells)
    return not content or (content.isspace() and '"' not in record.text)


def _drop_closing_fence(records: Iterator[_Record]) -> Iterator[_Record]:
    for record, following in itertools.pairwise(itertools.chain(records, [None])):
        if record and (following or record.text.strip() != _CODE_FENCE):
            yield record


def _repeats_header(record: _Record, names: list[str]) -> bool:
    """Files that were joined have the header again at each join."""
    if len(names) < 2 or len(record.cells) < len(names):
        return False
    return all(_column_name(cell) == name for name, cell in zip(names, record.cells, strict=False))


def _to_row(record: _Record, names: list[str]) -> LocatedRow:
    place, cells, _ = record
    if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
        raise InputError(
            f"{place}: the row has {count(len(cells), 'cell')}, and the header {len(names)}. "
            "Give it one for each column, in double quotes if it holds a separator or a line end."
        )
    return LocatedRow(place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name})
