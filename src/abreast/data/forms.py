"""Rows as files and hubs hold them, to the forms that a trainer reads. ShareGPT and Alpaca are recognised."""

import functools
from dataclasses import dataclass
from typing import Any

from abreast.data import answers, cells, conversation, fields
from abreast.data.columns import Columns, listed, propose
from abreast.data.located import BadRowError, Located
from abreast.errors import InputError

_ANSWERS = ("completion", "chosen", "rejected")
_CONVERSATIONS = ("messages", "conversations")
_WITH_TOKENS = ("labels", "completion_mask", "assistant_masks", "attention_mask", "seq_lengths")


@dataclass(frozen=True)
class Forms:
    """A row must end up with all the columns of one of the `accepted` forms, of which the first is the most usual.

    `as_chat` turns plain prompts and answers into messages. Unset, it does so for Alpaca's rows alone.
    """

    accepted: tuple[tuple[str, ...], ...]
    columns: Columns
    as_chat: bool | None = None
    optional: tuple[str, ...] = ()

    def __call__(self, given: Located) -> Located:
        try:
            row = self._without_rivals(self._from_openai(self.columns.named(given)))
            row = cells.parsed(row, self._used(row))
            if self._is_foreign(row):
                row = self._from_conversation(row) or self._from_alpaca(row) or row
            elif row.get("system") and any(row.get(name) is not None for name in _CONVERSATIONS):
                row = self._from_conversation(row) or row
            if not self._complete(row):
                raise self._wrong_columns(row)
            return Located(given.place, self._as_chat(row) if self.as_chat else row)
        except InputError as error:
            raise BadRowError(f"{given.place}: {error}") from None

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset(name for form in self.accepted for name in form)

    def _from_openai(self, row: dict[str, Any]) -> dict[str, Any]:
        """A method that learns from one answer takes the preferred one."""
        usual = answers.from_openai(row)
        if usual is not row and "chosen" not in self._names and usual.get("completion") is None:
            return usual | {"completion": usual.get("chosen")}
        return usual

    def _used(self, row: dict[str, Any]) -> frozenset[str]:
        """The columns that the trainer will read. Others go to reward functions as they are."""
        sources = ("messages", "conversations", "history") if self._is_foreign(row) else ()
        tokens = _WITH_TOKENS if "input_ids" in self._names and "input_ids" in row else ()
        return self._names.union(["prompt", "chat_template_kwargs"], self.optional, sources, tokens)

    def _complete(self, row: dict[str, Any]) -> bool:
        return any(all(row.get(name) is not None for name in form) for form in self.accepted)

    def _is_foreign(self, row: dict[str, Any]) -> bool:
        """A pair is complete without a prompt, but unless it is two conversations, another column may hold one."""
        unprompted = "prompt" in self.optional and row.get("prompt") is None and not isinstance(row.get("chosen"), list)
        # Alpaca's rows often come with a `text` too, which is no chat.
        instructed = self.as_chat and row.get("instruction") and not any(map(row.get, ("prompt", *_CONVERSATIONS)))
        return unprompted or bool(instructed) or not self._complete(row)

    def _without_rivals(self, row: dict[str, Any]) -> dict[str, Any]:
        """A form that the user has mapped columns to must win over others that the row has too."""
        mapped = self.columns.mapping.keys() - self.optional
        asked = {name for form in self.accepted if mapped.intersection(form) for name in form}
        kept = asked.union(self.optional, self.columns.mapping)
        return {name: value for name, value in row.items() if not asked or name in kept or name not in self._names}

    def _from_conversation(self, row: dict[str, Any]) -> dict[str, Any] | None:
        name = "conversations" if row.get("messages") is None else "messages"
        if row.get(name) is None:
            return None
        turns = answers.opened(row, conversation.messages(name, row[name]))
        if name in self._names:
            return row | {name: turns}
        if row.get("prompt") is not None:
            return None
        said = {side: _said("assistant", row[side]) for side in _ANSWERS if row.get(side) is not None}
        if said or turns[-1]["role"] != "assistant" or len(turns) == 1:
            return row | said | {"prompt": turns}
        return row | {"prompt": turns[:-1], "completion": turns[-1:]}

    def _from_alpaca(self, row: dict[str, Any]) -> dict[str, Any] | None:
        if row.get("instruction") is None or row.get("prompt") is not None:
            return None
        request = "\n\n".join(fields.text(name, row[name]) for name in ("instruction", "input") if row.get(name))
        answered = {name: value for name, value in row.items() if name != "text" or name not in self._names}
        answered |= {"completion": row["output"]} if row.get("output") is not None else {}
        if self.as_chat is False:
            before = [fields.text("system", row.get("system") or ""), *(turn["content"] for turn in _history(row))]
            return answered | {"prompt": "".join(f"{part}\n\n" for part in (*before, request) if part)}
        return self._as_chat(answered | {"prompt": answers.opened(row, _history(row) + _said("user", request))})

    def _as_chat(self, row: dict[str, Any]) -> dict[str, Any]:
        spoken = any(isinstance(row.get(name), list) for name in self._names)
        if spoken and not isinstance(row.get("prompt"), list):
            return row  # the trainer takes a plain prompt beside messages as the user's
        if row.get("prompt") is None and "chosen" in self._names:
            row = row | {"prompt": answers.request(row) or None}
        if row.get("prompt") is None:
            raise InputError("--as_chat needs a 'prompt' for the user to say. Map one with --columns.")
        sides = [name for name in _ANSWERS if name in self._names and row.get(name) is not None]
        prompt = answers.opened(row, _said("user", row["prompt"]))
        return row | {"prompt": prompt} | {name: _said("assistant", row[name]) for name in sides}

    def _wrong_columns(self, row: dict[str, Any]) -> InputError:
        forms = ", or ".join(" with ".join(map(repr, form)) for form in self.accepted[:3])
        if any(all(name in row for name in form) for form in self.accepted) or "instruction" in row:
            return InputError(
                f"it has {listed(row)}, but a row needs {forms}. Fill the row, remove it, or add --skip_bad_rows."
            )
        pairs = propose(row, [name for name in self.accepted[0] if name not in row], taken=self._names)
        return InputError(f"it has {listed(row)}, but a row needs {forms}. Map the columns, as in --columns {pairs}")


def _said(role: str, value: Any) -> fields.Messages:
    if isinstance(value, list | dict):
        return conversation.messages(role, value if isinstance(value, list) else [value])
    return [{"role": role, "content": value}]


def _history(row: dict[str, Any]) -> fields.Messages:
    pairs = row.get("history") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InputError(f"field 'history' holds {pairs!r:.40}, where pairs of a question and an answer are needed.")
    return [
        {"role": role, "content": fields.text("history", text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
