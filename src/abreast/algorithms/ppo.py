"""Proximal policy optimisation. A step collects one batch of experience, and makes several updates on it."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.groups import importance_weights
from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Update, as_rows, concatenate
from abreast.configs.ppo import PPOConfig
from abreast.data.keys import key, permutation
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample, count_targets, count_tokens
from abreast.metrics import Mean, Metrics, Moments, Values, combine
from abreast.model.network import Outputs
from abreast.objectives import ppo


class ScoredSample(NamedTuple):
    """A query with its response, and the response's reward."""

    sample: Sample
    score: float

    def digest(self) -> bytes:
        parts = (self.sample.tokens, self.sample.loss_positions, np.float64(self.score))
        return hashlib.blake2b(b"/".join(part.tobytes() for part in parts), digest_size=16).digest()


@dataclass
class Experience:
    """A step under way."""

    # Sorted by content, so that the run does not depend on which rank had which. Each has "old_log_probs",
    # "ref_log_probs", "kl", "values", "advantages" and "returns".
    samples: list[Sample]
    original_order: list[int]  # indices that undo the sorting
    ratios: list[np.ndarray]  # each sample's, in its latest update
    num_tokens: int
    score_moments: Moments  # of all scores so far, these included
    metrics: Metrics
    epoch_metrics: Metrics = field(default_factory=dict)
    updates: int = 0


@dataclass
class PPOState:
    kl_coef: float
    score_moments: Moments = field(default_factory=lambda: Moments(0, 0.0, 0.0))
    experience: Experience | None = None  # set between a step's updates, so that a run stopped there can go on


