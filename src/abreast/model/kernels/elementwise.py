"""What a block computes between its products: RMS norms, rotary embeddings and the gate. Tokens are in dimension 0.

A GPU compiles each into a kernel. In float32 on a CPU, they take half the passes over memory that autograd would make.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from abreast.model.kernels import AutogradContext
from abreast.model.kernels.compiled import DifferentiableKernel

Activation = Callable[[Tensor], Tensor]


class NormKind(NamedTuple):
    """An RMS norm that scales by `offset + weight`. Gemma's offset is 1."""

    eps: float
    offset: float = 0.0


def rms_norm(inputs: Tensor, weight: Tensor, kind: NormKind, dtype: torch.dtype) -> Tensor:
    """Over the last dimension. It is computed in float32, and returned in `dtype`."""
    if not _is_cpu_float32(inputs, weight):
        return _fused_rms_norm(inputs, weight, *kind, dtype)
    scale = weight + kind.offset if kind.offset else weight
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, scale, kind.eps).to(dtype)
    # The same steps as with gradients, so that a policy and its reference round alike.
    normalized, _ = _unit_rms(inputs, kind.eps)
    return normalized.mul_(scale).to(dtype)


def add_rms_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, kind: NormKind, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The sum of the first two, and its `rms_norm`."""
    if not residual.is_cpu:
        return _fused_add_rms_norm(residual, branch, weight, *kind, dtype)
    hidden = residual + branch
    return hidden, rms_norm(hidden, weight, kind, dtype)


def gated_rms_norm(inputs: Tensor, gate: Tensor, weight: Tensor, kind: NormKind) -> Tensor:
    """`rms_norm` times the SiLU of `gate`, in the dtype of `inputs`."""
    if not inputs.is_cpu:
        return _fused_gated_rms_norm(inputs, gate, weight, *kind)
    return (rms_norm(inputs, weight, kind, torch.float32) * torch.nn.functional.silu(gate.float())).to(inputs.dtype)


def apply_rotary(
    heads: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool, norm: tuple[Tensor, NormKind] | None = None
) -> Tensor:
    """Rotary embeddings for [token, head, head_dim], after an RMS `norm` of each head.

    `cos` and `sin` are [token, 1, width], with equal halves, and rotate a head's first `width` numbers. Those pair with
    their neighbours if `interleaved`, and else the first half pairs with the second.
    """
    if interleaved or cos.shape[-1] < heads.shape[-1] or not _is_cpu_float32(heads, cos):
        weight, kind = norm or (None, NormKind(0.0))
        return _fused_rotary(heads, cos, sin, interleaved, weight, *kind)
    heads = rms_norm(heads, *norm, heads.dtype) if norm else heads
    return _Rotary.apply(heads, cos, sin) if torch.is_grad_enabled() else _rotate_halves(heads, cos, sin, direction=1)


@DifferentiableKernel
def gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return activation(gate) * up


def _normalize(inputs: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    inputs = inputs.float()
    return inputs * (inputs.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight.float() + offset)


@DifferentiableKernel
def _fused_rms_norm(inputs: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype) -> Tensor:
    return _normalize(inputs, weight, eps, offset).to(dtype)


@DifferentiableKernel
def _fused_add_rms_norm(
    residual: Tensor, branch: Tensor, weight: Tensor, eps: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    hidden = residual + branch
    return hidden, _normalize(hidden, weight, eps, offset).to(dtype)


@DifferentiableKernel
def _fused_gated_rms_norm(inputs: Tensor, gate: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    return (_normalize(inputs, weight, eps, offset) * torch.nn.functional.silu(gate.float())).to(inputs.dtype)


@DifferentiableKernel
def _fused_rotary(
    heads: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, weight: Tensor | None, eps: float, offset: float
) -> Tensor:
    values = heads.float() if weight is None else _normalize(heads, weight, eps, offset)
    width = cos.shape[-1]
    shape, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    pairs = values[..., :width].unflatten(-1, shape)
    cos, sin = (part[..., : width // 2].unsqueeze(axis) for part in (cos, sin))
    signs = (2 * torch.arange(2, device=heads.device) - 1).unflatten(0, shape)
    rotated = (pairs * cos + pairs.flip(axis) * (sin * signs)).flatten(-2)
    return (rotated if width == heads.shape[-1] else torch.cat([rotated, values[..., width:]], -1)).to(heads.dtype)


# In float32 on a CPU


def _is_cpu_float32(*tensors: Tensor) -> bool:
    return all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)


def _unit_rms(inputs: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sum_of_squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
    inverse_rms = sum_of_squares.div_(inputs.shape[-1]).add_(eps).rsqrt_()
    return inputs * inverse_rms, inverse_rms


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        normalized, inverse_rms = _unit_rms(inputs, eps)
        ctx.save_for_backward(normalized, inverse_rms, weight)
        return normalized * weight

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        normalized, inverse_rms, weight = ctx.saved_tensors
        product = grad_output * normalized
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        projection = (product @ weight)[..., None]
        grad_input = torch.mul(grad_output, weight, out=product)  # reuses its memory
        grad_input.addcmul_(normalized, projection, value=-1 / len(weight))
        return grad_input.mul_(inverse_rms), grad_weight, None


def _rotate_halves(heads: Tensor, cos: Tensor, sin: Tensor, *, direction: int) -> Tensor:
    output = heads * cos
    first_half, second_half = heads.chunk(2, -1)
    first_output, second_output = output.chunk(2, -1)
    sin, _ = sin.chunk(2, -1)  # its halves are equal
    first_output.addcmul_(second_half, sin, value=-direction)
    second_output.addcmul_(first_half, sin, value=direction)
    return output


class _Rotary(torch.autograd.Function):
    """Its gradient is the same rotation the other way."""

    @staticmethod
    def forward(ctx: AutogradContext, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate_halves(heads, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate_halves(grad_outputs[0], cos, sin, direction=-1), None, None
