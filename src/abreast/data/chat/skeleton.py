"""A conversation with a mark in place of each of its pieces. Rendered, it shows where a template puts them."""

import json
import re
from typing import Any, NamedTuple

from abreast.data.conversation import arguments_of, as_json, role_of
from abreast.data.fields import Messages

THINK, END_THINK = "<think>", "</think>"

# The kinds of pieces. Arguments have two marks, a key and a value, with all else that they hold between the two.
CONTENT, REASONING, CALL, FIRST_KEY, ARGUMENTS = "content", "reasoning", "call", "first key", "arguments"
LABEL = "label"  # an id or a speaker's name, which a template may leave out

# Nine letters and digits, as some templates want of an id. The value of an argument is a number, so that no quote
# follows it, and what does follow is the same for any arguments.
_MARK = re.compile(r"zq(\d{6})z|7319(\d{6})")
_NUMBER = 7319 * 10**6
_REASONING_OPENS = re.compile(rf"\s*(?:{THINK}\s*)?")
TOOL_NAME = "zq_tool"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}, "required": ["a"]}
TOOL = {"type": "function", "function": {"name": TOOL_NAME, "description": "A tool.", "parameters": _PARAMETERS}}


def mark(number: int) -> str:
    return f"zq{number:06d}z"


class Outline:
    """`marked` are the messages with marks. Mark n is piece `kinds[n]` of message `owners[n]`, and holds `values[n]`.

    The messages are adapted to the template already, so each content is text, or a tool's data.
    """

    def __init__(self, messages: Messages, trained: frozenset[int] = frozenset()) -> None:
        self.owners: list[int] = []
        self.kinds: list[str] = []
        self.values: list[Any] = []
        self._labels: dict[str, str] = {}
        self.marked = [self._message(number, message, number in trained) for number, message in enumerate(messages)]

    def _message(self, number: int, message: dict[str, Any], trained: bool) -> dict[str, Any]:
        marked, content = dict(message), message["content"]
        if not isinstance(content, str):
            marked["content"] = self._mark(number, CONTENT, as_json(content))
        elif "think>" in content and role_of(message["role"]) == "assistant":
            marked["content"] = self._with_reasoning(number, content, trained)
        else:
            marked["content"] = self._mark(number, CONTENT, content)
        if len(message) == 2:
            return marked
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._mark(number, REASONING, message["reasoning_content"])
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(number, call) for call in message["tool_calls"]]
        for key in ("name", "tool_call_id"):
            if key in message:
                marked[key] = self._label(number, message[key])
        return marked

    def _with_reasoning(self, number: int, content: str, trained: bool) -> str:
        """Templates look for the tags, so those stay. An untrained turn may lose all before its last tag."""
        opening = _REASONING_OPENS.match(content)
        assert opening
        if END_THINK not in content:
            return opening[0] + self._mark(number, CONTENT, content[opening.end() :])
        head, _, answer = content.partition(END_THINK) if trained else content.rpartition(END_THINK)
        reasoning, said = head[opening.end() :].rstrip(), answer.lstrip()
        closing = head[opening.end() + len(reasoning) :] + END_THINK + answer[: len(answer) - len(said)]
        return opening[0] + self._mark(number, REASONING, reasoning) + closing + self._mark(number, CONTENT, said)

    def _call(self, number: int, call: dict[str, Any]) -> dict[str, Any]:
        name, arguments = self._mark(number, CALL, call["function"]["name"]), arguments_of(call)
        if isinstance(arguments, str):
            arguments = self._mark(number, CALL, arguments)
        elif arguments:
            key = self._add(number, FIRST_KEY, None)
            arguments = {mark(key): _NUMBER + self._add(number, ARGUMENTS, arguments)}
        if isinstance(call["function"]["arguments"], str) and isinstance(arguments, dict):
            arguments = json.dumps(arguments)
        known = {"id": self._label(number, call["id"])} if "id" in call else {}
        return {**call, **known, "function": {"name": name, "arguments": arguments}}

    def _label(self, number: int, value: Any) -> str:
        """Equal ids get one mark, since templates match results to calls by them."""
        if (label := str(value)) not in self._labels:
            self._labels[label] = self._mark(number, LABEL, label)
        return self._labels[label]

    def _mark(self, number: int, kind: str, text: str) -> str:
        return mark(self._add(number, kind, text)) if text and not text.isspace() else text

    def _add(self, number: int, kind: str, value: Any) -> int:
        self.owners.append(number)
        self.kinds.append(kind)
        self.values.append(value)
        return len(self.values) - 1


class Slot(NamedTuple):
    """Where a piece's mark stands in a skeleton."""

    piece: int
    start: int
    stop: int


class Skeleton:
    """A rendered outline. `gaps[n]` is the template's own text before `slots[n]`, and the last gap ends the text."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.slots = [Slot(int(found[1] or found[2]), *found.span()) for found in _MARK.finditer(text)]
        self.gap_starts = [0, *(slot.stop for slot in self.slots)]
        stops = [*(slot.start for slot in self.slots), len(text)]
        self.gaps = [text[start:stop] for start, stop in zip(self.gap_starts, stops, strict=True)]
        self.first = {slot.piece: number for number, slot in reversed(list(enumerate(self.slots)))}

    def after(self, piece: int | None) -> str | None:
        """All that follows a piece, or the whole text for no piece. None if the piece is not there."""
        if piece is None:
            return self.text
        return self.text[self.slots[self.first[piece]].stop :] if piece in self.first else None


def filled(text: str, values: list[Any]) -> str:
    """A part of a skeleton, with the pieces in place of their marks."""
    return _MARK.sub(lambda found: str(values[int(found[1] or found[2])]).strip(), text)
