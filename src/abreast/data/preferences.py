"""Rows of preferences, paired and unpaired, to sequences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from abreast.data import fields
from abreast.data.account import account
from abreast.data.order import shuffled
from abreast.data.sequence import Row, Sequence, common_length, trained_from
from abreast.data.source import Record
from abreast.data.tokenizer import Encoder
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

    def _ids(self, content: Any, held: Mapping[str, Any], *, reply: bool = False) -> np.ndarray:
        if isinstance(content, str):
            ids = self.encoder.plain(content, close=not reply)
        else:
            ids = self.encoder.chat(content, reply=reply, **fields.template_options(held))
        fields.check_vocabulary("text", ids, self.vocabulary)
        return ids

    def _answers(self, held: Mapping[str, Any], *names: str, keep_end: bool = False) -> Row:
        """A sequence for each named answer, trained from the first token that is not the prompt's in all of them."""
        prompt, answers = _parts(held, names)
        if prompt is None:
            prompt, answers = _split(*answers)
        wholes = [self._ids(prompt + answer, held) for answer in answers]
        start = common_length(self._ids(prompt, held, reply=True), *wholes)
        if not start:
            raise InputError(
                "its answers have no prompt before them, so their first tokens would be lost. Add a 'prompt'."
            )
        return tuple(
            Sequence.bounded(ids, trained_from(start, len(ids)), self.max_length, keep_end=keep_end) for ids in wholes
        )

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
        held = fields.present(row)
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
        held = fields.present(row)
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

    def _mismatched(self, own: Sequence, other: Sequence) -> Sequence:
        prompt = own.tokens[: own.places[0] + 1]
        tokens = np.concatenate([prompt, other.targets])
        return Sequence.of(tokens, np.arange(len(tokens)) >= len(prompt)).truncated(self.max_length)


@dataclass(frozen=True)
class Ranked(_Reader):
    """For reward models: an item is the chosen text and the rejected one, each with one place to read a score at."""

    pad: int | None = None
    regroups = False

    def encode(self, row: dict[str, Any]) -> Item:
        held = fields.present(row)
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
        prompt, answers = _parts(held, ("chosen", "rejected"))
        return [self._ids(answer if prompt is None else prompt + answer, held) for answer in answers]

    def _scored(self, ids: np.ndarray) -> Sequence:
        """transformers reads a decoder at its last token that is not the pad token, so train it there."""
        if not len(ids):
            raise InputError("one of its texts has no tokens. Fill it, or remove the row.")
        text = Sequence.bounded(ids, np.zeros(len(ids), bool), self.max_length)
        real = np.flatnonzero(text.tokens != self.pad)
        place = (real[-1:] if len(real) else np.zeros(1)).astype(np.int32)
        return Sequence(text.tokens, place, np.zeros(1, np.int32), text.clipped)


def _learnable(row: Row) -> int:
    counts = [sequence.full_targets for sequence in row]
    return sum(counts) if all(counts) else 0


def _parts(held: Mapping[str, Any], names: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """The prompt, which is None where the answers include it, and the answers. All are text, or all messages."""
    first = fields.text_or_messages(names[0], held[names[0]])
    read = fields.text if isinstance(first, str) else fields.messages
    answers = [first, *(read(name, held[name]) for name in names[1:])]
    # Some data sets repeat, as plain text, a prompt that their conversations hold already.
    repeated = len(names) > 1 and isinstance(held.get("prompt"), str) and not isinstance(first, str) and len(first) > 1
    return None if repeated or "prompt" not in held else read("prompt", held["prompt"]), answers


def _split(chosen: Any, rejected: Any) -> tuple[Any, list[Any]]:
    """The start that two texts or conversations share, and what is left of each."""
    pairs = enumerate(zip(chosen, rejected, strict=False))
    shared = next((place for place, (a, b) in pairs if a != b), min(len(chosen), len(rejected)))
    if isinstance(chosen, str):
        shared -= chosen[:shared].endswith(" ")  # a space belongs to the word after it
    else:
        shared -= shared in (len(chosen), len(rejected))  # each side keeps a message
        if not shared:
            raise InputError("'chosen' and 'rejected' share no opening message to serve as the prompt. Add a 'prompt'.")
    return chosen[:shared], [chosen[shared:], rejected[shared:]]
