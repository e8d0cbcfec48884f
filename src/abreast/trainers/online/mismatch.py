"""How far a server's log-probs are from the policy's, and the weights that make up for it."""

from typing import NamedTuple

import torch

from abreast.objectives.mismatch import Correction
from abreast.ranks.statistics import Max, Mean, Min, Statistics


class Mismatch(NamedTuple):
    """`tokens` and `sequences` are the weights, for a loss per token and per sequence."""

    tokens: torch.Tensor
    sequences: torch.Tensor
    statistics: Statistics


def measure(
    old: torch.Tensor, sampled: torch.Tensor, owner: torch.Tensor, count: int, correction: Correction | None
) -> Mismatch:
    """For the tokens of `count` sequences. Where `sampled` is NaN, nothing is known and nothing corrected."""
    gap, known = (old - sampled).nan_to_num(0.0), ~sampled.isnan()
    statistics: Statistics = {
        "sampling/sampling_logp_difference/mean": Mean(gap.abs().sum(), known.sum()),
        "sampling/sampling_logp_difference/max": Max.of(gap.abs()[known]),
    }
    if correction is None:
        return Mismatch(torch.ones_like(gap), gap.new_ones(count), statistics)

    def by_sequence(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(count).index_add(0, owner, values)

    raw, bounded = correction.ratios(by_sequence(gap) if correction.by_sequence else gap)
    for name, ratio in (("importance_sampling_ratio", bounded), ("raw_importance_sampling_ratio", raw)):
        statistics |= {f"sampling/{name}/{kind.__name__.lower()}": kind.of(ratio) for kind in (Min, Mean, Max)}
    statistics["sampling/frac_modified_importance_sampling_ratio"] = Mean.of(bounded != raw)
    if correction.by_sequence:
        return Mismatch(bounded[owner], bounded, statistics)
    return Mismatch(bounded, by_sequence(bounded.log()).exp(), statistics)
