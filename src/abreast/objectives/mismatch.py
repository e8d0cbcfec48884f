"""Importance weights, for tokens that were sampled by another engine than the one that trains."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


class Ratios(NamedTuple):
    """Policy over sampler: as it is, and as it is applied."""

    raw: torch.Tensor
    bounded: torch.Tensor


@dataclass(frozen=True)
class Correction:
    """A ratio that lies outside the bounds is brought back to them, or in a `mask` mode set to 0."""

    mode: str
    least: float = 0.0
    most: float = math.inf

    @property
    def by_sequence(self) -> bool:
        return self.mode.startswith("sequence")

    def ratios(self, log_ratio: torch.Tensor) -> Ratios:
        raw = log_ratio.clamp(max=80).exp()  # finite, so that a weight of 0 leaves 0
        bounded = raw.clamp(self.least, self.most)
        return Ratios(raw, bounded.where(bounded == raw, 0) if self.mode.endswith("mask") else bounded)
