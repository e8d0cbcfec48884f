"""The output head, run in chunks on the tokens that count, so that logits never exist whole."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

# Logits in one chunk. A GPU needs larger products to stay busy.
CHUNK = {"cpu": 2**24, "other": 2**26}


@dataclass(frozen=True)
class Head:
    """Logits are `softcap * tanh(scale * linear(hidden) / softcap)`. Without `linear`, `hidden` is the logits."""

    linear: nn.Linear | None
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    softcap: float | None = None
    detailed: bool = False

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """A new float32 tensor. Not differentiable."""
        if self.linear is None:
            return hidden.detach().float().clamp(min=-1e30)  # so that 0 * log 0 is 0
        with torch.no_grad(), torch.autocast(hidden.device.type, self.dtype, self.dtype != torch.float32):
            weight: torch.Tensor = self.linear.weight
            bias: torch.Tensor | None = self.linear.bias
            if self.dtype == torch.float32:
                hidden, weight, bias = hidden.float(), weight.float(), bias if bias is None else bias.float()
            logits = nn.functional.linear(hidden, weight, bias).float()
        if self.softcap:
            return logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def score(self, hidden: torch.Tensor, targets: torch.Tensor, temperature: float) -> "Figures":
        """At each place: the target's log-probability, the entropy, and whether the target was likeliest.

        Where `detailed`, also the mean logit and the log of the sum of squared probabilities. Else those are empty.
        """
        weight, bias = (None, None) if self.linear is None else (self.linear.weight, self.linear.bias)
        return _Score.apply(hidden, weight, bias, targets, self, temperature)


Figures = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def divergence(heads: tuple[Head, Head], hidden: tuple[torch.Tensor, torch.Tensor], temperature: float) -> torch.Tensor:
    """KL(first || second) at each place, over the whole vocabulary. Not differentiable."""
    parts = []
    for part in _parts(hidden[0], heads[0].linear.weight if heads[0].linear else None):
        first, second = (
            _chunk(head, own[part], temperature).log_probs for head, own in zip(heads, hidden, strict=True)
        )
        parts.append((first.exp() * (first - second)).sum(-1))
    return torch.cat(parts)


class _Chunk(NamedTuple):
    log_probs: torch.Tensor
    mean_logit: torch.Tensor | None
    slope: torch.Tensor | float  # of the final logits against the linear layer's output


def _chunk(head: Head, hidden: torch.Tensor, temperature: float) -> _Chunk:
    logits = head.logits(hidden)
    slope: Any = head.scale / temperature
    if head.softcap:
        slope = (1 - (logits / head.softcap).square_()).mul_(slope)
    if temperature != 1:
        logits /= temperature
    return _Chunk(logits.log_softmax(-1), logits.mean(-1) if head.detailed else None, slope)


def _parts(hidden: torch.Tensor, weight: torch.Tensor | None) -> list[slice]:
    vocabulary = hidden.shape[1] if weight is None else len(weight)
    rows = max(1, CHUNK.get(hidden.device.type, CHUNK["other"]) // vocabulary)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


class _Score(torch.autograd.Function):
    """Keeps the last chunk for the backward pass, and computes the others again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        head: Head,
        temperature: float,
    ) -> Figures:
        picked, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        mean_logit, collision = (picked.new_empty(len(hidden) * head.detailed) for _ in range(2))
        likeliest = torch.empty_like(targets, dtype=torch.bool)
        for part in _parts(hidden, weight):
            ctx.kept = None
            ctx.kept = _chunk(head, hidden[part], temperature)
            log_probs = ctx.kept.log_probs
            picked[part] = log_probs.gather(1, targets[part, None])[:, 0]
            entropy[part] = -log_probs.exp().mul_(log_probs).sum(-1)
            likeliest[part] = log_probs.argmax(-1) == targets[part]
            if head.detailed:
                mean_logit[part], collision[part] = ctx.kept.mean_logit, log_probs.exp().square_().sum(-1).log()
        ctx.head, ctx.temperature = head, temperature
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(likeliest, mean_logit, collision)
        return picked, entropy, likeliest, mean_logit, collision

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        by_picked, by_entropy, *_ = upstream
        by_picked = torch.zeros_like(entropy) if by_picked is None else by_picked
        dtype = ctx.head.dtype
        matrix = None if weight is None else weight.to(dtype)
        for_hidden = torch.empty_like(hidden)
        for_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for part in reversed(_parts(hidden, weight)):
            (log_probs, _, slope), ctx.kept = ctx.kept or _chunk(ctx.head, hidden[part], ctx.temperature), None
            pull = -by_picked[part, None]
            if by_entropy is not None:
                pull = pull - by_entropy[part, None] * (log_probs + entropy[part, None])
            by_logits = log_probs.exp_().mul_(pull).scatter_add_(1, targets[part, None], by_picked[part, None])
            by_logits = (by_logits if isinstance(slope, float) and slope == 1 else by_logits.mul_(slope)).to(dtype)
            for_hidden[part] = by_logits if matrix is None else by_logits @ matrix
            if for_weight is not None and dtype == torch.float32:
                for_weight.addmm_(by_logits.T, hidden[part].float())
            elif for_weight is not None:
                for_weight += by_logits.T @ hidden[part].to(dtype)
            if for_bias is not None:
                for_bias += by_logits.sum(0, dtype=torch.float32)
        return for_hidden, for_weight, for_bias, None, None, None
