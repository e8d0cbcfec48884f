"""A student's divergence from a teacher, on one tile of the vocabulary at a time: neither's logits exist whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from abreast.model.head import Head
from abreast.model.kernels import AutogradContext
from abreast.model.kernels.compiled import fused
from abreast.model.kernels.linear import add_linear, add_weight_grad, ensure_grad, has_grad_hooks


class Scores(NamedTuple):
    """Each is [token]. Only `divergence` is differentiable. The others are the student's."""

    divergence: Tensor
    log_probs: Tensor
    entropy: Tensor


def divergence(
    heads: tuple[Head, Head],
    hidden: tuple[Tensor, Tensor],
    targets: Tensor,
    beta: float,
    temperature: float,
    *,
    in_place: bool = False,
) -> Scores:
    """From the student's and the teacher's heads and hidden states, [token, hidden]. `in_place` is as in `Head.score`.

    With p the student and q the teacher, a `beta` of 0 gives KL(q || p), and 1 gives KL(p || q). In between, it is
    `beta KL(q || m) + (1 - beta) KL(p || m)`, for the mixture `m = beta q + (1 - beta) p`.
    """
    layer = heads[0].linear
    weight, bias = (None, None) if layer is None else (layer.weight, layer.bias)
    in_place = in_place and weight is not None and not has_grad_hooks(weight)
    pair = _Pair(replace(heads[0], small_tiles=True), heads[1], beta, temperature, in_place)
    return Scores(*_TiledDivergence.apply(hidden[0], weight, bias, hidden[1], targets, pair))


