"""Converting a row from a file or the hub to a format that a trainer reads.

This renames its columns, parses the values that a table holds as text, and converts ShareGPT's, Alpaca's and OpenAI's
formats. Images move to a column, with their paths taken from the row's file.
"""

import ast
import contextlib
import functools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from abreast.data import answers, fields, image_rows
from abreast.data.columns import ColumnMapper, describe_columns, suggest_mapping
from abreast.data.rows import BadRowError, LocatedRow
from abreast.errors import InputError

Fields = dict[str, object]

_ANSWER_COLUMNS = ("completion", "chosen", "rejected")
_CONVERSATION_COLUMNS = ("messages", "conversations")
_PER_TOKEN_COLUMNS = ("labels", "completion_mask", "assistant_masks", "attention_mask", "seq_lengths")
_STRUCTURED_COLUMN = re.compile(r"messages|conversations|history|chat_template_kwargs|\w+_(ids|masks?)|seq_lengths")
_MESSAGES_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_OPENAI_REQUEST_START = re.compile(r"""\s*\{\s*["'](messages|tools)["']\s*:""")
_LABELS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_MAX_PYTHON_LITERAL_CHARS = 2**20  # Python's parser takes many times a text's size in memory
_PARSE_ERRORS = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)


@dataclass(frozen=True)
class RowFormatter:
    """Converts a row so that it has all the columns of one of the `formats`, of which the first is the most usual.

    `as_chat` turns plain prompts and answers into messages. If None, it does so for Alpaca's rows only.
    """

    formats: tuple[tuple[str, ...], ...]
    column_mapper: ColumnMapper
    as_chat: bool | None = None
    optional_columns: tuple[str, ...] = ()

    def __call__(self, row: LocatedRow) -> LocatedRow:
        try:
            return LocatedRow(row.place, self._convert(row))
        except InputError as error:
            raise BadRowError(f"{row.place}: {error}") from None

    def _convert(self, located: LocatedRow) -> Fields:
        row = self.column_mapper.rename(located)
        row = self._from_openai(row)
        row = self._drop_unmapped_formats(row)
        row = _parse_cells(row, self._columns_to_parse(row))
        if isinstance(images := row.get("images"), str) and images.lstrip().startswith("["):
            row = row | {"images": _parse_literal("images", images)}
        if image_rows.has_images(row):
            row = image_rows.relative_to(located.folder, image_rows.with_images_in_column(row))
        if self._needs_conversion(row):
            row = self._from_conversation(row) or self._from_alpaca(row) or row
        elif row.get("system"):
            row = self._from_conversation(row) or row
        if not self._is_complete(row):
            raise self._missing_columns_error(row)
        return self._to_chat(row) if self.as_chat else row

    @functools.cached_property
    def _format_columns(self) -> frozenset[str]:
        return frozenset(name for columns in self.formats for name in columns)

    def _is_complete(self, row: Fields) -> bool:
        return any(all(row.get(name) is not None for name in columns) for columns in self.formats)

    def _needs_conversion(self, row: Fields) -> bool:
        # A pair is complete without a prompt, but unless it is two conversations, another column may hold one.
        if "prompt" in self.optional_columns and row.get("prompt") is None and not isinstance(row.get("chosen"), list):
            return True
        # Alpaca's rows often come with a `text` too, which is not a chat.
        if self.as_chat and row.get("instruction") and not any(map(row.get, ("prompt", *_CONVERSATION_COLUMNS))):
            return True
        return not self._is_complete(row)

    def _columns_to_parse(self, row: Fields) -> set[str]:
        """Return the columns that the trainer will read. The others go to reward functions unchanged."""
        names = {"prompt", "chat_template_kwargs", *self._format_columns, *self.optional_columns}
        if self._needs_conversion(row):
            names.update(_CONVERSATION_COLUMNS, ["history"])
        if "input_ids" in self._format_columns and "input_ids" in row:
            names.update(_PER_TOKEN_COLUMNS)
        return names

    def _drop_unmapped_formats(self, row: Fields) -> Fields:
        """A format that the user has mapped columns to wins over any other that the row has too."""
        mapped = self.column_mapper.mapping.keys() - self.optional_columns
        requested = {name for columns in self.formats if mapped.intersection(columns) for name in columns}
        if not requested:
            return row
        dropped = self._format_columns.difference(requested, self.optional_columns, self.column_mapper.mapping)
        return {name: value for name, value in row.items() if name not in dropped}

    def _from_openai(self, row: Fields) -> Fields:
        """A method that learns from one answer takes the preferred one."""
        converted = answers.from_openai(row)
        if converted is not row and "chosen" not in self._format_columns and converted.get("completion") is None:
            return converted | {"completion": converted.get("chosen")}
        return converted

    def _from_conversation(self, row: Fields) -> Fields | None:
        """Convert a row with `messages` or ShareGPT's `conversations`. None for any other row."""
        name = "conversations" if row.get("messages") is None else "messages"
        if row.get(name) is None:
            return None
        messages = answers.add_system_prompt(row, fields.parse_messages(name, row[name]))
        if name in self._format_columns:
            return row | {name: messages}
        if row.get("prompt") is not None:
            return None
        replies = {side: _to_messages("assistant", row[side]) for side in _ANSWER_COLUMNS if row.get(side) is not None}
        if replies or messages[-1]["role"] != "assistant" or len(messages) == 1:
            return {**row, **replies, "prompt": messages}
        return row | {"prompt": messages[:-1], "completion": messages[-1:]}

    def _from_alpaca(self, row: Fields) -> Fields | None:
        """Convert a row with an `instruction` and no `prompt`. None for any other row."""
        if row.get("instruction") is None or row.get("prompt") is not None:
            return None
        request = "\n\n".join(fields.parse_text(name, row[name]) for name in ("instruction", "input") if row.get(name))
        converted = dict(row)
        if "text" in self._format_columns:
            converted.pop("text", None)
        if row.get("output") is not None:
            converted["completion"] = row["output"]
        if self.as_chat is False:
            system = fields.parse_text("system", row.get("system") or "")
            parts = [system, *(message["content"] for message in _history_messages(row)), request]
            return converted | {"prompt": "".join(f"{part}\n\n" for part in parts if part)}
        prompt = answers.add_system_prompt(row, _history_messages(row) + _to_messages("user", request))
        return self._to_chat(converted | {"prompt": prompt})

    def _to_chat(self, row: Fields) -> Fields:
        has_messages = any(isinstance(row.get(name), list) for name in self._format_columns)
        if has_messages and not isinstance(row.get("prompt"), list):
            return row  # the trainer takes a plain prompt beside messages as the user's
        if row.get("prompt") is None and "chosen" in self._format_columns:
            row = row | {"prompt": answers.find_question(row) or None}
        if row.get("prompt") is None:
            raise InputError("--as_chat needs a 'prompt' for the user to say. Map one with --columns.")
        chat = row | {"prompt": answers.add_system_prompt(row, _to_messages("user", row["prompt"]))}
        for name in _ANSWER_COLUMNS:
            if name in self._format_columns and row.get(name) is not None:
                chat[name] = _to_messages("assistant", row[name])
        return chat

    def _missing_columns_error(self, row: Fields) -> InputError:
        needed = ", or ".join(" with ".join(map(repr, columns)) for columns in self.formats[:3])
        problem = f"it has {describe_columns(row)}, but a row needs {needed}."
        if "instruction" in row or any(row.keys() >= set(columns) for columns in self.formats):
            return InputError(f"{problem} Fill the row, remove it, or add --skip_bad_rows.")
        missing = [name for name in self.formats[0] if name not in row]
        mapping = suggest_mapping(row, missing, exclude=self._format_columns)
        return InputError(f"{problem} Map the columns, as in --columns {mapping}")


