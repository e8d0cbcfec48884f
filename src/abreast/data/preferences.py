"""Rows of preferences to samples, for DPO, KTO and reward models.

In each `finish`, `name` is the data set's if the records are all its rows, and else empty.
"""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

import numpy as np

from abreast.data import answers, fields
from abreast.data.answers import PAIR
from abreast.data.fields import Messages
from abreast.data.keys import shuffle
from abreast.data.sample import Row, Sample, common_length, suffix_mask
from abreast.data.source import Items, Record, report_lost_targets
from abreast.data.tokenizer import EncodedConversation, Encoder
from abreast.errors import InputError

_PAIR_COLUMNS = "'chosen' and 'rejected', with or without 'prompt'"


@dataclass(frozen=True, eq=False)
class LabeledExample:
    """KTO's item. `samples` are the example, and its prompt with another row's completion, which estimates the KL."""

    samples: Row
    desirable: bool


@dataclass(frozen=True, eq=False)
class MarginPair:
    """A reward model's item. `samples` are the chosen and the rejected text, each scored at its one loss position."""

    samples: Row
    margin: float


class LabeledRow(NamedTuple):
    """The one or two samples that a row gives KTO, and whether each is desirable."""

    samples: Row
    labels: tuple[bool, ...]


@dataclass(frozen=True)
class _AnswerPreprocessor:
    """What DPO and KTO have in common: samples whose targets are an answer's tokens."""

    encoder: Encoder
    vocab_size: int
    max_length: int | None

    def _encode_answers(self, row: dict[str, object], columns: tuple[str, ...], *, keep_end: bool = False) -> Row:
        """Return a sample for the answer in each of the `columns`."""
        parts = answers.split_prompt(row, columns)
        if isinstance(parts, answers.PlainText):
            _refuse_unread_prompt(row, parts.prompt)
            sequences = [self.encoder.encode_text(parts.prompt + answer, add_eos=True) for answer in parts.answers]
            masks = [np.ones(len(ids), bool) for ids in sequences]
            prompts = [self.encoder.encode_text(parts.prompt)]
        else:
            conversations = [
                self._encode_conversation(row, parts.prompt, column, answer)
                for column, answer in zip(columns, parts.answers, strict=True)
            ]
            sequences = [conversation.ids for conversation in conversations]
            masks = [conversation.mask for conversation in conversations]
            prompt_texts = dict.fromkeys(conversation.prompt_text for conversation in conversations)
            prompts = [self.encoder.tokenize(text) for text in prompt_texts]
        for ids in sequences:
            fields.check_vocabulary("text", ids, self.vocab_size, images=True)

        # Both answers start at the first token that either does not share with the prompt, unless the template
        # writes the prompt differently before each.
        if len(prompts) == 1:
            starts = [common_length(prompts[0], *sequences)] * len(sequences)
        else:
            starts = [common_length(prompt, ids) for prompt, ids in zip(prompts, sequences, strict=True)]
        if not min(starts):
            raise InputError(
                "its answers have no prompt before them, so their first tokens would be lost. Add a 'prompt'."
            )
        return tuple(
            Sample.of_long_text(ids, mask & suffix_mask(start, len(ids)), self.max_length, keep_end=keep_end)
            for ids, mask, start in zip(sequences, masks, starts, strict=True)
        )

    def _encode_conversation(
        self, row: dict[str, object], prompt: Messages, column: str, answer: Messages
    ) -> EncodedConversation:
        """Only what the model would write is scored: not a tool's result, nor a user's turn inside the answer."""
        if not prompt:
            raise InputError("'chosen' and 'rejected' share no opening message to serve as the prompt. Add a 'prompt'.")
        roles = {fields.message_role(message) for message in answer}
        if "assistant" not in roles:
            raise InputError(
                f"field {column!r} has no turn of the assistant after the prompt. Add one, or remove the row."
            )
        options = fields.template_options(row)
        return self.encoder.encode_conversation(prompt + answer, len(prompt), options, assistant_only=len(roles) > 1)

    def _truncate(self, records: list[Record], encoded: list[Row], name: str, *, keep_end: bool = False) -> list[Row]:
        """Truncate each row. It becomes empty if any of its samples has no target left."""
        rows = [tuple(sample.truncate(self.max_length, keep_end=keep_end) for sample in row) for row in encoded]
        targets = [(_usable_targets(old), _usable_targets(new)) for old, new in zip(encoded, rows, strict=True)]
        report_lost_targets(name, records, targets, f"truncation to {self.max_length} tokens")
        return [row if _usable_targets(row) else () for row in rows]


