"""What DPO and KTO have in common: sequences' log-ratios to a reference, which may be computed beforehand."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast.configs import options
from abreast.configs.options import Use, option
from abreast.data.plan import Limit
from abreast.data.preferences import Item
from abreast.data.sample import Row, Sample
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.loop.feed import Feed
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.trainers import setup, tokens
from abreast.trainers.anchored import AnchoredConfig, AnchoredMethod, AnchoredTrainer
from abreast.trainers.surveys import survey

_PRECOMPUTED_AT_ONCE = 1024


@dataclass(repr=False)
class PreferenceConfig(AnchoredConfig):
    beta: float = option(0.1, "How closely the policy is held to the reference.")
    max_length: int | None = option(1024, "The most tokens in a prompt and its answer.")
    chat_template_path: str | None = option(None, "A Jinja file, or a tokenizer to take the chat template from.")
    precompute_ref_log_probs: bool = option(False, "Score the data with the reference first, and then let it go.")
    precompute_ref_batch_size: int | None = option(None, "Rows in a micro-batch of that pass.", Use.FREE)
    dataset_num_proc: int | None = option(None, "each rank tokenises its own share of the rows", Use.UNNEEDED)
    activation_offloading: bool = option(False, "it is not built. Use activation_checkpointing", Use.REFUSED)

    def validate(self) -> None:
        options.within(self, "beta", 1e-12)
        super().validate()
        options.within(self, "max_length", 2, whole=True, optional=True)
        options.within(self, "precompute_ref_batch_size", 1, whole=True)
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise InputError("precompute_ref_log_probs and sync_ref_model exclude each other. Turn one of them off.")


@dataclass(frozen=True)
class PreferenceMethod(AnchoredMethod):
    def _references(self, batch: list[Item], side: slice) -> list[list[np.ndarray]]:
        """The reference's log-probs of each item's sequences on that `side`."""
        if self.reference:
            return _log_probs_by_row(self.engine, [item.sequences[side] for item in batch], self.reference.policy)
        if any(item.reference is None for item in batch):
            raise InputError("With precompute_ref_log_probs, the reference is gone. Give this data set to the trainer.")
        return [(item.reference or [])[side] for item in batch]


class Sums:
    """Adds a micro-batch's figures per token up by sequence."""

    def __init__(self, sequences: list[Sample], device: torch.device) -> None:
        self.lengths = torch.tensor([len(sequence.targets) for sequence in sequences])
        self.owner = torch.repeat_interleave(self.lengths).to(device, non_blocking=True)
        self.lengths = self.lengths.to(device, non_blocking=True)

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(self.lengths)).index_add(0, self.owner, values)


class PreferenceTrainer(AnchoredTrainer):
    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        setup.refuse_collating(data_collator, compute_metrics=compute_metrics)
        super().__init__(model, args, processing_class, callbacks, optimizers, quantization_config)
        tokens.adapt(self.model, self.processing_class, self.args, peft_config)
        self._given_reference = ref_model
        self._prepare(train_dataset, eval_dataset, peft_config)
        self._origin = super()._facts()
        if self.args.precompute_ref_log_probs:
            for name, (_, data) in self._feeds.items():
                self._precompute(name, data)
            self._reference = None

    def _serve(self, model: Any, dtype: torch.dtype) -> Policy:
        policy = super()._serve(model, dtype)
        return dataclasses.replace(policy, head=dataclasses.replace(policy.head, detailed=True))

    def _encoder(self) -> Encoder:
        """An answer is scored with the token that ends it, so the saved model must stop there."""
        encoder = Encoder(self.processing_class)
        loading.stop_tokens(self.model, *encoder.stop_tokens())
        return encoder

    def _facts(self) -> dict[str, Any]:
        return self._origin

    def _precompute(self, name: str, data: Feed) -> None:
        if data.items is None:
            raise InputError(f"precompute_ref_log_probs=True is refused: {name} is a stream, or too large to hold.")
        assert self._reference
        rows = self.args.precompute_ref_batch_size
        engine: Engine[Policy] = dataclasses.replace(self._engine(), limit=Limit(rows) if rows else self.args.limit())
        with setup.deterministic_kernels(self.args.full_determinism):
            for start in range(0, len(data.items), _PRECOMPUTED_AT_ONCE):
                items = data.items[start : start + _PRECOMPUTED_AT_ONCE]
                found = _log_probs_by_row(engine, [item.sequences for item in items], self._reference.policy)
                for item, log_probs in zip(items, found, strict=True):
                    item.reference = log_probs


def _log_probs_by_row(engine: Engine[Policy], rows: list[Row], policy: Policy) -> list[list[np.ndarray]]:
    surveyed = iter(survey(engine, rows, "log_probs", policy=policy))
    return [[next(surveyed) for _ in row] for row in rows]