def _to_messages(role: str, value: object) -> fields.Messages:
    if isinstance(value, list | dict):
        return fields.parse_messages(role, value if isinstance(value, list) else [value])
    return [{"role": role, "content": value}]


def _history_messages(row: Fields) -> fields.Messages:
    """Convert Alpaca's `history`, a list of [question, answer] pairs."""
    pairs = row.get("history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InputError(f"field 'history' holds {pairs!r:.40}, where pairs of a question and an answer are needed.")
    return [
        {"role": role, "content": fields.parse_text("history", text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


# Values that a table holds as text


def parse_message_fields(message: Mapping[str, object]) -> Fields:
    """Return `message` with its `tool_calls` and `weight` parsed, where they are text."""
    parsed = dict(message)
    for name in ("tool_calls", "weight"):
        if isinstance(text := message.get(name), str):
            parsed[name] = _parse_literal(name, text)
    return parsed


def _parse_cells(row: Fields, columns: set[str]) -> Fields:
    """Return `row` with the lists, labels and margins in `columns` parsed, where they are text."""
    texts = {name: value for name, value in row.items() if name in columns and isinstance(value, str)}
    chat_columns = _find_chat_columns(row, texts)
    parsed = {
        name: _parse_literal(name, text)
        for name, text in texts.items()
        if name in chat_columns or _STRUCTURED_COLUMN.fullmatch(name)
    }
    if "labels" in texts and row.get("input_ids") is not None:
        parsed["labels"] = _parse_literal("labels", texts["labels"])
    if "label" in texts:
        parsed["label"] = _parse_label(texts["label"])
    if "margin" in texts:
        parsed["margin"] = _parse_margin(texts["margin"])
    if isinstance(parsed.get("prompt"), dict):
        return answers.from_openai(row | parsed)
    return row | parsed


def _find_chat_columns(row: Fields, texts: dict[str, str]) -> set[str]:
    """Return the prompt and answer columns whose text spells out messages."""
    names = {name for name in ("prompt", *_ANSWER_COLUMNS) if name in texts and _MESSAGES_START.match(texts[name])}
    if row.get("preferred_output") and _OPENAI_REQUEST_START.match(texts.get("prompt", "")):
        names.add("prompt")
    # After a plain prompt, one answer that looks like messages is text to be learned. A pair of them is messages.
    if "prompt" in texts and "prompt" not in names and not names.issuperset(answers.PAIR):
        return set()
    return names


def _parse_literal(column: str, text: str) -> object:
    """Parse JSON, or a value as Python prints it."""
    with contextlib.suppress(*_PARSE_ERRORS):
        return json.loads(text.strip())
    if len(text) <= _MAX_PYTHON_LITERAL_CHARS:
        with contextlib.suppress(*_PARSE_ERRORS):
            return ast.literal_eval(text.strip())
    raise InputError(f"field {column!r} holds {text[:40]!r}, which is not JSON. Mend it, or map the column otherwise.")


def _parse_label(text: str) -> bool:
    label = _LABELS.get(text.strip().lower())
    if label is None:
        raise InputError(f"field 'label' holds {text[:40]!r}. Use true or false, yes or no, or 1 or 0.")
    return label


def _parse_margin(text: str) -> float:
    may_separate_thousands = re.search(r"[1-9]\d*,\d{3}\s*$", text)  # any other comma is a decimal one
    try:
        margin = float(text if may_separate_thousands else text.replace(",", "."))
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise InputError(f"field 'margin' holds {text[:40]!r}, where a number such as 1.5 is needed.")
    return margin
