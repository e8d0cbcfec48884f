"""Completions without an advantage add nothing to the gradient, so a step need only log them."""

import dataclasses
from typing import Any

import numpy as np
import torch

from abreast.loop.engine import Engine
from abreast.loop.step import Step
from abreast.metrics import Metrics, combine
from abreast.model.policy import Outputs, Policy
from abreast.trainers.online.samples import OnlineSample, rows_of


def settle(step: Step, samples: list[OnlineSample], entropies: list[np.ndarray], engine: Engine[Policy]) -> Step:
    """For a step whose every term is a multiple of the advantage. `entropies` are the sampler's, while on-policy."""
    scored = [number for number, sample in enumerate(samples) if len(sample.sequence.targets)]
    idle = [number for number in scored if not samples[number].advantage]
    if idle == scored:  # the optimizer still steps, and a pass shows which weights it has a gradient for
        idle = sorted(sorted(idle, key=lambda number: len(samples[number].sequence))[1:])
    # Dropout is keyed by the plan, which would change, and the routers' loss counts every token.
    if not idle or engine.policy.dropout or engine.policy.routed:
        return step

    def read(numbers: tuple[int, ...], scores: Outputs) -> Metrics:
        return step.loss(tuple(idle[number] for number in numbers), scores).statistics

    if entropies:
        known = _on_policy([samples[number] for number in idle], [entropies[number] for number in idle])
        parts = [read(tuple(range(len(idle))), known)]
    else:
        parts = engine.survey("survey the rows without an advantage", rows_of([samples[n] for n in idle]), read)
    return dataclasses.replace(step, settled=frozenset(idle), statistics=combine([*parts, step.statistics]))


def _on_policy(samples: list[OnlineSample], entropies: list[np.ndarray]) -> Outputs:
    """What a pass would give, as far as the statistics can tell: these entropies, and a ratio of 1."""
    entropy = torch.from_numpy(np.concatenate(entropies))
    old = [sample.old for sample in samples if sample.old is not None]
    unread: dict[str, Any] = dict.fromkeys(Outputs._fields)
    log_probs = torch.from_numpy(np.concatenate(old)) if old else torch.zeros_like(entropy)
    return Outputs(**unread)._replace(log_probs=log_probs, entropy=entropy)
