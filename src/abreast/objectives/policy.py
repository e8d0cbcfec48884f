"""Policy-gradient losses: GRPO and its variants."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True)
class Tokens:
    """A micro-batch's trained tokens. `lengths` and `advantages` are per sequence, the rest per token.

    `weights` correct for a sampler that differs from the old policy.
    """

    log_probs: torch.Tensor
    old_log_probs: torch.Tensor
    owner: torch.Tensor
    lengths: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor | None = None

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.log_probs - self.old_log_probs

    @property
    def advantage(self) -> torch.Tensor:
        return self.advantages[self.owner]

    def sequence_sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(self.lengths)).index_add(0, self.owner, values)

    def sequence_mean(self, values: torch.Tensor) -> torch.Tensor:
        return self.sequence_sum(values) / self.lengths

    def as_actions(self) -> "Tokens":
        """Each sequence as a single token. Only its ratio is kept, as a sum of small differences rounds least."""
        log_ratio, ones = self.sequence_sum(self.log_ratio), torch.ones_like(self.lengths)
        return Tokens(log_ratio, torch.zeros_like(log_ratio), ones.cumsum(0) - 1, ones, self.advantages)


@dataclass(frozen=True)
class Trust:
    """How far a loss trusts tokens whose probability has moved. Pairs are for (positive, negative) advantages."""

    epsilon_low: float = 0.2
    epsilon_high: float = 0.2
    delta: float | None = None
    sapo_temperature: tuple[float, float] = (1.0, 1.05)
    vespo_k: tuple[float, float] = (2.0, 3.0)
    vespo_lambda: tuple[float, float] = (3.0, 2.0)


class Surrogate(NamedTuple):
    """A loss per token, and figures per token that describe it."""

    loss: torch.Tensor
    notes: dict[str, torch.Tensor]


def importance_ratio(tokens: Tokens, level: str) -> torch.Tensor:
    """Each token's ratio, or at the `"sequence"` level the geometric mean of its sequence's."""
    return (tokens.log_ratio if level == "token" else tokens.sequence_mean(tokens.log_ratio)[tokens.owner]).exp()


def clipped(tokens: Tokens, ratio: torch.Tensor, trust: Trust) -> Surrogate:
    """PPO's pessimistic bound, with an upper bound `delta` on the ratio where one is given."""
    advantage = tokens.advantage
    bounded = ratio.clamp(1 - trust.epsilon_low, 1 + trust.epsilon_high)
    if trust.delta is not None:
        ratio = ratio.clamp(max=trust.delta)
    low = (ratio < 1 - trust.epsilon_low) & (advantage < 0)
    high = (ratio > 1 + trust.epsilon_high) & (advantage > 0)
    notes = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
    return Surrogate(-torch.minimum(ratio * advantage, bounded * advantage), notes)


def cispo(tokens: Tokens, ratio: torch.Tensor, trust: Trust) -> Surrogate:
    """Cap the importance weight, not the update, so that every token keeps a gradient."""
    weight = ratio.detach().clamp(max=trust.epsilon_high)
    capped = (ratio > trust.epsilon_high) & (tokens.advantage > 0)
    return Surrogate(-weight * tokens.advantage * tokens.log_probs, {"cispo_clip_ratio": capped})


def sapo(tokens: Tokens, ratio: torch.Tensor, trust: Trust) -> Surrogate:
    """A smooth gate in place of the clip."""
    temperature = torch.where(tokens.advantage > 0, *trust.sapo_temperature)
    return Surrogate(-4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * tokens.advantage, {})


def vespo(tokens: Tokens, ratio: torch.Tensor, trust: Trust) -> Surrogate:
    """Weigh each sequence by w^k exp(lambda (1 - w)), where w is the ratio of the whole sequence."""
    log_ratio, least = tokens.log_ratio.detach().clamp(-20, 20), math.log(1e-8)
    if tokens.weights is not None:
        log_ratio = (log_ratio + tokens.weights.log().clamp(least, 20)).where(tokens.weights > 0, 0)
    log_w = tokens.sequence_sum(log_ratio).clamp(least, 20)
    k = torch.where(tokens.advantages >= 0, *trust.vespo_k)
    decay = torch.where(tokens.advantages >= 0, *trust.vespo_lambda).clamp(min=1e-4)
    weight = (k * log_w + decay * (1 - log_w.exp())).exp()[tokens.owner]
    return Surrogate(-weight * tokens.advantage * tokens.log_probs, {"vespo/phi_seq_mean": weight})


def kl(tokens: Tokens, reference: torch.Tensor, *, corrected: bool) -> torch.Tensor:
    """The k3 estimate of KL(policy || reference). Weighing it by the ratio makes its gradient unbiased."""
    gap = reference - tokens.log_probs
    estimate = torch.expm1(gap) - gap
    return estimate * tokens.log_ratio.exp() if corrected else estimate


def near_policy(tokens: Tokens, sampled: torch.Tensor, threshold: float) -> torch.Tensor:
    """False on sequences with a negative advantage that the policy has left by more than `threshold` a token."""
    drift = tokens.sequence_mean((sampled - tokens.log_probs.detach()).nan_to_num(0.0))
    return ((tokens.advantages >= 0) | (drift <= threshold))[tokens.owner]


class Variant(NamedTuple):
    """A `loss_type`: its surrogate, and what the sum over tokens is divided by."""

    surrogate: Callable[[Tokens, torch.Tensor, Trust], Surrogate]
    per: str


VARIANTS = {
    "grpo": Variant(clipped, "own length"),
    "sapo": Variant(sapo, "own length"),
    "bnpo": Variant(clipped, "step token"),
    "dapo": Variant(clipped, "generated token"),
    "cispo": Variant(cispo, "generated token"),
    "vespo": Variant(vespo, "generated token"),
    "dr_grpo": Variant(clipped, "longest length"),
    "luspo": Variant(clipped, "sequence"),
}


def weights(per: str, lengths: torch.Tensor, generated_length: float, longest: int) -> tuple[torch.Tensor, float]:
    """For the `lengths` of a whole step: the weight of each sequence's tokens, and the denominator of their sum.

    `generated_length` is the mean length in the generation batch, which may feed several steps.
    """
    if per == "own length":
        return 1 / lengths.clamp(min=1), len(lengths)
    length = {
        "step token": lengths.double().mean().item(),
        "generated token": generated_length,
        "longest length": longest,
        "sequence": 1,
    }[per]
    return torch.ones(len(lengths)), len(lengths) * length
