"""GRPO's steps: sample a generation batch, turn its rewards into advantages, and train on it in parts."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from abreast.data.keys import key
from abreast.data.prompts import Prompt
from abreast.log import count, logger
from abreast.loop.callbacks import Callbacks
from abreast.loop.engine import Engine
from abreast.loop.step import Method, Step
from abreast.model.reference import Reference
from abreast.objectives import advantages, policy
from abreast.objectives.entropy import Bonus
from abreast.ranks.statistics import Mean, Moments, Statistics
from abreast.trainers import experts
from abreast.trainers.grpo.config import GRPOConfig
from abreast.trainers.grpo.loss import StepLoss
from abreast.trainers.grpo.samples import Sample, most_uncertain, survey
from abreast.trainers.online.completion_log import CompletionLog
from abreast.trainers.online.rollouts import Collector, Rollouts


@dataclass
class Carried:
    """What one step leaves for the next."""

    bonus: Bonus
    samples: list[Sample] = field(default_factory=list)


@dataclass(frozen=True)
class GRPO(Method):
    args: GRPOConfig
    engine: Engine
    collector: Collector
    reference: Reference | None
    step_size: int
    carried: Carried
    callbacks: Callbacks
    completion_log: CompletionLog | None

    def steps_in(self, items: int) -> int:
        return math.ceil(items * self.args.num_generations / self.step_size) * self.args.num_iterations

    def step(self, batch: list[Prompt], part: int) -> Step:
        if part:
            parts = self._parts(self.carried.samples)
            return self._step(parts[part % len(parts)], self.carried.samples)
        keys = [key(self.args.seed, "sample", self.callbacks.state.global_step, place) for place in range(len(batch))]
        step, self.carried.samples = self._first_step(batch, keys, evaluation=False)
        return step

    def evaluation(self, batch: list[Prompt]) -> Step:
        # The same noise at every evaluation, so that the difference between two is the model's.
        keys = [key(self.args.seed, "evaluate", prompt.record.number) for prompt in batch]
        return self._first_step(batch, keys, evaluation=True)[0]

    def after(self, statistics: Statistics) -> Statistics:
        args, entropy = self.args, statistics.get("bonus_entropy")
        if self.reference and args.sync_ref_model and self.callbacks.state.global_step % args.ref_model_sync_steps == 0:
            self.reference.approach(args.ref_model_mixup_alpha)
        if entropy is None:
            return {}
        if controller := args.entropy_controller():
            self.carried.bonus = self.carried.bonus.after(entropy.value, controller)
        return {"entropy_coef": Mean(self.carried.bonus.coefficient)}

    def state(self) -> dict[str, Any]:
        synced = self.reference.state() if self.reference and self.args.sync_ref_model else {}
        return {
            "bonus": vars(self.carried.bonus),
            "samples": [s.state() for s in self.carried.samples],
            "reference": synced,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.carried.bonus, self.carried.samples = Bonus(**state["bonus"]), [*map(Sample.from_state, state["samples"])]
        if self.reference:
            self.reference.restore(state["reference"])

    def _first_step(self, batch: list[Prompt], keys: list[int], *, evaluation: bool) -> tuple[Step, list[Sample]]:
        """Sample. Returns the first step, and the samples if more steps will use them."""
        args = self.args
        generations = (evaluation and args.num_generations_eval) or args.num_generations
        rollouts = self.collector.collect(batch, keys, generations, self.callbacks.state)
        advantage, statistics = self._advantages(rollouts)
        if self.completion_log:
            self.completion_log.record(rollouts, self.collector.judges.names, advantage, evaluation=evaluation)

        samples, entropies = [], []
        for completion, value in zip(rollouts.completions, advantage.flatten().tolist(), strict=True):
            trained = completion.written & (not (args.mask_truncated_completions and completion.truncated))
            sampled = None if completion.log_probs is None else completion.log_probs[trained]
            samples.append(Sample(completion.sequence(trained), value, sampled))
            if completion.entropy is not None:
                entropies.append(completion.entropy[trained])
        parts = [samples] if evaluation else self._parts(samples)
        reused = not evaluation and self.steps_in(len(batch)) > 1
        for part in parts:
            self._survey(part, reused)
        step = self._step(parts[0], samples, entropies[: len(parts[0])])
        step = dataclasses.replace(step, tokens=rollouts.tokens, statistics=statistics | rollouts.statistics)
        return step, samples if reused else []

    def _advantages(self, rollouts: Rollouts) -> tuple[torch.Tensor, Statistics]:
        rewards = rollouts.rewards
        weights = torch.tensor(self.args.reward_weights or [1.0] * rewards.shape[-1], dtype=rewards.dtype)
        if self.args.multi_objective_aggregation == "sum_then_normalize":
            advantage, spread = advantages.sum_then_normalize(rewards, weights, self.args.scale_rewards)
        else:
            advantage, spread = advantages.normalize_then_sum(rewards, weights)
        totals = advantages.weighted(rewards, weights)
        if len(unscored := totals.isnan().nonzero()):
            row = rollouts.prompts[int(unscored[0, 0])].record.number
            logger.warning(f"No reward function scored {count(len(unscored), 'completion')}, the first of row {row}.")
        scored = totals[~totals.isnan()]
        flat = Mean.of((spread < 1e-8).double())
        return advantage, {"reward": Mean.of(scored), "reward_std": Moments.of(scored), "frac_reward_zero_std": flat}

    def _survey(self, samples: list[Sample], reused: bool) -> None:
        """Note log-probs now, before the policy or the reference moves."""
        if reused:
            for sample, log_probs in zip(samples, survey(self.engine, samples, "log_probs"), strict=True):
                sample.old = log_probs
        if self.reference:
            surveyed = survey(self.engine, samples, "log_probs", self.reference.policy)
            for sample, log_probs in zip(samples, surveyed, strict=True):
                sample.reference = log_probs

    def _step(self, samples: list[Sample], generated: list[Sample], entropies: list[np.ndarray] | None = None) -> Step:
        """`entropies` are the current policy's, where the sampler knows them."""
        args, lengths = self.args, [len(sample.sequence.targets) for sample in samples]
        if args.top_entropy_quantile < 1:
            chosen = most_uncertain(
                samples, entropies or survey(self.engine, samples, "entropy"), args.top_entropy_quantile
            )
        else:
            chosen = [np.ones(length, bool) for length in lengths]
        weights, denominator = policy.weights(
            policy.VARIANTS[args.loss_type].per,
            torch.tensor(lengths),
            sum(len(sample.sequence.targets) for sample in generated) / len(generated),
            self.collector.sampling.max_new_tokens,
        )
        bonus = (
            self.carried.bonus.applied(args.entropy_controller())
            if args.entropy_coef or args.use_adaptive_entropy
            else None
        )
        loss = StepLoss(args, samples, chosen, sum(int(mask.sum()) for mask in chosen), weights, denominator, bonus)
        step = Step([(sample.sequence,) for sample in samples], loss, denominator, tokens=0)
        return experts.balanced(
            step, self.engine, experts.coefficient(self.engine.policy.model, args.router_aux_loss_coef)
        )

    def _parts(self, samples: list[Sample]) -> list[list[Sample]]:
        return [samples[start : start + self.step_size] for start in range(0, len(samples), self.step_size)]
