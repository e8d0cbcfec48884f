"""The tokens of most entropy, for `top_entropy_quantile`."""

import itertools

import numpy as np
import torch

from abreast.data.sample import Sample, common_length
from abreast.ranks.quantiles import exact_quantile


def most_uncertain(sequences: list[Sample], entropies: list[np.ndarray], share: float) -> list[np.ndarray]:
    """Mark the `share` of all targets that have most entropy, by the exact quantile."""
    entropies = _settle_ties(sequences, entropies)
    threshold = exact_quantile(torch.from_numpy(np.concatenate(entropies)), 1 - share)
    return [entropy >= (0 if threshold is None else threshold.item()) for entropy in entropies]


def _settle_ties(sequences: list[Sample], entropies: list[np.ndarray]) -> list[np.ndarray]:
    """Give places with the same past the same entropy, so that rounding cannot put a threshold between them."""
    settled = [entropy.copy() for entropy in entropies]
    scored = [number for number, entropy in enumerate(entropies) if len(entropy)]
    # In sorted order, each sequence shares most with its neighbour.
    for earlier, later in itertools.pairwise(sorted(scored, key=lambda number: sequences[number].tokens.tobytes())):
        first, second = sequences[earlier], sequences[later]
        places, source, target = np.intersect1d(
            first.loss_positions, second.loss_positions, assume_unique=True, return_indices=True
        )
        same = places < common_length(first.tokens, second.tokens)
        settled[later][target[same]] = settled[earlier][source[same]]
    return settled