class PPO(Algorithm[Prompt | ScoredSample]):
    """A batch is prompts to sample from, or responses that a script has sampled and scored itself."""

    state: PPOState
    last_experience: Experience

    def __init__(self, args: PPOConfig) -> None:
        self.args, self.state = args, PPOState(args.init_kl_coef)

    def step(self, batch: Sequence[Prompt | ScoredSample], context: Context) -> Result:
        args, state = self.args, self.state
        if not context.training:
            experience = self._collect_experience(batch, context)
            update = self._update(experience, list(range(len(experience.samples))), keep_ratios=False)
            return context.update(replace(update, metrics=experience.metrics))

        experience = state.experience = state.experience or self._collect_experience(batch, context)
        num_samples = len(experience.samples)
        per_epoch = max(1, min(args.updates_per_epoch, num_samples))
        for epoch in range(experience.updates // per_epoch, args.ppo_epochs if num_samples else 1):
            seed = key(args.seed, "mini-batch", context.step, epoch)
            for index in range(experience.updates % per_epoch, per_epoch):
                span = range(num_samples * index // per_epoch, num_samples * (index + 1) // per_epoch)
                self._train(experience, sorted(permutation(span, num_samples, seed)), context)
            policy_kl, experience.epoch_metrics = experience.epoch_metrics.get("ppo/policy/policykl"), {}
            if args.early_stopping and policy_kl and policy_kl.value > 1.5 * args.target_kl:
                break

        if args.adap_kl_ctrl and num_samples:
            kl = experience.metrics["objective/kl"].value
            state.kl_coef = ppo.adapt_kl_coef(state.kl_coef, kl, args.target, num_samples / args.horizon)
        state.score_moments, state.experience, self.last_experience = experience.score_moments, None, experience
        metrics = experience.metrics | _explained_variance(experience.metrics)
        return Result(metrics, num_samples, experience.num_tokens, experience.num_tokens)

    def _collect_experience(self, batch: Sequence[Prompt | ScoredSample], context: Context) -> Experience:
        args, metrics = self.args, Metrics()
        scored = [item for item in batch if isinstance(item, ScoredSample)]
        num_tokens = count_tokens((item.sample,) for item in scored)
        if not scored:
            rollouts = context.rollout([item for item in batch if isinstance(item, Prompt)])
            both = zip(rollouts.samples, rollouts.total_rewards.flatten().tolist(), strict=True)
            scored = [
                ScoredSample(sample, score) for sample, score in both if len(sample.targets) and not np.isnan(score)
            ]
            metrics, num_tokens = rollouts.metrics, rollouts.num_tokens

        order = sorted(range(len(scored)), key=lambda index: scored[index].digest())
        samples = [scored[index].sample for index in order]
        scores = torch.tensor([scored[index].score for index in order], dtype=torch.float64)
        moments = self.state.score_moments + Moments.of(scores).on_host()
        if args.use_score_scaling:
            # Scores that have all been equal have no scale yet.
            scores = (scores - moments.mean * args.use_score_norm) / (moments.value or 1)
        if args.score_clip is not None:
            scores = scores.clamp(-args.score_clip, args.score_clip)
        if samples:
            samples = self._with_advantages(self._with_model_outputs(samples, context), scores.numpy())
            metrics = metrics | _experience_metrics(samples, scores, self.state.kl_coef)
        ratios = [np.ones(len(sample.targets), np.float32) for sample in samples]
        return Experience(samples, np.argsort(order).tolist(), ratios, num_tokens, moments, metrics)

    def _with_model_outputs(self, samples: list[Sample], context: Context) -> list[Sample]:
        """Attach the policy's log-probs and values, the reference's log-probs, and the KL penalty."""
        rows, penalty = as_rows(samples), self.args.kl_penalty
        if penalty == "full":

            def read(batch: MicroBatch, outputs: Outputs) -> Tensor:
                return torch.stack([outputs.log_probs, outputs.values, *context.reference_kl(batch, outputs)])

            arrays = context.forward(rows, read)
        else:
            policy = context.forward(rows, lambda _, outputs: torch.stack([outputs.log_probs, outputs.values]))
            arrays = [
                np.stack([log_probs, values, reference, ppo.KL_PENALTIES[penalty](log_probs - reference)])
                for (log_probs, values), reference in zip(policy, context.log_probs(rows, "reference"), strict=True)
            ]
        return [
            sample.with_values(old_log_probs=log_probs, values=values, ref_log_probs=reference, kl=kl)
            for sample, (log_probs, values, reference, kl) in zip(samples, arrays, strict=True)
        ]

    def _with_advantages(self, samples: list[Sample], scores: np.ndarray) -> list[Sample]:
        """Attach advantages and returns. Every token is rewarded with its KL penalty, and the last with the score."""
        args = self.args
        # [sample, time], from each response's first trained token. Masked tokens have neither reward nor value.
        times = [sample.loss_positions - sample.loss_positions[0] for sample in samples]
        ends = [sample_times[-1] for sample_times in times]
        mask = np.zeros((len(samples), max(ends) + 1), bool)
        for index, sample_times in enumerate(times):
            mask[index, sample_times] = True
        rewards, values = np.zeros(mask.shape), np.zeros(mask.shape)
        rewards[mask], values[mask] = -self.state.kl_coef * concatenate(samples, "kl"), concatenate(samples, "values")
        rewards[np.arange(len(samples)), ends] += scores
        if args.whiten_rewards:
            rewards = ppo.whiten(rewards, mask, keep_mean=True)

        estimates = ppo.gae(rewards, values, args.gamma, args.lam)
        advantages, returns = ppo.whiten(estimates, mask).astype(np.float32), (estimates + values).astype(np.float32)
        return [
            sample.with_values(advantages=advantages[index, mask[index]], returns=returns[index, mask[index]])
            for index, sample in enumerate(samples)
        ]

    def _train(self, experience: Experience, indices: list[int], context: Context) -> None:
        """One update, on a mini-batch."""
        started = time.perf_counter()
        metrics = context.update(self._update(experience, indices, keep_ratios=True)).metrics
        for index in indices:
            experience.ratios[index] = metrics.pop(f"ratio/{index}").value.numpy()
        metrics["ppo/time/ppo/optimizer_step"] = Mean(time.perf_counter() - started)
        experience.metrics = combine([experience.metrics, metrics])
        experience.epoch_metrics = combine([experience.epoch_metrics, metrics])
        experience.updates += 1

    def _update(self, experience: Experience, indices: list[int], *, keep_ratios: bool) -> Update:
        args, rows = self.args, as_rows([experience.samples[index] for index in indices])
        num_targets = count_targets(rows)

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            old_log_probs, advantages, returns = map(batch.per_token, ("old_log_probs", "advantages", "returns"))
            log_ratio = outputs.log_probs - old_log_probs
            ratio = log_ratio.exp()
            importance = importance_weights(batch, old_log_probs, args)
            weighted = advantages * importance.per_token if importance else advantages
            policy = ppo.policy_loss(ratio, weighted, args.cliprange)
            value = ppo.value_loss(outputs.values, batch.per_token("values"), returns, args.cliprange_value)
            total = (policy.loss.sum() + args.vf_coef * value.loss.sum()) / num_targets

            terms = {
                "ppo/loss/total": total,
                "ppo/loss/policy": policy.loss.sum() / num_targets,
                "ppo/loss/value": value.loss.sum() / num_targets,
            }
            metrics: Metrics = {
                "ppo/policy/entropy": Mean.of(outputs.entropy),
                "ppo/policy/approxkl": Mean.of(log_ratio.square() / 2),
                "ppo/policy/policykl": Mean.of(-log_ratio),
                "ppo/policy/clipfrac": Mean.of(policy.clipped),
                "ppo/policy/advantages_mean": Mean.of(advantages),
                "ppo/policy/ratio_mean": Mean.of(ratio),
                "ppo/val/vpred": Mean.of(outputs.values),
                "ppo/val/error": Mean.of((outputs.values - returns).square()),
                "ppo/val/clipfrac": Mean.of(value.clipped),
                **(importance.metrics if importance else {}),
            }
            if keep_ratios:
                per_sample = ratio.detach().split([len(sample.targets) for sample in batch.samples])
                for row, values in zip(batch.indices, per_sample, strict=True):
                    metrics[f"ratio/{indices[row]}"] = Values(values)
            return Loss(total, metrics, terms)

        def veto(metrics: Metrics) -> str | None:
            ratio = metrics["ppo/policy/ratio_mean"].value
            return f"a mean ratio of {ratio:.3g}, above ratio_threshold" if ratio > args.ratio_threshold else None

        return Update(rows, loss, denominator=num_targets, veto=veto)


def _experience_metrics(samples: list[Sample], scores: Tensor, kl_coef: float) -> Metrics:
    kl, log_probs, returns, values = (
        torch.from_numpy(concatenate(samples, name)).double() for name in ("kl", "old_log_probs", "returns", "values")
    )
    metrics: Metrics = {
        "objective/kl": Mean(kl.sum(), len(samples)),
        "objective/kl_coef": Mean(kl_coef),
        "objective/entropy": Mean(-log_probs.sum(), len(samples)),
        "ppo/mean_non_score_reward": Mean.of(-kl_coef * kl),
        "ppo/mean_scores": Mean.of(scores),
        "ppo/std_scores": Moments.of(scores),
    }
    for name, per_token in (("returns", returns), ("val", values)):
        moments = Moments.of(per_token)
        metrics[f"ppo/{name}/mean"] = Mean.of(per_token)
        metrics[f"ppo/{name}/var"] = Mean(moments.squares, max(moments.count - 1, 1))
    return combine([metrics])


def _explained_variance(metrics: Metrics) -> Metrics:
    """The fraction of the returns' variance that the values explain, where they vary."""
    error, variance = metrics.get("ppo/val/error"), metrics.get("ppo/returns/var")
    if not (error and variance and variance.value):
        return {}
    return {"ppo/val/var_explained": Mean(1 - error.value / variance.value)}
