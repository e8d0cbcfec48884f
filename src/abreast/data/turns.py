"""Group a table with one turn on each line, such as `conversation_id,speaker,text`, into a row per conversation."""

import itertools
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from abreast.data import columns
from abreast.data.fields import Message, canonical_role
from abreast.data.formats import parse_message_fields
from abreast.data.rows import BadRowError, LocatedRow, RowDataset, RowStream
from abreast.errors import InputError

ROLES = ("system", "user", "assistant", "tool")
# What a turn needs, and the usual names of the columns that hold it, the likeliest first.
PARTS = {
    "role": ("role", "speaker", "from", "sender", "author"),
    "content": ("content", "text", "message", "utterance", "value", "body"),
}
_OPTIONAL_PARTS = ("reasoning_content", "tool_calls", "tool_call_id", "weight")
_ORDER_COLUMNS = ("turn", "turn_id", "turn_index", "turn_idx", "turn_number", "turn_no", "message_index", "position")
_CONVERSATION_WORDS = {"conversation", "conv", "dialogue", "dialog", "chat", "thread", "session", "ticket"}
_DEFAULT_SPEAKERS = {"customer": "user", "client": "user", "agent": "assistant", "support": "assistant"}
_HINT_LINES = 100


@dataclass(frozen=True)
class Grouping:
    """Turns lines into rows with `messages`, which keep their order in the file.

    Attributes:
        by: The column that has one value in all lines of a conversation.
        mapping: The columns of "role" and "content", where they have none of the usual names.
        speakers: The role of each speaker, by `speaker_name`. "*" stands for any other.
    """

    by: str
    mapping: Mapping[str, str] = field(default_factory=dict)
    speakers: Mapping[str, str] = field(default_factory=dict)

    def __call__(self, lines: RowDataset | RowStream) -> RowDataset | RowStream:
        if isinstance(lines, RowStream):
            return RowStream(lambda: map(self._make_row, self._group_adjacent(lines)))
        by_id: dict[str, list[int]] = {}
        for index, line in enumerate(lines):
            by_id.setdefault(self._conversation_id(line), []).append(index)
        groups = list(by_id.values())
        return RowDataset(len(groups), ("messages",), lambda row: self._make_row([lines[i] for i in groups[row]]))

    def _group_adjacent(self, lines: Iterable[LocatedRow]) -> Iterator[list[LocatedRow]]:
        """A stream cannot wait for a conversation's later lines, so they must be adjacent."""
        seen: set[str] = set()
        for conversation_id, run in itertools.groupby(lines, self._conversation_id):
            group = list(run)
            if conversation_id in seen:
                raise InputError(
                    f"{group[0].place}: conversation {conversation_id!r:.40} goes on after another's lines. "
                    f"Sort the file by {self.by!r}, or do without --dataset_streaming."
                )
            seen.add(conversation_id)
            yield group

    def _conversation_id(self, line: LocatedRow) -> str:
        value = line[columns.find_column(self.by, line, f"{line.place}: --group_by")]
        if value is None or not str(value).strip():
            raise InputError(f"{line.place}: {self.by!r} is empty, so the line is in no conversation. Fill it in.")
        return str(value).strip()

    def _make_row(self, lines: list[LocatedRow]) -> LocatedRow:
        """Any other column is kept if it holds one value, on some or all of the lines. Otherwise it is None."""
        _require_order(lines)
        message_columns = {self._find_column(line, part) for line in lines for part in PARTS}.union(_OPTIONAL_PARTS)
        row: dict[str, object] = {}
        for name in dict.fromkeys(name for line in lines for name in line if name not in message_columns):
            values = [line[name] for line in lines if line.get(name) is not None]
            row[name] = values[0] if values and values.count(values[0]) == len(values) else None
        place = f"{lines[0].place} (conversation {self._conversation_id(lines[0])!r:.40})"
        return LocatedRow(place, row | {"messages": [self._make_message(line) for line in lines]})

    def _find_column(self, line: LocatedRow, part: str) -> str:
        if name := self.mapping.get(part):
            return columns.find_column(name, line, f"{line.place}: --columns {part}={name}")
        if name := _find_usual_name(PARTS[part], line):
            return name
        raise InputError(
            f"{line.place}: it has {columns.describe_columns(line)}, but --group_by needs each turn's {part}. "
            f"Name its column, as in --columns {part}=COLUMN"
        )

    def _make_message(self, line: LocatedRow) -> Message:
        role_column, content_column = self._find_column(line, "role"), self._find_column(line, "content")
        optional = {name: line[name] for name in _OPTIONAL_PARTS if line.get(name) is not None}
        try:
            message = {"role": self._find_role(role_column, line[role_column]), "content": line[content_column]}
            message |= parse_message_fields(optional)
            if message["content"] is None and not message.get("tool_calls"):
                raise InputError(f"field {content_column!r} is empty. Fill the line, or remove it.")
        except InputError as error:
            raise BadRowError(f"{line.place}: {error}") from None
        return message

    def _find_role(self, column: str, speaker: object) -> str:
        if speaker is None:
            raise InputError(f"field {column!r} is empty. Say who speaks.")
        name = speaker_name(str(speaker))
        choices = self.speakers.get(name), _DEFAULT_SPEAKERS.get(name), canonical_role(name), self.speakers.get("*")
        for role in choices:
            if role in ROLES:
                return role
        example = shlex.quote(f"{str(speaker).strip():.40}=ROLE")
        raise InputError(f"the speaker {speaker!r:.40} has no role. Add --speakers {example}, with user or assistant.")


