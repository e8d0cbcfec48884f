"""Rows for methods that generate, to prompts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.data import answers, conversation, fields
from abreast.data.source import Record
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError


@dataclass(frozen=True, eq=False)
class Prompt:
    """A row, and its prompt's tokens. They are empty where the user's own rollouts do the tokenising."""

    record: Record
    tokens: np.ndarray


@dataclass(frozen=True)
class Prompts:
    """Reads plain and conversational prompts. Each of the `checks` raises if a reward model cannot read one."""

    encoder: Encoder | None
    vocabulary: int
    context: int | None
    template_options: dict[str, Any]
    checks: tuple[Callable[[fields.Messages], object], ...] = field(default=(), kw_only=True)
    regroups = False

    def encode(self, row: dict[str, Any]) -> np.ndarray:
        held = fields.present(answers.from_openai(row))
        if "prompt" not in held:
            raise fields.wrong_columns(row, "'prompt', as text or as a list of messages")
        prompt = answers.opened(held, conversation.text_or_messages("prompt", held["prompt"]))
        if not isinstance(prompt, str):
            for check in self.checks:
                check(prompt)
        if self.encoder is None:
            return np.zeros(0, np.int32)
        if isinstance(prompt, str):
            ids = self.encoder.plain(prompt)
        else:
            ids = self.encoder.prompt(prompt, self.template_options | fields.template_options(held))
        if not len(ids):
            raise InputError("field 'prompt' is empty, so there is nothing to continue. Fill it, or remove the row.")
        if self.context is not None and len(ids) >= self.context:
            raise InputError(
                f"field 'prompt' has {len(ids):,} tokens, which leaves no room in the model's {self.context:,} "
                "positions. Shorten it, or remove the row."
            )
        fields.check_vocabulary("prompt", ids, self.vocabulary)
        return ids

    def finish(self, records: list[Record], encoded: list[np.ndarray], name: str) -> list[Prompt]:
        return [Prompt(_as_asked(record), tokens) for record, tokens in zip(records, encoded, strict=True)]


def _as_asked(record: Record) -> Record:
    """Rewards and the user's own rollouts get the prompt that the model gets, with the row's system prompt."""
    row = answers.from_openai(record.fields)
    if (prompt := row.get("prompt")) is None or (row is record.fields and not row.get("system")):
        return record
    return record._replace(
        fields=row | {"prompt": answers.opened(row, [prompt] if isinstance(prompt, dict) else prompt)}
    )
