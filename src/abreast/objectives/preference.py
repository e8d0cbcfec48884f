"""Losses over preferences: DPO and its variants, KTO, and the reward model's. Each is per pair, or per example."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from abreast.errors import InputError

F_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """The pairs of a micro-batch. Log-probs are summed over an answer's tokens, and lengths count those."""

    chosen_log_probs: Tensor  # [pair], differentiable
    rejected_log_probs: Tensor  # [pair], differentiable
    ref_chosen_log_probs: Tensor  # [pair]
    ref_rejected_log_probs: Tensor  # [pair]
    chosen_lengths: Tensor  # [pair]
    rejected_lengths: Tensor  # [pair]
    # [pair, 2], chosen first: the policy's log-prob less the reference's. It is taken token by token, so it rounds
    # less than the difference of the sums above.
    log_ratios: Tensor


def dpo_loss(
    pairs: Pairs,
    *,
    loss_type: str = "sigmoid",
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    f_divergence_type: str = "reverse_kl",
    f_alpha_divergence_coef: float = 0.5,
    discopop_tau: float = 0.05,
) -> Tensor:
    """[pair]: one of DPO's losses that need only the pair itself. The arguments are `DPOConfig`'s."""
    if loss_type not in DPO_LOSSES:
        raise InputError(f"loss_type={loss_type!r} is refused. Use one of {', '.join(DPO_LOSSES)}.")
    rewards = _implicit_rewards(pairs.log_ratios, f_divergence_type, f_alpha_divergence_coef)
    lengths = torch.stack([pairs.chosen_lengths, pairs.rejected_lengths], 1)
    return DPO_LOSSES[loss_type](_Terms(pairs.log_ratios, rewards, lengths, beta, label_smoothing, discopop_tau))


def margin(sides: Tensor) -> Tensor:
    """[pair, 2] to [pair]: the chosen side less the rejected."""
    return sides[:, 0] - sides[:, 1]


def logistic_loss(logits: Tensor, label_smoothing: float) -> Tensor:
    """Each label is taken to be wrong with probability `label_smoothing`."""
    return -(1 - label_smoothing) * logsigmoid(logits) - label_smoothing * logsigmoid(-logits)


def match_by_rank(values: Tensor, others: Tensor) -> Tensor:
    """For each of `values`, the entry of `others` that has the same rank: optimal transport in one dimension."""
    return others.sort().values[values.argsort(stable=True).argsort()]


def aot_unpaired_loss(log_ratios: Tensor, matches: Tensor, beta: float, label_smoothing: float) -> Tensor:
    """Each side against its match on the other side, which may be in another micro-batch. Both are [pair, 2].

    The chosen sides' terms make up the loss. The rejected sides' terms are the same ones, and add only their gradient.
    """
    chosen = logistic_loss(beta * (log_ratios[:, 0] - matches[:, 0]), label_smoothing)
    rejected = logistic_loss(beta * (matches[:, 1] - log_ratios[:, 1]), label_smoothing)
    return chosen + rejected - rejected.detach()


def kto_loss(log_ratios: Tensor, desirable: Tensor, kl: float, beta: float) -> Tensor:
    """[example]: how far each falls short of the reference point `kl`, on the side that its label asks for."""
    return torch.sigmoid(beta * torch.where(desirable, kl - log_ratios, log_ratios - kl))


def bradley_terry_loss(rewards: Tensor, margins: Tensor, center_coef: float) -> Tensor:
    """[pair], for rewards of shape [pair, 2]. `center_coef` weights a pull of each pair's sum towards 0."""
    return -logsigmoid(margin(rewards) - margins) + center_coef * rewards.sum(1).square()


def _implicit_rewards(log_ratios: Tensor, divergence: str, alpha: float) -> Tensor:
    """The derivative of the f-divergence at the ratio, shifted to be 0 where the ratio is 1."""
    if divergence not in F_DIVERGENCES:
        raise InputError(f"f_divergence_type={divergence!r} is refused. Use one of {', '.join(F_DIVERGENCES)}.")
    if divergence == "forward_kl":
        return -torch.expm1(-log_ratios)
    if divergence == "js_divergence":
        return math.log(2) + logsigmoid(log_ratios)
    if divergence == "alpha_divergence" and abs(alpha - 1) >= 1e-6:
        return torch.expm1(((alpha - 1) * log_ratios).clamp(max=80)) / (alpha - 1)
    return log_ratios


class _Terms(NamedTuple):
    """What DPO's variants are made of. The tensors are [pair, 2]."""

    log_ratios: Tensor
    rewards: Tensor
    lengths: Tensor
    beta: float
    smoothing: float
    tau: float

    @property
    def logits(self) -> Tensor:
        return self.beta * margin(self.rewards)

    @property
    def signed_log_ratios(self) -> Tensor:
        """Greater is better on both sides."""
        return self.log_ratios * self.log_ratios.new_tensor([1, -1])


def _robust(terms: _Terms) -> Tensor:
    right, wrong = logistic_loss(terms.logits, 0), logistic_loss(terms.logits, 1)
    return (right * (1 - terms.smoothing) - wrong * terms.smoothing) / (1 - 2 * terms.smoothing)


def _exo(terms: _Terms) -> Tensor:
    log_predicted = torch.stack([logsigmoid(terms.logits), logsigmoid(-terms.logits)], 1)
    log_labels = log_predicted.new_tensor([1 - terms.smoothing, terms.smoothing]).log()
    return (log_predicted.exp() * (log_predicted - log_labels)).sum(1)


def _nca(terms: _Terms) -> Tensor:
    rewards = terms.beta * terms.log_ratios
    return -logsigmoid(rewards[:, 0]) - logsigmoid(-rewards).mean(1)


def _apo_down(terms: _Terms) -> Tensor:
    return torch.sigmoid(terms.beta * terms.log_ratios[:, 0]) + torch.sigmoid(-terms.beta * margin(terms.log_ratios))


def _discopop(terms: _Terms) -> Tensor:
    return torch.lerp(-logsigmoid(terms.logits), torch.exp(-terms.logits), torch.sigmoid(terms.logits / terms.tau))


def _udpo(terms: _Terms) -> Tensor:
    odds = terms.smoothing / (1 - terms.smoothing)
    flipped = logsigmoid(-terms.logits) + (math.log(odds) if odds else -math.inf)
    return -(1 + odds**0.5) / (1 - odds**0.5) * torch.logaddexp(logsigmoid(terms.logits), flipped)


DPO_LOSSES: dict[str, Callable[[_Terms], Tensor]] = {
    "sigmoid": lambda terms: -logsigmoid(terms.logits),
    "sigmoid_norm": lambda terms: -logsigmoid(terms.beta * margin(terms.rewards / terms.lengths)),
    "hinge": lambda terms: (1 - terms.logits).relu(),
    "ipo": lambda terms: (margin(terms.rewards / terms.lengths) - 0.5 / terms.beta).square(),
    "robust": _robust,
    "exo_pair": _exo,
    "nca_pair": _nca,
    "bco_pair": lambda terms: -logsigmoid(terms.beta * terms.signed_log_ratios).sum(1),
    "sppo_hard": lambda terms: (terms.signed_log_ratios - 0.5 / terms.beta).square().sum(1),
    "apo_zero": lambda terms: torch.sigmoid(-terms.beta * terms.signed_log_ratios).sum(1),
    "apo_down": _apo_down,
    "discopop": _discopop,
    "udpo": _udpo,
}
