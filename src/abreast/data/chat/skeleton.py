"""Put placeholders in place of a conversation's pieces, and use their rendering to find the pieces in the real text.

conversation   [{"role": "user", "content": "Hi"},        {"role": "assistant", "content": "Hello"}]
`Outline`      [{"role": "user", "content": "zq000000z"}, {"role": "assistant", "content": "zq000001z"}]
`Skeleton`     <|user|>zq000000z<|end|><|assistant|>zq000001z<|end|>
               gap 0   slot 0   gap 1               slot 1   gap 2
`Alignment`    <|user|>Hi<|end|><|assistant|>Hello<|end|>
"""

import bisect
import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from abreast.data.fields import Message, Messages, call_arguments, message_role, to_json
from abreast.data.images import BLANK_MARK, MARK

Span = tuple[int, int]  # start and stop, in characters

THINK, END_THINK = "<think>", "</think>"

# A placeholder has nine letters and digits, as some templates want of an id. That of an argument's value is a number,
# so that no quote follows it, and what does follow is the same for any arguments.
_PLACEHOLDER = re.compile(r"zq(\d{6})z|7319(\d{6})")
_NUMERIC_PLACEHOLDER = 7319 * 10**6
_REASONING_OPENING = re.compile(rf"\s*(?:{THINK}\s*)?")
_WHITESPACE = re.compile(r"\s*")
_CONTEXT = 12  # characters of a gap, by which a position is found if the text does not have the whole gap


class Kind(Enum):
    """What a piece is."""

    CONTENT = auto()
    REASONING = auto()
    CALL = auto()  # a function's name, or arguments that are no JSON object
    # A call's arguments become one key and one value. In the real text, all arguments lie between those two slots.
    ARGUMENTS_START = auto()
    ARGUMENTS = auto()
    LABEL = auto()  # an id or a speaker's name, which a template may leave out


class MissingPieceError(Exception):
    """The piece with this index is not in the text."""

    def __init__(self, piece: int) -> None:
        self.piece = piece


def placeholder(piece: int) -> str:
    return f"zq{piece:06d}z"


class Outline:
    """A conversation with a placeholder for each piece. It takes messages that are adapted to the template.

    Attributes:
        messages: The messages, with placeholders.
        owners: For each piece, the index of its message.
        kinds: For each piece, what it is.
        values: For each piece, its text, or the dict of a call's arguments.
    """

    def __init__(self, messages: Messages, trained: frozenset[int] = frozenset()) -> None:
        self.owners: list[int] = []
        self.kinds: list[Kind] = []
        self.values: list[object] = []
        self._labels: dict[str, str] = {}
        self.messages = [self._replace_message(i, message, i in trained) for i, message in enumerate(messages)]

    def fill(self, text: str) -> str:
        """Return part of a skeleton with the pieces in place of their placeholders."""
        return _PLACEHOLDER.sub(lambda match: str(self.values[_piece_of(match)]).strip(), text)

    def _replace_message(self, owner: int, original: Message, is_trained: bool) -> Message:
        message = dict(original)
        content = message["content"]
        if not isinstance(content, str):  # a tool's data
            message["content"] = self._replace_text(owner, Kind.CONTENT, to_json(content))
        elif "think>" in content and message_role(message) == "assistant":
            message["content"] = self._replace_tagged_content(owner, content, is_trained)
        else:  # an image's place stays, since the template writes its own text there
            texts = MARK.split(content)[::2]
            message["content"] = BLANK_MARK.join(self._replace_text(owner, Kind.CONTENT, text) for text in texts)
        if "reasoning_content" in message:
            message["reasoning_content"] = self._replace_text(owner, Kind.REASONING, message["reasoning_content"])
        if "tool_calls" in message:
            message["tool_calls"] = [self._replace_call(owner, call) for call in message["tool_calls"]]
        for key in ("name", "tool_call_id"):
            if key in message:
                message[key] = self._replace_label(owner, str(message[key]))
        return message

    def _replace_tagged_content(self, owner: int, content: str, is_trained: bool) -> str:
        """Templates look for the think tags, so those stay, with the white space around them."""
        start = _skip(content, 0, _REASONING_OPENING)
        opening, body = content[:start], content[start:]
        if END_THINK not in body:
            return opening + self._replace_text(owner, Kind.CONTENT, body)
        # A turn that is not trained may lose everything before its last tag.
        before, _, after = body.partition(END_THINK) if is_trained else body.rpartition(END_THINK)
        reasoning, answer = before.rstrip(), after.lstrip()
        closing = body[len(reasoning) : len(body) - len(answer)]
        reasoning = self._replace_text(owner, Kind.REASONING, reasoning)
        return opening + reasoning + closing + self._replace_text(owner, Kind.CONTENT, answer)

    def _replace_call(self, owner: int, original: Message) -> Message:
        name = self._replace_text(owner, Kind.CALL, original["function"]["name"])
        arguments = call_arguments(original)
        if isinstance(arguments, str):
            arguments = self._replace_text(owner, Kind.CALL, arguments)
        elif arguments:
            key = self._add_piece(owner, Kind.ARGUMENTS_START, None)
            value = self._add_piece(owner, Kind.ARGUMENTS, arguments)
            arguments = {placeholder(key): _NUMERIC_PLACEHOLDER + value}
        if isinstance(original["function"]["arguments"], str) and isinstance(arguments, dict):
            arguments = json.dumps(arguments)
        call = original | {"function": {"name": name, "arguments": arguments}}
        if "id" in call:
            call["id"] = self._replace_label(owner, str(call["id"]))
        return call

    def _replace_label(self, owner: int, label: str) -> str:
        """Equal ids get one placeholder, since templates match results to calls by them."""
        if label not in self._labels:
            self._labels[label] = self._replace_text(owner, Kind.LABEL, label)
        return self._labels[label]

    def _replace_text(self, owner: int, kind: Kind, text: str) -> str:
        return placeholder(self._add_piece(owner, kind, text)) if text and not text.isspace() else text

    def _add_piece(self, owner: int, kind: Kind, value: object) -> int:
        self.owners.append(owner)
        self.kinds.append(kind)
        self.values.append(value)
        return len(self.values) - 1


