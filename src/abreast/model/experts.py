"""The experts of a mixture in the chosen precision. Autocast passes their grouped products by."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from abreast.model import blocks

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")  # each [expert, width, width], as transformers names them
_ALIGNMENT = 8  # the grouped kernel needs rows that are multiples of 16 bytes


def autocast(model: nn.Module, dtype: torch.dtype, *, decode: bool) -> dict[nn.Module, blocks.Forward]:
    """A new forward for each module of experts. As in `products.for_decoding`, decoding casts a trained weight once."""
    once = functools.cache(lambda weight: weight.to(dtype))

    def cast(weight: torch.Tensor) -> torch.Tensor:
        if weight.element_size() < 2 or any(width % _ALIGNMENT for width in weight.shape[1:]):
            return weight
        return once(weight) if decode and weight.requires_grad else weight.to(dtype)

    def forward(module: nn.Module, *arguments: Any, **options: Any) -> Any:
        return type(module).forward(_WithCastWeights(module, cast), *arguments, **options)

    return {module: functools.partial(forward, module) for module in model.modules() if _holds_experts(module)}


def _holds_experts(module: nn.Module) -> bool:
    # `is_transposed` marks the classes that transformers runs with grouped products.
    plain = "is_transposed" in vars(module) and "forward" not in vars(module)
    return plain and isinstance(getattr(module, "down_proj", None), torch.Tensor)


class _WithCastWeights:
    """Stands in for the module during one forward pass. Its weights cannot be swapped: an adapter computes them."""

    def __init__(self, module: nn.Module, cast: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._module = module
        for name in _WEIGHTS:
            if isinstance(weight := getattr(module, name, None), torch.Tensor):
                setattr(self, name, cast(weight))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)
