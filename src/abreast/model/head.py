"""The output head, run on the loss positions and on one tile of the vocabulary at a time: logits never exist whole."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from abreast.model.capacity import spare_memory_gauge, total_memory
from abreast.model.kernels import AutogradContext
from abreast.model.kernels.compiled import fused
from abreast.model.kernels.linear import add_linear, add_weight_grad, ensure_grad, has_grad_hooks, linear

# Logits in one tile: on a CPU what stays in cache, and on a GPU what keeps launches few, or else memory low.
TILE_ELEMENTS = {"cpu": 2**20, "other": 2**27, "small": 2**24}
# Narrower tiles would spend their time on adding up the hidden states' gradient.
MIN_TILE_WIDTH = 512
# The backward pass computes again what is not saved: on a CPU all past so many bytes, and on a GPU past this share.
MAX_SAVED_BYTES, MAX_SAVED_SHARE = 3 * 2**26, 1 / 16

_ALL = slice(None)
_TokenScores = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Head:
    """Logits are `softcap * tanh(scale * linear(hidden) / softcap)`, with the product taken in `dtype`.

    Without `linear`, the model computes whole logits itself, and `hidden` is those. `detailed` is for `score`. With
    `small_tiles`, it takes as little memory as it can.
    """

    linear: nn.Linear | None
    dtype: torch.dtype = torch.float32
    scale: float = 1.0
    softcap: float | None = None
    detailed: bool = False
    small_tiles: bool = False

    def score(self, hidden: Tensor, targets: Tensor, temperature: float, *, in_place: bool) -> _TokenScores:
        """From [token, hidden] and [token] to the first five fields of `Outputs`, each [token].

        Those are `log_probs`, `entropy`, `correct`, and, if `detailed`, `mean_logit` and `collision`. With `in_place`,
        the backward pass adds to the weight's `grad`, where autograd would allocate a second whole gradient.
        """
        weight, bias = (None, None) if self.linear is None else (self.linear.weight, self.linear.bias)
        in_place = in_place and weight is not None and not has_grad_hooks(weight)
        budget = self._saving_budget(hidden.device) if torch.is_grad_enabled() else 0
        return _TiledScore.apply(hidden, weight, bias, targets, self, temperature, in_place, budget)

    def logits(self, hidden: Tensor, tile: slice = _ALL, temperature: float = 1.0) -> Tensor:
        """From [token, hidden] to a new float32 [token, tile of the vocabulary]. Not differentiable."""
        return _to_logits(self.products(hidden, tile), self.scale, self.softcap, temperature)

    def sampling_logits(self, hidden: Tensor) -> Tensor:
        """As `logits`, but left in 16 bits where that loses nothing."""
        return self.logits(hidden) if self.softcap or self.scale != 1 else self.products(hidden, _ALL)

    def products(self, hidden: Tensor, tile: slice) -> Tensor:
        """A tile of the linear layer's output."""
        if (layer := self.linear) is None:
            return hidden.detach()[:, tile].float().clamp(min=-1e30)  # so that 0 * log 0 is 0
        in_16_bits = self.dtype != torch.float32
        with torch.no_grad(), torch.autocast(hidden.device.type, self.dtype, enabled=in_16_bits):
            hidden = hidden.to(self.dtype)
            if tile == _ALL and (in_16_bits or layer.weight.dtype == self.dtype):
                return layer.forward(hidden)  # while decoding, this has a copy of the weight
            bias = None if layer.bias is None else layer.bias[tile].to(self.dtype)
            return linear(hidden, layer.weight[tile].to(self.dtype), bias)

    def tiles(self, hidden: Tensor) -> list[slice]:
        vocab_size = hidden.shape[1] if self.linear is None else self.linear.out_features
        width = max(MIN_TILE_WIDTH, self.tile_elements(hidden.device) // max(hidden.shape) // 64 * 64)
        return [slice(start, min(start + width, vocab_size)) for start in range(0, vocab_size, width)]

    def tile_elements(self, device: torch.device) -> int:
        return TILE_ELEMENTS["cpu" if device.type == "cpu" else "small" if self.small_tiles else "other"]

    def _saving_budget(self, device: torch.device) -> int:
        """In bytes. It changes no number."""
        if self.small_tiles or self.linear is None:
            return 0
        if device.type != "cuda":
            return MAX_SAVED_BYTES
        return min(int(MAX_SAVED_SHARE * (total_memory(device) or 0)), spare_memory_gauge(device)() // 4)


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
    saved_products: dict[int, Tensor]  # by the start of their tile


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
        budget: int,
    ) -> _TokenScores:
        ctx.head, ctx.temperature, ctx.in_place, ctx.saved_products = head, temperature, in_place, {}
        tiles = head.tiles(hidden)
        if head.linear is not None:
            hidden = hidden.to(head.dtype)

        tile_stats = []
        for tile in tiles:
            products, columns = head.products(hidden, tile), targets[:, None] - tile.start
            tile_stats.append(_tile_stats(products, columns, head.scale, head.softcap, temperature, head.detailed))
            budget -= products.nbytes
            if budget >= 0:
                ctx.saved_products[tile.start] = products

        # Each is [tile, token]. Rescale them to the greatest logit of all.
        target_logits, is_best, maxima, exp_sums, weighted_sums, *details = map(
            torch.stack, zip(*tile_stats, strict=True)
        )
        max_logit, best_tile = maxima.max(0)
        offsets = maxima - max_logit
        scales = offsets.exp()
        exp_sum = (scales * exp_sums).sum(0)
        log_probs = target_logits.sum(0) - max_logit - exp_sum.log()
        entropy = exp_sum.log() - (scales * (weighted_sums + exp_sums * offsets)).sum(0) / exp_sum
        correct = is_best.gather(0, best_tile[None])[0]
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
        head, layer = ctx.head, ctx.head.linear
        hidden, targets, *row_stats = ctx.saved_tensors
        grad_log_probs = torch.zeros_like(row_stats[0]) if grad_outputs[0] is None else grad_outputs[0]
        grad_entropy = None if grad_outputs[1] is None else grad_outputs[1][:, None]
        by_row = torch.stack([grad_log_probs, *row_stats], 1)
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = grad_bias = None
        if layer is not None and ctx.needs_input_grad[1]:
            grad_weight = ensure_grad(layer.weight) if ctx.in_place else torch.zeros_like(layer.weight)
        if layer is not None and ctx.needs_input_grad[2]:
            grad_bias = torch.zeros_like(layer.bias)

        for tile in head.tiles(hidden):
            products = ctx.saved_products.pop(tile.start, None)
            products = head.products(hidden, tile) if products is None else products
            columns = targets[:, None] - tile.start
            grad = _tile_gradient(products, columns, by_row, grad_entropy, head.scale, head.softcap, ctx.temperature)
            if layer is None:
                grad_hidden[:, tile] = grad
                continue
            if grad_bias is not None:
                grad_bias[tile] = grad.sum(0, dtype=torch.float32)
            add_linear(grad_hidden, grad, layer.weight[tile].to(head.dtype).T)
            if grad_weight is not None:
                add_weight_grad(grad_weight[tile], grad, hidden)
        return grad_hidden, None if ctx.in_place else grad_weight, grad_bias, None, None, None, None, None


def _to_logits(products: Tensor, scale: float, softcap: float | None, temperature: float) -> Tensor:
    logits = products.float()
    if softcap:
        logits = (logits * (scale / softcap)).tanh_().mul_(softcap)
    elif scale != 1:
        logits = logits * scale
    return logits if temperature == 1 else logits / temperature


@fused
def _tile_stats(
    products: Tensor, columns: Tensor, scale: float, softcap: float | None, temperature: float, detailed: bool
) -> tuple[Tensor, ...]:
    """For each token, whose target is at `columns` [token, 1], which may lie outside the tile:

    The target's logit or 0, whether it is the tile's best, the greatest logit, and sums relative to that.
    """
    logits = _to_logits(products, scale, softcap, temperature)
    inside = columns.clamp(0, logits.shape[1] - 1)
    target_logits = torch.where(inside == columns, logits.gather(1, inside), 0)[:, 0]
    tile_max, tile_argmax = logits.max(-1)
    shifted = logits - tile_max[:, None]
    exp = shifted.exp()
    stats = target_logits, tile_argmax == columns[:, 0], tile_max, exp.sum(-1), shifted.mul_(exp).sum(-1)
    return (*stats, logits.sum(-1), exp.square_().sum(-1)) if detailed else stats


@fused
def _tile_gradient(
    products: Tensor,
    columns: Tensor,
    by_row: Tensor,
    grad_entropy: Tensor | None,
    scale: float,
    softcap: float | None,
    temperature: float,
) -> Tensor:
    """The gradient of `products`.

    With p the softmax, a log-prob's derivative is `onehot(target) - p`, and the entropy's is `-p * (log p + entropy)`.
    """
    grad_log_probs, max_logit, exp_sum, entropy = by_row.split(1, 1)
    logits, slope = _to_logits(products, scale, softcap, temperature), scale / temperature
    shifted, grad_target = logits - max_logit, grad_log_probs * slope
    factor = -grad_target  # of p
    if grad_entropy is not None:
        factor = factor - grad_entropy * slope * (shifted + (entropy - exp_sum.log()))
    grad = shifted.exp_().mul_(factor / exp_sum)
    if grad.is_cpu:
        inside = columns.clamp(0, grad.shape[1] - 1)
        grad.scatter_add_(1, inside, grad_target * (inside == columns))
    else:  # a scatter would be a kernel of its own
        grad = grad + grad_target * (torch.arange(grad.shape[1], device=grad.device) == columns)
    if softcap:
        grad.mul_(1 - (logits * (temperature / softcap)).square_())
    return grad.to(products.dtype)
