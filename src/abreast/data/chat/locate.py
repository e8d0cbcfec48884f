"""Finding a conversation's pieces in its rendered text, led by the skeleton of that text."""

import bisect
import json
import re
from collections.abc import Iterator
from typing import Any

from abreast.data.chat.skeleton import ARGUMENTS, FIRST_KEY, Skeleton

_SPACE = re.compile(r"\s*")
_NEAR = 12  # characters of the template's text, by which a place is known where the whole gap is not the skeleton's


class LostError(Exception):
    """A piece is not in the text."""

    def __init__(self, piece: int) -> None:
        self.piece = piece


class Located:
    """Raises `LostError` for a piece that is not in `text` where the skeleton has it.

    `optional` pieces may be missing, and `partial` ones may lose all up to the last of the template's `keywords`.
    """

    def __init__(
        self,
        text: str,
        skeleton: Skeleton,
        pieces: tuple[list[str], list[Any]],
        optional: frozenset[int],
        partial: frozenset[int],
        keywords: re.Pattern[str],
    ) -> None:
        self.text, self._skeleton, self._keywords = text, skeleton, keywords
        self._gaps: list[tuple[int, int]] = []  # where each of the skeleton's may start, and where it ends
        kinds, values = pieces
        done, adrift = 0, False  # adrift: text of unknown length follows `done`
        arguments: list[tuple[int, int]] = []
        for slot, gap in zip(skeleton.slots, skeleton.gaps, strict=False):
            kind, found = kinds[slot.piece], None
            if kind == FIRST_KEY:
                found = self._after(gap, done, adrift, "")
            elif kind == ARGUMENTS:
                arguments.append((slot.piece, len(self._gaps)))
            else:
                value = values[slot.piece]
                found = self._after(gap, done, adrift, value) or self._search(gap, done, value, slot.piece in partial)
                if not found and slot.piece not in optional:
                    raise LostError(slot.piece)
            self._gaps.append((done, found[0] if found else done))
            done, adrift = found[1] if found else done, not found or kind == FIRST_KEY
        self._gaps.append((done, len(text)))
        for piece, number in arguments:
            stop = next((stop for start, stop in self._gaps[number + 1 :] if stop > start), len(text))
            if not _holds(text[self._gaps[number][0] : stop], values[piece]):
                raise LostError(piece)

    def place(self, position: int) -> int:
        """Where a position between the skeleton's slots lies in the text."""
        number = bisect.bisect_right(self._skeleton.gap_starts, position) - 1
        gap, offset = self._skeleton.gaps[number], position - self._skeleton.gap_starts[number]
        start, stop = self._gaps[number]
        if self.text.endswith(gap[offset:], start, stop):
            return stop - len(gap) + offset
        before = gap[:offset][-_NEAR:]
        found = self.text.find(before, start, stop)
        return found + len(before) if found >= 0 else stop

    def _after(self, gap: str, done: int, adrift: bool, value: str) -> tuple[int, int] | None:
        """Where the gap ends and where the value does, if the one follows the other at `done`."""
        text = self.text
        start = text.find(gap, done) if adrift else self._past_space(done, gap)
        while start >= 0:
            begin = start + len(gap)
            if not value:
                return begin, begin
            first = _skip(text, begin)
            for written in _spellings(value):
                if text.startswith(written, first):
                    return begin, first + len(written)
            start = text.find(gap, start + 1) if adrift and gap else -1
        return None

    def _past_space(self, done: int, gap: str) -> int:
        """Where the gap starts, after any white space that the piece before it ends in."""
        if self.text.startswith(gap, done) and gap.strip():
            return done
        start = _skip(self.text, done) - (len(gap) - len(gap.lstrip()))
        return start if start >= done and self.text.startswith(gap, start) else -1

    def _search(self, gap: str, done: int, value: str, partial: bool) -> tuple[int, int] | None:
        """For a template whose own text depends on what the pieces say, or that edits them a little."""
        if gap and (found := self._after(gap[-_NEAR:], done, True, value)):
            return found
        for written in _spellings(value):
            if (start := self.text.find(written, done)) >= 0:
                return start, start + len(written)
        sections = self._keywords.split(value)
        return self._words(" ".join(sections[-1:] if partial else sections).split(), done)

    def _words(self, words: list[str], done: int) -> tuple[int, int] | None:
        """The words in their order, with only white space and the template's keywords between them."""
        if not words:
            return done, done
        between = re.compile(rf"(?:\s|{self._keywords.pattern})*")
        start = self.text.find(words[0], done)
        while start >= 0:
            stop = start
            for word in words:
                stop = _skip(self.text, stop, between)
                if not self.text.startswith(word, stop):
                    break
                stop += len(word)
            else:
                return start, stop
            start = self.text.find(words[0], max(stop, start + 1))
        return None


def _skip(text: str, start: int, pattern: re.Pattern[str] = _SPACE) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _spellings(value: str) -> Iterator[str]:
    """As it is, or inside a JSON string."""
    yield value.strip()
    for only_ascii in (False, True):
        yield json.dumps(value, ensure_ascii=only_ascii)[1:-1].strip()


def _holds(text: str, value: Any) -> bool:
    """Whether all keys and values of a call's arguments are in `text`, in whichever notation."""
    if isinstance(value, str):
        if any(written in text for written in _spellings(value)):
            return True
        words = re.findall(r"\w+", value)  # notations escape other characters in ways of their own
        return all(word in text or json.dumps(word)[1:-1] in text for word in words)
    if isinstance(value, dict):
        return all(item is None or (_holds(text, str(key)) and _holds(text, item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(_holds(text, item) for item in value)
    return value is None or str(value) in text or json.dumps(value) in text
