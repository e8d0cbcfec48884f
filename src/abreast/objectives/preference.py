"""Losses over preferences: DPO and its variants, KTO, and the reward model's. Each is per pair, or per example."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid


@dataclass(frozen=True)
class Pairs:
    """All are [pair, side], the chosen side first.

    `ratios` are log-ratios to the reference, and `scores` those under an f-divergence's slope.
    """

    ratios: torch.Tensor
    scores: torch.Tensor
    lengths: torch.Tensor
    beta: float
    smoothing: float = 0.0
    tau: float = 0.05

    @property
    def margin(self) -> torch.Tensor:
        return self.beta * lead(self.scores)


def lead(sides: torch.Tensor) -> torch.Tensor:
    return sides[:, 0] - sides[:, 1]


def slope(ratios: torch.Tensor, divergence: str, alpha: float) -> torch.Tensor:
    """The derivative of the f-divergence at the ratio, shifted to be 0 where the ratio is 1."""
    if divergence == "forward_kl":
        return -torch.expm1(-ratios)
    if divergence == "js_divergence":
        return math.log(2) + logsigmoid(ratios)
    if divergence == "alpha_divergence" and abs(alpha - 1) >= 1e-6:
        return torch.expm1(((alpha - 1) * ratios).clamp(max=80)) / (alpha - 1)
    return ratios


def smoothed(margin: torch.Tensor, smoothing: float) -> torch.Tensor:
    """The logistic loss, where a label is wrong with probability `smoothing`."""
    return -(1 - smoothing) * logsigmoid(margin) - smoothing * logsigmoid(-margin)


def _exo(pairs: Pairs) -> torch.Tensor:
    believed = torch.stack([logsigmoid(pairs.margin), logsigmoid(-pairs.margin)], 1)
    return (believed.exp() * (believed - believed.new_tensor([1 - pairs.smoothing, pairs.smoothing]).log())).sum(1)


def _nca(pairs: Pairs) -> torch.Tensor:
    rewards = pairs.beta * pairs.ratios
    return -logsigmoid(rewards[:, 0]) - logsigmoid(-rewards).mean(1)


def _discopop(pairs: Pairs) -> torch.Tensor:
    return torch.lerp(-logsigmoid(pairs.margin), torch.exp(-pairs.margin), torch.sigmoid(pairs.margin / pairs.tau))


def _udpo(pairs: Pairs) -> torch.Tensor:
    odds = pairs.smoothing / (1 - pairs.smoothing)
    flipped = logsigmoid(-pairs.margin) + (math.log(odds) if odds else -math.inf)
    return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(logsigmoid(pairs.margin), flipped)


def _signed(pairs: Pairs) -> torch.Tensor:
    """The ratios, turned so that more is better on both sides."""
    return pairs.ratios * pairs.ratios.new_tensor([1, -1])


PAIRWISE: dict[str, Callable[[Pairs], torch.Tensor]] = {
    "sigmoid": lambda p: -logsigmoid(p.margin),
    "sigmoid_norm": lambda p: -logsigmoid(p.beta * lead(p.scores / p.lengths)),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: (lead(p.scores / p.lengths) - 0.5 / p.beta).square(),
    "robust": lambda p: (
        (smoothed(p.margin, 0) * (1 - p.smoothing) - smoothed(p.margin, 1) * p.smoothing) / (1 - 2 * p.smoothing)
    ),
    "exo_pair": _exo,
    "nca_pair": _nca,
    "bco_pair": lambda p: -logsigmoid(p.beta * _signed(p)).sum(1),
    "sppo_hard": lambda p: (_signed(p) - 0.5 / p.beta).square().sum(1),
    "apo_zero": lambda p: torch.sigmoid(-p.beta * _signed(p)).sum(1),
    "apo_down": lambda p: torch.sigmoid(p.beta * p.ratios[:, 0]) + torch.sigmoid(-p.beta * lead(p.ratios)),
    "discopop": _discopop,
    "udpo": _udpo,
}


def transported(values: torch.Tensor, onto: torch.Tensor) -> torch.Tensor:
    """For each of `values`, the entry of `onto` that has the same rank: optimal transport in one dimension."""
    return onto.sort().values[values.argsort(stable=True).argsort()]


def aot_unpaired(ratios: torch.Tensor, partners: torch.Tensor, beta: float, smoothing: float) -> torch.Tensor:
    """Each side against its partner of the other side, who may be in another micro-batch.

    The chosen sides' terms make up the loss. The rejected sides' terms are the same ones, and add only their gradient.
    """
    mirrored = smoothed(beta * (partners[:, 1] - ratios[:, 1]), smoothing)
    return smoothed(beta * (ratios[:, 0] - partners[:, 0]), smoothing) + mirrored - mirrored.detach()


def kto(ratios: torch.Tensor, desirable: torch.Tensor, kl: float, beta: float) -> torch.Tensor:
    """How far each example falls short of the reference point `kl`, on the side that its label asks for."""
    return torch.sigmoid(beta * torch.where(desirable, kl - ratios, ratios - kl))


def bradley_terry(rewards: torch.Tensor, margins: torch.Tensor, centring: float) -> torch.Tensor:
    return -logsigmoid(lead(rewards) - margins) + centring * rewards.sum(1).square()