def speaker_name(speaker: str) -> str:
    """Return what all spellings of a speaker have in common, such as `Agent:` and `agent`."""
    return speaker.strip().rstrip(".:").casefold()


def hint(rows: Iterable[LocatedRow], source: str) -> str:
    """Return advice on --group_by, if the first `rows` of the file `source` look like turns. Otherwise return ""."""
    iterator = iter(rows)
    first = next(iterator, None)
    if first is None or not all(_find_usual_name(names, first) for names in PARTS.values()):
        return ""
    lines = [first, *itertools.islice(iterator, _HINT_LINES)]
    role_column = _find_usual_name(PARTS["role"], first)
    # A name such as `chat_id` is likelier than any other id.
    candidates = sorted(filter(_may_identify_conversations, first), key=_mentions_conversations, reverse=True)
    for name in candidates:
        for a, b in itertools.combinations(lines, 2):
            if a.get(name) is not None and a.get(name) == b.get(name) and a.get(role_column) != b.get(role_column):
                return (
                    f"Each row of {source} looks like one turn of a conversation. "
                    f"To train on the conversations, add --group_by {shlex.quote(name)}"
                )
    return ""


def _may_identify_conversations(column: str) -> bool:
    is_id = columns.split_words(column)[-1:] == ["id"] and not _find_usual_name(_ORDER_COLUMNS, [column])
    return column.isprintable() and (is_id or _mentions_conversations(column))


def _mentions_conversations(column: str) -> bool:
    return not _CONVERSATION_WORDS.isdisjoint(columns.split_words(column))


def _find_usual_name(usual: tuple[str, ...], names: Iterable[str]) -> str:
    """Return the one of `names` that comes first among the `usual` ones, however it is spelled. Otherwise return ""."""
    spellings = {columns.normalize_name(name): name for name in names}
    return next((spellings[name] for name in map(columns.normalize_name, usual) if name in spellings), "")


def _require_order(lines: list[LocatedRow]) -> None:
    """An export from a database may come in any order, and that would train answers before their questions."""
    column = _find_usual_name(_ORDER_COLUMNS, lines[0])
    try:
        numbers = [float(line[column]) for line in lines]
    except (KeyError, TypeError, ValueError, OverflowError):  # the lines are not numbered
        return
    for line, (previous, number) in zip(lines[1:], itertools.pairwise(numbers), strict=True):
        if number < previous:
            raise BadRowError(
                f"{line.place}: {column!r} goes back from {previous:g} to {number:g}. Sort the file by it."
            )
