"""Rows for supervised fine-tuning to samples: tokenising and masking, then truncation or packing."""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np

from abreast import user_code
from abreast.data import answers, fields
from abreast.data.fields import Messages
from abreast.data.images import has_images
from abreast.data.keys import shuffle
from abreast.data.sample import Row, Sample, common_length, count_targets, suffix_mask
from abreast.data.source import Items, Record, report_lost_targets
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError

IGNORE_INDEX = -100

_IdsAndMask = tuple[np.ndarray, np.ndarray]  # token ids and loss mask, both [length]


@dataclass(frozen=True)
class SFTPreprocessor:
    """Reads text, conversations, prompt-completion pairs and rows that are tokenised already. An item is a `Row`.

    Attributes:
        text_field: The column of plain text.
        completion_only: Whether to mask the prompt. None masks it in rows that have one.
        assistant_only: Whether to mask all but the assistant's turns.
        formatter: The user's `formatting_func`, from a row to its text.
        keep_end: Whether truncation drops the start of a sample, and not the end.
        packing: "bfd", "bfd_split", "wrapped", or None for no packing.
        shuffle_seed: If given, rows are shuffled before they are packed.
    """

    encoder: Encoder
    vocab_size: int
    max_length: int | None = None
    _: KW_ONLY
    text_field: str = "text"
    completion_only: bool | None = None
    assistant_only: bool = False
    formatter: Callable[[dict[str, object]], str] | None = None
    keep_end: bool = False
    packing: str | None = None
    shuffle_seed: int | None = None

    @property
    def regroups(self) -> bool:
        return self.packing is not None

    def encode(self, row: dict[str, object]) -> Row:
        """Tokenise a row. It gives one sample, or one for each of its `seq_lengths`."""
        filled = fields.filled_fields(answers.from_openai(row))
        if "input_ids" in filled:
            if self.formatter and "labels" not in filled:  # with both, it is a row of `trainer.train_dataset`
                raise InputError("it has 'input_ids' already, so `formatting_func` cannot apply. Remove one of them.")
            return self._read_token_ids(filled)
        ids, mask = self._tokenize(row, filled)
        fields.check_vocabulary("text", ids, self.vocab_size, images=True)
        if self.packing in ("bfd_split", "wrapped") and has_images(ids):
            raise InputError(f"it has an image, which packing_strategy={self.packing!r} would cut. Use 'bfd'.")
        return (Sample.of_long_text(ids, mask, self._truncation_length, keep_end=self.keep_end),)

    def finish(self, records: list[Record], encoded: list[Row], name: str) -> list[Row]:
        """Truncate, filter and pack. `name` is the data set's if these are all its rows, and else empty."""
        rows, targets = [], []
        for record, row in zip(records, encoded, strict=True):
            truncated = tuple(sample.truncate(self._truncation_length, keep_end=self.keep_end) for sample in row)
            before, after = sum(sample.full_targets for sample in row), count_targets([truncated])
            targets.append((before, after))
            # A row that came with nothing to learn keeps its place: only what truncation emptied is dropped.
            if after or not before:
                rows.append((record, truncated))
        report_lost_targets(name, records, targets, f"truncation to {self.max_length} tokens")
        items = Items.of(rows)
        return self._pack(items, self.max_length) if self.packing and self.max_length else items

    @property
    def _truncation_length(self) -> int | None:
        """None for the packing strategies that split a long sample."""
        return None if self.packing in ("bfd_split", "wrapped") else self.max_length

    def _tokenize(self, row: dict[str, object], filled: dict[str, object]) -> _IdsAndMask:
        if self.formatter:
            text = user_code.call("formatting_func", self.formatter, row)
            return self._tokenize_text(fields.parse_text("formatting_func(row)", text))
        # A text column wins if it was asked for by name, and over the `conversations` that it is often made from.
        has_text = self.text_field in filled
        if not has_text or self.text_field == "text":
            if "prompt" in filled and "completion" in filled:
                return self._tokenize_completion(filled)
            column = "messages" if has_text or "messages" in filled else "conversations"
            if column in filled:
                self._refuse_completion_only()
                messages = answers.add_system_prompt(filled, fields.parse_messages(column, filled[column]))
                return self._tokenize_conversation([], messages, filled)
        if has_text:
            return self._tokenize_text(fields.parse_text(self.text_field, filled[self.text_field]))
        accepted = f"{self.text_field!r}, 'messages', 'prompt' with 'completion', or 'input_ids'"
        raise fields.wrong_columns_error(row, accepted)

    def _tokenize_text(self, text: str) -> _IdsAndMask:
        self._refuse_completion_only()
        self._refuse_assistant_only()
        ids = self.encoder.encode_text(text, add_eos=True)
        return ids, np.ones(len(ids), bool)

    def _tokenize_completion(self, row: dict[str, object]) -> _IdsAndMask:
        parts = answers.split_prompt(row, ("completion",))
        if isinstance(parts, answers.Conversation):
            return self._tokenize_conversation(parts.prompt, parts.answers[0], row)
        self._refuse_assistant_only()
        ids = self.encoder.encode_text(parts.prompt + parts.answers[0], add_eos=True)
        # A token that straddles the boundary differs from the prompt's own, and so is trained.
        start = 0 if self.completion_only is False else common_length(self.encoder.encode_text(parts.prompt), ids)
        return ids, suffix_mask(start, len(ids))

    def _tokenize_conversation(self, prompt: Messages, completion: Messages, row: dict[str, object]) -> _IdsAndMask:
        prompt_length = 0 if self.completion_only is False else len(prompt)
        ids, mask, prompt_text = self.encoder.encode_conversation(
            prompt + completion, prompt_length, fields.template_options(row), assistant_only=self.assistant_only
        )
        if prompt_length:
            mask[: common_length(self.encoder.tokenize(prompt_text), ids)] = False
        return ids, mask

    def _read_token_ids(self, row: dict[str, object]) -> Row:
        ids = fields.parse_integers("input_ids", row["input_ids"])

        def read_mask(name: str) -> np.ndarray:
            if name not in row:
                return np.ones(len(ids), bool)
            return fields.parse_integers(name, row[name], length=len(ids)) != 0

        labels = fields.parse_integers("labels", row["labels"], length=len(ids)) if "labels" in row else ids
        attended = read_mask("attention_mask")
        trained = (labels != IGNORE_INDEX) & read_mask("assistant_masks")
        if self.completion_only is not False:
            trained &= read_mask("completion_mask")
        if not row.keys() & {"labels", "completion_mask"}:
            self._refuse_completion_only()
        if not row.keys() & {"labels", "assistant_masks"}:
            self._refuse_assistant_only()
        fields.check_vocabulary("input_ids", ids[attended], self.vocab_size)
        fields.check_vocabulary("labels", labels[trained & attended], self.vocab_size)

        lengths = fields.parse_integers("seq_lengths", row.get("seq_lengths", [len(ids)]))
        if lengths.sum() != len(ids) or (lengths < 0).any():
            raise InputError(f"field 'seq_lengths' is {lengths.tolist()}, but must add up to the {len(ids)} tokens.")
        samples = []
        for start, stop in itertools.pairwise([0, *lengths.cumsum()]):
            positions = start + np.flatnonzero(attended[start:stop])
            if len(positions):
                samples.append(Sample.of(ids[positions], trained[positions], labels[positions]))
        return tuple(samples)

    def _refuse_completion_only(self) -> None:
        if self.completion_only:
            raise InputError(
                "it marks no completion, which completion_only_loss=True needs. Use 'prompt' and 'completion'."
            )

    def _refuse_assistant_only(self) -> None:
        if self.assistant_only:
            raise InputError("it is not a conversation, which assistant_only_loss=True needs. Give lists of messages.")

    def _pack(self, rows: list[Row], length: int) -> list[Row]:
        if self.shuffle_seed is not None:
            rows = shuffle(rows, self.shuffle_seed)
        samples = [sample for row in rows for sample in row]
        if self.packing == "wrapped":
            return pack_wrapped(samples, length)
        chunks = [sample.crop(start, start + length) for sample in samples for start in range(0, len(sample), length)]
        return pack_best_fit([chunk for chunk in chunks if len(chunk.targets)], length)


