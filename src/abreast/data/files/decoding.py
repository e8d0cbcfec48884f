"""A file's bytes to lines of text."""

import codecs
import gzip
import io
import math
import re
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import charset_normalizer

from abreast.errors import InputError
from abreast.log import logger

SAMPLE = 2**23  # bytes at the start of a file, by which its encoding is told
# Other code pages cannot be told apart reliably, so they must be named.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_MOST_CHAOS = 0.2  # charset-normalizer's usual limit
_UNDECODED = re.compile("[\udc00-\udcff]")
_LOOSE_ACCENT = re.compile("[\u0300-\u036f\u3099\u309a]")
_OF_ACCENTS = (
    "accents are stored apart from their letters. They are kept so, and may give other tokens than the usual form. "
    "If that is not meant, normalise the file to NFC."
)
_NAME_IT = "Save the file as UTF-8, or name its encoding, as in --dataset_encoding gbk."


def _escape(error: Any) -> tuple[str, int]:
    """As `surrogateescape`, but for any byte. An error can then wait until its line is known."""
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("abreast.escape", _escape)


class Warnings:
    """Gives each warning once for a file, however often a stream reads that."""

    def __init__(self) -> None:
        self._given: set[tuple[Path, str]] = set()

    def once(self, path: Path, place: str, warning: str) -> None:
        if (path, warning) not in self._given:
            self._given.add((path, warning))
            logger.warning(f"{place}: {warning}")


def pieces(
    path: Path, encoding: str | None, longest: int, warnings: Warnings, *, verbatim: bool = False
) -> Iterator[tuple[int, str]]:
    """Each line, with its number. One of over `longest` characters comes in pieces.

    Unless `verbatim`, any line end is "\\n", and no line starts with a byte-order mark, as where files were joined.
    """
    try:
        with io.BufferedReader(_open(path), SAMPLE) as raw:
            encoding = encoding or _detected(path, raw.peek(), warnings)
            stream = io.TextIOWrapper(raw, encoding, "abreast.escape", newline="" if verbatim else None)
            number = 1
            while piece := stream.readline(longest):
                if not piece.isascii():
                    if _UNDECODED.search(piece):
                        raise InputError(f"{path}, line {number}: it is not in {encoding}. {_NAME_IT}")
                    if _LOOSE_ACCENT.search(piece) and not unicodedata.is_normalized("NFC", piece):
                        warnings.once(path, f"{path}, line {number}", _OF_ACCENTS)
                yield number, piece if verbatim else piece.removeprefix("\ufeff")
                number += piece.endswith(("\n", "\r"))
    except UnicodeError as error:
        raise InputError(f"{path} is not in {encoding}: {error}. {_NAME_IT}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb", buffering=0)


def _detected(path: Path, start: bytes, warnings: Warnings) -> str:
    sample = _whole_characters(start) if len(start) == SAMPLE else start
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    # Its scores alone would garble some UTF-8: a multiplication sign looks more chaotic than its two bytes in cp1252.
    sure = (match for match in matches if match.bom or (match.encoding == "utf_8" and b"\0" not in sample))
    if match := next(sure, None):
        return match.encoding.replace("_", "-")
    if (match := matches.best()) is None or match.chaos >= _MOST_CHAOS:
        raise InputError(f"{path} is not in UTF-8, UTF-16, UTF-32 or Windows-1252. {_NAME_IT}")
    name, text = match.encoding.replace("_", "-"), str(match)
    at = odd.start() if (odd := re.search(r"[^\x01-\x7f]", text)) else 0
    shown = text[max(0, at - 15) : at + 25]
    warnings.once(
        path, str(path), f"it is read as {name}, which gives {shown!r}. If that is wrong, use --dataset_encoding."
    )
    return name


def _whole_characters(start: bytes) -> bytes:
    """Cut where a character ends in UTF-8, UTF-16 and UTF-32 alike: after an ASCII byte that is in no surrogate."""
    ends = (end for end in range(len(start), 0, -4) if start[end - 1] < 0x80 and start[end - 2] >> 3 != 0b11011)
    return start[: next(ends, 0)]
