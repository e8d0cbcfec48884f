"""DeepSpeed's ZeRO 1 and 2: each rank keeps a part of the optimizer's state, and in stage 2 of the gradient."""

import copy
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from abreast import guard
from abreast.ranks import shards, world
from abreast.ranks.collectives import sum_in_place

_ENGINE = "_abreast_deepspeed"


class _Trained(nn.Module):
    """All that DeepSpeed sees of the model. It watches the loss pass through, and the gradients arrive."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.clone()


class Zero:
    """Steps a copy of the `optimizer`, which DeepSpeed takes apart. The original keeps the rates, for the schedule."""

    def __init__(self, optimizer: torch.optim.Optimizer, partitioning: dict[str, Any]) -> None:
        self.optimizer, self.has_gradient = optimizer, False
        self.weights = [weight for group in self._groups for weight in _trained(group)]
        self._inner = copy.copy(optimizer)
        self._inner.state = defaultdict(dict)
        self._inner.param_groups = [{**group, "params": _trained(group)} for group in self._groups]
        # Buckets are allocated whole, and by default would be larger than a small model.
        elements = min(sum(weight.numel() for weight in self.weights), 2**26)
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"reduce_bucket_size": elements, **partitioning},
        }
        release(_Trained(self.weights))
        with guard.watch("starting DeepSpeed"):
            deepspeed = _load(self.weights[0].device)
            self._engine, self._zero, *_ = deepspeed.initialize(
                model=_Trained(self.weights), optimizer=self._inner, config=config
            )
        for weight in self.weights:
            vars(weight)[_ENGINE] = self._engine

    def backward(self, loss: torch.Tensor, scale: float, *, last: bool) -> None:
        """Every rank's loss must reach the same weights, in the same order."""
        self._engine.set_gradient_accumulation_boundary(last)
        if scale != 1:
            self._zero.override_loss_scale(scale)
        # DeepSpeed averages over the ranks, where the loss is made to be summed.
        self._engine.backward(self._engine(loss * world.size()))
        self.has_gradient = last

    def norm(self) -> float:
        """Of the summed gradient. DeepSpeed gives one that is not finite as a negative number, or as infinity."""
        norm = float(self._zero.scaled_global_norm()) / self._zero.loss_scale
        return norm if norm >= 0 else torch.nan

    def step(self, max_norm: float = 0.0, *, discard: bool = False) -> None:
        """Clip, update, and share the new weights. DeepSpeed lets go of a gradient only in a step."""
        for inner, group in zip(self._inner.param_groups, self._groups, strict=True):
            inner.update({name: value for name, value in group.items() if name != "params"})
        self._zero.clip_grad, self.has_gradient = max_norm, False
        if discard:
            self._inner.step = lambda: None  # type: ignore[assignment,method-assign]
        try:
            self._engine.step()
        finally:
            vars(self._inner).pop("step", None)

    def take_up_weights(self) -> None:
        """DeepSpeed updates its own copy of a rank's part, so it must hear of weights that were set from outside."""
        self._zero.refresh_fp32_params()

    def state(self) -> dict[torch.Tensor, dict[str, Any]]:
        """Each weight's state, whole on rank 0, as the optimizer would hold it without DeepSpeed."""
        states: dict[torch.Tensor, dict[str, Any]] = defaultdict(dict)
        for weight, flat, own, within in self._parts():
            for name, value in self._inner.state.get(flat, {}).items():
                if not (isinstance(value, torch.Tensor) and value.ndim):
                    states[weight][name] = copy.deepcopy(value)
                    continue
                whole = value.new_zeros(weight.numel())
                whole[own] = value[within]
                sum_in_place([whole], label="gather the optimizer's state")
                states[weight][name] = shards.on_host_of_first(whole.view(weight.shape))
        return states

    def restore(self, states: dict[torch.Tensor, dict[str, Any]]) -> None:
        self._inner.state.clear()
        for weight, flat, own, within in self._parts():
            for name, value in states.get(weight, {}).items():
                held = self._inner.state[flat]
                if name != "step" and isinstance(value, torch.Tensor) and value.shape == weight.shape:
                    held[name] = held[name] if name in held else torch.zeros_like(flat)
                    held[name][within] = value.flatten()[own]
                elif name not in held:
                    fused = isinstance(value, torch.Tensor) and self._inner.defaults.get("fused")
                    held[name] = copy.deepcopy(value.to(flat.device) if fused else value)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        """Not kept, since a restored optimizer has new ones."""
        return [group for group in self.optimizer.param_groups if _trained(group)]

    def _parts(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, slice, slice]]:
        """Each weight, this rank's flat part of its group, and where the two overlap in each."""
        for group, inner in zip(self._groups, self._inner.param_groups, strict=True):
            for weight in _trained(group):
                found = weight._hp_mapping
                spans = (found.lp_fragment_address, found.hp_fragment_address) if found else ()
                own, within = [slice(span.start, span.start + span.numel) for span in spans] or [slice(0)] * 2
                yield weight, inner["params"][0], own, within


def release(model: nn.Module) -> None:
    """Take an earlier trainer's DeepSpeed off the weights, or its hooks would go on communicating."""
    engines = {vars(weight).pop(_ENGINE, None) for weight in model.parameters()}
    for engine in filter(None, engines):
        engine.destroy()


def _trained(group: dict[str, Any]) -> list[Any]:
    return [weight for weight in group["params"] if weight.requires_grad]


def _load(device: torch.device) -> Any:
    if device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import deepspeed

    # On a CPU it would first compile, for a minute and under a lock file, a kernel that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.utils.logger.setLevel(max(logging.WARNING, deepspeed.utils.logger.level))
    return deepspeed
