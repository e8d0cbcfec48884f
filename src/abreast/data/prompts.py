"""Rows for methods that generate, to prompts."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.data import fields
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
    """Reads plain and conversational prompts."""

    encoder: Encoder | None
    vocabulary: int
    context: int | None
    template_options: dict[str, Any]
    regroups = False

    def encode(self, row: dict[str, Any]) -> np.ndarray:
        held = fields.present(row)
        if "prompt" not in held:
            raise fields.wrong_columns(row, "'prompt', as text or as a list of messages")
        prompt = fields.text_or_messages("prompt", held["prompt"])
        if self.encoder is None:
            return np.zeros(0, np.int32)
        if isinstance(prompt, str):
            ids = self.encoder.plain(prompt)
        else:
            ids = self.encoder.chat(prompt, reply=True, **{**self.template_options, **fields.template_options(held)})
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
        return [Prompt(record, tokens) for record, tokens in zip(records, encoded, strict=True)]