class Slot(NamedTuple):
    """Where a piece's placeholder stands in a skeleton."""

    piece: int
    start: int
    stop: int


class Skeleton:
    """A rendered outline.

    Attributes:
        slots: The placeholders in `text`, in order. A piece may have none, or several.
        gaps: `gaps[i]` is the template's own text before `slots[i]`. The last gap ends the text.
        gap_starts: Where each gap starts in `text`.
        first_slot: For each piece that is in `text`, the index of its first slot.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.slots = [Slot(_piece_of(match), *match.span()) for match in _PLACEHOLDER.finditer(text)]
        self.gap_starts = [0, *(slot.stop for slot in self.slots)]
        gap_stops = [*(slot.start for slot in self.slots), len(text)]
        self.gaps = [text[start:stop] for start, stop in zip(self.gap_starts, gap_stops, strict=True)]
        self.first_slot: dict[int, int] = {}
        for index, slot in enumerate(self.slots):
            self.first_slot.setdefault(slot.piece, index)

    def __contains__(self, piece: int) -> bool:
        return piece in self.first_slot

    def gap_before(self, piece: int) -> str:
        return self.gaps[self.first_slot[piece]]

    def gap_after(self, piece: int) -> str:
        return self.gaps[self.first_slot[piece] + 1]

    def text_after(self, piece: int) -> str:
        return self.text[self.slots[self.first_slot[piece]].stop :]


class Tolerance(NamedTuple):
    """What a template may leave out of a conversation.

    Attributes:
        keywords: Matches what it may take out of any piece.
        optional: The pieces that it may drop.
        partial: The pieces that it may cut, up to the last keyword in them.
    """

    keywords: re.Pattern[str]
    optional: frozenset[int]
    partial: frozenset[int]


class Alignment:
    """Matches the real `text` with its skeleton. It raises `MissingPieceError` for a piece that is not at its slot."""

    def __init__(self, text: str, skeleton: Skeleton, outline: Outline, tolerance: Tolerance) -> None:
        self.text = text
        self._skeleton = skeleton
        self._tolerance = tolerance
        self._gap_spans: list[Span] = []  # for each gap, the earliest that it may start in `text`, and its end

        cursor = 0
        anchored = True  # whether the next gap starts at `cursor`, and not after text of unknown length
        for slot, gap in zip(skeleton.slots, skeleton.gaps, strict=False):
            kind = outline.kinds[slot.piece]
            if kind is Kind.ARGUMENTS_START:
                match = self._match(gap, "", cursor, anchored)
            elif kind is Kind.ARGUMENTS:
                match = None  # checked below, once it is known where they end
            else:
                value = str(outline.values[slot.piece])
                match = self._match(gap, value, cursor, anchored) or self._search(gap, value, cursor, slot.piece)
                if not match and slot.piece not in tolerance.optional:
                    raise MissingPieceError(slot.piece)
            gap_end, piece_end = match or (cursor, cursor)
            self._gap_spans.append((cursor, gap_end))
            cursor = piece_end
            anchored = match is not None and kind is not Kind.ARGUMENTS_START
        self._gap_spans.append((cursor, len(text)))

        for index, slot in enumerate(skeleton.slots):
            if outline.kinds[slot.piece] is Kind.ARGUMENTS:
                start, _ = self._gap_spans[index]
                end = next((stop for begin, stop in self._gap_spans[index + 1 :] if stop > begin), len(text))
                if not _contains_data(text[start:end], outline.values[slot.piece]):
                    raise MissingPieceError(slot.piece)

    def map_position(self, position: int) -> int:
        """Map a position in one of the skeleton's gaps to `text`."""
        index = bisect.bisect_right(self._skeleton.gap_starts, position) - 1
        gap = self._skeleton.gaps[index]
        offset = position - self._skeleton.gap_starts[index]
        start, stop = self._gap_spans[index]
        if self.text.endswith(gap[offset:], start, stop):
            return stop - len(gap) + offset
        context = gap[:offset][-_CONTEXT:]
        context_start = self.text.find(context, start, stop)
        return context_start + len(context) if context_start >= 0 else stop

    def _match(self, gap: str, value: str, cursor: int, anchored: bool) -> Span | None:
        """Find `gap` followed by `value`, at `cursor` or, unless `anchored`, after it. Return where each ends."""
        gap_start = self._find_gap_at(gap, cursor) if anchored else self.text.find(gap, cursor)
        while gap_start >= 0:
            gap_end = gap_start + len(gap)
            if not value:
                return gap_end, gap_end
            value_start = _skip(self.text, gap_end)
            for spelling in _spellings(value):
                if self.text.startswith(spelling, value_start):
                    return gap_end, value_start + len(spelling)
            if anchored or not gap:
                break
            gap_start = self.text.find(gap, gap_start + 1)
        return None

    def _find_gap_at(self, gap: str, cursor: int) -> int:
        """Return where `gap` starts, after any white space that the piece before it ends in. Otherwise -1."""
        if self.text.startswith(gap, cursor) and gap.strip():
            return cursor
        leading_space = len(gap) - len(gap.lstrip())
        start = _skip(self.text, cursor) - leading_space
        return start if start >= cursor and self.text.startswith(gap, start) else -1

    def _search(self, gap: str, value: str, cursor: int, piece: int) -> Span | None:
        """Look more loosely, for a template whose own text depends on the pieces, or that edits them a little."""
        if gap and (match := self._match(gap[-_CONTEXT:], value, cursor, anchored=False)):
            return match
        for spelling in _spellings(value):
            if (start := self.text.find(spelling, cursor)) >= 0:
                return start, start + len(spelling)
        sections = self._tolerance.keywords.split(value)
        required = sections[-1] if piece in self._tolerance.partial else " ".join(sections)
        return self._search_words(required.split(), cursor)

    def _search_words(self, words: list[str], cursor: int) -> Span | None:
        """Find the words in their order, with only white space and the template's keywords between them."""
        if not words:
            return cursor, cursor
        separator = re.compile(rf"(?:\s|{self._tolerance.keywords.pattern})*")
        start = self.text.find(words[0], cursor)
        while start >= 0:
            stop = start
            for word in words:
                stop = _skip(self.text, stop, separator)
                if not self.text.startswith(word, stop):
                    break
                stop += len(word)
            else:
                return start, stop
            start = self.text.find(words[0], max(stop, start + 1))
        return None


def _piece_of(match: re.Match[str]) -> int:
    return int(match[1] or match[2])


def _skip(text: str, start: int, pattern: re.Pattern[str] = _WHITESPACE) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _spellings(value: str) -> Iterator[str]:
    """Yield a text as it is, and as it is inside a JSON string."""
    yield value.strip()
    for ensure_ascii in (False, True):
        yield json.dumps(value, ensure_ascii=ensure_ascii)[1:-1].strip()


def _contains_data(text: str, data: object) -> bool:
    """Whether all keys and values of a call's arguments are in `text`, in whichever notation."""
    if isinstance(data, str):
        if any(spelling in text for spelling in _spellings(data)):
            return True
        words = re.findall(r"\w+", data)  # notations escape other characters in ways of their own
        return all(word in text or json.dumps(word)[1:-1] in text for word in words)
    if isinstance(data, dict):
        items = ((str(key), value) for key, value in data.items() if value is not None)
        return all(_contains_data(text, key) and _contains_data(text, value) for key, value in items)
    if isinstance(data, list | tuple):
        return all(_contains_data(text, item) for item in data)
    return data is None or str(data) in text or json.dumps(data) in text
