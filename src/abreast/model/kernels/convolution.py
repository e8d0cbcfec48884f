"""The short causal convolution of hybrid models, with channels last, as their projections give them."""

from typing import Protocol

import torch
from torch import Tensor, nn

from abreast.model.kernels import AutogradContext
from abreast.model.kernels.compiled import fused


def convolve(inputs: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
    """Each channel by itself, from [batch, reach + token, channel] to [batch, token, channel].

    `weight` is [channel, tap], and its last tap is the token's own. So `reach` is `(taps - 1) * dilation`.
    """
    return _Convolution.apply(inputs, weight.T.float().contiguous(), dilation)


def _taps(inputs: Tensor, count: int, dilation: int) -> list[Tensor]:
    """For each tap, the inputs that it multiplies, as [batch * token, channel]."""
    tokens = inputs.shape[1] - (count - 1) * dilation
    return [inputs.narrow(1, tap * dilation, tokens).flatten(0, 1) for tap in range(count)]


def _apply(inputs: Tensor, weight: Tensor, dilation: int) -> Tensor:
    return _weighted_sum(weight, *_taps(inputs, len(weight), dilation)).unflatten(0, (len(inputs), -1))


@fused
def _weighted_sum(weight: Tensor, *taps: Tensor) -> Tensor:
    total = taps[0] * weight[0]
    for index in range(1, len(taps)):
        total.addcmul_(taps[index], weight[index])
    return total.to(taps[0].dtype)


@fused
def _tap_gradients(grad_output: Tensor, *taps: Tensor) -> Tensor:
    return torch.stack([(grad_output.float() * tap).sum(0) for tap in taps])


class _ConvolutionContext(AutogradContext, Protocol):
    dilation: int


class _Convolution(torch.autograd.Function):
    """Its input's gradient is the same convolution the other way. Autograd would fill a whole tensor for each tap."""

    @staticmethod
    def forward(ctx: _ConvolutionContext, inputs: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        ctx.dilation = dilation
        return _apply(inputs, weight, dilation)

    @staticmethod
    def backward(ctx: _ConvolutionContext, *grad_outputs: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (inputs, weight), (grad_output,), dilation = ctx.saved_tensors, grad_outputs, ctx.dilation
        reach = (len(weight) - 1) * dilation
        grad_input = _apply(nn.functional.pad(grad_output, (0, 0, reach, reach)), weight.flip(0), dilation)
        if not ctx.needs_input_grad[1]:
            return grad_input, None, None
        return grad_input, _tap_gradients(grad_output.flatten(0, 1), *_taps(inputs, len(weight), dilation)), None
