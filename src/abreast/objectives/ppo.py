"""PPO's KL penalties, advantages and losses."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Of the policy's log-probs less the reference's.
KL_PENALTIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "kl": lambda difference: difference,
    "abs": np.abs,
    "mse": lambda difference: difference * difference / 2,
}


def whiten(values: np.ndarray, mask: np.ndarray, *, keep_mean: bool = False) -> np.ndarray:
    """Standardise the values under the mask. The rest become 0."""
    mean = values[mask].mean()
    variance = values[mask].var(ddof=1) if mask.sum() > 1 else 0.0
    return ((values - mean) / np.sqrt(variance + 1e-8) + mean * keep_mean) * mask


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Generalised advantage estimates. All are [sequence, time], and 0 past a sequence's end."""
    advantages = rewards - values
    advantages[:, :-1] += gamma * values[:, 1:]
    for time in reversed(range(rewards.shape[1] - 1)):
        advantages[:, time] += gamma * lam * advantages[:, time + 1]
    return advantages


def adapt_kl_coef(coef: float, kl: float, target: float, fraction_of_horizon: float) -> float:
    """The proportional controller of Ziegler et al. (2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * fraction_of_horizon)


class ClippedLoss(NamedTuple):
    """[token]: the loss, and whether the clipped term was the larger."""

    loss: Tensor
    clipped: Tensor


def policy_loss(ratio: Tensor, advantages: Tensor, cliprange: float) -> ClippedLoss:
    return _larger(-advantages * ratio, -advantages * ratio.clamp(1 - cliprange, 1 + cliprange))


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> ClippedLoss:
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return _larger((values - returns).square() / 2, (clipped - returns).square() / 2)


def _larger(unclipped: Tensor, clipped: Tensor) -> ClippedLoss:
    return ClippedLoss(torch.maximum(unclipped, clipped), clipped > unclipped)
