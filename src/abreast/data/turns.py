"""A table with one turn on each line, such as `conversation_id,speaker,text`, as a row for each conversation."""

import contextlib
import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from abreast.data import cells, columns
from abreast.data.columns import folded
from abreast.data.conversation import role_of
from abreast.data.located import BadRowError, Located
from abreast.data.rows import Flow, Rows
from abreast.errors import InputError

ROLES = ("system", "user", "assistant", "tool")
# What a turn needs, and the usual names of the columns that hold it, the likeliest first.
PARTS = {
    "role": ("role", "speaker", "from", "sender", "author"),
    "content": ("content", "text", "message", "utterance", "value", "body"),
}
_TURN_NUMBERS = ("turn", "turn_id", "turn_index", "turn_idx", "turn_number", "turn_no", "message_index", "position")
_CONVERSATION_WORDS = {"conversation", "conv", "dialogue", "dialog", "chat", "thread", "session", "ticket"}
_OF_A_MESSAGE = ("reasoning_content", "tool_calls", "tool_call_id", "weight")
_LOOKED_AT = 100  # lines, for the hint
_SPEAKERS = {"customer": "user", "client": "user", "agent": "assistant", "support": "assistant"}


@dataclass(frozen=True)
class Grouping:
    """Lines with one value in the column `by` are a conversation, in their order in the file.

    `mapping` may name the columns of the `role` and the `content`. `speakers` gives speakers' roles, by `speaker_name`.
    """

    by: str
    mapping: Mapping[str, str] = field(default_factory=dict)
    speakers: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, lines: Rows | Flow) -> Rows | Flow:
        if isinstance(lines, Flow):
            return Flow(lambda: map(self._conversation, self._adjacent(lines)))
        groups: dict[str, list[int]] = {}
        for number, line in enumerate(lines):
            groups.setdefault(self._key(line), []).append(number)
        numbers = list(groups.values())
        return Rows(len(numbers), ("messages",), lambda n: self._conversation([lines[line] for line in numbers[n]]))

    def _adjacent(self, lines: Iterable[Located]) -> Iterator[list[Located]]:
        """A stream cannot wait for a conversation's later lines."""
        seen: set[str] = set()
        for key, run in itertools.groupby(lines, self._key):
            group = list(run)
            if key in seen:
                raise InputError(
                    f"{group[0].place}: conversation {key!r:.40} goes on after another's lines. "
                    f"Sort the file by {self.by!r}, or do without --dataset_streaming."
                )
            seen.add(key)
            yield group

    def _key(self, line: Located) -> str:
        value = line[columns.find(self.by, line, f"{line.place}: --group_by")]
        if value is None or not (key := str(value).strip()):
            raise InputError(f"{line.place}: {self.by!r} is empty, so the line is in no conversation. Fill it in.")
        return key

    def _conversation(self, lines: list[Located]) -> Located:
        """Another column is kept if it holds one value, on some or all of the lines. Otherwise it is empty."""
        _require_order(lines)
        used = {self._column(line, part) for line in lines for part in PARTS}.union(_OF_A_MESSAGE)
        row: dict[str, Any] = {}
        for name in dict.fromkeys(name for line in lines for name in line if name not in used):
            held = [line[name] for line in lines if line.get(name) is not None]
            row[name] = held[0] if held and held.count(held[0]) == len(held) else None
        place = f"{lines[0].place} (conversation {self._key(lines[0])!r:.40})"
        return Located(place, row | {"messages": [self._message(line) for line in lines]})

    def _column(self, line: Located, part: str) -> str:
        if given := self.mapping.get(part):
            return columns.find(given, line, f"{line.place}: --columns {part}={given}")
        if name := _first_of(PARTS[part], line):
            return name
        raise InputError(
            f"{line.place}: it has {columns.listed(line)}, but --group_by needs each turn's {part}. "
            f"Name its column, as in --columns {part}=COLUMN"
        )

    def _message(self, line: Located) -> dict[str, Any]:
        role, content = self._column(line, "role"), self._column(line, "content")
        try:
            message = {"role": self._role(role, line[role]), "content": line[content]}
            message |= cells.of_a_message({name: line[name] for name in _OF_A_MESSAGE if line.get(name) is not None})
            if message["content"] is None and not message.get("tool_calls"):
                raise InputError(f"field {content!r} is empty. Fill the line, or remove it.")
        except InputError as error:
            raise BadRowError(f"{line.place}: {error}") from None
        return message

    def _role(self, column: str, speaker: Any) -> str:
        if speaker is None:
            raise InputError(f"field {column!r} is empty. Say who speaks.")
        name = speaker_name(str(speaker))
        for role in (self.speakers.get(name), _SPEAKERS.get(name), role_of(name), self.speakers.get("*")):
            if role in ROLES:
                return role
        example = shlex.quote(f"{str(speaker).strip():.40}=ROLE")
        raise InputError(f"the speaker {speaker!r:.40} has no role. Add --speakers {example}, with user or assistant.")


def speaker_name(speaker: str) -> str:
    """What all spellings of a speaker have in common, such as `Agent:` and `agent`."""
    return speaker.strip().rstrip(".:").casefold()


def hint(rows: Iterable[Located], source: str) -> str:
    """Advice on grouping, if the first `rows` of a `source` look like the turns of conversations. Otherwise ""."""
    rest = iter(rows)
    lines = list(itertools.islice(rest, 1))
    if not lines or not all(_first_of(names, lines[0]) for names in PARTS.values()):
        return ""
    lines += itertools.islice(rest, _LOOKED_AT)
    role = _first_of(PARTS["role"], lines[0])
    for name in sorted(filter(_may_name_a_conversation, lines[0]), key=_is_a_bare_id):
        pairs = (pair for pair in itertools.combinations(lines, 2) if pair[0].get(name) == pair[1].get(name))
        if any(one.get(name) is not None and one.get(role) != other.get(role) for one, other in pairs):
            return (
                f"Each row of {source} looks like one turn of a conversation. "
                f"To train on the conversations, add --group_by {shlex.quote(name)}"
            )
    return ""


def _may_name_a_conversation(name: str) -> bool:
    words = columns.words_of(name)
    is_id = words[-1:] == ["id"] and not _first_of(_TURN_NUMBERS, [name])
    return name.isprintable() and (is_id or not _CONVERSATION_WORDS.isdisjoint(words))


def _is_a_bare_id(name: str) -> bool:
    return _CONVERSATION_WORDS.isdisjoint(columns.words_of(name))


def _first_of(usual: tuple[str, ...], names: Iterable[str]) -> str:
    """The one of the `names` that comes first among the `usual` ones, however it is spelled. Otherwise ""."""
    spellings = {folded(name): name for name in names}
    return next((spellings[name] for name in map(folded, usual) if name in spellings), "")


def _require_order(lines: list[Located]) -> None:
    """An export from a database may come in any order, and that would train answers before their questions."""
    name, numbers = _first_of(_TURN_NUMBERS, lines[0]), []
    with contextlib.suppress(KeyError, TypeError, ValueError, OverflowError):  # the lines are not numbered
        numbers = [float(line[name]) for line in lines]
    for line, (before, number) in zip(lines[1:], itertools.pairwise(numbers), strict=False):
        if number < before:
            raise BadRowError(f"{line.place}: {name!r} goes back from {before:g} to {number:g}. Sort the file by it.")
