"""Matrix products. In float32 on a CPU torch calls MKL, which takes twice as long as oneDNN on AMD's processors.

The choice never rests on a timing, so that every rank rounds alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from abreast.model import blocks

# oneDNN compiles a kernel for each new shape, which a smaller matrix never repays.
LEAST_ELEMENTS = 2**15
_DECODED_ROWS = 16  # the batch that weights are packed for. They serve any other too.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def suits_onednn(matrix: torch.Tensor) -> bool:
    plain = type(matrix) in (torch.Tensor, nn.Parameter) and matrix.is_cpu and matrix.dtype == torch.float32
    return plain and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and matrix.numel() >= LEAST_ELEMENTS


def product(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`rows @ matrix.T + bias`, without a gradient."""
    if not (suits_onednn(matrix) and rows.numel()):
        return nn.functional.linear(rows, matrix, bias)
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


def prepared(layers: Sequence[Any], dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    """The linear layers as one product, on a copy of their weights that is cast, and packed for oneDNN."""
    weight = _joined([layer.weight for layer in layers], dtype)
    bias = None if layers[0].bias is None else _joined([layer.bias for layer in layers], dtype)
    if not suits_onednn(weight):
        return lambda inputs: nn.functional.linear(inputs.to(dtype), weight, bias)
    packed, width = torch.ops.mkldnn._reorder_linear_weight(weight, _DECODED_ROWS), len(weight)

    def multiply(inputs: torch.Tensor) -> torch.Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], width)
        return torch.ops.mkldnn._linear_pointwise.default(inputs.to(dtype), packed, bias, "none", [], "")

    return multiply


def for_decoding(model: nn.Module) -> dict[nn.Module, blocks.Forward]:
    """Forwards that prepare a trained weight once. Its gradient does not exist while decoding, and leaves the room.

    Autocast has a cache of its own, but another thread may empty that under a CUDA graph.
    """
    once = functools.cache(lambda layer, dtype: prepared([layer], dtype))

    def forward(layer: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        device = inputs.device.type
        return once(layer, torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else inputs.dtype)(
            inputs
        )

    return {layer: functools.partial(forward, layer) for layer in _plain_layers(model) if layer.weight.requires_grad}


def _joined(weights: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    cast = [weight.detach().to(dtype) for weight in weights]
    return cast[0] if len(cast) == 1 else torch.cat(cast)


def _plain_layers(model: nn.Module) -> list[nn.Linear]:
    return [module for module in model.modules() if type(module) is nn.Linear and "forward" not in vars(module)]