@dataclass(frozen=True)
class _Pair:
    student: Head
    teacher: Head
    beta: float
    temperature: float
    in_place: bool

    def tiles(self, hidden: Tensor, teacher_hidden: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each tile, with the student's and the teacher's logits there."""
        for tile in self.student.tiles(hidden):
            logits = self.student.logits(hidden, tile, self.temperature)
            yield tile, logits, self.teacher.logits(teacher_hidden, tile, self.temperature)


class _Context(AutogradContext, Protocol):
    pair: _Pair


class _TiledDivergence(torch.autograd.Function):
    """`weight` and `bias` are arguments only so that autograd asks for their gradients."""

    @staticmethod
    def forward(
        ctx: _Context,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        teacher_hidden: Tensor,
        targets: Tensor,
        pair: _Pair,
    ) -> tuple[Tensor, Tensor, Tensor]:
        beta = pair.beta
        if pair.student.linear is not None:
            hidden = hidden.to(pair.student.dtype)
        if pair.teacher.linear is not None:
            teacher_hidden = teacher_hidden.to(pair.teacher.dtype)

        # In one block. Small results, each left behind a freed tile, would keep glibc from using that memory again.
        stats = hidden.new_empty(len(pair.student.tiles(hidden)), 5, len(hidden), dtype=torch.float32)
        for row, (tile, logits, teacher_logits) in zip(stats, pair.tiles(hidden, teacher_hidden), strict=True):
            torch.stack(_tile_stats(logits, teacher_logits, targets[:, None] - tile.start, beta == 0), out=row)
        # Each is [tile, token]. A mean within a tile counts by the tile's probability.
        log_sums, teacher_log_sums, entropies, differences, target_logits = stats.unbind(1)
        log_sum, teacher_log_sum = log_sums.logsumexp(0), teacher_log_sums.logsumexp(0)
        tile_log_probs = log_sums.log_softmax(0)
        entropy = (tile_log_probs.exp() * (entropies - tile_log_probs)).sum(0)
        if beta == 0:
            value = baseline = log_sum - teacher_log_sum - (teacher_log_sums.softmax(0) * differences).sum(0)
        elif beta == 1:
            value = baseline = (tile_log_probs.exp() * differences).sum(0) - (log_sum - teacher_log_sum)
        else:  # the mixture needs both normalisers, and so a second pass
            baseline, teacher_kl = sum(
                _tile_mixture_kls(logits, teacher_logits, log_sum[:, None], teacher_log_sum[:, None], beta)
                for _, logits, teacher_logits in pair.tiles(hidden, teacher_hidden)
            )  # type: ignore[misc]
            value = beta * teacher_kl + (1 - beta) * baseline

        log_probs = target_logits.sum(0) - log_sum
        ctx.pair = pair
        ctx.save_for_backward(hidden, teacher_hidden, log_sum, teacher_log_sum, baseline.clone())
        ctx.mark_non_differentiable(log_probs, entropy)
        return value, log_probs, entropy

    @staticmethod
    def backward(ctx: _Context, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        pair, head, layer = ctx.pair, ctx.pair.student, ctx.pair.student.linear
        hidden, teacher_hidden, *row_stats = ctx.saved_tensors
        by_row = torch.stack([grad_outputs[0] * (head.scale / pair.temperature), *row_stats], 1)
        cap = head.softcap and head.softcap / pair.temperature
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = grad_bias = None
        if layer is not None and ctx.needs_input_grad[1]:
            grad_weight = ensure_grad(layer.weight) if pair.in_place else torch.zeros_like(layer.weight)
        if layer is not None and ctx.needs_input_grad[2]:
            grad_bias = torch.zeros_like(layer.bias)

        for tile, logits, teacher_logits in pair.tiles(hidden, teacher_hidden):
            grad = _tile_gradient(logits, teacher_logits, by_row, pair.beta, cap)
            if layer is None:
                grad_hidden[:, tile] = grad
                continue
            if grad_bias is not None:
                grad_bias[tile] = grad.sum(0)
            grad = grad.to(head.dtype)
            add_linear(grad_hidden, grad, layer.weight[tile].to(head.dtype).T)
            if grad_weight is not None:
                add_weight_grad(grad_weight[tile], grad, hidden)
        return grad_hidden, None if pair.in_place else grad_weight, grad_bias, None, None, None


@fused
def _tile_stats(logits: Tensor, teacher_logits: Tensor, columns: Tensor, by_teacher: bool) -> tuple[Tensor, ...]:
    """Within the tile: both log-sums, the student's entropy, the mean difference of logits, and the target's or 0."""
    log_sum, teacher_log_sum = logits.logsumexp(-1), teacher_logits.logsumexp(-1)
    log_p = logits - log_sum[:, None]
    weights = log_p.exp()
    entropy = -log_p.mul_(weights).sum(-1)
    if by_teacher:
        weights = (teacher_logits - teacher_log_sum[:, None]).exp_()
    difference = (logits - teacher_logits).mul_(weights).sum(-1)
    inside = columns.clamp(0, logits.shape[1] - 1)
    target_logits = torch.where(inside == columns, logits.gather(1, inside), 0)[:, 0]
    return log_sum, teacher_log_sum, entropy, difference, target_logits


@fused
def _tile_mixture_kls(
    logits: Tensor, teacher_logits: Tensor, log_sum: Tensor, teacher_log_sum: Tensor, beta: float
) -> Tensor:
    """[2, token]: the tile's part of KL(p || m) and of KL(q || m)."""
    log_p, log_q = logits - log_sum, teacher_logits - teacher_log_sum
    log_m = _log_mixture(log_p, log_q, beta)
    return torch.stack([(log_x - log_m).mul_(log_x.exp()).sum(-1) for log_x in (log_p, log_q)])


@fused
def _tile_gradient(logits: Tensor, teacher_logits: Tensor, by_row: Tensor, beta: float, cap: float | None) -> Tensor:
    """The gradient of the student's products.

    By a logit, KL(q || p) has the derivative `p - q`, and KL(p || q) has `p (log p - log q - KL(p || q))`. The
    mixture's is the latter with m for q, times `1 - beta`.
    """
    grad_output, log_sum, teacher_log_sum, baseline = by_row.split(1, 1)
    log_p, log_q = logits - log_sum, teacher_logits - teacher_log_sum
    if beta == 0:
        grad = log_p.exp_().sub_(log_q.exp_())
    else:
        if beta < 1:
            log_q, grad_output = _log_mixture(log_p, log_q, beta), grad_output * (1 - beta)
        grad = (log_p - log_q).sub_(baseline).mul_(log_p.exp_())
    if cap:
        grad.mul_(1 - (logits / cap).square_())
    return grad.mul_(grad_output)


def _log_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(log_p + math.log1p(-beta), log_q + math.log(beta))
