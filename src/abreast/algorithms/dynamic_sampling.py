"""DAPO's dynamic sampling: a group whose rewards are all equal teaches nothing, so a further prompt takes its place."""

import itertools
from dataclasses import replace
from typing import NamedTuple, TypeVar

import torch

from abreast.algorithms.interface import Context, Rollouts
from abreast.data.prompts import Prompt
from abreast.log import count, logger
from abreast.metrics import Mean, Metrics, combine
from abreast.objectives import group_advantages

T = TypeVar("T")


class Sampled(NamedTuple):
    rollouts: Rollouts  # the groups to train on, with the metrics of all that were sampled
    tokens: int  # of all that were sampled
    extra_batches: int


def fill_batch(prompts: list[Prompt], context: Context, max_rounds: int) -> Sampled:
    """Sample this batch and those after it, until as many groups as it has prompts have unequal rewards."""
    rounds: list[Rollouts] = []
    useful: list[bool] = []  # for each group of those
    for batch in itertools.islice(itertools.chain([prompts], context.upcoming()), max_rounds):
        rounds.append(context.rollout(batch, attempt=len(rounds)))
        useful += group_advantages(rounds[-1].total_rewards, scale="none").any(1).tolist()
        if sum(useful) >= len(prompts):
            break

    kept = [index for index, is_useful in enumerate(useful) if is_useful][: len(prompts)]
    if len(kept) < len(prompts):
        limit = f"max_sampling_rounds={max_rounds}" if len(rounds) == max_rounds else "the end of the data"
        logger.warning(
            f"Step {context.step + 1} reached {limit} with {len(kept)} of {count(len(prompts), 'group')} whose rewards "
            f"differ, and trains on {'those' if kept else 'its first prompts, without advantages'}."
        )
    metrics: Metrics = {
        **combine(part.metrics for part in rounds),
        "frac_reward_zero_std": Mean(useful.count(False), len(useful)),
        "dynamic_sampling/rounds": Mean(len(rounds)),
        "dynamic_sampling/filled": Mean(len(kept), len(prompts)),
    }
    rollouts = replace(_select(rounds, kept) if kept else rounds[0], metrics=metrics)
    context.log_rollouts(rollouts)
    return Sampled(rollouts, sum(part.num_tokens for part in rounds), len(rounds) - 1)


def _select(rounds: list[Rollouts], groups: list[int]) -> Rollouts:
    """These groups, counted through all rounds."""
    size = rounds[0].rewards.shape[1]

    def pick(by_round: list[list[T]], size: int = size) -> list[T]:
        values = list(itertools.chain(*by_round))
        return [value for group in groups for value in values[group * size : (group + 1) * size]]

    columns = dict.fromkeys(name for part in rounds for name in part.extra)
    return replace(
        rounds[0],
        prompts=pick([part.prompts for part in rounds], 1),
        samples=pick([part.samples for part in rounds]),
        total_rewards=torch.cat([part.total_rewards for part in rounds])[groups],
        rewards=torch.cat([part.rewards for part in rounds])[groups],
        completions=pick([part.completions for part in rounds]),
        replies=pick([part.replies for part in rounds]),
        extra={name: pick([part.extra.get(name, [None] * len(part.samples)) for part in rounds]) for name in columns},
    )
