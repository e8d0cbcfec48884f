"""Rows to prompts, for the methods that generate."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.data import answers, fields
from abreast.data.fields import Messages, TemplateOptions, message_text
from abreast.data.images import MARK
from abreast.data.source import Record
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError


@dataclass(frozen=True, eq=False)
class Prompt:
    """One row of a data set, ready to generate completions for.

    Attributes:
        record: The row. `record.number` is its index in the data set, and `record.fields` is the dict of its columns,
            which reward functions receive. There, "prompt" is text or a list of messages, and includes the row's
            `system` column.
        tokens: [length] int32. The ids that the model continues. For a conversation, they end in the chat template's
            generation prompt. They are empty if a `rollout_func` does the tokenising. An image's are negative: see
            `data.images`.
    """

    record: Record
    tokens: np.ndarray


@dataclass(frozen=True)
class PromptPreprocessor:
    """Reads prompts that are text or conversations. An item is a `Prompt`.

    Attributes:
        encoder: None if a `rollout_func` does the tokenising.
        context_length: The model's number of positions, if it has a limit.
        template_options: What every row passes to the chat template. A row's own options win.
        checks: Functions that raise if a reward model cannot read a conversation.
    """

    encoder: Encoder | None
    vocab_size: int
    context_length: int | None
    template_options: TemplateOptions
    checks: tuple[Callable[[Messages], object], ...] = field(default=(), kw_only=True)
    regroups = False

    def encode(self, row: dict[str, object]) -> np.ndarray:
        filled = fields.filled_fields(answers.from_openai(row))
        if "prompt" not in filled:
            raise fields.wrong_columns_error(row, "'prompt', as text or as a list of messages")
        prompt = answers.add_system_prompt(filled, fields.parse_text_or_messages("prompt", filled["prompt"]))
        if self.checks and MARK.search(prompt if isinstance(prompt, str) else "".join(map(message_text, prompt))):
            raise InputError("it has an image, which a reward model cannot read. Use reward functions.")
        if not isinstance(prompt, str):
            for check in self.checks:
                check(prompt)
        if self.encoder is None:
            return np.zeros(0, np.int32)
        if isinstance(prompt, str):
            ids = self.encoder.encode_text(prompt)
        else:
            ids = self.encoder.encode_prompt(prompt, self.template_options | fields.template_options(filled))
        if not len(ids):
            raise InputError("field 'prompt' is empty, so there is nothing to continue. Fill it, or remove the row.")
        if self.context_length is not None and len(ids) >= self.context_length:
            raise InputError(
                f"field 'prompt' has {len(ids):,} tokens, which leaves no room in the model's {self.context_length:,} "
                "positions. Shorten it, or remove the row."
            )
        if ids[-1] < 0:
            raise InputError("field 'prompt' ends in an image. Put text after it, or give a conversation.")
        fields.check_vocabulary("prompt", ids, self.vocab_size, images=True)
        return ids

    def finish(self, records: list[Record], encoded: list[np.ndarray], name: str) -> list[Prompt]:
        return [Prompt(_complete_prompt(record), tokens) for record, tokens in zip(records, encoded, strict=True)]


def _complete_prompt(record: Record) -> Record:
    """Give reward functions and a `rollout_func` the prompt that the model gets, with the row's system prompt."""
    row: dict[str, Any] = answers.from_openai(record.fields)
    prompt = row.get("prompt")
    if prompt is None or (row is record.fields and not row.get("system")):
        return record
    prompt = answers.add_system_prompt(row, [prompt] if isinstance(prompt, dict) else prompt)
    return record._replace(fields=row | {"prompt": prompt})
