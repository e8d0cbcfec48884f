"""Completions, with all that a loss needs to know of each."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from abreast.data.sample import Row, Sample
from abreast.loop.step import Loss, Step
from abreast.metrics import combine
from abreast.model.policy import Outputs
from abreast.objectives.policy import Tokens
from abreast.trainers.online.mismatch import Mismatch, correct, gap_statistics
from abreast.trainers.online.vllm_config import VllmConfig
from abreast.trainers.surveys import flat


@dataclass
class Stored:
    """A sequence with figures about it, which a checkpoint can hold."""

    sequence: Sample

    def state(self) -> dict[str, Any]:
        return {**vars(self), "sequence": {k: v for k, v in vars(self.sequence).items() if k != "per_token"}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "sequence": Sample(*state["sequence"].values())})


@dataclass
class OnlineSample(Stored):
    """The arrays have a log-prob for each target: the sampler's, the trainer's when it sampled, and the reference's.

    `sampled` is None where the sampler gave none. `old` is None while the policy is the one that sampled.
    """

    advantage: float = 0.0
    sampled: np.ndarray | None = None
    old: np.ndarray | None = None
    reference: np.ndarray | None = None


def rows_of(samples: list[OnlineSample]) -> list[Row]:
    return [(sample.sequence,) for sample in samples]


def tokens_of(samples: list[OnlineSample], scores: Outputs) -> Tokens:
    lengths = [len(sample.sequence.targets) for sample in samples]
    return Tokens(
        scores.log_probs,
        scores.log_probs.detach() if samples[0].old is None else flat([sample.old for sample in samples], scores),
        owner=flat([np.repeat(np.arange(len(samples)), lengths)], scores),
        lengths=flat([lengths], scores),
        advantages=flat([np.array([sample.advantage for sample in samples], np.float32)], scores),
    )


def mismatch_of(samples: list[OnlineSample], scores: Outputs, tokens: Tokens, args: VllmConfig) -> Mismatch | None:
    """None unless the samples come from a server, with its log-probs, and the correction is on."""
    if not (correction := args.correction()) or any(sample.sampled is None for sample in samples):
        return None
    sampled = flat([sample.sampled for sample in samples], scores)
    return correct(tokens.old_log_probs, sampled, tokens.owner, len(samples), correction)


def with_gap(step: Step, samples: list[OnlineSample]) -> Step:
    """The step, which also logs the gap between sampler and trainer on all tokens that the trainer scores."""
    if surveyed := [sample.old for sample in samples if sample.old is not None]:
        gap = gap_statistics(torch.from_numpy(np.concatenate(surveyed)), _sampled(samples))
        return replace(step, statistics=combine([step.statistics, gap]))

    def loss(numbers: tuple[int, ...], scores: Outputs) -> Loss:
        shares, statistics = step.loss(numbers, scores)
        return Loss(shares, statistics | gap_statistics(scores.log_probs, _sampled([samples[n] for n in numbers])))

    return replace(step, loss=loss)


def _sampled(samples: list[OnlineSample]) -> np.ndarray:
    return np.concatenate(
        [
            np.full(len(one.sequence.targets), np.nan, np.float32) if one.sampled is None else one.sampled
            for one in samples
        ]
    )
