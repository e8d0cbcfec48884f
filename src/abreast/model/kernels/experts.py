"""A mixture's experts by grouped products, where transformers and peft would take a costlier way.

peft adds an adapter to every expert's weight for each pass, and takes the gradient of that whole sum. Here the adapter
is two thin grouped products. Llama 4 runs every expert on every token, and here only the chosen ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from abreast.model.dtypes import EXPERT_WEIGHTS, GROUPED_MM_ALIGNMENT, autocast_dtype
from abreast.model.introspection import is_unmodified
from abreast.model.kernels import Forward
from abreast.model.kernels.anatomy import names_used, rebind

if TYPE_CHECKING:
    from peft.tuners.lora import ParamWrapper

_LLAMA4_NAMES = {
    *("router", "experts", "shared_expert", "hidden_dim"),
    *("reshape", "repeat", "shape", "transpose", "add_", "sum"),
}
# What transformers' grouped forward reads of a module, for Llama 4's experts, which do not have it.
_LLAMA4_SETTINGS = {
    "is_transposed": True,
    "has_gate": True,
    "has_bias": False,
    "has_post_expert_norm": False,
    "_is_expert_parallel": False,
}


def grouped_forward(module: nn.Module) -> Forward | None:
    """For experts with LoRA on their weights, and for Llama 4's mixture. None for any other module."""
    if names_used(module) == _LLAMA4_NAMES and is_unmodified(inner := module.get_submodule("experts")):
        experts = _Experts.of(inner)
        return experts and _Llama4Mixture(module, experts)
    if not (_is_lora_wrapper(module) and (experts := _Experts.of(module))):
        return None
    return (
        experts
        if getattr(getattr(experts.base, "config", None), "_experts_implementation", "") == "grouped_mm"
        else None
    )


def _is_lora_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "ParamWrapper" and hasattr(module, "get_delta_factors")


class _Weight(NamedTuple):
    """Stands for `base + scale * left @ right`, each [expert, rows, columns]."""

    base: Tensor
    lora: tuple[Tensor, Tensor, float] | None


@dataclass(frozen=True)
class _Experts:
    """`adapters` has, by a weight's name, peft's wrapper and the name of its active adapter."""

    base: nn.Module
    adapters: dict[str, tuple["ParamWrapper", str]]

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        adapters = {}
        while _is_lora_wrapper(module):
            wrapper = cast("ParamWrapper", module)
            names, module = [name for name in wrapper.active_adapters if name in wrapper.lora_A], wrapper.base_layer
            if len(names) != 1 or wrapper.disable_adapters or wrapper.merged or not is_unmodified(module):
                return None
            adapters[wrapper.parameter_name] = wrapper, names[0]
        weights = {name: weight for name in EXPERT_WEIGHTS if isinstance(weight := getattr(module, name, None), Tensor)}
        fits = all(
            weight.ndim == 3
            and weight.element_size() > 1
            and not any(size % GROUPED_MM_ALIGNMENT for size in weight.shape[1:])
            for weight in weights.values()
        )
        return cls(module, adapters) if weights and fits and adapters.keys() <= weights.keys() else None

    def __call__(self, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _grouped_experts(_Proxy(self, autocast_dtype(hidden)), hidden, top_k_index, top_k_weights)


class _Proxy:
    """The experts' module during one forward pass, with a `_Weight` in each weight's place."""

    def __init__(self, experts: _Experts, dtype: torch.dtype) -> None:
        self._experts, self._dtype = experts, dtype

    def __getattr__(self, name: str) -> object:
        base, adapters = self._experts.base, self._experts.adapters
        if name in EXPERT_WEIGHTS:
            wrapper, adapter = adapters.get(name, (None, ""))
            return _Weight(getattr(base, name).to(self._dtype), wrapper and wrapper.get_delta_factors(adapter))
        if name == "_apply_gate" and not hasattr(base, name):
            return lambda gate_up: moe._default_apply_gate(base, gate_up)
        return getattr(base, name, _LLAMA4_SETTINGS[name]) if name in _LLAMA4_SETTINGS else getattr(base, name)


def _grouped_linear(
    inputs: Tensor, weight: _Weight, offs: Tensor, bias: Tensor | None = None, is_transposed: bool = False
) -> Tensor:
    """Has the signature of transformers' function. The rows of `inputs` are sorted by expert, and end at `offs`."""
    outputs = moe._grouped_linear(inputs, weight.base, offs, bias, is_transposed)
    if not weight.lora:
        return outputs
    left, right, scale = weight.lora
    down, up = (left, right) if is_transposed else (right.mT, left.mT)
    padding = -down.shape[2] % GROUPED_MM_ALIGNMENT
    down, up = (
        nn.functional.pad(factor.to(weight.base.dtype), sides).contiguous()
        for factor, sides in ((down, (0, padding)), (up, (0, 0, 0, padding)))
    )
    reduced = moe._grouped_linear(inputs, down, offs, None, True)
    return outputs.add(moe._grouped_linear(reduced, up, offs, None, True), alpha=scale)


_grouped_experts: Callable[..., Tensor] = rebind(moe.grouped_mm_experts_forward, {"_grouped_linear": _grouped_linear})


@dataclass(frozen=True)
class _Llama4Mixture:
    """Its router's score scales an expert's input, and is 0 for an expert that is not chosen."""

    module: nn.Module
    experts: _Experts

    def __call__(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        hidden = hidden_states.flatten(0, -2)
        scores, logits = self.module.get_submodule("router")(hidden)
        scores, chosen = scores.topk(vars(self.module)["top_k"])
        inputs = (hidden.unsqueeze(1) * scores.unsqueeze(2)).flatten(0, 1)
        outputs = self.experts(inputs, chosen.view(-1, 1), inputs.new_ones(len(inputs), 1))
        return self.module.get_submodule("shared_expert")(hidden) + outputs.unflatten(0, scores.shape).sum(1), logits
