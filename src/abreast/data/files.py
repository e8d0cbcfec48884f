"""Reading rows from JSON, CSV and text files, as people save them. A file is read in one pass, and never held whole.

The command reads its YAML file with `decode_lines` before it sets that file's environment variables, so this module
must not import numpy or torch.
"""

import codecs
import functools
import gzip
import io
import json
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import charset_normalizer

from abreast.data.columns import normalize_name
from abreast.data.rows import MAX_ROW_CHARS, LocatedRow, row_too_long_error
from abreast.data.tables import read_table
from abreast.errors import InputError
from abreast.log import logger

MAX_JSON_DEPTH = 32
_JSON_BLOCK_CHARS = 2**16
_LONGEST_JSON_ESCAPE = len(r"\ud83d\ude00")
_BETWEEN_JSON_ROWS = re.compile(r"[\s,]*")
_TOO_DEEP = f"it is nested over {MAX_JSON_DEPTH} levels deep. Flatten it."

_DETECTION_BYTES = 2**23  # from the start of a file
# Other code pages cannot be told apart reliably, so the user must name them.
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_MAX_CHAOS = 0.2  # charset-normalizer's default threshold
_ESCAPED_BYTE = re.compile("[\udc00-\udcff]")
_COMBINING_ACCENT = re.compile("[\u0300-\u036f\u3099\u309a]")
_ACCENT_WARNING = (
    "accents are stored apart from their letters. They are kept so, and may give other tokens than the usual form. "
    "If that is not meant, normalise the file to NFC."
)
_ENCODING_ADVICE = "Save the file as UTF-8, or name its encoding, as in --dataset_encoding gbk."


@dataclass(frozen=True)
class ReadOptions:
    """`expected_columns` locate a table's header. The lines of a text file go in `text_column`."""

    encoding: str | None = None
    expected_columns: frozenset[str] = frozenset()
    text_column: str = "text"
    _warned: set[tuple[Path, str]] = field(default_factory=set, init=False)

    def warn_once(self, path: Path, place: str, message: str) -> None:
        """Log `message` once for each file, however often a stream reads it."""
        if (path, message) not in self._warned:
            self._warned.add((path, message))
            logger.warning(f"{place}: {message}")


def format_suffix(path: Path) -> str:
    """Return the suffix that tells the format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_rows(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    """Yield the rows of a file whose format suffix is in `READERS`. A file without rows is an error."""
    rows = READERS[format_suffix(path)](path, options)
    first = next(rows, None)
    if first is None:
        raise InputError(f"{path} has no rows.")
    yield first
    yield from rows


# Text and CSV


def _read_text(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    for number, line in _whole_lines(path, options):
        if line.strip():
            yield LocatedRow(f"{path}, line {number}", {options.text_column: line.rstrip()})


def _read_csv(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    lines = _whole_lines(path, options, verbatim=True)
    return read_table(path, lines, options.expected_columns, functools.partial(options.warn_once, path))


def _whole_lines(path: Path, options: ReadOptions, *, verbatim: bool = False) -> Iterator[tuple[int, str]]:
    for number, line in decode_lines(path, options, MAX_ROW_CHARS + 1, verbatim=verbatim):
        if len(line) > MAX_ROW_CHARS:
            raise row_too_long_error(f"{path}, line {number}")
        yield number, line


# JSON


def _read_json(path: Path, options: ReadOptions) -> Iterator[LocatedRow]:
    """Yield objects that follow one another, lie in a list, or lie under one key, whatever the file's suffix."""
    scanner = _JSONScanner(path, options)
    for index, row in enumerate(scanner.rows()):
        if index == 0 and not scanner.peek():  # the file's only object
            yield from _unwrap_rows(row, options.expected_columns)
        else:
            yield row


