"""Methods that compare a group of completions: sample a generation batch, and train on it in parts."""

import dataclasses
import functools
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast.data.keys import key
from abreast.data.prompts import Prompt
from abreast.data.sample import count_tokens
from abreast.log import count, logger
from abreast.loop.step import Step
from abreast.metrics import Mean, Metrics, Moments
from abreast.objectives import advantages
from abreast.trainers.anchored import AnchoredMethod
from abreast.trainers.online.completion_log import CompletionLog
from abreast.trainers.online.mismatch import GapWarning
from abreast.trainers.online.rollouts import Collector, Rollouts
from abreast.trainers.online.samples import OnlineSample, rows_of, with_gap
from abreast.trainers.online.settled import settle
from abreast.trainers.surveys import survey


@dataclass(frozen=True)
class OnlineMethod(AnchoredMethod):
    """`carried` is what one step leaves for the next. The trainer keeps it, so evaluation sees it too."""

    collector: Collector
    completion_log: CompletionLog
    step_size: int
    carried: dict[str, Any]

    def after(self, statistics: Metrics) -> Metrics | None:
        if not self.engine.policy.dropout:  # which the sampler runs without
            self._gap_warning.check(statistics, self.callbacks.state.global_step + 1)
        return super().after(statistics)

    @functools.cached_property
    def _gap_warning(self) -> GapWarning:
        return GapWarning()

    def _collect(self, batch: list[Prompt], *, evaluation: bool) -> tuple[Rollouts, torch.Tensor, Metrics]:
        """The rollouts, each completion's total reward as [group, completion], and their statistics."""
        args, state = self.args, self.callbacks.state
        if evaluation:
            # The same noise at every evaluation, so that the difference between two is the model's.
            keys = [key(args.seed, "evaluate", prompt.record.number) for prompt in batch]
        else:
            keys = [key(args.seed, "sample", state.global_step, place) for place in range(len(batch))]
        rollouts = self.collector.collect(
            batch, keys, (evaluation and args.num_generations_eval) or args.num_generations, state
        )
        totals = advantages.weighted(rollouts.rewards, self._reward_weights())
        if len(unscored := totals.isnan().nonzero()):
            row = batch[int(unscored[0, 0])].record.number
            logger.warning(f"No reward function scored {count(len(unscored), 'completion')}, the first of row {row}.")
        scored = totals[~totals.isnan()]
        return rollouts, totals, {"reward": Mean.of(scored), "reward_std": Moments.of(scored), **rollouts.statistics}

    def _reward_weights(self) -> torch.Tensor:
        """Functions beyond the given weights, as an environment's own, weigh 1."""
        given = list(self.args.reward_weights or [])
        return torch.tensor(given + [1.0] * (len(self.collector.judges.names) - len(given)), dtype=torch.float64)


@dataclass(frozen=True)
class GroupMethod(OnlineMethod):
    @abstractmethod
    def _advantages(
        self, rollouts: Rollouts, totals: torch.Tensor, samples: list[OnlineSample]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The advantages, and the spread of the rewards behind each, as [group, completion]."""

    @abstractmethod
    def _step(self, samples: list[OnlineSample], generated: list[OnlineSample], entropies: list[np.ndarray]) -> Step:
        """A step on some of the `generated` samples. `entropies` are the policy's, where the sampler knows them."""

    def _needs_old(self) -> bool:
        """Whether the advantages need the policy's log-probs."""
        return False

    def _needs_all_rows(self) -> bool:
        """Whether the loss has a term that is not a multiple of the advantage."""
        return False

    def steps_in(self, items: int) -> int:
        return math.ceil(items * self.args.num_generations / self.step_size) * self.args.num_iterations

    def step(self, batch: list[Prompt], part: int) -> Step:
        if not part:
            step, self.carried["samples"] = self._first_step(batch, evaluation=False)
            return step
        parts = self._parts(self.carried["samples"])
        step = self._lean_step(parts[part % len(parts)], self.carried["samples"], [], evaluation=False)
        return _reusing(step)

    def evaluation(self, batch: list[Prompt]) -> Step:
        return self._first_step(batch, evaluation=True)[0]

    def state(self) -> dict[str, Any]:
        return {**super().state(), **self.carried, "samples": [s.state() for s in self.carried.get("samples", [])]}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.carried.update(state, samples=[OnlineSample.from_state(sample) for sample in state["samples"]])
        del self.carried["reference"]

    def _first_step(self, batch: list[Prompt], *, evaluation: bool) -> tuple[Step, list[OnlineSample]]:
        """Sample. Returns the first step, and the samples if more steps will use them."""
        rollouts, totals, statistics = self._collect(batch, evaluation=evaluation)
        samples, entropies = [], []
        for completion in rollouts.completions:
            trained = completion.written & (not (self.args.mask_truncated_completions and completion.truncated))
            samples.append(OnlineSample(completion.sequence(trained), sampled=completion.sampled_at(trained)))
            if completion.entropy is not None:
                entropies.append(completion.entropy[trained])
        parts = [samples] if evaluation else self._parts(samples)
        reused = not evaluation and self.steps_in(len(batch)) > 1
        for part in parts:
            self._survey(part, reused or self._needs_old())

        advantage, spread = self._advantages(rollouts, totals, samples)
        for sample, value in zip(samples, advantage.flatten().tolist(), strict=True):
            sample.advantage = value
        self.completion_log.record(rollouts, self.collector.judges.names, advantage, evaluation=evaluation)
        statistics["frac_reward_zero_std"] = Mean.of((spread < 1e-8).double())
        step = self._lean_step(parts[0], samples, entropies[: len(parts[0])], evaluation=evaluation)
        step = dataclasses.replace(step, tokens=rollouts.tokens, statistics=statistics | step.statistics)
        return (_reusing(step), samples) if reused else (step, [])

    def _lean_step(
        self,
        samples: list[OnlineSample],
        generated: list[OnlineSample],
        entropies: list[np.ndarray],
        *,
        evaluation: bool,
    ) -> Step:
        step = self._balanced(self._step(samples, generated, entropies))
        if not (evaluation or self._needs_all_rows()):
            step = settle(step, samples, entropies, self.engine)
        return with_gap(step, samples)

    def _survey(self, samples: list[OnlineSample], old: bool) -> None:
        """Note log-probs now, before the policy or the reference moves."""
        if old:
            for sample, log_probs in zip(samples, survey(self.engine, rows_of(samples), "log_probs"), strict=True):
                sample.old = log_probs
        if self.reference:
            surveyed = survey(self.engine, rows_of(samples), "log_probs", policy=self.reference.policy)
            for sample, log_probs in zip(samples, surveyed, strict=True):
                sample.reference = log_probs

    def _parts(self, samples: list[OnlineSample]) -> list[list[OnlineSample]]:
        return [samples[start : start + self.step_size] for start in range(0, len(samples), self.step_size)]


def _reusing(step: Step) -> Step:
    return dataclasses.replace(step, reused_tokens=count_tokens(step.rows))
