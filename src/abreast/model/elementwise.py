"""A block's element-wise work, in half the passes over memory that autograd would make."""

from typing import Any

import torch
from torch import nn


def rms_norm(inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    if inputs.is_cpu and inputs.dtype == torch.float32:
        # The same steps without gradients, so that a policy and its reference round alike.
        return (
            _Norm.apply(inputs, weight, epsilon)
            if torch.is_grad_enabled()
            else _normed(inputs, epsilon)[0].mul_(weight)
        )
    return nn.functional.rms_norm(inputs, weight.shape, weight, epsilon)


def rotate(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotary positions, where a head's first half pairs with its second."""
    return _Rotation.apply(heads, cos, sin) if torch.is_grad_enabled() else _rotated(heads, cos, sin, 1)


class _Norm(torch.autograd.Function):
    """torch has a fused one for GPUs only."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        normed, scale = _normed(inputs, epsilon)
        ctx.save_for_backward(normed, scale, weight)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        (normed, scale, weight), (by_output,) = ctx.saved_tensors, upstream
        both = by_output * normed
        by_weight = both.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = (both @ weight)[..., None]
        by_inputs = torch.mul(by_output, weight, out=both).addcmul_(normed, along, value=-1 / len(weight))
        return by_inputs.mul_(scale), by_weight, None


class _Rotation(torch.autograd.Function):
    """Its gradient is the same rotation the other way."""

    @staticmethod
    def forward(ctx: Any, heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(heads, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotated(upstream[0], cos, sin, -1), None, None


def _normed(inputs: torch.Tensor, epsilon: float) -> tuple[torch.Tensor, torch.Tensor]:
    squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
    scale = squares.div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
    return inputs * scale, scale


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, direction: int) -> torch.Tensor:
    result = heads * cos
    (first, second), (new_first, new_second), (sin, _) = heads.chunk(2, -1), result.chunk(2, -1), sin.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result