class RawPreprocessor:
    """For `skip_prepare_dataset` with a user's collator, which alone reads the rows. An item has no samples."""

    regroups = False

    def encode(self, row: dict[str, object]) -> Row:
        return ()

    def finish(self, records: list[Record], encoded: list[Row], name: str) -> list[Row]:
        return Items(encoded, lambda: records)


def pack_best_fit(samples: list[Sample], length: int) -> list[Row]:
    """Put each sample, the longest first, in the fullest row of `length` tokens that has room. Samples stay apart."""
    rows: list[list[Sample]] = []
    by_room: list[tuple[int, int]] = []  # each row's free tokens and index, sorted
    for sample in sorted(samples, key=len, reverse=True):
        best = bisect.bisect_left(by_room, (len(sample), 0))
        if best < len(by_room):
            room, index = by_room.pop(best)
        else:
            room, index = length, len(rows)
            rows.append([])
        rows[index].append(sample)
        bisect.insort(by_room, (room - len(sample), index))
    return [tuple(row) for row in rows]


def pack_wrapped(samples: list[Sample], length: int) -> list[Row]:
    """Concatenate the samples, and cut the result every `length` tokens. Attention crosses the joins."""
    if not samples:
        return []
    tokens = np.concatenate([sample.tokens for sample in samples])
    labels = tokens.copy()
    trained = np.zeros(len(tokens), bool)
    offset = 0
    for sample in samples:
        labels[offset + sample.loss_positions + 1] = sample.targets
        trained[offset + sample.loss_positions + 1] = True
        # In a text that is learned whole, the first token now has something to predict it.
        trained[offset] = len(sample.loss_positions) == len(sample) - 1
        offset += len(sample)
    chunks = (slice(start, start + length) for start in range(0, len(tokens), length))
    return [(Sample.of(tokens[chunk], trained[chunk], labels[chunk]),) for chunk in chunks]
