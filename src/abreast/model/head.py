"""The output head, run on the tokens that count and a tile of the vocabulary at a time: logits never exist whole."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from abreast.model.embedding import gradient_of, unwatched
from abreast.model.products import add_outer, in_float32, product

# Logits in one tile: on a CPU what stays in cache, and on a GPU what keeps it busy.
TILE = {"cpu": 2**20, "other": 2**24}
# Narrower tiles would spend their time on adding up the hidden states' gradient.
NARROWEST = 512
# Logits kept for the backward pass, which computes the rest again.
KEPT = 3 * 2**24

Figures = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Head:
    """Logits are `softcap * tanh(scale * linear(hidden) / softcap)`. Without `linear`, `hidden` is the logits."""

    linear: nn.Linear | None
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    softcap: float | None = None
    detailed: bool = False

    def logits(self, hidden: torch.Tensor, words: slice = slice(None)) -> torch.Tensor:
        """A new float32 tensor. Not differentiable."""
        if self.linear is None:
            return hidden.detach()[:, words].float().clamp(min=-1e30)  # so that 0 * log 0 is 0
        narrow = self.dtype != torch.float32
        with torch.no_grad(), torch.autocast(hidden.device.type, self.dtype, narrow):
            if words == slice(None) and (narrow or self.linear.weight.dtype == self.dtype):
                logits = self.linear.forward(hidden.to(self.dtype)).float()  # decoding has prepared its weight
            else:
                bias: torch.Tensor | None = self.linear.bias
                bias = None if bias is None else bias[words].to(self.dtype)
                logits = product(hidden.to(self.dtype), self.linear.weight[words].to(self.dtype), bias).float()
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def score(self, hidden: torch.Tensor, targets: torch.Tensor, temperature: float, *, in_place: bool) -> Figures:
        """At each place: the target's log-probability, the entropy, and whether the target was likeliest.

        Where `detailed`, also the mean logit and the log of the sum of squared probabilities. Else those are empty.
        With `in_place`, the backward pass adds to the weight's `grad`, where autograd would want a second whole one.
        """
        weight, bias = (None, None) if self.linear is None else (self.linear.weight, self.linear.bias)
        in_place = in_place and weight is not None and unwatched(weight)
        return _Score.apply(hidden, weight, bias, targets, self, temperature, in_place, torch.is_grad_enabled())

    def tiles(self, hidden: torch.Tensor) -> list[slice]:
        vocabulary = hidden.shape[1] if self.linear is None else self.linear.out_features
        width = max(NARROWEST, TILE.get(hidden.device.type, TILE["other"]) // max(hidden.shape) // 64 * 64)
        return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]

    def tempered(self, hidden: torch.Tensor, words: slice, temperature: float) -> torch.Tensor:
        logits = self.logits(hidden, words)
        return logits if temperature == 1 else logits.div_(temperature)


@torch.no_grad()
def divergence(heads: tuple[Head, Head], hidden: tuple[torch.Tensor, torch.Tensor], temperature: float) -> torch.Tensor:
    """KL(first || second) at each place, over the whole vocabulary. Not differentiable."""
    sums, gaps = [], []
    for words in heads[0].tiles(hidden[0]):
        first, second = (head.tempered(own, words, temperature) for head, own in zip(heads, hidden, strict=True))
        sums.append(torch.stack([first.logsumexp(-1), second.logsumexp(-1)]))
        gaps.append((first.softmax(-1) * (first - second)).sum(-1))
    by_tile = torch.stack(sums)
    first, second = by_tile.logsumexp(0)
    return (by_tile[:, 0].softmax(0) * torch.stack(gaps)).sum(0) - (first - second)


def _inside(targets: torch.Tensor, words: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Each target's column in a tile, and whether it really lies there."""
    shifted = targets[:, None] - words.start
    columns = shifted.clamp(0, words.stop - words.start - 1)
    return columns, columns == shifted


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        head: Head,
        temperature: float,
        in_place: bool,
        learning: bool,
    ) -> Figures:
        ctx.kept, room, tiles = {}, KEPT * learning, head.tiles(hidden)
        inputs = hidden if head.linear is None else hidden.to(head.dtype)
        picked, sums, best = hidden.new_zeros((), dtype=torch.float32), [], []
        for words in tiles:
            logits = head.tempered(inputs, words, temperature)
            columns, inside = _inside(targets, words)
            picked = torch.where(inside, logits.gather(1, columns), picked)
            # Each tile's sums are taken from its own greatest logit, and brought to one scale afterwards.
            top, column = logits.max(-1)
            below = logits - top[:, None]
            odds = below.exp()
            sums.append([top, odds.sum(-1), below.mul_(odds).sum(-1)])
            sums[-1] += [logits.sum(-1), odds.square_().sum(-1)] if head.detailed else []
            best.append(column + words.start)
            if (room := room - logits.numel()) >= 0:
                ctx.kept[words.start] = logits
        tops, masses, moments, *details = (torch.stack(column) for column in zip(*sums, strict=True))
        top, tile = tops.max(0)
        scales = (tops - top).exp()
        mass = (scales * masses).sum(0)
        entropy = mass.log() - (scales * (moments + masses * (tops - top))).sum(0) / mass
        likeliest = torch.stack(best).gather(0, tile[None])[0] == targets
        mean_logit, collision = top.new_empty(0), top.new_empty(0)
        if details:
            mean_logit = details[0].sum(0) / tiles[-1].stop
            collision = ((scales.square() * details[1]).sum(0) / mass.square()).log()

        ctx.head, ctx.temperature, ctx.in_place = head, temperature, in_place
        ctx.save_for_backward(inputs, targets, top, mass, entropy)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(likeliest, mean_logit, collision)
        return picked[:, 0] - top - mass.log(), entropy, likeliest, mean_logit, collision

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        head, (hidden, *_), needed = ctx.head, ctx.saved_tensors, ctx.needs_input_grad
        for_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        for_weight = (gradient_of if ctx.in_place else torch.zeros_like)(head.linear.weight) if needed[1] else None
        for_bias = torch.zeros_like(head.linear.bias) if needed[2] else None
        for words in head.tiles(hidden):
            by_logits = _by_logits(ctx, words, *upstream[:2])
            if head.linear is None:
                for_hidden[:, words] = by_logits
                continue
            if for_bias is not None:
                for_bias[words] = by_logits.sum(0)
            by_logits = by_logits.to(head.dtype)
            for_hidden += in_float32(by_logits, head.linear.weight[words].to(head.dtype))
            if for_weight is not None:
                add_outer(for_weight[words], by_logits, hidden)
        return for_hidden, None if ctx.in_place else for_weight, for_bias, *[None] * 5


def _by_logits(ctx: Any, words: slice, by_picked: torch.Tensor | None, by_entropy: torch.Tensor | None) -> torch.Tensor:
    """The gradient at a tile of the linear layer's output."""
    head, (hidden, targets, top, mass, entropy) = ctx.head, ctx.saved_tensors
    logits = ctx.kept.pop(words.start) if words.start in ctx.kept else head.tempered(hidden, words, ctx.temperature)
    flattening = 1 - (logits * (ctx.temperature / head.softcap)).square_() if head.softcap else None
    slope = head.scale / ctx.temperature
    by_picked = (torch.zeros_like(top) if by_picked is None else by_picked * slope)[:, None]
    below, pull = logits.sub_(top[:, None]), -by_picked
    if by_entropy is not None:
        pull = pull - (by_entropy * slope)[:, None] * (below + (entropy - mass.log())[:, None])
    columns, inside = _inside(targets, words)
    by_logits = below.exp_().mul_(pull / mass[:, None]).scatter_add_(1, columns, by_picked * inside)
    return by_logits if flattening is None else by_logits.mul_(flattening)
