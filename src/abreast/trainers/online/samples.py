"""Completions, with all that a loss needs to know of each."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from abreast.data.sequence import Row, Sequence
from abreast.model.policy import Scores
from abreast.objectives.policy import Tokens
from abreast.trainers.online.mismatch import Mismatch, measure
from abreast.trainers.online.vllm_config import VllmConfig
from abreast.trainers.surveys import flat


@dataclass
class Stored:
    """A sequence with figures about it, which a checkpoint can hold."""

    sequence: Sequence

    def state(self) -> dict[str, Any]:
        return {**vars(self), "sequence": vars(self.sequence)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls(**{**state, "sequence": Sequence(**state["sequence"])})


@dataclass
class Sample(Stored):
    """The arrays have an entry for each target. `old` is None while the policy is the one that sampled."""

    advantage: float = 0.0
    sampled: np.ndarray | None = None
    old: np.ndarray | None = None
    reference: np.ndarray | None = None


def rows_of(samples: list[Sample]) -> list[Row]:
    return [(sample.sequence,) for sample in samples]


def tokens_of(samples: list[Sample], scores: Scores) -> Tokens:
    lengths = [len(sample.sequence.targets) for sample in samples]
    return Tokens(
        scores.log_probs,
        scores.log_probs.detach() if samples[0].old is None else flat([sample.old for sample in samples], scores),
        owner=flat([np.repeat(np.arange(len(samples)), lengths)], scores),
        lengths=flat([lengths], scores),
        advantages=flat([np.array([sample.advantage for sample in samples], np.float32)], scores),
    )


def mismatch_of(samples: list[Sample], scores: Scores, tokens: Tokens, args: VllmConfig) -> Mismatch | None:
    """None unless the samples come from a server, with its log-probs."""
    if not args.on_server or any(sample.sampled is None for sample in samples):
        return None
    sampled = flat([sample.sampled for sample in samples], scores)
    return measure(tokens.old_log_probs, sampled, tokens.owner, len(samples), args.correction())
