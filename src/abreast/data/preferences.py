"""Rows of preferences, paired and unpaired, to sequences."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.data import answers, fields
from abreast.data.account import account
from abreast.data.conversation import role_of
from abreast.data.order import shuffled
from abreast.data.sample import Row, Sample, common_length, trained_from
from abreast.data.source import Record
from abreast.data.tokenizer import Encoder, Lesson
from abreast.errors import InputError

_PAIRED = "'chosen' and 'rejected', with or without 'prompt'"


@dataclass(eq=False)
class Item:
    """Sequences that are scored together. `reference` has the reference's log-probs of each, once they are known."""

    sequences: Row
    desirable: bool = True
    margin: float = 0.0
    reference: list[np.ndarray] | None = None


@dataclass(frozen=True)
class _Reader:
    encoder: Encoder
    vocabulary: int
    max_length: int | None

    def _answers(self, held: Mapping[str, Any], *names: str, keep_end: bool = False) -> Row:
        """A sequence for each named answer, trained from the first token that is not the prompt's in all of them."""
        prompt, said = answers.read(held, names)
        if isinstance(prompt, str):
            _require_no_unread_prompt(held, prompt)
            wholes = [self.encoder.plain(prompt + answer, close=True) for answer in said]
            prompts, masks = [self.encoder.plain(prompt)], [np.True_] * len(wholes)
        else:
            lessons = [self._lesson(held, prompt, *named) for named in zip(names, said, strict=True)]
            wholes, masks, texts = map(list, zip(*lessons, strict=True))
            prompts = [self.encoder.ids(text) for text in dict.fromkeys(texts)]
        for ids in wholes:
            fields.check_vocabulary("text", ids, self.vocabulary)
        # A template may write the prompt otherwise before one answer than before the other.
        own = [common_length(*pair) for pair in zip(itertools.cycle(prompts), wholes)]
        if not min(own):
            raise InputError(
                "its answers have no prompt before them, so their first tokens would be lost. Add a 'prompt'."
            )
        starts = [min(own)] * len(own) if len(prompts) == 1 else own
        return tuple(
            Sample.bounded(ids, trained_from(start, len(ids)) & mask, self.max_length, keep_end=keep_end)
            for ids, mask, start in zip(wholes, masks, starts, strict=True)
        )

    def _lesson(self, held: Mapping[str, Any], prompt: fields.Messages, name: str, answer: fields.Messages) -> Lesson:
        """Only what the model would write is scored: not a tool's result, nor a user's turn inside the answer."""
        if not prompt:
            raise InputError("'chosen' and 'rejected' share no opening message to serve as the prompt. Add a 'prompt'.")
        spoken = [role_of(message["role"]) == "assistant" for message in answer]
        if not any(spoken):
            raise InputError(
                f"field {name!r} has no turn of the assistant after the prompt. Add one, or remove the row."
            )
        options = fields.template_options(held)
        return self.encoder.lesson(prompt + answer, len(prompt), options, assistant_only=not all(spoken))

    def _truncated(self, records: list[Record], encoded: list[Row], name: str, keep_end: bool = False) -> list[Row]:
        """An empty row where any of its sequences has nothing left to learn."""
        rows = [tuple(sequence.truncated(self.max_length, keep_end=keep_end) for sequence in row) for row in encoded]
        targets = [(_learnable(old), _learnable(new)) for old, new in zip(encoded, rows, strict=True)]
        account(name, records, targets, f"truncation to {self.max_length} tokens")
        return [row if _learnable(row) else () for row in rows]


@dataclass(frozen=True)
class Pairs(_Reader):
    """For DPO: an item is the chosen sequence and the rejected one."""

    keep_end: bool = False
    regroups = False

    def encode(self, row: dict[str, Any]) -> Row:
        held = fields.present(answers.from_openai(row))
        if not held.keys() >= {"chosen", "rejected"}:
            raise fields.wrong_columns(row, _PAIRED)
        return self._answers(held, "chosen", "rejected", keep_end=self.keep_end)

    def finish(self, records: list[Record], encoded: list[Row], name: str) -> list[Item]:
        return [Item(row) for row in self._truncated(records, encoded, name, self.keep_end) if row]


