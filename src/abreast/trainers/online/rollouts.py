"""Sampling and scoring a batch of prompts between the ranks. A group stays on one rank, so rewards see it whole."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast import guard
from abreast.data.keys import key, seeded
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.ranks import world
from abreast.ranks.statistics import Max, Mean, Min, Moments, Statistics, combine
from abreast.ranks.together import together
from abreast.rollout import sampler
from abreast.rollout.completion import Completion, from_rollout_func
from abreast.rollout.rewards import Judges, Verdict
from abreast.rollout.sampling import Request, Sampling

_METRICS = (
    "reward",
    "reward_std",
    "loss",
    "entropy",
    "kl",
    "grad_norm",
    "learning_rate",
    "num_tokens",
    "epoch",
    "step",
)
_ARGUMENTS = ("prompts", "completions", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Rollouts:
    """A generation batch, group after group. `replies` are the completions as reward functions saw them."""

    prompts: list[Prompt]
    completions: list[Completion]
    replies: list[Any]
    rewards: torch.Tensor  # [group, completion, function]
    extra: dict[str, list[Any]]
    statistics: Statistics

    @property
    def tokens(self) -> int:
        return sum(len(completion.prompt) + int(completion.written.sum()) for completion in self.completions)


@dataclass(frozen=True)
class Collector:
    """`cohort_rows` fixes which completions are decoded and scored together, whatever the number of ranks."""

    policy: Policy
    tokenizer: Any
    sampling: Sampling
    judges: Judges
    most_rows: int
    cohort_rows: int | None = None
    passes_columns: bool = True
    rollout_func: Callable[[list[Any]], Any] | None = None

    def collect(self, prompts: list[Prompt], keys: list[int], generations: int, trainer_state: Any) -> Rollouts:
        """Every rank gets all of it. `keys` has one for each prompt."""
        columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.record.fields if name != "prompt"))
        if clashes := [name for name in columns if name in _ARGUMENTS and self.passes_columns]:
            raise InputError(f"The column {clashes[0]!r} has the name of a reward function's argument. Rename it.")

        def local() -> list[tuple[list[Completion], list[Any], Verdict]]:
            done = []
            for cohort in self._cohorts(len(prompts), generations):
                with seeded(keys[cohort.start], self.policy.device):
                    completions = self._complete(prompts[cohort], keys[cohort], generations)
                    owners = [prompt for prompt in prompts[cohort] for _ in range(generations)]
                    done.append(self._judge(owners, completions, columns * self.passes_columns, trainer_state))
            return done

        cohorts = [cohort for rank in together("share rollouts and rewards", local) for cohort in rank]
        completions = [completion for part, _, _ in cohorts for completion in part]
        verdicts = [verdict for _, _, verdict in cohorts]
        rewards = torch.from_numpy(np.concatenate([verdict.rewards for verdict in verdicts]))
        statistics = combine([_lengths(completions), _rewards(self.judges.names, rewards)])
        logged = combine(_logged(verdicts))
        if taken := sorted(logged.keys() & {*statistics, *_METRICS}):
            raise InputError(
                f"log_metric({taken[0]!r}, ...) is refused: the trainer logs that name itself. Use another."
            )
        statistics |= logged
        replies = [reply for _, part, _ in cohorts for reply in part]
        return Rollouts(
            prompts, completions, replies, rewards.unflatten(0, (-1, generations)), _extra(verdicts), statistics
        )

    def _cohorts(self, prompts: int, generations: int) -> list[slice]:
        if self.cohort_rows is None:
            mine = world.share(prompts)
            return [mine] if mine.stop > mine.start else []
        size = math.ceil(self.cohort_rows / generations)
        cohorts = [slice(start, start + size) for start in range(0, prompts, size)]
        return cohorts[world.share(len(cohorts))]

    def _complete(self, prompts: list[Prompt], keys: list[int], generations: int) -> list[Completion]:
        if self.rollout_func:
            records = [prompt.record for prompt in prompts for _ in range(generations)]
            with guard.watch("rollout_func"):
                output = self.rollout_func([copy.deepcopy(record.fields["prompt"]) for record in records])
            endings = {*self.sampling.stop_tokens, self.tokenizer.pad_token_id}
            return from_rollout_func(
                output, [r.number for r in records], endings, loading.vocabulary(self.policy.model)
            )
        requests = [
            Request(prompt.tokens, [key(prompt_key, sample) for sample in range(generations)])
            for prompt, prompt_key in zip(prompts, keys, strict=True)
        ]
        groups = sampler.complete(self.policy, requests, self.sampling, self.most_rows, guard.advance)
        return [Completion.sampled(draft, self.sampling) for group in groups for draft in group]

    def _judge(
        self, owners: list[Prompt], completions: list[Completion], columns: list[str], trainer_state: Any
    ) -> tuple[list[Completion], list[Any], Verdict]:
        prompts = [owner.record.fields["prompt"] for owner in owners]
        replies = [self._reply(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]
        arguments = {name: [owner.record.fields.get(name) for owner in owners] for name in columns}
        arguments |= {name: [completion.extra[name] for completion in completions] for name in completions[0].extra}
        arguments |= {
            "prompts": prompts,
            "completions": replies,
            "completion_ids": [c.tokens.tolist() for c in completions],
        }
        verdict = self.judges.judge(arguments, [owner.record.number for owner in owners], trainer_state)
        for completion in completions:
            completion.extra.clear()  # it is for rewards alone, and may not be fit to send
        return completions, replies, verdict

    def _reply(self, prompt: Any, completion: Completion) -> Any:
        text = self.tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)
        return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]


def _lengths(completions: list[Completion]) -> Statistics:
    lengths = torch.tensor([int(completion.written.sum()) for completion in completions], dtype=torch.float64)
    truncated = torch.tensor([completion.truncated for completion in completions])
    statistics: Statistics = {"completions/clipped_ratio": Mean.of(truncated.double())}
    for name, values in (("length", lengths), ("terminated_length", lengths[~truncated])):
        statistics[f"completions/mean_{name}"] = Mean.of(values)
        statistics[f"completions/min_{name}"] = Min.of(values)
        statistics[f"completions/max_{name}"] = Max.of(values)
    return statistics


def _rewards(names: list[str], rewards: torch.Tensor) -> Statistics:
    statistics: Statistics = {}
    for name, column in zip(names, rewards.T, strict=True):
        given = column[~column.isnan()]
        statistics |= {f"rewards/{name}/mean": Mean.of(given), f"rewards/{name}/std": Moments.of(given)}
    return statistics


def _logged(verdicts: list[Verdict]) -> list[Statistics]:
    """A value counts by the completions of its call, so that a mean is the same however they are dealt."""
    return [
        {name: Mean(value * len(verdict.rewards), len(verdict.rewards))}
        for verdict in verdicts
        for name, value in verdict.metrics
    ]


def _extra(verdicts: list[Verdict]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.extra)
    return {
        name: [v for verdict in verdicts for v in verdict.extra.get(name, [None] * len(verdict.rewards))]
        for name in names
    }
