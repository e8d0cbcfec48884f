"""Sampling and scoring a batch of prompts between the ranks. A group stays on one rank, so rewards see it whole."""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast import timing
from abreast.data.keys import seeded
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.metrics import Metrics
from abreast.model.policy import Policy
from abreast.ranks import world
from abreast.ranks.together import together
from abreast.rollout.completion import Completion
from abreast.rollout.reward_call import Columns
from abreast.rollout.rewards import Hearing, Judges, Verdict
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.sources import Custom, Source
from abreast.trainers.online import figures

_ARGUMENTS = ("prompts", "completions", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Rollouts:
    """A generation batch, group after group. `replies` are the completions as reward functions saw them."""

    prompts: list[Prompt]
    completions: list[Completion]
    replies: list[Any]
    rewards: torch.Tensor  # [group, completion, function]
    extra: dict[str, list[Any]]
    statistics: Metrics

    @property
    def tokens(self) -> int:
        return sum(len(completion.prompt) + int(completion.written.sum()) for completion in self.completions)


class _Cohort(NamedTuple):
    completions: list[Completion]
    replies: list[Any]
    verdict: Verdict


@dataclass(frozen=True)
class Collector:
    """`cohort_rows` fixes which completions are decoded and scored together, whatever the number of ranks.

    Nothing then overlaps, so that users' functions draw from the global generators in a fixed order.
    """

    engine: Engine[Policy]
    source: Source
    tokenizer: Any
    sampling: SamplingParams
    judges: Judges
    cohort_rows: int | None = None
    passes_columns: bool = True
    publish: Callable[[Engine[Policy], int], None] | None = None  # gives a server the weights of a step

    def collect(self, prompts: list[Prompt], keys: list[int], generations: int, trainer_state: Any) -> Rollouts:
        """Every rank gets all of it. `keys` has one for each prompt."""
        columns, mine = self._columns(prompts), self._cohorts(len(prompts), generations)
        with timing.phase("generate"), self._policy(trainer_state.global_step) as policy:
            ranks = together(
                "share rollouts and rewards",
                lambda: [self._cohort(policy, prompts[c], keys[c], generations, columns, trainer_state) for c in mine],
            )
        cohorts = [cohort for rank in ranks for cohort in rank]
        completions = [completion for cohort in cohorts for completion in cohort.completions]
        replies = [reply for cohort in cohorts for reply in cohort.replies]
        verdicts = [cohort.verdict for cohort in cohorts]
        rewards = torch.from_numpy(np.concatenate([verdict.rewards for verdict in verdicts]))
        statistics = figures.describe(completions, self.judges.names, rewards, verdicts)
        shown = [_as_shown(*pair) for pair in zip(prompts, completions[::generations], strict=True)]
        return Rollouts(
            shown, completions, replies, rewards.unflatten(0, (-1, generations)), _extra(verdicts), statistics
        )

    def _policy(self, step: int) -> AbstractContextManager[Policy]:
        """A sharded policy is gathered whole only for the built-in sampler."""
        if self.publish:
            self.publish(self.engine, step)
        return (
            nullcontext(self.engine.policy) if self.publish or isinstance(self.source, Custom) else self.engine.whole()
        )

    def _columns(self, prompts: list[Prompt]) -> list[str]:
        """Those of the data set that reward functions get."""
        names = dict.fromkeys(name for prompt in prompts for name in prompt.record.fields if name != "prompt")
        if self.passes_columns and (clashes := [name for name in names if name in _ARGUMENTS]):
            raise InputError(f"The column {clashes[0]!r} has the name of a reward function's argument. Rename it.")
        return list(names) if self.passes_columns else []

    def _cohorts(self, prompts: int, generations: int) -> list[slice]:
        if self.cohort_rows is None:
            mine = world.share(prompts)
            return [mine] if mine.stop > mine.start else []
        size = math.ceil(self.cohort_rows / generations)
        cohorts = [slice(start, start + size) for start in range(0, prompts, size)]
        return cohorts[world.share(len(cohorts))]

    def _cohort(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], generations: int, columns: list[str], state: Any
    ) -> _Cohort:
        rows = [prompt.record.number for prompt in prompts for _ in range(generations)]
        completions: list[Any] = [None] * len(rows)
        replies: list[Any] = [None] * len(rows)

        def deliver(number: int, group: list[Completion]) -> None:
            span = slice(number * generations, (number + 1) * generations)
            arguments = self._arguments(prompts[number], group, columns)
            completions[span], replies[span] = group, arguments["completions"]
            hearing.submit(span.start, arguments)
            for completion in group:
                completion.extra.clear()  # it is for rewards alone, and may not be fit to send

        with (
            seeded(keys[0], policy.device),
            Hearing(self.judges, rows, state, early=self.cohort_rows is None) as hearing,
        ):
            self.source(policy, prompts, keys, generations, deliver)
            return _Cohort(completions, replies, hearing.verdict())

    def _arguments(self, prompt: Prompt, group: list[Completion], columns: list[str]) -> Columns:
        """What reward functions get for a group."""
        fields = prompt.record.fields
        return {
            **{name: [_copied(fields.get(name)) for _ in group] for name in columns},
            **{name: [completion.extra[name] for completion in group] for name in group[0].extra},
            "prompts": [one.dialogue.prompt if one.dialogue else fields["prompt"] for one in group],
            "completions": [one.dialogue.messages if one.dialogue else self._reply(prompt, one) for one in group],
            "completion_ids": [completion.tokens.tolist() for completion in group],
        }

    def _reply(self, prompt: Prompt, completion: Completion) -> Any:
        text = self.tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)
        return text if isinstance(prompt.record.fields["prompt"], str) else [{"role": "assistant", "content": text}]


def _copied(value: Any) -> Any:
    """So that a reward function cannot change the user's row. A live thing, such as a connection, has no copy."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def _as_shown(prompt: Prompt, completion: Completion) -> Prompt:
    """With what an environment added."""
    if not completion.dialogue:
        return prompt
    fields = {**prompt.record.fields, "prompt": completion.dialogue.prompt}
    return Prompt(prompt.record._replace(fields=fields), completion.prompt)


def _extra(verdicts: list[Verdict]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for verdict in verdicts for name in verdict.extra)
    return {
        name: [v for verdict in verdicts for v in verdict.extra.get(name, [None] * len(verdict.rewards))]
        for name in names
    }