def _unwrap_rows(root: LocatedRow, expected_columns: frozenset[str]) -> list[LocatedRow]:
    """A file's only object is either a row, or holds the rows, as in {"data": [...]}."""
    keys = [key for key, value in root.items() if isinstance(value, list) and set(map(type, value)) == {dict}]
    has_expected_column = set(map(normalize_name, root)) & set(map(normalize_name, expected_columns))
    if not keys or has_expected_column:
        return [root]
    if len(keys) > 1:
        raise InputError(f"{root.place}: there are rows under {keys[0]!r} and {keys[1]!r}. Give each its own file.")
    return [LocatedRow(f"{root.place}, {keys[0]}[{index}]", row) for index, row in enumerate(root[keys[0]])]


class _JSONScanner:
    """Feeds `json`'s decoder a file block by block, and tracks the line in which each object starts."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self._path = path
        self._chunks = decode_lines(path, options, MAX_ROW_CHARS)
        self._decoder = json.JSONDecoder(object_pairs_hook=_build_object)
        self._buffer = ""
        self._position = 0
        self._line = 1

    def rows(self) -> Iterator[LocatedRow]:
        list_start = None  # the place of the open list, if there is one
        while character := self.peek():
            if character == "[" and list_start is None:
                list_start = self._place
                self._advance(1)
            elif character == "]" and list_start is not None:
                list_start = None
                self._advance(1)
            else:
                yield self._read_row()
        if list_start is not None:
            raise InputError(f"{list_start}: the list that starts here has no end. Was the file cut short?")

    def peek(self) -> str:
        """Skip white space and commas, and return the next character, or "" at the end of the file."""
        while True:
            if gap := _BETWEEN_JSON_ROWS.match(self._buffer, self._position):
                self._advance(len(gap[0]))
            if self._position < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._position : self._position + 1]

    @property
    def _place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _advance(self, length: int) -> None:
        self._line += self._buffer.count("\n", self._position, self._position + length)
        self._position += length

    def _fill_buffer(self) -> bool:
        """At least double the unread text, so that a long row is parsed only a few times. False at the file's end."""
        unread = self._buffer[self._position :]
        needed = max(len(unread), _JSON_BLOCK_CHARS)
        chunks = []
        for _, chunk in self._chunks:
            chunks.append(chunk)
            needed -= len(chunk)
            if needed <= 0:
                break
        if chunks:
            self._buffer, self._position = unread + "".join(chunks), 0
        return bool(chunks)

    def _read_row(self) -> LocatedRow:
        value, length = self._decode_value()
        place = self._place
        if length > MAX_ROW_CHARS:
            raise row_too_long_error(place)
        if not isinstance(value, dict):
            raise InputError(f'{place}: it holds {value!r:.40}, where an object is needed, as in {{"text": ...}}.')
        self._advance(length)
        return LocatedRow(place, value)

    def _decode_value(self) -> tuple[object, int]:
        """Return the next value and its length in characters."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
                _check_depth(value, MAX_JSON_DEPTH)
                return value, end - self._position
            except json.JSONDecodeError as error:
                near_end = error.pos + _LONGEST_JSON_ESCAPE > len(self._buffer)
                incomplete = near_end or error.msg.startswith("Unterminated")
                if incomplete and len(self._buffer) - self._position > MAX_ROW_CHARS:
                    raise row_too_long_error(self._place) from None
                if not (incomplete and self._fill_buffer()):
                    raise self._syntax_error(error) from None
            except RecursionError:
                raise InputError(f"{self._place}: {_TOO_DEEP}") from None
            except ValueError as error:
                raise InputError(f"{self._place}: {error}") from None

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        line = self._line + self._buffer.count("\n", self._position, error.pos)
        excerpt = self._buffer[error.pos : error.pos + 30]
        if not excerpt:
            where = "at the end of the file"
        elif line == self._line:
            where = f"at {excerpt!r}"
        else:
            where = f"at {excerpt!r} in line {line}"
        problem = re.sub(r"( starting)? at$", "", error.msg)
        return InputError(f"{self._place}: it is not JSON. {problem} {where}. Mend or remove the row.")


def _build_object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    result: dict[str, object] = {}
    for key, value in pairs:
        if key in result and result[key] != value:
            raise InputError(f"the key {key!r:.40} is there twice. Remove one of them.")
        result[key] = value
    return result


def _check_depth(value: object, levels_left: int) -> None:
    if isinstance(value, list | dict):
        if not levels_left:
            raise InputError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, levels_left - 1)


READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _read_json),
    **dict.fromkeys((".csv", ".tsv"), _read_csv),
    ".txt": _read_text,
}


# Bytes to lines


def decode_lines(
    path: Path, options: ReadOptions, max_chars: int, *, verbatim: bool = False
) -> Iterator[tuple[int, str]]:
    """Yield each line of a file with its number. A line of over `max_chars` comes in several chunks.

    Unless `verbatim`, lines end in "\\n" and lose a leading byte-order mark, which joined files have at each join.
    """
    encoding = options.encoding
    try:
        file = gzip.open(path) if path.suffix.lower() == ".gz" else io.FileIO(str(path))  # noqa: SIM115
        with io.BufferedReader(file, _DETECTION_BYTES) as buffered:
            encoding = encoding or _detect_encoding(path, buffered.peek(), options)
            text = io.TextIOWrapper(buffered, encoding, "abreast.escape", newline="" if verbatim else None)
            number = 1
            while chunk := text.readline(max_chars):
                if not chunk.isascii():
                    if _ESCAPED_BYTE.search(chunk):
                        raise InputError(f"{path}, line {number}: it is not in {encoding}. {_ENCODING_ADVICE}")
                    if _COMBINING_ACCENT.search(chunk) and not unicodedata.is_normalized("NFC", chunk):
                        options.warn_once(path, f"{path}, line {number}", _ACCENT_WARNING)
                yield number, chunk if verbatim else chunk.removeprefix("\ufeff")
                if chunk.endswith(("\n", "\r")):
                    number += 1
    except UnicodeError as error:
        raise InputError(f"{path} is not in {encoding}: {error}. {_ENCODING_ADVICE}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _escape_bytes(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, but for bytes below 128 too. It defers a decoding error until its line is known."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("abreast.escape", _escape_bytes)


def _detect_encoding(path: Path, head: bytes, options: ReadOptions) -> str:
    if len(head) == _DETECTION_BYTES:
        head = _trim_to_character_boundary(head)
    matches = charset_normalizer.from_bytes(head, cp_isolation=_DETECTED_ENCODINGS, threshold=math.inf)
    # Scores alone would garble some UTF-8: a multiplication sign looks more chaotic than its two bytes in cp1252.
    for match in matches:
        if match.bom or (match.encoding == "utf_8" and b"\0" not in head):
            return match.encoding.replace("_", "-")

    best = matches.best()
    if best is None or best.chaos >= _MAX_CHAOS:
        raise InputError(f"{path} is not in UTF-8, UTF-16, UTF-32 or Windows-1252. {_ENCODING_ADVICE}")
    encoding, text = best.encoding.replace("_", "-"), str(best)
    non_ascii = re.search(r"[^\x01-\x7f]", text)
    start = non_ascii.start() if non_ascii else 0
    excerpt = text[max(0, start - 15) : start + 25]
    warning = f"it is read as {encoding}, which gives {excerpt!r}. If that is wrong, use --dataset_encoding."
    options.warn_once(path, str(path), warning)
    return encoding


def _trim_to_character_boundary(head: bytes) -> bytes:
    """Cut where a character ends in UTF-8, UTF-16 and UTF-32 alike: after an ASCII byte that is in no surrogate."""
    for end in range(len(head), 0, -4):
        if head[end - 1] < 0x80 and not 0xD8 <= head[end - 2] <= 0xDF:
            return head[:end]
    return b""
