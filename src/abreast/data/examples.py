"""Items as TRL's examples, which data set views show and collators take; and a collated micro-batch back to items."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from abreast.data import collators, fields
from abreast.data.answers import PAIR
from abreast.data.collators import Example, Inputs
from abreast.data.preferences import LabeledExample, MarginPair
from abreast.data.sample import Row, Sample, common_length
from abreast.data.sft import IGNORE_INDEX
from abreast.errors import InputError

Item = TypeVar("Item")
Collator = Callable[[list[Example]], Inputs]


class Placed(NamedTuple):
    """A sample, and the index of each of its tokens in the flattened [row, position] tensors that it was read from."""

    sample: Sample
    indices: np.ndarray


class Collated(NamedTuple, Generic[Item]):
    """A micro-batch's items, and the samples of those that the policy's forward pass scores, in the same order."""

    items: list[Item]
    scored: list[Placed]


@dataclass(frozen=True)
class Format(ABC, Generic[Item]):
    """A method's columns and tensors, under TRL's names."""

    pad_token_id: int
    vocab_size: int
    images: bool = field(default=False, kw_only=True)  # whether `read` takes negative ids as those of images

    # The tensors that the built-in loss reads. None if it passes whatever a collator gives to the model.
    inputs: ClassVar[tuple[str, ...] | None] = None
    labels: ClassVar[str | None] = "input_ids"  # the tensor that `compute_metrics` gets as labels

    @abstractmethod
    def columns(self, item: Item) -> dict[str, object]: ...

    @abstractmethod
    def collator(self) -> Collator: ...

    @abstractmethod
    def read(self, inputs: Inputs) -> Collated[Item]: ...

    @abstractmethod
    def samples(self, item: Item) -> Row: ...

    def example(self, item: Item, row: Example) -> dict[str, object]:
        """The item's columns, added to those of the row that it was made from."""
        return {**row, **self.columns(item)}

    def _read_rows(self, inputs: Inputs, mask: str | None, prefix: str = "") -> list[list[Placed]]:
        """For each row of `input_ids`, its samples without padding. The tensor `mask` marks the trained tokens."""
        ids = _array(inputs, f"{prefix}input_ids")

        def like_ids(name: str | None, default: np.ndarray) -> np.ndarray:
            value = inputs.get(f"{prefix}{name}")
            # A mask of four dimensions says who sees whom, and not what is padding.
            return default if value is None or np.ndim(value) == 4 else _array(inputs, f"{prefix}{name}", ids.shape)

        attended, positions = like_ids("attention_mask", np.ones_like(ids)) != 0, like_ids("position_ids", ids * 0 + 1)
        labels = like_ids(mask, ids) if mask == "labels" else ids
        trained = labels != IGNORE_INDEX if mask == "labels" else like_ids(mask, ids * 0) != 0
        fields.check_vocabulary(f"{prefix}input_ids", ids.ravel(), self.vocab_size, images=self.images)
        fields.check_vocabulary("labels", labels[trained], self.vocab_size)

        def place(indices: np.ndarray) -> Placed:
            return Placed(Sample.of(ids.flat[indices], trained.flat[indices], labels.flat[indices]), indices)

        def sequences(row: np.ndarray) -> list[np.ndarray]:
            """A packed row has no mask. Its positions start anew at each sequence, and at its padding."""
            *parts, last = np.split(row, np.flatnonzero(positions.flat[row[1:]] == 0) + 1)
            is_padding = parts and (ids.flat[last] == self.pad_token_id).all() and not trained.flat[last].any()
            return parts if is_padding else [*parts, last]

        rows = [row * ids.shape[1] + np.flatnonzero(attended[row]) for row in range(len(ids))]
        return [[*map(place, sequences(row))] for row in rows]

    def _read_pairs(self, inputs: Inputs, mask: str | None) -> list[tuple[Placed, Placed]]:
        rows = [row[0] for row in self._read_rows(inputs, mask)]
        if len(rows) % 2:
            raise InputError(f"'input_ids' has {len(rows)} rows. Give all chosen rows, and then as many rejected ones.")
        return list(zip(rows[: len(rows) // 2], rows[len(rows) // 2 :], strict=True))


@dataclass(frozen=True)
class SFTFormat(Format[Row]):
    """`input_ids` and `labels`, and for a pack `seq_lengths`."""

    packs: bool = False
    masks_prompts: bool = True

    labels = "labels"

    def columns(self, item: Row) -> dict[str, object]:
        columns: dict[str, object] = {
            "input_ids": [token for sample in item for token in sample.tokens.tolist()],
            "labels": [label for sample in item for label in _labels(sample)],
        }
        return {**columns, "seq_lengths": [*map(len, item)]} if self.packs or len(item) > 1 else columns

    def example(self, item: Row, row: Example) -> dict[str, object]:
        if not item:  # it was not prepared
            return dict(row)
        # These would no longer line up with the tokens. `labels` holds what they said.
        masks = ("attention_mask", "completion_mask", "assistant_masks", "seq_lengths")
        example = super().example(item, {name: value for name, value in row.items() if name not in masks})
        if len(item) == 1:
            example["labels"] = [self._first_label(item[0], row), *_labels(item[0])[1:]]
        if "attention_mask" in row:
            example["attention_mask"] = [1] * sum(map(len, item))
        if "seq_lengths" in row:
            example["seq_lengths"] = [*map(len, item)]
        return example

    def _first_label(self, sample: Sample, row: Example) -> int:
        """Nothing predicts the first token, so a sample has no label for it. The row says what a reader expects."""
        if row.get("labels") is not None and len(labels := np.asarray(row["labels"])) == len(sample):
            return int(labels[0])
        marks_a_part = any(row.get(name) is not None for name in ("prompt", "completion_mask", "assistant_masks"))
        return IGNORE_INDEX if marks_a_part and self.masks_prompts else _labels(sample)[0]

    def collator(self) -> Collator:
        return collators.DataCollatorForLanguageModeling(self.pad_token_id)

    def read(self, inputs: Inputs) -> Collated[Row]:
        rows = self._read_rows(inputs, "labels")
        return Collated([tuple(one.sample for one in row) for row in rows], [one for row in rows for one in row])

    def samples(self, item: Row) -> Row:
        return item


class DPOFormat(Format[Row]):
    """`prompt_ids`, `chosen_ids` and `rejected_ids`."""

    inputs = ("input_ids", "attention_mask", "completion_mask")

    def columns(self, item: Row) -> dict[str, object]:
        return _prompt_and_answers(dict(zip(PAIR, item, strict=True)))

    def collator(self) -> Collator:
        return collators.DataCollatorForPreference(self.pad_token_id)

    def read(self, inputs: Inputs) -> Collated[Row]:
        _array(inputs, "completion_mask")
        pairs = self._read_pairs(inputs, "completion_mask")
        return Collated([(one.sample, other.sample) for one, other in pairs], [one for pair in pairs for one in pair])

    def samples(self, item: Row) -> Row:
        return item


class KTOFormat(Format[LabeledExample]):
    """`prompt_ids`, `completion_ids`, `label`, and another row's completion as `KL_completion_ids`."""

    inputs = (*DPOFormat.inputs, *(f"KL_{name}" for name in DPOFormat.inputs), "label")

    def columns(self, item: LabeledExample) -> dict[str, object]:
        own, mismatched = item.samples
        columns = _prompt_and_answers({"completion": own})
        return {**columns, "KL_completion_ids": mismatched.targets.tolist(), "label": item.desirable}

    def example(self, item: LabeledExample, row: Example) -> dict[str, object]:
        """A pair gives two examples, and each holds only its own side."""
        return super().example(item, {name: value for name, value in row.items() if name not in PAIR})

    def collator(self) -> Collator:
        return collators.DataCollatorForUnpairedPreference(self.pad_token_id)

    def read(self, inputs: Inputs) -> Collated[LabeledExample]:
        _array(inputs, "completion_mask"), _array(inputs, "KL_completion_mask")
        own, mismatched = ([row[0] for row in self._read_rows(inputs, "completion_mask", kl)] for kl in ("", "KL_"))
        labels = _array(inputs, "label", (len(own),))
        rows = zip(own, mismatched, labels, strict=True)
        return Collated([LabeledExample((one.sample, other.sample), bool(label)) for one, other, label in rows], own)

    def samples(self, item: LabeledExample) -> Row:
        return item.samples


class RewardFormat(Format[MarginPair]):
    """`chosen_ids`, `rejected_ids` and `margin`."""

    inputs = ("input_ids", "attention_mask", "margin")
    labels = None

    def columns(self, item: MarginPair) -> dict[str, object]:
        ids = {f"{side}_ids": sample.tokens.tolist() for side, sample in zip(PAIR, item.samples, strict=True)}
        return {**ids, "margin": item.margin}

    def example(self, item: MarginPair, row: Example) -> dict[str, object]:
        old_names = ("chosen_input_ids", "rejected_input_ids")
        return super().example(item, {name: value for name, value in row.items() if name not in old_names})

    def collator(self) -> Collator:
        return collators.DataCollatorForRewardPairs(self.pad_token_id)

    def read(self, inputs: Inputs) -> Collated[MarginPair]:
        pairs = self._read_pairs(inputs, None)
        margins = _array(inputs, "margin", (len(pairs),)) if "margin" in inputs else np.zeros(len(pairs))
        rows = zip(pairs, margins.tolist(), strict=True)
        items = [MarginPair((one.sample, other.sample), margin) for (one, other), margin in rows]
        return Collated(items, [one for pair in pairs for one in pair])

    def samples(self, item: MarginPair) -> Row:
        return item.samples


def collate_completions(samples: list[Sample], pad_token_id: int) -> Inputs:
    """What GRPO and RLOO give `compute_loss`: prompts padded on the left, and completions on the right."""
    starts = [int(sample.loss_positions[0]) + 1 for sample in samples]
    prompts = [sample.tokens[:start] for sample, start in zip(samples, starts, strict=True)]
    completions = [sample.tokens[start:] for sample, start in zip(samples, starts, strict=True)]

    def by_token(values: Callable[[Sample], np.ndarray | int], padding: float) -> Tensor:
        """[sample, completion token], from a value for each trained token."""
        rows = [np.full(len(tokens), padding) for tokens in completions]
        for row, sample in zip(rows, samples, strict=True):
            row[sample.loss_positions - sample.loss_positions[0]] = values(sample)
        return collators.pad(rows, padding)

    inputs: Inputs = {
        "prompt_ids": collators.pad(prompts, pad_token_id, left=True),
        "prompt_mask": collators.pad([np.ones_like(tokens) for tokens in prompts], 0, left=True),
        "completion_ids": collators.pad(completions, pad_token_id),
        "completion_mask": collators.pad([np.ones_like(tokens) for tokens in completions], 0),
    }
    if not torch.equal(generated := by_token(lambda _: 1, 0), inputs["completion_mask"]):
        inputs["tool_mask"] = generated
    for ours, theirs in (("old", "old"), ("ref", "ref"), ("sampler", "sampling")):
        if all(f"{ours}_log_probs" in sample.per_token for sample in samples):
            inputs[f"{theirs}_per_token_logps"] = by_token(lambda one: one.per_token[f"{ours}_log_probs"], 0.0)  # noqa: B023
    if all("advantages" in sample.per_token for sample in samples):
        inputs["advantages"] = torch.tensor([sample.per_token["advantages"][0] for sample in samples])
    return inputs


def pad_samples(samples: list[Sample], pad_token_id: int) -> tuple[Inputs, list[Placed]]:
    """The model's arguments for one row a sample, and where each sample lies in them."""
    ids = collators.pad([sample.tokens for sample in samples], pad_token_id)
    inputs = {"input_ids": ids, "attention_mask": collators.pad([np.ones(len(sample)) for sample in samples], 0)}
    return inputs, [Placed(one, row * ids.shape[1] + np.arange(len(one))) for row, one in enumerate(samples)]


def _labels(sample: Sample) -> list[int]:
    labels = np.full(len(sample), IGNORE_INDEX)
    labels[sample.loss_positions + 1] = sample.targets
    if len(sample.targets) == len(sample) - 1 > 0:  # a text that is learned whole, though nothing predicts its start
        labels[0] = sample.tokens[0]
    return labels.tolist()


def _prompt_and_answers(answers: dict[str, Sample]) -> dict[str, object]:
    """An answer that is not scored whole, as one with a tool's result in it, also gets a mask."""
    samples = answers.values()
    start = min(common_length(*(one.tokens for one in samples)), *(one.loss_positions[0] + 1 for one in samples))
    columns: dict[str, object] = {"prompt_ids": next(iter(samples)).tokens[:start].tolist()}
    for name, sample in answers.items():
        columns[f"{name}_ids"] = sample.tokens[start:].tolist()
        if len(sample.targets) < len(sample) - start:
            scored = np.isin(np.arange(start, len(sample)) - 1, sample.loss_positions)
            columns[f"{name}_mask"] = scored.astype(int).tolist()
    return columns


def _array(inputs: Inputs, name: str, shape: Sequence[int] | None = None) -> np.ndarray:
    """Without a `shape`, any [row, position] will do."""
    if name not in inputs:
        raise InputError(f"it lacks {name!r}, and has only {list(inputs)}. Add that tensor.")
    value = inputs[name]
    if not isinstance(value, Tensor) or (value.ndim != 2 if shape is None else value.shape != tuple(shape)):
        found = f"of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise InputError(
            f"{name!r} is {found}. Give a tensor of shape {list(shape) if shape else '[rows, positions]'}."
        )
    return value.detach().cpu().numpy()
