"""A file's bytes to text, in whichever encoding it was saved."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.errors import InputError
from abreast.log import logger

# UTF-32's marks come first, since one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_WESTERN = "windows-1252"
_UNDECODED = re.compile("[\udc00-\udcff]")
# What other encodings turn into when they are read as Windows-1252.
_GARBLED = re.compile(
    r"""
    [\udc00-\udcff] | [¡-ª¬-º¼-ÿ]{4} | [^\x00-\x7f]{6} | \b[À-ÖØ-öø-ÿ]{2,}\b   # no such byte, or too many accents
    | [A-Za-zÀ-ÿ][¡-¬¯±³µ¶¸¹¼-¿‚ƒ†‡ˆ‰÷×]+[A-Za-zÀ-ÿ]                     # a sign inside a word
    | [ÂÃ][\xa0-¿] | â€                                                  # UTF-8
    """,  # noqa: RUF001
    re.VERBOSE,
)
_NAME_IT = "Save the file as UTF-8, or name its encoding, as in --dataset_encoding gbk."


def _escape(error: Any) -> tuple[str, int]:
    """As `surrogateescape`, but for any byte. An error can then wait until its line is known."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("abreast.escape", _escape)


def pieces(path: Path, encoding: str | None, longest: int) -> Iterator[tuple[int, str]]:
    """Each line, with its number and "\\n" for any line end. One of over `longest` characters comes in pieces."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            decoder, number = _Decoder(path, _evident(raw.peek(512)[:512]) or encoding), 1
            with io.TextIOWrapper(raw, decoder.encoding or "utf-8", "abreast.escape") as stream:
                while piece := stream.readline(longest):
                    # Files that were joined end to end have a byte-order mark at each join.
                    yield number, decoder.checked(number, piece).removeprefix("\ufeff")
                    number += piece.endswith("\n")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _evident(start: bytes) -> str | None:
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return marked
    even, odd = start[::2].count(0), start[1::2].count(0)
    return None if abs(odd - even) <= len(start) / 8 else "utf-16-le" if odd > even else "utf-16-be"


class _Decoder:
    """Where the encoding is not known, the first line that is not ASCII settles it."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self.encoding, self._guessed = path, encoding, False

    def checked(self, number: int, line: str) -> str:
        if line.isascii():
            return line
        place, undecoded = f"{self._path}, line {number}", _UNDECODED.search(line)
        if self.encoding is None and undecoded:
            line = _western(place, line)
            self.encoding, self._guessed = _WESTERN, True
            word = re.findall(r"\w{0,20}[^\x00-\x7f]\w{0,20}", line)[0]
            logger.warning(f"{place} is not UTF-8, so the file is read as {_WESTERN}, which gives {word!r}.")
        elif self._guessed and undecoded:
            line = _western(place, line)
        elif self._guessed or undecoded:
            raise InputError(f"{place}: it is not in {self.encoding}, as the rest is. Save the whole file as UTF-8.")
        self.encoding = self.encoding or "utf-8"
        return line


def _western(place: str, line: str) -> str:
    line = line.encode("utf-8", "surrogateescape").decode(_WESTERN, "abreast.escape")
    if garbled := _GARBLED.search(line):
        raise InputError(f"{place}: it is not UTF-8, and {_WESTERN} would give {garbled[0][:20]!r}. {_NAME_IT}")
    return line
