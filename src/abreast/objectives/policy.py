"""Policy-gradient losses: GRPO and its variants.

Each returns a loss for each token, and per-token tensors whose means are logged. An argument that is a pair has the
value for positive advantages first.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from abreast.errors import InputError
from abreast.objectives.likelihood import Tokens

LOSS_TYPES = ("grpo", "sapo", "bnpo", "dapo", "cispo", "vespo", "dr_grpo", "luspo")

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True, kw_only=True)
class PolicyTokens(Tokens):
    """The tokens of sampled completions."""

    advantages: Tensor  # [token], the same throughout a sequence
    old_log_probs: Tensor  # [token], under the weights that sampled
    ref_log_probs: Tensor | None = None  # [token], or None without a reference model

    @property
    def log_ratio(self) -> Tensor:
        """[token]: the log of the policy's probability over the old policy's."""
        return self.log_probs - self.old_log_probs

    def ratio(self, level: str = "token") -> Tensor:
        """[token]: each token's importance ratio, or at the "sequence" level the geometric mean of its sequence's."""
        if level not in ("token", "sequence"):
            raise InputError(f"level={level!r} is refused. Use 'token' or 'sequence'.")
        return (self.log_ratio if level == "token" else self.sequence_mean(self.log_ratio)[self.sequence_index]).exp()


def clipped_loss(
    tokens: PolicyTokens,
    *,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    delta: float | None = None,
    level: str = "token",
) -> LossAndMetrics:
    """PPO's clipped surrogate. `epsilon_high` is `epsilon` by default, and `delta` caps the unclipped ratio."""
    return clipped_surrogate(tokens.ratio(level), tokens.advantages, epsilon, epsilon_high, delta)


def clipped_surrogate(
    ratio: Tensor, advantages: Tensor, epsilon: float, epsilon_high: float | None, delta: float | None = None
) -> LossAndMetrics:
    """`clipped_loss` for any actions: tokens, or whole sequences."""
    lower, upper = 1 - epsilon, 1 + (epsilon if epsilon_high is None else epsilon_high)
    clipped = ratio.clamp(lower, upper)
    if delta is not None:
        ratio = ratio.clamp(max=delta)
    low, high = (ratio < lower) & (advantages < 0), (ratio > upper) & (advantages > 0)
    metrics = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low | high}
    return -torch.minimum(ratio * advantages, clipped * advantages), metrics


def cispo_loss(tokens: PolicyTokens, *, epsilon_high: float = 5.0, level: str = "token") -> LossAndMetrics:
    """Caps the importance weight at `epsilon_high` and does not clip the update, so every token keeps a gradient."""
    ratio = tokens.ratio(level).detach()
    capped = (ratio > epsilon_high) & (tokens.advantages > 0)
    return -ratio.clamp(max=epsilon_high) * tokens.advantages * tokens.log_probs, {"cispo_clip_ratio": capped}


def sapo_loss(
    tokens: PolicyTokens, *, temperature: tuple[float, float] = (1.0, 1.05), level: str = "token"
) -> LossAndMetrics:
    """A sigmoid gate in place of the clip."""
    tau = torch.where(tokens.advantages > 0, *temperature)
    return -4 / tau * torch.sigmoid(tau * (tokens.ratio(level) - 1)) * tokens.advantages, {}


def vespo_loss(
    tokens: PolicyTokens,
    *,
    k: tuple[float, float] = (2.0, 3.0),
    decay: tuple[float, float] = (3.0, 2.0),
    importance_weights: Tensor | None = None,
) -> LossAndMetrics:
    """Weights each sequence by w^k exp(decay (1 - w)), for w the product of its ratios and `importance_weights`."""
    log_ratio, floor = tokens.log_ratio.detach().clamp(-20, 20), math.log(1e-8)
    if importance_weights is not None:
        log_ratio = (log_ratio + importance_weights.log().clamp(floor, 20)).where(importance_weights > 0, 0)
    log_w = tokens.sequence_sum(log_ratio).clamp(floor, 20)[tokens.sequence_index]
    exponent = torch.where(tokens.advantages >= 0, *k)
    rate = torch.where(tokens.advantages >= 0, *decay).clamp(min=1e-4)
    weight = (exponent * log_w + rate * (1 - log_w.exp())).exp()
    return -weight * tokens.advantages * tokens.log_probs, {"vespo/phi_seq_mean": weight}


def kl_estimate(tokens: PolicyTokens, *, unbiased: bool) -> Tensor:
    """[token]: the k3 estimate of KL(policy || reference). Weighting it by the ratio makes its gradient `unbiased`."""
    assert tokens.ref_log_probs is not None
    difference = tokens.ref_log_probs - tokens.log_probs
    estimate = torch.expm1(difference) - difference
    return estimate * tokens.ratio() if unbiased else estimate


def off_policy_mask(tokens: PolicyTokens, sampler_log_probs: Tensor, threshold: float) -> Tensor:
    """[token]: false in sequences of negative advantage whose mean log-prob has fallen by more than `threshold`."""
    drift = tokens.sequence_mean((sampler_log_probs - tokens.log_probs.detach()).nan_to_num(0.0))
    return (tokens.advantages >= 0) | (drift <= threshold)[tokens.sequence_index]


def normalization(loss_type: str, lengths: Tensor, generated_length: float, max_length: int) -> tuple[Tensor, float]:
    """The weight of each sequence's tokens, and what their weighted sum is divided by.

    `lengths` are those of the whole step. `generated_length` is the mean in the generation batch, which may feed
    several steps.
    """
    match loss_type:
        case "grpo" | "sapo":
            return 1 / lengths.clamp(min=1), len(lengths)
        case "bnpo":
            length = lengths.double().mean().item()
        case "dr_grpo":
            length = max_length
        case "luspo":
            length = 1
        case _:
            length = generated_length
    return torch.ones(len(lengths)), len(lengths) * length
