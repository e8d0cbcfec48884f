"""GRPO with a fixed lag: later batches are sampled while this one is trained on.

Which weights sample which batch follows from the step's number alone, so timing cannot change the run.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Rollouts, Update, as_rows
from abreast.configs.async_grpo import AsyncGRPOConfig
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample, count_targets
from abreast.log import logger
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.model.chosen_logits import chosen_log_probs
from abreast.model.network import Outputs, Policy
from abreast.objectives import group_advantages
from abreast.objectives.off_policy import expected_score, is_within
from abreast.objectives.policy import clipped_surrogate


@dataclass
class ScoredBatch:
    """As much of a batch's rollouts as its step needs, in a form that a checkpoint can hold."""

    samples: list[Sample]
    advantages: Tensor  # [group, completion]
    metrics: Metrics
    num_tokens: int
    log: str = ""  # its part of the log of completions

    @classmethod
    def of(cls, rollouts: Rollouts) -> Self:
        centered = group_advantages(rollouts.total_rewards, scale="none")
        scored = (~rollouts.total_rewards.isnan()).sum(1, keepdim=True).clamp(min=1)
        std = (centered.square().sum(1, keepdim=True) / scored).sqrt()
        # The sampler's entropy is not that of the weights that train on these.
        samples = [
            replace(sample, per_token={name: values for name, values in sample.per_token.items() if name != "entropy"})
            for sample in rollouts.samples
        ]
        metrics = {**rollouts.metrics, "frac_reward_zero_std": Mean.of((std == 0).double())}
        return cls(samples, centered / (std + 1e-8), metrics, rollouts.num_tokens)


class RolloutQueue(Protocol):
    """Samples and scores batches while training goes on. All ranks make the same calls, and get the same answers."""

    def submit(self, batches: dict[int, list[Prompt]]) -> None:
        """Start on the prompts of these steps, with the weights as they are now."""

    def __contains__(self, step: int) -> bool:
        """Whether this step's batch has been submitted, and not yet received."""

    def receive(self, step: int, *, interruptible: bool) -> ScoredBatch:
        """Wait for the oldest batch under way, which is this step's."""

    def log(self, batch: ScoredBatch) -> None:
        """Show this batch's completions with the next log entry."""


@dataclass
class PendingBatch:
    step: int  # that trains on it
    version: int  # how many steps the weights that sample it have made
    rows: list[int]
    scored: ScoredBatch | None = None  # None while it is under way


@dataclass
class AsyncState:
    pending: list[PendingBatch] = field(default_factory=list)  # of this step and the next: max_staleness + 1 at most


@dataclass
class AsyncGRPO(Algorithm[Prompt]):
    args: AsyncGRPOConfig
    policy: Callable[[], Policy]
    total_steps: Callable[[], int]
    queue: RolloutQueue | None = None  # while the run goes on
    state: AsyncState = field(default_factory=AsyncState)

    def step(self, prompts: list[Prompt], context: Context) -> Result:
        if not context.training:
            rollouts = context.rollout(prompts)
            batch = ScoredBatch.of(rollouts)
            context.log_advantages(batch.advantages)
            return replace(context.update(self._update(batch)), rows=len(batch.samples))

        assert self.queue
        self._submit(prompts, context, self.queue)
        pending = self.state.pending[0]
        batch = pending.scored = pending.scored or self.queue.receive(pending.step, interruptible=True)
        self.queue.log(batch)
        result = context.update(self._update(batch))
        self.state.pending = self.state.pending[1:]
        metrics = {**result.metrics, "staleness": Mean(context.step - pending.version)}
        return Result(metrics, len(batch.samples), batch.num_tokens, batch.num_tokens)

    def before_checkpoint(self, context: Context) -> None:
        self.receive_all()

    def receive_all(self) -> None:
        for pending in self.state.pending:
            if self.queue and pending.step in self.queue:
                pending.scored = self.queue.receive(pending.step, interruptible=False)

    def _submit(self, prompts: list[Prompt], context: Context, queue: RolloutQueue) -> None:
        """Start every batch for which these weights are the oldest synced ones within the lag."""
        args, step = self.args, context.step
        if self.state.pending and (self.state.pending[0].step, self.state.pending[0].rows) != (step, _rows(prompts)):
            self.receive_all()  # a callback has ended the epoch, so these prompts' turn will not come
            self.state.pending = []
        known = {one.step: one for one in self.state.pending if one.scored or one.step in queue}
        if len(known) < len(self.state.pending):
            logger.warning(
                "The checkpoint was saved after a fault, without the rollouts that were under way. Their prompts are "
                "sampled again by its own weights, which are newer, so the run differs from one without the fault."
            )
        last = min(step - step % args.weight_sync_steps + args.max_staleness, self.total_steps() - 1)
        batches = zip(range(step, last + 1), itertools.chain([prompts], context.upcoming()), strict=False)
        new = {number: batch for number, batch in batches if number not in known}
        queue.submit(new)
        known |= {number: PendingBatch(number, step, _rows(batch)) for number, batch in new.items()}
        self.state.pending = [known[number] for number in sorted(known)]

    def _update(self, scored: ScoredBatch) -> Update:
        args, advantages = self.args, scored.advantages.flatten().float()
        # A group of equal rewards has no gradient, and is not computed. But the optimizer steps even if all are so.
        computed = scored.advantages.any(1)
        computed[0] |= ~computed.any()
        computed = computed.repeat_interleave(scored.advantages.shape[1])
        rows, advantages = as_rows([*itertools.compress(scored.samples, computed)]), advantages[computed]
        tokens, bounds = (
            count_targets(as_rows(scored.samples)),
            (args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max),
        )

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            advantage = batch.per_row(advantages)[batch.sequence_index]
            # Finite, so that the mask leaves 0.
            ratio = (outputs.log_probs - batch.per_token("sampler_log_probs")).nan_to_num(0.0).clamp(max=80).exp()
            kept = is_within(ratio, bounds)
            clipped_losses, clipped = clipped_surrogate(ratio, advantage, args.epsilon, args.epsilon_high)
            metrics: Metrics = {
                "entropy": Mean.of(outputs.entropy),
                "sampling/importance_sampling_ratio/min": Min.of(ratio),
                "sampling/importance_sampling_ratio/mean": Mean.of(ratio),
                "sampling/importance_sampling_ratio/max": Max.of(ratio),
                "sampling/masked_mean": Mean.of(~kept),
                **{name: Mean.of(values) for name, values in clipped.items()},
            }
            if not args.score_centering:
                return Loss((clipped_losses * kept).sum() / tokens, metrics)
            sampler_top = batch.per_token("sampler_top_log_probs")
            targets = torch.from_numpy(np.concatenate([sample.targets for sample in batch.samples]))
            targets = targets.to(batch.device, non_blocking=True)
            top = chosen_log_probs(self.policy(), outputs, targets, batch.per_token("sampler_top_tokens"))
            metrics["sampling/sampler_mass"] = Mean.of(sampler_top.exp().sum(-1))
            losses = -advantage * (ratio * kept - expected_score(top, sampler_top, bounds))
            return Loss(losses.sum() / tokens, metrics)

        return Update(rows, loss, scored.metrics, denominator=tokens)


def _rows(prompts: list[Prompt]) -> list[int]:
    return [prompt.record.number for prompt in prompts]