@dataclass(frozen=True)
class Judged(_Reader):
    """For KTO: an item is a labelled sequence, and its prompt with another row's answer, which estimates the KL."""

    seed: int | None = None
    regroups = True

    def encode(self, row: dict[str, Any]) -> tuple[Row, tuple[bool, ...]]:
        held = fields.present(answers.from_openai(row))
        if held.keys() >= {"chosen", "rejected"}:
            return self._answers(held, "chosen", "rejected"), (True, False)
        if not held.keys() >= {"prompt", "completion", "label"}:
            raise fields.wrong_columns(row, f"'prompt', 'completion' and 'label'; or {_PAIRED}")
        if isinstance(held["label"], str | list) or held["label"] not in (0, 1):
            raise InputError(f"field 'label' holds {held['label']!r}, where true or false is needed.")
        return self._answers(held, "completion"), (bool(held["label"]),)

    def finish(self, records: list[Record], encoded: list[tuple[Row, tuple[bool, ...]]], name: str) -> list[Item]:
        rows = self._truncated(records, [row for row, _ in encoded], name)
        order = range(len(rows)) if self.seed is None else shuffled(range(len(rows)), len(rows), self.seed)
        kept = [number for number in order if rows[number]]
        items = []
        # The two sides of a pair stay neighbours, so that a batch computes their prompt once.
        for number, earlier in zip(kept, kept[-1:] + kept[:-1], strict=True):
            strangers = encoded[earlier][0]
            for side, (sequence, label) in enumerate(zip(rows[number], encoded[number][1], strict=True)):
                items.append(Item((sequence, self._mismatched(sequence, strangers[side - 1])), label))
        return items

    def _mismatched(self, own: Sample, other: Sample) -> Sample:
        prompt = own.tokens[: own.loss_positions[0] + 1]
        tokens = np.concatenate([prompt, other.targets])
        return Sample.of(tokens, np.arange(len(tokens)) >= len(prompt)).truncated(self.max_length)


@dataclass(frozen=True)
class Ranked(_Reader):
    """For reward models: an item is the chosen text and the rejected one, each with one place to read a score at."""

    pad: int | None = None
    regroups = False

    def encode(self, row: dict[str, Any]) -> Item:
        held = fields.present(answers.from_openai(row))
        margin = held.get("margin", 0.0)
        if not hasattr(margin, "__float__") or not math.isfinite(margin):
            raise InputError(f"field 'margin' holds {margin!r}, where a number is needed.")
        return Item(tuple(map(self._scored, self._texts(row, held))), margin=float(margin))

    def finish(self, records: list[Record], encoded: list[Item], name: str) -> list[Item]:
        # A score is of the whole text, so a pair that is too long is left out, not cut.
        fits = [max(map(len, item.sequences)) <= (self.max_length or math.inf) for item in encoded]
        account(name, records, [(1, int(fit)) for fit in fits], f"the limit of {self.max_length} tokens")
        return [item for item, fit in zip(encoded, fits, strict=True) if fit]

    def _texts(self, row: dict[str, Any], held: dict[str, Any]) -> list[np.ndarray]:
        for names in (("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids")):
            if held.keys() >= set(names):
                for name in names:
                    fields.check_vocabulary(name, fields.integers(name, held[name]), self.vocabulary)
                return [fields.integers(name, held[name]) for name in names]
        if not held.keys() >= {"chosen", "rejected"}:
            raise fields.wrong_columns(row, f"{_PAIRED}; or 'chosen_ids' and 'rejected_ids'")
        prompt, said = answers.read(held, answers.PAIR)
        if isinstance(prompt, str):
            texts = [self.encoder.plain(prompt + answer, close=True) for answer in said]
        else:
            texts = [self.encoder.scored(prompt + one, len(prompt), fields.template_options(held)) for one in said]
        for ids in texts:
            fields.check_vocabulary("text", ids, self.vocabulary)
        return texts

    def _scored(self, ids: np.ndarray) -> Sample:
        """transformers reads a decoder at its last token that is not the pad token, so train it there."""
        if not len(ids):
            raise InputError("one of its texts has no tokens. Fill it, or remove the row.")
        text = Sample.bounded(ids, np.zeros(len(ids), bool), self.max_length)
        real = np.flatnonzero(text.tokens != self.pad)
        place = (real[-1:] if len(real) else np.zeros(1)).astype(np.int32)
        return Sample(text.tokens, place, np.zeros(1, np.int32), text.clipped)


def _learnable(row: Row) -> int:
    counts = [sequence.full_targets for sequence in row]
    return sum(counts) if all(counts) else 0


def _require_no_unread_prompt(held: Mapping[str, Any], prompt: str) -> None:
    """Two texts that share no start are answers to nothing, unless another column has the question."""
    if prompt or "prompt" in held:
        return
    for name, value in held.items():
        if name not in answers.PAIR and isinstance(value, str) and len(value.split(None, 2)) > 2:
            raise InputError(
                f"its answers have no prompt before them, and the text in {name!r} would go unread. "
                "Rename that column to 'prompt', or remove it."
            )
