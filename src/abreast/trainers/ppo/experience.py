"""From scored responses to advantages and returns, over the whole global batch."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.data.sample import Row, Sample
from abreast.loop.engine import Engine
from abreast.model import head
from abreast.model.policy import Outputs, Policy
from abreast.objectives import ppo
from abreast.trainers.online.samples import Stored
from abreast.trainers.ppo.config import PPOConfig
from abreast.trainers.surveys import BySequence, by_sequence, in_order, survey


class Scored(NamedTuple):
    sequence: Sample
    score: float
    sampled: np.ndarray | None = None  # the sampler's log-probs of the targets

    def digest(self) -> bytes:
        parts = (self.sequence.tokens, self.sequence.loss_positions, np.float64(self.score))
        return hashlib.blake2b(b"/".join(part.tobytes() for part in parts), digest_size=16).digest()


@dataclass
class Experience(Stored):
    """A response. The arrays have an entry for each target."""

    log_probs: np.ndarray
    reference: np.ndarray
    kl: np.ndarray
    values: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray
    sampled: np.ndarray | None = None


def estimate(
    samples: list[Scored], engine: Engine[Policy], reference: Policy, args: PPOConfig, kl_coef: float
) -> list[Experience]:
    """Every sample must have a target."""
    log_probs, values, references, kls = _survey(samples, engine, reference, args.kl_penalty)
    # [sequence, time], from each response's first target. Masked tokens have neither reward nor value.
    times = [sample.sequence.loss_positions - sample.sequence.loss_positions[0] for sample in samples]
    mask = np.zeros((len(samples), max(time[-1] for time in times) + 1), bool)
    for row, time in zip(mask, times, strict=True):
        row[time] = True
    rewards, worth = np.zeros(mask.shape), np.zeros(mask.shape)
    rewards[mask], worth[mask] = -kl_coef * np.concatenate(kls), np.concatenate(values)
    rewards[np.arange(len(samples)), [time[-1] for time in times]] += [sample.score for sample in samples]
    if args.whiten_rewards:
        rewards = ppo.whitened(rewards, mask, keep_mean=True)
    raw = ppo.gae(rewards, worth, args.gamma, args.lam)
    advantages, returns = ppo.whitened(raw, mask).astype(np.float32), (raw + worth).astype(np.float32)
    return [
        Experience(
            sample.sequence,
            log_probs[n],
            references[n],
            kls[n],
            values[n],
            advantages[n, mask[n]],
            returns[n, mask[n]],
            sample.sampled,
        )
        for n, sample in enumerate(samples)
    ]


def _survey(samples: list[Scored], engine: Engine[Policy], reference: Policy, penalty: str) -> tuple[Any, ...]:
    """Each sample's log-probs, values, reference log-probs and KL penalties."""
    rows: list[Row] = [(sample.sequence,) for sample in samples]
    if penalty != "full":
        log_probs, values = zip(*survey(engine, rows, "log_probs", "values"), strict=True)
        references = survey(engine, rows, "log_probs", policy=reference)
        return (
            log_probs,
            values,
            references,
            [ppo.PENALTIES[penalty](a - b) for a, b in zip(log_probs, references, strict=True)],
        )

    def read(numbers: tuple[int, ...], own: Outputs) -> BySequence:
        assert own.values is not None
        with reference.running(learn=False):
            other = reference.score([samples[number].sequence for number in numbers])
            heads = engine.policy.head, reference.head
            kl = head.divergence(heads, (own.hidden, other.hidden), reference.temperature)
        return by_sequence(rows, numbers, torch.stack([own.log_probs, own.values, other.log_probs, kl]))

    return tuple(zip(*in_order(rows, engine.survey("survey the policy and the reference", rows, read), 4), strict=True))
