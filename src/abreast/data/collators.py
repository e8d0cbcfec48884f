"""TRL's data collators: from examples, which are dicts of token ids, to padded tensors. Only hooks need them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from abreast.data.sft import IGNORE_INDEX
from abreast.errors import InputError

Example = Mapping[str, Any]
Inputs = dict[str, Any]  # a micro-batch: mostly [row, position] tensors, by name
_Ids = Sequence[int] | np.ndarray | Tensor


def pad(rows: Sequence[_Ids], value: float, multiple: int | None = None, *, left: bool = False) -> Tensor:
    """[row, position], as wide as the longest row, rounded up to a `multiple`. The dtype is that of `value`."""
    width = max(map(len, rows))
    padded = torch.full((len(rows), width + -width % (multiple or 1)), value)
    for target, row in zip(padded, rows, strict=True):
        start = len(target) - len(row) if left else 0
        target[start : start + len(row)] = torch.as_tensor(row)
    return padded


class _Collator:
    """A subclass overrides `torch_call`, as in transformers."""

    pad_token_id: int
    pad_to_multiple_of: int | None
    return_tensors: str

    def __call__(self, features: Sequence[Example], return_tensors: str | None = None) -> Inputs:
        if (kind := return_tensors or self.return_tensors) != "pt":
            raise InputError(f"return_tensors={kind!r} is refused. Use 'pt'.")
        return self.torch_call(features)

    def torch_call(self, examples: Sequence[Example]) -> Inputs:
        raise NotImplementedError

    def _pad(self, rows: Sequence[_Ids], value: int) -> Tensor:
        return pad(rows, value, self.pad_to_multiple_of)

    def _pad_tokens(self, rows: Sequence[_Ids], prefix: str = "") -> Inputs:
        return {
            f"{prefix}input_ids": self._pad(rows, self.pad_token_id),
            f"{prefix}attention_mask": self._pad([[1] * len(row) for row in rows], 0),
        }

    def _pad_answers(self, answers: list[tuple[Example, str]], window: slice, prefix: str = "") -> Inputs:
        """Each answer after its prompt. An answer is an example, and a name such as "chosen" for its `chosen_ids`."""
        rows, masks = [], []
        for example, name in answers:
            prompt, answer = example["prompt_ids"], example[f"{name}_ids"]
            scored = example.get(f"{name}_mask") or [1] * len(answer)  # a tool's result is not
            rows.append([*prompt, *answer][window])
            masks.append(([0] * len(prompt) + [*scored[: len(answer)]])[window])
        return {**self._pad_tokens(rows, prefix), f"{prefix}completion_mask": self._pad(masks, 0)}


@dataclass
class DataCollatorForLanguageModeling(_Collator):
    """From `input_ids`, with or without `labels`, to those and an `attention_mask`.

    With `padding_free` all examples form one row. Then, and for packed examples, which have `seq_lengths`, there is no
    mask: `position_ids` start anew at each sequence.
    """

    pad_token_id: int
    padding_free: bool = False
    return_position_ids: bool = False
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Example]) -> Inputs:
        rows = [torch.as_tensor(example["input_ids"]) for example in examples]
        labels = [torch.as_tensor(example.get("labels", example["input_ids"])) for example in examples]
        lengths = [example.get("seq_lengths") or [len(example["input_ids"])] for example in examples]
        if not (self.padding_free or "seq_lengths" in examples[0]):
            inputs = {**self._pad_tokens(rows), "labels": self._pad(labels, IGNORE_INDEX)}
            if self.return_position_ids:
                inputs["position_ids"] = self._pad(self.get_position_ids_from_packed_seq_lengths(lengths), 0)
            return inputs

        if self.padding_free:
            rows, labels, lengths = [torch.cat(rows)], [torch.cat(labels)], [[n for row in lengths for n in row]]
        input_ids = self._pad(rows, self.pad_token_id)
        # A row's padding is one more sequence, so that no other attends to it.
        lengths = [[*row, input_ids.shape[1] - sum(row)] for row in lengths]
        positions = torch.stack(self.get_position_ids_from_packed_seq_lengths(lengths))
        starts = positions == 0
        bounds = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([starts.numel()])]).int()
        return {
            "input_ids": input_ids,
            "labels": self._pad(labels, IGNORE_INDEX).masked_fill(starts, IGNORE_INDEX),
            "position_ids": positions,
            # The same bounds, as flash attention and recurrent layers take them.
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
            **dict.fromkeys(("max_length_q", "max_length_k"), int(bounds.diff().max())),
            "seq_idx": (starts.flatten().cumsum(0) - 1).view_as(starts).int(),
        }

    @staticmethod
    def get_position_ids_from_packed_seq_lengths(batch_seq_lengths: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each row, positions that count from 0 in each of its sequences."""
        return [torch.cat([torch.arange(length) for length in row]) for row in batch_seq_lengths]


@dataclass
class DataCollatorForPreference(_Collator):
    """DPO's: from `prompt_ids`, `chosen_ids` and `rejected_ids` to all chosen rows, and then all rejected ones."""

    pad_token_id: int
    max_length: int | None = None
    truncation_mode: str = "keep_start"
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Example]) -> Inputs:
        if self.truncation_mode not in ("keep_start", "keep_end"):
            raise InputError(f"truncation_mode={self.truncation_mode!r} is refused. Use 'keep_start' or 'keep_end'.")
        length, keep_end = self.max_length, self.truncation_mode == "keep_end"
        window = slice(-length, None) if length and keep_end else slice(length)
        answers = [(example, side) for side in ("chosen", "rejected") for example in examples]
        return self._pad_answers(answers, window) | _columns(examples, "ref_chosen_logps", "ref_rejected_logps")


@dataclass
class DataCollatorForUnpairedPreference(_Collator):
    """KTO's: from `prompt_ids`, `completion_ids` and `label`. `KL_completion_ids` give the `KL_` tensors."""

    pad_token_id: int
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Example]) -> Inputs:
        inputs = _columns(examples, "label", "ref_logps", "ref_KL_logps")
        for prefix in ("", "KL_"):
            if f"{prefix}completion_ids" in examples[0]:
                answers = [(example, f"{prefix}completion") for example in examples]
                inputs |= self._pad_answers(answers, slice(self.max_length), prefix)
        return inputs


@dataclass
class DataCollatorForRewardPairs(_Collator):
    """A reward model's: from `chosen_ids` and `rejected_ids` to all chosen rows, and then all rejected ones."""

    pad_token_id: int
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def torch_call(self, examples: Sequence[Example]) -> Inputs:
        inputs = self._pad_tokens([example[name] for name in ("chosen_ids", "rejected_ids") for example in examples])
        return inputs | {name: values.float() for name, values in _columns(examples, "margin").items()}


def _columns(examples: Sequence[Example], *names: str) -> Inputs:
    """A [row] tensor for each of these columns that the examples have."""
    return {name: torch.tensor([example[name] for example in examples]) for name in names if name in examples[0]}