@dataclass(frozen=True)
class DPOPreprocessor(_AnswerPreprocessor):
    """Reads pairs. An item is the row `(chosen, rejected)`."""

    keep_end: bool = False
    regroups = False

    def encode(self, row: dict[str, object]) -> Row:
        filled = fields.filled_fields(answers.from_openai(row))
        if not filled.keys() >= set(PAIR):
            raise fields.wrong_columns_error(row, _PAIR_COLUMNS)
        return self._encode_answers(filled, PAIR, keep_end=self.keep_end)

    def finish(self, records: list[Record], encoded: list[Row], name: str) -> list[Row]:
        rows = self._truncate(records, encoded, name, keep_end=self.keep_end)
        return Items.of((record, row) for record, row in zip(records, rows, strict=True) if row)


@dataclass(frozen=True)
class KTOPreprocessor(_AnswerPreprocessor):
    """Reads labelled completions, and pairs, which give two items. With a `seed`, rows are shuffled first."""

    seed: int | None = None
    regroups = True

    def encode(self, row: dict[str, object]) -> LabeledRow:
        filled = fields.filled_fields(answers.from_openai(row))
        if filled.keys() >= set(PAIR):
            return LabeledRow(self._encode_answers(filled, PAIR), (True, False))
        has_text = filled.keys() >= {"prompt", "completion", "label"}
        if not (has_text or filled.keys() >= {"prompt_ids", "completion_ids", "label"}):
            raise fields.wrong_columns_error(row, f"'prompt', 'completion' and 'label'; or {_PAIR_COLUMNS}")
        label = filled["label"]
        if isinstance(label, str | list) or label not in (0, 1):
            raise InputError(f"field 'label' holds {label!r}, where true or false is needed.")
        samples = self._encode_answers(filled, ("completion",)) if has_text else (self._read_token_ids(filled),)
        return LabeledRow(samples, (bool(label),))

    def _read_token_ids(self, row: dict[str, object]) -> Sample:
        """One side of a pair, as `trainer.train_dataset` shows it."""
        prompt, completion = (fields.parse_integers(name, row[name]) for name in ("prompt_ids", "completion_ids"))
        ids, scored = np.concatenate([prompt, completion]), row.get("completion_mask", [1] * len(completion))
        fields.check_vocabulary("prompt_ids or completion_ids", ids, self.vocab_size)
        mask = fields.parse_integers("completion_mask", scored, length=len(completion))
        return Sample.of(ids, np.concatenate([np.zeros(len(prompt)), mask]))

    def finish(self, records: list[Record], encoded: list[LabeledRow], name: str) -> list[LabeledExample]:
        rows = self._truncate(records, [row.samples for row in encoded], name)
        order = range(len(rows)) if self.seed is None else shuffle(range(len(rows)), self.seed)
        indices = [index for index in order if rows[index]]
        examples = []
        # The two sides of a pair stay neighbours, so that a batch computes their prompt once.
        for position, index in enumerate(indices):
            previous = encoded[indices[position - 1]].samples
            for side, (sample, label) in enumerate(zip(rows[index], encoded[index].labels, strict=True)):
                mismatched = self._swap_completion(sample, previous[side - 1])
                examples.append((records[index], LabeledExample((sample, mismatched), label)))
        return Items.of(examples)

    def _swap_completion(self, sample: Sample, other: Sample) -> Sample:
        """Return the prompt of `sample` with the completion of `other`."""
        prompt = sample.tokens[: sample.loss_positions[0] + 1]
        tokens = np.concatenate([prompt, other.targets])
        return Sample.of(tokens, suffix_mask(len(prompt), len(tokens))).truncate(self.max_length)


