"""Completions, with all that the loss needs to know of each."""

import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from abreast.data.sequence import Sequence, common_length
from abreast.loop.engine import Engine
from abreast.model.policy import Policy, Scores
from abreast.ranks.quantiles import exact_quantile


@dataclass
class Sample:
    """The arrays have an entry for each target. `old` is None while the policy is the one that sampled."""

    sequence: Sequence
    advantage: float
    sampled: np.ndarray | None = None
    old: np.ndarray | None = None
    reference: np.ndarray | None = None

    def state(self) -> dict[str, Any]:
        return {**vars(self), "sequence": vars(self.sequence)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "sequence": Sequence(**state["sequence"])})


def survey(engine: Engine, samples: list[Sample], score: str, policy: Policy | None = None) -> list[np.ndarray]:
    """Each sample's `"log_probs"` or `"entropy"`, on all ranks."""

    def read(numbers: tuple[int, ...], scores: Scores) -> list[tuple[int, np.ndarray]]:
        ends = np.cumsum([len(samples[number].sequence.targets) for number in numbers])
        return list(zip(numbers, np.split(getattr(scores, score).cpu().numpy(), ends[:-1]), strict=True))

    label = f"survey the {'reference' if policy else 'policy'}'s {score}"
    found = dict(itertools.chain(*engine.survey(label, [(sample.sequence,) for sample in samples], read, policy)))
    return [found.get(number, np.zeros(0, np.float32)) for number in range(len(samples))]


def most_uncertain(samples: list[Sample], entropies: list[np.ndarray], share: float) -> list[np.ndarray]:
    """Mark the `share` of all targets that have most entropy, by the exact quantile."""
    entropies = _settle_ties([sample.sequence for sample in samples], entropies)
    threshold = exact_quantile(torch.from_numpy(np.concatenate(entropies)), 1 - share)
    return [entropy >= (0 if threshold is None else threshold.item()) for entropy in entropies]


def _settle_ties(sequences: list[Sequence], entropies: list[np.ndarray]) -> list[np.ndarray]:
    """Give places with the same past the same entropy, so that rounding cannot put a threshold between them."""
    settled = [entropy.copy() for entropy in entropies]
    scored = [number for number, entropy in enumerate(entropies) if len(entropy)]
    # In sorted order, each sequence shares most with its neighbour.
    for earlier, later in itertools.pairwise(sorted(scored, key=lambda number: sequences[number].tokens.tobytes())):
        first, second = sequences[earlier], sequences[later]
        places, source, target = np.intersect1d(first.places, second.places, assume_unique=True, return_indices=True)
        same = places < common_length(first.tokens, second.tokens)
        settled[later][target[same]] = settled[earlier][source[same]]
    return settled
