"""Matrix products. In float32 on a CPU torch calls MKL, which on AMD's processors takes up to twice as long as oneDNN.

The choice never rests on a timing, so that every rank rounds alike.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from abreast.log import logger
from abreast.model import blocks
from abreast.model.embedding import gradient_of, unwatched
from abreast.model.trial import REFUSALS, raise_if_fault

# oneDNN compiles a kernel for each new shape, which a smaller matrix never repays.
LEAST_ELEMENTS = 2**15
_DECODED_ROWS = 16  # the batch that weights are packed for. They serve any other too.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
# For a weight's gradient oneDNN needs a transposed copy and a second pass, which only wide vectors repay.
WIDE_VECTORS = torch.backends.cpu.get_cpu_capability() == "AVX512"


def suits_onednn(matrix: torch.Tensor) -> bool:
    plain = type(matrix) in (torch.Tensor, nn.Parameter) and matrix.is_cpu and matrix.dtype == torch.float32
    return plain and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and matrix.numel() >= LEAST_ELEMENTS


def product(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """`rows @ matrix.T + bias`, without a gradient."""
    if not (suits_onednn(matrix) and rows.numel()):
        return nn.functional.linear(rows, matrix, bias)
    return _onednn(rows, matrix, bias)


def add_outer(total: torch.Tensor, by_output: torch.Tensor, rows: torch.Tensor) -> None:
    """`total += by_output.T @ rows`: the gradient of the matrix in a `product`."""
    if WIDE_VECTORS and suits_onednn(total) and rows.dtype == total.dtype and len(rows):
        total += _onednn(by_output.T, rows.T, None)
    elif rows.dtype == total.dtype:
        total.addmm_(by_output.T, rows)
    else:
        total += in_float32(by_output.T, rows)


def in_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """`left @ right`, for [..., m, k] and [..., k, n] of one type. The result is never rounded to 16 bits."""
    if left.dtype == torch.float32:
        return product(left, right.T) if left.ndim == 2 else left @ right
    return _InFloat32.apply(left, right)


class _InFloat32(torch.autograd.Function):
    """Its backward pass multiplies in the operands' type, as a fused attention kernel's does."""

    @staticmethod
    def forward(ctx: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(left, right)
        with torch.autocast(left.device.type, enabled=False):
            if not _has_float32_results(left.device, left.dtype):
                return in_float32(left.float(), right.float())
            if left.ndim == 2:
                return torch.mm(left, right, out_dtype=torch.float32)
            result = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
            return result.unflatten(0, left.shape[:-2])

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor, torch.Tensor]:
        left, right = ctx.saved_tensors
        grad_output = upstream[0].to(left.dtype)
        return grad_output @ right.mT, left.mT @ grad_output


@functools.cache
def _has_float32_results(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies 16-bit operands into float32, and so needs no float32 copy of them."""
    if device.type != "cuda":
        return False
    square = torch.ones(1, 8, 8, dtype=dtype, device=device)
    try:
        torch.mm(square[0], square[0], out_dtype=torch.float32)
        torch.bmm(square, square, out_dtype=torch.float32)
    except REFUSALS as error:
        raise_if_fault(error, unless="NOT_SUPPORTED")
        logger.warning(f"Attention scores and the head's gradient take float32 copies, which is slower: {error!r:.200}")
        return False
    return True


def _onednn(rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    # Any other strides would fall to a reference kernel, a hundred times slower.
    dense = matrix if matrix.T.is_contiguous() else matrix.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(rows, dense, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    """With `in_place`, the backward pass adds to the weight's `grad` by itself."""

    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, in_place: bool
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        ctx.owner = weight if in_place and weight.is_leaf and unwatched(weight) else None
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), (by_output,), needed = ctx.saved_tensors, upstream, ctx.needs_input_grad
        by_weight = torch.zeros_like(weight) if needed[1] and ctx.owner is None else None
        if needed[1]:
            add_outer(gradient_of(ctx.owner) if by_weight is None else by_weight, by_output, rows)
        by_rows = product(by_output, weight.T) if needed[0] else None
        return by_rows, by_weight, by_output.sum(0) if needed[2] else None, None


def _linear(layer: nn.Linear, own: blocks.Forward, in_place: bool, inputs: torch.Tensor) -> torch.Tensor:
    plain = inputs.dtype == torch.float32 and inputs.numel() and not torch.is_autocast_enabled("cpu")
    if not (plain and suits_onednn(layer.weight)):
        return own(inputs)
    operands = inputs.flatten(0, -2), layer.weight, layer.bias
    outputs = _Linear.apply(*operands, in_place) if torch.is_grad_enabled() else product(*operands)
    return outputs.unflatten(0, inputs.shape[:-1])


def faster(model: nn.Module, *, in_place: bool) -> dict[nn.Module, blocks.Forward]:
    """A new forward for each linear layer that oneDNN may serve."""
    return {layer: functools.partial(_linear, layer, layer.forward, in_place) for layer in _plain_layers(model)}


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
