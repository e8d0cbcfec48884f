"""PPO's rewards, advantages and losses."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

PENALTIES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "kl": lambda gap: gap,
    "abs": np.abs,
    "mse": lambda gap: gap * gap / 2,
}


def whitened(values: np.ndarray, mask: np.ndarray, *, keep_mean: bool = False) -> np.ndarray:
    """Standardise the values under the mask. The rest are 0."""
    mean, variance = values[mask].mean(), values[mask].var(ddof=1) if mask.sum() > 1 else 0.0
    return ((values - mean) / np.sqrt(variance + 1e-8) + mean * keep_mean) * mask


def gae(rewards: np.ndarray, values: np.ndarray, gamma: float, lam: float) -> np.ndarray:
    """Generalised advantage estimates for [sequence, time], where both are 0 past a sequence's end."""
    advantages = rewards - values
    advantages[:, :-1] += gamma * values[:, 1:]
    for time in reversed(range(rewards.shape[1] - 1)):
        advantages[:, time] += gamma * lam * advantages[:, time + 1]
    return advantages


def adapted(coefficient: float, kl: float, target: float, share_of_horizon: float) -> float:
    """The proportional controller of Ziegler et al. (2019)."""
    return coefficient * (1 + min(max(kl / target - 1, -0.2), 0.2) * share_of_horizon)


class Clipped(NamedTuple):
    """A loss per token, and where the clipped term is the larger."""

    loss: torch.Tensor
    clipped: torch.Tensor


def policy_loss(ratio: torch.Tensor, advantages: torch.Tensor, reach: float) -> Clipped:
    return _worse(-advantages * ratio, -advantages * ratio.clamp(1 - reach, 1 + reach))


def value_loss(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, reach: float) -> Clipped:
    return _worse((values - returns).square() / 2, (values.clamp(old - reach, old + reach) - returns).square() / 2)


def _worse(free: torch.Tensor, bounded: torch.Tensor) -> Clipped:
    return Clipped(torch.maximum(free, bounded), bounded > free)
