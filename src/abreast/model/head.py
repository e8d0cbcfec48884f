"""The output head, run on the loss positions and on one tile of the vocabulary at a time: logits never exist whole."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from abreast.model.kernels import AutogradContext
from abreast.model.kernels.linear import add_weight_grad, ensure_grad, has_grad_hooks, linear, matmul_float32

# Logits in one tile: on a CPU what stays in cache, and on a GPU what keeps it busy.
TILE_ELEMENTS = {"cpu": 2**20, "other": 2**24}
# Narrower tiles would spend their time on adding up the hidden states' gradient.
MIN_TILE_WIDTH = 512
# Logits saved for the backward pass, which computes the rest again.
MAX_SAVED_LOGITS = 3 * 2**24

_ALL = slice(None)
_TokenScores = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Head:
    """Logits are `softcap * tanh(scale * linear(hidden) / softcap)`, with the product taken in `dtype`.

    Without `linear`, the model computes whole logits itself, and `hidden` is those. `detailed` is for `score`.
    """

    linear: nn.Linear | None
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    softcap: float | None = None
    detailed: bool = False

    def score(self, hidden: Tensor, targets: Tensor, temperature: float, *, in_place: bool) -> _TokenScores:
        """From [token, hidden] and [token] to the first five fields of `Outputs`, each [token].

        Those are `log_probs`, `entropy`, `correct`, and, if `detailed`, `mean_logit` and `collision`. With `in_place`,
        the backward pass adds to the weight's `grad`, where autograd would allocate a second whole gradient.
        """
        weight, bias = (None, None) if self.linear is None else (self.linear.weight, self.linear.bias)
        in_place = in_place and weight is not None and not has_grad_hooks(weight)
        return _TiledScore.apply(hidden, weight, bias, targets, self, temperature, in_place, torch.is_grad_enabled())

    def logits(self, hidden: Tensor, tile: slice = _ALL, temperature: float = 1.0) -> Tensor:
        """From [token, hidden] to a new float32 [token, tile of the vocabulary]. Not differentiable."""
        if self.linear is None:
            logits = hidden.detach()[:, tile].float().clamp(min=-1e30)  # so that 0 * log 0 is 0
        else:
            logits = self._project(self.linear, hidden, tile)
            if self.softcap:
                logits.mul_(self.scale / self.softcap).tanh_().mul_(self.softcap)
            elif self.scale != 1:
                logits.mul_(self.scale)
        return logits if temperature == 1 else logits.div_(temperature)

    def tiles(self, hidden: Tensor) -> list[slice]:
        vocab_size = hidden.shape[1] if self.linear is None else self.linear.out_features
        elements = TILE_ELEMENTS.get(hidden.device.type, TILE_ELEMENTS["other"])
        width = max(MIN_TILE_WIDTH, elements // max(hidden.shape) // 64 * 64)
        return [slice(start, min(start + width, vocab_size)) for start in range(0, vocab_size, width)]

    def _project(self, layer: nn.Linear, hidden: Tensor, tile: slice) -> Tensor:
        in_16_bits = self.dtype != torch.float32
        with torch.no_grad(), torch.autocast(hidden.device.type, self.dtype, enabled=in_16_bits):
            hidden = hidden.to(self.dtype)
            if tile == _ALL and (in_16_bits or layer.weight.dtype == self.dtype):
                return layer.forward(hidden).float()  # while decoding, this has a prepacked weight
            bias = None if layer.bias is None else layer.bias[tile].to(self.dtype)
            return linear(hidden, layer.weight[tile].to(self.dtype), bias).float()


@torch.no_grad()
def kl_divergence(heads: tuple[Head, Head], hidden: tuple[Tensor, Tensor], temperature: float) -> Tensor:
    """KL(p || q) over the whole vocabulary, [token], from p's and q's heads and hidden states. Not differentiable."""
    log_sums, mean_differences = [], []
    for tile in heads[0].tiles(hidden[0]):
        p_logits = heads[0].logits(hidden[0], tile, temperature)
        q_logits = heads[1].logits(hidden[1], tile, temperature)
        log_sums.append(torch.stack([p_logits.logsumexp(-1), q_logits.logsumexp(-1)]))
        mean_differences.append((p_logits.softmax(-1) * (p_logits - q_logits)).sum(-1))
    tile_log_sums = torch.stack(log_sums)  # [tile, p or q, token]
    p_log_sum, q_log_sum = tile_log_sums.logsumexp(0)
    tile_probabilities = tile_log_sums[:, 0].softmax(0)
    return (tile_probabilities * torch.stack(mean_differences)).sum(0) - (p_log_sum - q_log_sum)


class _ScoreContext(AutogradContext, Protocol):
    head: Head
    temperature: float
    in_place: bool
    saved_logits: dict[int, Tensor]  # by the start of their tile


class _TiledScore(torch.autograd.Function):
    """`weight` and `bias` are arguments only so that autograd asks for their gradients."""

    @staticmethod
    def forward(
        ctx: _ScoreContext,
        hidden: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        head: Head,
        temperature: float,
        in_place: bool,
        grad_enabled: bool,
    ) -> _TokenScores:
        ctx.head, ctx.temperature, ctx.in_place, ctx.saved_logits = head, temperature, in_place, {}
        budget = MAX_SAVED_LOGITS if grad_enabled else 0
        tiles = head.tiles(hidden)
        if head.linear is not None:
            hidden = hidden.to(head.dtype)

        # Each tile's sums are relative to its own greatest logit.
        target_logits = hidden.new_zeros((), dtype=torch.float32)
        tile_stats = []
        for tile in tiles:
            logits = head.logits(hidden, tile, temperature)
            columns, in_tile = _locate_targets(targets, tile)
            target_logits = torch.where(in_tile, logits.gather(1, columns), target_logits)
            tile_max, tile_argmax = logits.max(-1)
            shifted = logits - tile_max[:, None]
            exp = shifted.exp()
            stats = [tile_max, tile_argmax + tile.start, exp.sum(-1), shifted.mul_(exp).sum(-1)]
            if head.detailed:
                stats += [logits.sum(-1), exp.square_().sum(-1)]
            tile_stats.append(stats)
            budget -= logits.numel()
            if budget >= 0:
                ctx.saved_logits[tile.start] = logits

        # Each is [tile, token]. Rescale them to the greatest logit of all.
        maxima, argmaxima, exp_sums, weighted_sums, *details = map(torch.stack, zip(*tile_stats, strict=True))
        max_logit, best_tile = maxima.max(0)
        offsets = maxima - max_logit
        scales = offsets.exp()
        exp_sum = (scales * exp_sums).sum(0)
        log_probs = target_logits[:, 0] - max_logit - exp_sum.log()
        entropy = exp_sum.log() - (scales * (weighted_sums + exp_sums * offsets)).sum(0) / exp_sum
        correct = argmaxima.gather(0, best_tile[None])[0] == targets
        mean_logit, collision = max_logit.new_empty(0), max_logit.new_empty(0)
        if head.detailed:
            logit_sums, square_sums = details
            mean_logit = logit_sums.sum(0) / tiles[-1].stop
            collision = ((scales.square() * square_sums).sum(0) / exp_sum.square()).log()

        ctx.save_for_backward(hidden, targets, max_logit, exp_sum, entropy)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(correct, mean_logit, collision)
        return log_probs, entropy, correct, mean_logit, collision

    @staticmethod
    def backward(ctx: _ScoreContext, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_log_probs, grad_entropy = grad_outputs[:2]
        head, layer, hidden = ctx.head, ctx.head.linear, ctx.saved_tensors[0]
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = grad_bias = None
        if layer is not None and ctx.needs_input_grad[1]:
            grad_weight = ensure_grad(layer.weight) if ctx.in_place else torch.zeros_like(layer.weight)
        if layer is not None and ctx.needs_input_grad[2]:
            grad_bias = torch.zeros_like(layer.bias)

        for tile in head.tiles(hidden):
            grad_logits = _grad_logits(ctx, tile, grad_log_probs, grad_entropy)
            if layer is None:
                grad_hidden[:, tile] = grad_logits
                continue
            if grad_bias is not None:
                grad_bias[tile] = grad_logits.sum(0)
            grad_logits = grad_logits.to(head.dtype)
            grad_hidden += matmul_float32(grad_logits, layer.weight[tile].to(head.dtype))
            if grad_weight is not None:
                add_weight_grad(grad_weight[tile], grad_logits, hidden)
        return grad_hidden, None if ctx.in_place else grad_weight, grad_bias, None, None, None, None, None


def _grad_logits(ctx: _ScoreContext, tile: slice, grad_log_probs: Tensor | None, grad_entropy: Tensor | None) -> Tensor:
    """The gradient at a tile of the linear layer's output, [token, tile].

    With p the softmax, a log-prob's derivative is `onehot(target) - p`, and the entropy's is `-p * (log p + entropy)`.
    """
    head = ctx.head
    hidden, targets, max_logit, exp_sum, entropy = ctx.saved_tensors
    logits = ctx.saved_logits.pop(tile.start, None)
    if logits is None:
        logits = head.logits(hidden, tile, ctx.temperature)
    tanh_slope = 1 - (logits * (ctx.temperature / head.softcap)).square_() if head.softcap else None
    slope = head.scale / ctx.temperature

    grad_target = (torch.zeros_like(max_logit) if grad_log_probs is None else grad_log_probs * slope)[:, None]
    shifted = logits.sub_(max_logit[:, None])
    factor = -grad_target  # of p
    if grad_entropy is not None:
        factor = factor - (grad_entropy * slope)[:, None] * (shifted + (entropy - exp_sum.log())[:, None])
    columns, in_tile = _locate_targets(targets, tile)
    grad_logits = shifted.exp_().mul_(factor / exp_sum[:, None]).scatter_add_(1, columns, grad_target * in_tile)
    return grad_logits if tanh_slope is None else grad_logits.mul_(tanh_slope)


def _locate_targets(targets: Tensor, tile: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the tile, clamped, and whether it lies in the tile. Both are [token, 1]."""
    offsets = targets[:, None] - tile.start
    columns = offsets.clamp(0, tile.stop - tile.start - 1)
    return columns, columns == offsets
