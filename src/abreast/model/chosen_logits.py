"""The log-probs of a few chosen tokens at each position, from the head's rows for those tokens alone."""

from typing import Protocol

import torch
from torch import Tensor

from abreast.model.kernels import AutogradContext
from abreast.model.kernels.linear import ensure_grad, has_grad_hooks
from abreast.model.network import Outputs, Policy


def chosen_log_probs(policy: Policy, outputs: Outputs, targets: Tensor, chosen: Tensor) -> Tensor:
    """[token, k], differentiable, for the ids `chosen` [token, k]. `targets` [token] are those that `outputs` scores.

    Two tokens' log-probs differ as their logits do, so the target's log-prob supplies the normaliser.
    """
    head, ids = policy.head, torch.cat([targets[:, None], chosen], 1).long()
    if (layer := head.linear) is None:
        products = outputs.hidden.gather(1, ids).float()
    else:
        in_place = not (policy.sharded or has_grad_hooks(layer.weight))
        products = _RowProducts.apply(outputs.hidden, layer.weight, ids, in_place)
        products = products if layer.bias is None else products + layer.bias[ids]
    logits = products * head.scale
    if head.softcap:
        logits = head.softcap * (logits / head.softcap).tanh()
    return outputs.log_probs[:, None] + (logits[:, 1:] - logits[:, :1]) / policy.temperature


class _Context(AutogradContext, Protocol):
    in_place: bool
    weight: Tensor


class _RowProducts(torch.autograd.Function):
    """`(hidden @ weight.T).gather(1, ids)`, a column at a time. Autograd would keep [token, k, hidden]."""

    @staticmethod
    def forward(ctx: _Context, hidden: Tensor, weight: Tensor, ids: Tensor, in_place: bool) -> Tensor:
        ctx.save_for_backward(hidden, ids)
        ctx.weight, ctx.in_place = weight, in_place
        return torch.stack([(weight[column].float() * hidden).sum(-1) for column in ids.T], 1)

    @staticmethod
    def backward(ctx: _Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, ids), weight = ctx.saved_tensors, ctx.weight
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), None
        if ctx.needs_input_grad[1]:
            grad_weight = ensure_grad(weight) if ctx.in_place else torch.zeros_like(weight)
        for column, grad in zip(ids.T, grad_outputs[0].T[..., None], strict=True):
            grad_hidden += grad * weight[column]
            if grad_weight is not None:
                grad_weight.index_add_(0, column, (grad * hidden).to(grad_weight.dtype))
        return grad_hidden, None if ctx.in_place else grad_weight, None, None
