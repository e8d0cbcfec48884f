"""JSON: objects one after another, as in JSONL, or in a list. A file may be either, whatever its name."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.data.columns import folded
from abreast.data.files import decoding
from abreast.data.files.text import ROW_LIMIT, Reading, too_long
from abreast.data.located import Located
from abreast.errors import InputError

NESTING_LIMIT = 32
_TOO_DEEP = f"it is nested over {NESTING_LIMIT} levels deep. Flatten it."
_BLOCK = 2**16
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_LONGEST_TOKEN = len(r"\ud83d\ude00")


def read(path: Path, reading: Reading) -> Iterator[Located]:
    cursor = _Cursor(path, reading)
    for number, row in enumerate(_rows(cursor)):
        if not number and not cursor.peek():
            yield from _unwrapped(row, reading)
        else:
            yield row


def _rows(cursor: "_Cursor") -> Iterator[Located]:
    list_start = ""
    while mark := cursor.peek():
        if mark == ("]" if list_start else "["):
            list_start = "" if list_start else cursor.place
            cursor.skip(1)
        else:
            yield cursor.row()
    if list_start:
        raise InputError(f"{list_start}: the list that starts here has no end. Was the file cut short?")


def _unwrapped(only: Located, reading: Reading) -> list[Located]:
    """A file's one object is a row, or holds the rows, as in {"data": [...]}."""
    lists = [name for name, held in only.items() if isinstance(held, list) and {*map(type, held)} == {dict}]
    if not lists or {*map(folded, only)} & {*map(folded, reading.expected)}:
        return [only]
    if len(lists) > 1:
        raise InputError(f"{only.place}: there are rows under {lists[0]!r} and {lists[1]!r}. Give each its own file.")
    return [Located(f"{only.place}, {lists[0]}[{number}]", row) for number, row in enumerate(only[lists[0]])]


class _Cursor:
    """A place in a file, with as much of the text after it as has been needed."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._path, self._pieces = path, decoding.pieces(path, reading.encoding, ROW_LIMIT, reading.warnings)
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=_object)

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def skip(self, length: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + length)
        self._at += length

    def peek(self) -> str:
        """The next character that means something, or "" at the end."""
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._at)
            self.skip(len(gap[0]) if gap else 0)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def row(self) -> Located:
        value, length = self._value()
        if length > ROW_LIMIT:
            raise too_long(self.place)
        if not isinstance(value, dict):
            raise InputError(f'{self.place}: it holds {value!r:.40}, where an object is needed, as in {{"text": ...}}.')
        row = Located(self.place, value)
        self.skip(length)
        return row

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                _limit_nesting(value, NESTING_LIMIT)
                return value, end - self._at
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos + _LONGEST_TOKEN > len(self._text)
                if unfinished and len(self._text) - self._at > ROW_LIMIT:
                    raise too_long(self.place) from None
                if not (unfinished and self._read_more()):
                    raise self._broken(error) from None
            except RecursionError:
                raise InputError(f"{self.place}: {_TOO_DEEP}") from None
            except ValueError as error:
                raise InputError(f"{self.place}: {error}") from None

    def _broken(self, error: json.JSONDecodeError) -> InputError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        where = f"at {rest!r}" if (rest := self._text[error.pos : error.pos + 30]) else "at the end of the file"
        where += f" in line {line}" if rest and line != self._line else ""
        fault = re.sub(r"( starting)? at$", "", error.msg)
        return InputError(f"{self.place}: it is not JSON. {fault} {where}. Mend or remove the row.")

    def _read_more(self) -> bool:
        """At least as much again, so that a long row is parsed only a few times."""
        rest, added = self._text[self._at :], []
        wanted = max(len(rest), _BLOCK)
        for _, piece in self._pieces:
            added.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        if added:
            self._text, self._at = rest + "".join(added), 0
        return bool(added)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for name, value in pairs:
        if name in seen and seen[name] != value:
            raise InputError(f"the key {name!r:.40} is there twice. Remove one of them.")
        seen[name] = value
    return seen


def _limit_nesting(value: Any, levels: int) -> None:
    if isinstance(value, list | dict):
        if not levels:
            raise InputError(_TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            _limit_nesting(item, levels - 1)
