"""Callbacks that keep a moving average of the weights. Each rank averages its shards, and checkpoints store them."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import ExportableState

from abreast import guard
from abreast.configs.base import Config, ReferenceConfig
from abreast.errors import InputError
from abreast.log import logger
from abreast.model.introspection import saves_adapter
from abreast.model.tokenizer import save_tokenizer
from abreast.parallel.tensors import full_tensor, is_sharded, local_rows, local_tensor
from abreast.ranks import world
from abreast.ranks.sync import run_on_rank_zero


class _Averaging(TrainerCallback, ExportableState):
    """Keeps `_tensors` in checkpoints. They may be sharded."""

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}
        self._saved: dict[str, Tensor] = {}  # a resume sets it
        self._is_checkpointed = False

    def state(self) -> dict[str, object]:
        return {"args": {}, "attributes": {"_saved": self._tensors if self._is_checkpointed else {}}}

    def _track(self, args: TrainingArguments, state: TrainerState, tensors: dict[str, Tensor]) -> None:
        """Start a run with these tensors. If it is resumed, they get the checkpoint's values."""
        self._is_checkpointed = isinstance(args, Config)  # transformers' own Trainer stores only JSON
        self._tensors, saved, self._saved = tensors, self._saved, {}
        if saved.keys() == tensors.keys():
            for name, tensor in tensors.items():
                local_tensor(tensor).detach().copy_(_part_like(tensor, saved[name]))
        elif state.global_step:
            logger.warning(f"The checkpoint gives {type(self).__name__} no state, so its average starts anew.")


class SyncRefModelCallback(_Averaging):
    """Moves `ref_model` towards the model by `ref_model_mixup_alpha`, every `ref_model_sync_steps`.

    For a trainer's own reference, `sync_ref_model=True` does the same. `accelerator` is not needed.
    """

    def __init__(self, ref_model: nn.Module, accelerator: object = None) -> None:
        super().__init__()
        if ref_model is None:
            raise InputError("SyncRefModelCallback has no ref_model to move. With beta=0, a trainer keeps none.")
        self.ref_model = ref_model

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if not hasattr(args, "ref_model_sync_steps"):
            raise InputError(f"SyncRefModelCallback is refused: {type(args).__name__} has no ref_model_sync_steps.")
        if getattr(args, "sync_ref_model", False):
            raise InputError("SyncRefModelCallback is refused with sync_ref_model=True, which moves it too. Use one.")
        self._weights, own = _trained_weights(cast(nn.Module, kwargs["model"])), dict(self.ref_model.named_parameters())
        if missing := [name for name in self._weights if name not in own]:
            raise InputError(
                f"SyncRefModelCallback is refused: ref_model has no {missing[0]}. Pass a copy of the model."
            )
        self._track(args, state, {name: own[name] for name in self._weights})

    @torch.no_grad()
    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        config = cast(ReferenceConfig, args)
        if state.global_step % config.ref_model_sync_steps == 0:
            for name, average in self._tensors.items():
                weight = local_tensor(self._weights[name]) if is_sharded(average) else full_tensor(self._weights[name])
                local_tensor(average).lerp_(weight.to(average.device, average.dtype), config.ref_model_mixup_alpha)


class BEMACallback(_Averaging):
    """Saves a bias-corrected exponential moving average of the trained weights, in the folder `bema` of `output_dir`.

    With `t = lag + multiplier * step`, an update is `ema += max(t ** -ema_power, min_ema_multiplier) * (weight - ema)`,
    and the result is `ema + t ** -bias_power * (weight - start)`. See Block and Zhang, arXiv:2508.00180.

    Args:
        update_freq: Steps between updates.
        update_after: The step whose weights are `start`, and from which `update_freq` counts.
        device: Where the three float32 copies of this rank's trained weights are kept.
    """

    def __init__(
        self,
        update_freq: int = 400,
        ema_power: float = 0.5,
        bias_power: float = 0.2,
        lag: int = 10,
        update_after: int = 0,
        multiplier: float = 1.0,
        min_ema_multiplier: float = 0.0,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        if update_freq < 1:
            raise InputError(f"update_freq={update_freq!r} is refused. Use a whole number of at least 1.")
        self.update_freq, self.update_after, self.device = update_freq, update_after, device
        self.ema_power, self.bias_power, self.min_ema_multiplier = ema_power, bias_power, min_ema_multiplier
        self.lag, self.multiplier = lag, multiplier

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self._model = cast(PreTrainedModel, getattr(kwargs["model"], "pretrained_model", kwargs["model"]))
        self._weights = _trained_weights(self._model)
        copies = {
            f"{kind}/{name}": weight.detach().to(self.device, torch.float32, copy=True)
            for name, weight in self._weights.items()
            for kind in ("start", "ema", "bema")
        }
        self._track(args, state, copies)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        steps = state.global_step - self.update_after
        if steps == 0:
            for name in self._weights:
                weight, start, ema, _bema = self._shards(name)
                start.copy_(weight)
                ema.copy_(weight)
        elif steps > 0 and steps % self.update_freq == 0:
            self._update_bema_weights(state.global_step)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        folder, first_update = Path(args.output_dir or "", "bema"), self.update_after + self.update_freq
        if state.global_step < first_update:
            logger.warning(f"{folder} holds the weights that the run began with: BEMA starts at step {first_update}.")
        state_dict = self._gather_state_dict()

        def save() -> None:
            try:
                self._model.save_pretrained(folder, state_dict=state_dict)
                if isinstance(tokenizer := kwargs.get("processing_class"), PreTrainedTokenizerBase):
                    save_tokenizer(tokenizer, folder)
            except OSError as error:
                raise InputError(f"{folder} cannot be written: {error}. Resume from the last checkpoint.") from None

        run_on_rank_zero("save the BEMA model", save)

    def _update_bema_weights(self, step: int) -> None:
        time = self.lag + self.multiplier * step
        for name in self._weights:
            weight, start, ema, bema = self._shards(name)
            ema.lerp_(weight, max(time**-self.ema_power, self.min_ema_multiplier))
            torch.add(ema, weight - start, alpha=time**-self.bias_power, out=bema)
            guard.advance()

    def _shards(self, name: str) -> list[Tensor]:
        """This rank's part of the weight, its start, its average and its corrected average."""
        weight = local_tensor(self._weights[name]).detach().to(self.device, torch.float32)
        return [weight, *(local_tensor(self._tensors[f"{kind}/{name}"]) for kind in ("start", "ema", "bema"))]

    def _gather_state_dict(self) -> dict[str, Tensor]:
        """On rank 0, the model's or the adapter's tensors with the averages in place. All ranks must call it."""
        averages = {weight: self._tensors[f"bema/{name}"] for name, weight in self._weights.items()}
        tensors: Mapping[str, Tensor] = self._model.state_dict(keep_vars=True)
        whole: dict[Tensor, Tensor] = {}  # by the model's tensor, so that tied weights stay one
        for tensor in dict.fromkeys(tensors.values()):
            if saves_adapter(self._model) and is_sharded(tensor) and tensor not in averages:
                continue
            value = full_tensor(averages.get(tensor, tensor)).detach()
            if world.rank() == 0:
                whole[tensor] = value.to("cpu", tensor.dtype) if tensor in averages or is_sharded(tensor) else value
        return {name: whole[t] for name, t in tensors.items() if t in whole and not name.startswith("v_head.")}


def _trained_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _part_like(tensor: Tensor, whole: Tensor) -> Tensor:
    return whole[local_rows(tensor)] if is_sharded(tensor) else whole
