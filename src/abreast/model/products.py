"""Matrix products. In float32 on a CPU torch calls MKL, which takes twice as long as oneDNN on AMD's processors.

The choice never rests on a timing, so that every rank rounds alike.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from abreast.model import blocks

# oneDNN compiles a kernel for each new shape, which a smaller matrix never repays.
LEAST_ELEMENTS = 2**15
# With fewer rows than this, it is faster to let the weights stream past the rows than the other way round.
_FEW_ROWS = 48
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits_onednn(matrix: torch.Tensor) -> bool:
    plain = type(matrix) in (torch.Tensor, nn.Parameter) and matrix.is_cpu and matrix.dtype == torch.float32
    return plain and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and matrix.numel() >= LEAST_ELEMENTS


def product(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`rows @ matrix.T + bias`, without a gradient."""
    if not (suits_onednn(matrix) and rows.numel()):
        return nn.functional.linear(rows, matrix, bias)
    if len(rows) < _FEW_ROWS and matrix.is_contiguous():
        result = _onednn(matrix, rows, None).T.contiguous()
        return result if bias is None else result.add_(bias)
    return _onednn(rows, matrix, bias)


def _onednn(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    # Any other strides would fall to a reference kernel, a hundred times slower.
    dense = matrix if matrix.T.is_contiguous() else matrix.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(rows, dense, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), (by_output,), needed = ctx.saved_tensors, upstream, ctx.needs_input_grad
        return (
            product(by_output, weight.T) if needed[0] else None,
            _outer(by_output, rows) if needed[1] else None,
            by_output.sum(0) if needed[2] else None,
        )


def _outer(by_output: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return _onednn(by_output.T, rows.T, None) if len(rows) else by_output.T @ rows


def _linear(layer: nn.Linear, own: blocks.Forward, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.dtype != torch.float32 or not suits_onednn(layer.weight) or torch.is_autocast_enabled("cpu"):
        return own(inputs)
    multiply: Callable[..., torch.Tensor] = _Linear.apply if torch.is_grad_enabled() else product
    return multiply(inputs.flatten(0, -2), layer.weight, layer.bias).unflatten(0, inputs.shape[:-1])


def faster(model: nn.Module) -> dict[nn.Module, blocks.Forward]:
    """A new forward for each linear layer that oneDNN may serve."""
    return {layer: functools.partial(_linear, layer, layer.forward) for layer in _plain_layers(model)}


def narrowed(model: nn.Module, dtype: torch.dtype) -> dict[nn.Module, blocks.Forward]:
    """Forwards that cast a trained weight once. Autocast's own cache may be emptied under a CUDA graph that uses it."""

    @functools.cache
    def cast(layer: nn.Linear) -> list[torch.Tensor]:
        return [weight.detach().to(dtype) for weight in (layer.weight, layer.bias) if weight is not None]

    def forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(inputs.to(dtype), *cast(layer))

    trained = (layer for layer in _plain_layers(model) if layer.weight.requires_grad)
    return {layer: functools.partial(forward, layer) for layer in trained}


def _plain_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
