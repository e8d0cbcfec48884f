"""The gap between the sampler's log-probs and the trainer's, and the importance weights that correct for it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.metrics import Max, Mean, Metrics, Min

MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
GAP = "sampling/sampling_logp_difference"


class ImportanceWeights(NamedTuple):
    """For a loss per token, and for a loss per sequence."""

    per_token: Tensor
    per_sequence: Tensor
    metrics: Metrics


@dataclass(frozen=True)
class ImportanceCorrection:
    """A ratio outside the bounds is truncated to them, or in a "mask" mode set to 0."""

    mode: str
    lower: float = 0.0
    upper: float = math.inf

    @property
    def per_sequence(self) -> bool:
        return self.mode.startswith("sequence")

    def weights(
        self, old_log_probs: Tensor, sampler_log_probs: Tensor, sequence_index: Tensor, sequences: int
    ) -> ImportanceWeights:
        """The tensors are [token]. A token whose sampler's log-prob is NaN has a ratio of 1."""

        def sequence_sum(values: Tensor) -> Tensor:
            return values.new_zeros(sequences).index_add(0, sequence_index, values)

        log_ratio = (old_log_probs - sampler_log_probs).nan_to_num(0.0)
        if self.per_sequence:
            log_ratio = sequence_sum(log_ratio)
        raw = log_ratio.clamp(max=80).exp()  # finite, so that a weight of 0 leaves 0
        bounded = raw.clamp(self.lower, self.upper)
        if self.mode.endswith("mask"):
            bounded = bounded.where(bounded == raw, 0)

        metrics: Metrics = {}
        for name, ratio in (
            ("sampling/importance_sampling_ratio", bounded),
            ("sampling/raw_importance_sampling_ratio", raw),
        ):
            metrics |= {f"{name}/min": Min.of(ratio), f"{name}/mean": Mean.of(ratio), f"{name}/max": Max.of(ratio)}
        metrics["sampling/frac_modified_importance_sampling_ratio"] = Mean.of(bounded != raw)
        if self.per_sequence:
            return ImportanceWeights(bounded[sequence_index], bounded, metrics)
        return ImportanceWeights(bounded, sequence_sum(bounded.log()).exp(), metrics)


def gap_metrics(log_probs: Tensor, sampler_log_probs: np.ndarray) -> Metrics:
    """The distance between the two, on the tokens where the sampler's is known. It does not wait for the device."""
    known = int(np.isfinite(sampler_log_probs).sum())
    if not known:
        return {}
    sampled = torch.from_numpy(sampler_log_probs).to(log_probs.device, non_blocking=True)
    gap = (log_probs.detach() - sampled).abs().where(sampled.isfinite(), 0.0)
    return {f"{GAP}/mean": Mean(gap.sum(), known), f"{GAP}/max": Max.of(gap)}