@dataclass(frozen=True)
class RewardPreprocessor:
    """Reads pairs, as text, messages or token ids, with an optional `margin`."""

    encoder: Encoder
    vocab_size: int
    max_length: int | None
    pad_token_id: int | None = None
    regroups = False

    def encode(self, row: dict[str, object]) -> MarginPair:
        filled = fields.filled_fields(answers.from_openai(row))
        margin = filled.get("margin", 0.0)
        if not isinstance(margin, SupportsFloat) or not math.isfinite(margin):
            raise InputError(f"field 'margin' holds {margin!r}, where a number is needed.")
        return MarginPair(tuple(self._make_sample(ids) for ids in self._tokenize(row, filled)), float(margin))

    def finish(self, records: list[Record], encoded: list[MarginPair], name: str) -> list[MarginPair]:
        # A score is of the whole text, so a pair that is too long is left out, not truncated.
        fits = [max(map(len, pair.samples)) <= (self.max_length or math.inf) for pair in encoded]
        report_lost_targets(name, records, [(1, int(fit)) for fit in fits], f"the limit of {self.max_length} tokens")
        return Items.of(itertools.compress(zip(records, encoded, strict=True), fits))

    def _tokenize(self, row: dict[str, object], filled: dict[str, object]) -> list[np.ndarray]:
        sequences = []
        for columns in (("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids")):
            if filled.keys() >= set(columns):
                for column in columns:
                    sequences.append(fields.parse_integers(column, filled[column]))
                    fields.check_vocabulary(column, sequences[-1], self.vocab_size)
                return sequences
        if not filled.keys() >= set(PAIR):
            raise fields.wrong_columns_error(row, f"{_PAIR_COLUMNS}; or 'chosen_ids' and 'rejected_ids'")
        parts = answers.split_prompt(filled, PAIR)
        if isinstance(parts, answers.PlainText):
            sequences = [self.encoder.encode_text(parts.prompt + answer, add_eos=True) for answer in parts.answers]
        else:
            options = fields.template_options(filled)
            for answer in parts.answers:
                sequences.append(self.encoder.encode_for_reward(parts.prompt + answer, len(parts.prompt), options))
        for ids in sequences:
            fields.check_vocabulary("text", ids, self.vocab_size)
        return sequences

    def _make_sample(self, ids: np.ndarray) -> Sample:
        """transformers reads a decoder's score at its last token that is not the pad token, so train it there."""
        if not len(ids):
            raise InputError("one of its texts has no tokens. Fill it, or remove the row.")
        sample = Sample.of_long_text(ids, np.zeros(len(ids), bool), self.max_length)
        not_padding = np.flatnonzero(sample.tokens != self.pad_token_id)
        position = not_padding[-1] if len(not_padding) else 0
        return Sample(sample.tokens, np.array([position], np.int32), np.zeros(1, np.int32), sample.clipped)


def _usable_targets(row: Row) -> int:
    """Count a row's targets, or return 0 if any of its samples has none."""
    counts = [sample.full_targets for sample in row]
    return sum(counts) if all(counts) else 0


def _refuse_unread_prompt(row: dict[str, object], prompt: str) -> None:
    """If two texts share no prefix and another column holds a sentence, that is likely their prompt."""
    if prompt or "prompt" in row:
        return
    for name, value in row.items():
        if name not in PAIR and isinstance(value, str) and len(value.split(None, 2)) > 2:
            raise InputError(
                f"its answers have no prompt before them, and the text in {name!r} would go unread. "
                "Rename that column to 'prompt', or remove it."
            )
