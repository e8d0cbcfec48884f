"""Rows for supervised training, in each of their forms, to sequences."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast import user_code
from abreast.data import answers, conversation, fields
from abreast.data.sample import Row, Sample, common_length, trained_from
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError

IGNORED_LABEL = -100

Masked = tuple[np.ndarray, np.ndarray]  # token ids, and which of them are trained


@dataclass(frozen=True)
class Examples:
    """Reads text, messages, prompt-completion pairs and ready tokens."""

    encoder: Encoder
    vocabulary: int
    text_field: str = "text"
    completion_only: bool | None = None
    assistant_only: bool = False
    formatter: Callable[[dict[str, Any]], str] | None = None

    def encode(self, row: dict[str, Any], length: int | None = None, *, keep_end: bool = False) -> Row:
        """`length` and `keep_end` say how the row will be truncated, so that a very long one is not held whole."""
        held = fields.present(answers.from_openai(row))
        if "input_ids" in held:
            if self.formatter:
                raise InputError("it has 'input_ids' already, so `formatting_func` cannot apply. Remove one of them.")
            return self._tokens(held)
        ids, trained = self._form(row, held)
        fields.check_vocabulary("text", ids, self.vocabulary)
        return (Sample.bounded(ids, trained, length, keep_end=keep_end),)

    def _form(self, row: dict[str, Any], held: dict[str, Any]) -> Masked:
        if self.formatter:
            return self._text(
                fields.text("formatting_func(row)", user_code.call("formatting_func", self.formatter, row))
            )
        # A text column wins if it was asked for by name, and over the `conversations` that it is often made from.
        has_text = self.text_field in held
        if not has_text or self.text_field == "text":
            if "prompt" in held and "completion" in held:
                return self._pair(held)
            name = "messages" if has_text or "messages" in held else "conversations"
            if name in held:
                self._need_no_completion()
                return self._chat([], answers.opened(held, conversation.messages(name, held[name])), held)
        if has_text:
            return self._text(fields.text(self.text_field, held[self.text_field]))
        raise fields.wrong_columns(row, f"{self.text_field!r}, 'messages', 'prompt' with 'completion', or 'input_ids'")

    def _text(self, text: str) -> Masked:
        self._need_no_completion()
        self._need_no_assistant()
        ids = self.encoder.plain(text, close=True)
        return ids, np.ones(len(ids), bool)

    def _pair(self, held: dict[str, Any]) -> Masked:
        prompt, (completion,) = answers.read(held, ("completion",))
        if not isinstance(prompt, str):
            return self._chat(prompt, completion, held)
        self._need_no_assistant()
        ids = self.encoder.plain(prompt + completion, close=True)
        return ids, self._after(self.encoder.plain(prompt), ids)

    def _chat(self, prompt: fields.Messages, rest: fields.Messages, held: dict[str, Any]) -> Masked:
        first, options = 0 if self.completion_only is False else len(prompt), fields.template_options(held)
        ids, mask, before = self.encoder.lesson(prompt + rest, first, options, assistant_only=self.assistant_only)
        return ids, mask & self._after(self.encoder.ids(before), ids) if first else mask

    def _after(self, prompt: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """A token that straddles the boundary differs from the prompt's own, and so is trained."""
        return trained_from(0 if self.completion_only is False else common_length(prompt, ids), len(ids))

    def _tokens(self, held: Mapping[str, Any]) -> Row:
        ids = fields.integers("input_ids", held["input_ids"])

        def column(name: str, default: np.ndarray) -> np.ndarray:
            return fields.integers(name, held[name], length=len(ids)) if name in held else default

        everywhere = np.ones_like(ids)
        labels, real = column("labels", ids), column("attention_mask", everywhere) != 0
        trained = (labels != IGNORED_LABEL) & (column("assistant_masks", everywhere) != 0)
        if self.completion_only is not False:
            trained &= column("completion_mask", everywhere) != 0
        if not held.keys() & {"labels", "completion_mask"}:
            self._need_no_completion()
        if not held.keys() & {"labels", "assistant_masks"}:
            self._need_no_assistant()
        fields.check_vocabulary("input_ids", ids[real], self.vocabulary)
        fields.check_vocabulary("labels", labels[trained & real], self.vocabulary)

        lengths = fields.integers("seq_lengths", held.get("seq_lengths", [len(ids)]))
        if lengths.sum() != len(ids) or (lengths < 0).any():
            raise InputError(f"field 'seq_lengths' is {lengths.tolist()}, but must add up to the {len(ids)} tokens.")
        parts = (np.flatnonzero(real[a:b]) + a for a, b in itertools.pairwise([0, *lengths.cumsum()]))
        return tuple(Sample.of(ids[part], trained[part], labels[part]) for part in parts if len(part))

    def _need_no_completion(self) -> None:
        if self.completion_only:
            raise InputError(
                "it marks no completion, which completion_only_loss=True needs. Use 'prompt' and 'completion'."
            )

    def _need_no_assistant(self) -> None:
        if self.assistant_only:
            raise InputError("it is not a conversation, which assistant_only_loss=True needs. Give lists of messages.")
