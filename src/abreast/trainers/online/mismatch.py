"""How far the sampler's log-probs are from the trainer's, and the weights that make up for a server's."""

from typing import NamedTuple

import numpy as np
import torch

from abreast.log import logger
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.objectives.mismatch import Correction

_GAP = "sampling/sampling_logp_difference"
LARGE_GAP = 0.1  # nats a token. Rounding to bf16 gives about 0.02.


def gap_statistics(log_probs: torch.Tensor, sampled: np.ndarray) -> Metrics:
    """The distance between the trainer's and the sampler's log-probs, on the tokens where `sampled` is a number."""
    if not (count := int(np.isfinite(sampled).sum())):
        return {}
    theirs = torch.from_numpy(sampled).to(log_probs.device, non_blocking=True)
    gap = (log_probs.detach() - theirs).abs().where(theirs.isfinite(), 0.0)
    return {f"{_GAP}/mean": Mean(gap.sum(), count), f"{_GAP}/max": Max.of(gap)}


class GapWarning:
    """Warns at the first step whose gap is large."""

    _given = False

    def check(self, statistics: Metrics, step: int) -> None:
        mean = statistics.get(f"{_GAP}/mean")
        if mean and mean.value > LARGE_GAP and not self._given:
            self._given = True
            logger.warning(
                f"In step {step}, the sampler's log-probs are {mean.value:.2g} nats a token from the trainer's "
                f"({_GAP}/mean), so the model learns from another distribution than its own. Check that a server or "
                "rollout_func has the trainer's weights and temperature, or compute in a wider precision."
            )


class Mismatch(NamedTuple):
    """`tokens` and `sequences` are the weights, for a loss per token and per sequence."""

    tokens: torch.Tensor
    sequences: torch.Tensor
    statistics: Metrics


def correct(
    old: torch.Tensor, sampled: torch.Tensor, owner: torch.Tensor, count: int, correction: Correction
) -> Mismatch:
    """For the tokens of `count` sequences. Where `sampled` is NaN, nothing is known and nothing corrected."""

    def by_sequence(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(count).index_add(0, owner, values)

    gap = (old - sampled).nan_to_num(0.0)
    raw, bounded = correction.ratios(by_sequence(gap) if correction.by_sequence else gap)
    statistics: Metrics = {}
    for name, ratio in (("importance_sampling_ratio", bounded), ("raw_importance_sampling_ratio", raw)):
        statistics |= {f"sampling/{name}/{kind.__name__.lower()}": kind.of(ratio) for kind in (Min, Mean, Max)}
    statistics["sampling/frac_modified_importance_sampling_ratio"] = Mean.of(bounded != raw)
    if correction.by_sequence:
        return Mismatch(bounded[owner], bounded, statistics)
    return Mismatch(bounded, by_sequence(bounded.log()).exp(), statistics)
