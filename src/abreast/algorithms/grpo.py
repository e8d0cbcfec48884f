"""Group relative policy optimisation, and its variants. `groups.py` has the step that calls these."""

import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.groups import GroupAlgorithm, GroupState, importance_weights, policy_tokens, zero_advantage_rows
from abreast.algorithms.hooks import AdvantageFn, LossFn, call_advantage_fn, call_loss_fn
from abreast.algorithms.interface import Context, Loss, MicroBatch, Result, Rollouts, Update, as_rows, with_values
from abreast.configs.grpo import GRPOConfig
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample, common_length, count_targets
from abreast.metrics import Max, Mean, Metrics, Min, exact_quantile
from abreast.model.network import Outputs
from abreast.objectives import PolicyTokens, group_advantages, policy
from abreast.objectives.advantages import batch_advantages, reward_std, standardize_in_groups, weighted_sum


@dataclass
class GRPOState(GroupState):
    entropy_coef: float | None = None  # once `use_adaptive_entropy` has moved it from the config's
    last_entropy: float = math.inf


@dataclass
class GRPO(GroupAlgorithm):
    args: GRPOConfig
    max_completion_length: int
    external_sampler: bool  # a server or a `rollout_func`, whose log-probs may be far from the policy's
    loss_fn: LossFn[PolicyTokens] | None = None
    advantage_fn: AdvantageFn | None = None
    state: GRPOState = field(default_factory=GRPOState)

    def advantages(self, rollouts: Rollouts, samples: list[Sample], context: Context) -> tuple[Tensor, Tensor]:
        args, rewards = self.args, rollouts.total_rewards
        if advantage_fn := self.advantage_fn:
            advantages = context.run_once("advantage_fn", lambda: call_advantage_fn(advantage_fn, rewards))
            return advantages, reward_std(rewards)
        if args.multi_objective_aggregation == "normalize_then_sum":
            rewards = weighted_sum(standardize_in_groups(rollouts.rewards), rollouts.reward_weights)
            return batch_advantages(rewards), reward_std(rewards, "batch")
        return group_advantages(rewards, scale=args.scale_rewards), reward_std(rewards, args.scale_rewards)

    def update(self, samples: list[Sample], advantages: Tensor, context: Context) -> Update:
        args = self.args
        # Everything that depends on the whole step is counted first.
        masks = _policy_masks(samples, args.top_entropy_quantile, context)
        rows = with_values(as_rows(samples), "policy_mask", masks)
        num_unmasked = sum(int(mask.sum()) for mask in masks)
        lengths = torch.tensor([len(sample.targets) for sample in samples])
        generated_length = count_targets(as_rows(self.state.samples)) / len(self.state.samples)
        weights, denominator = policy.normalization(
            args.loss_type, lengths, generated_length, self.max_completion_length
        )
        entropy_coef = self._entropy_coef_in_effect()

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            tokens, mask = policy_tokens(batch, outputs), batch.per_token("policy_mask")
            losses, metrics = self._policy_term(batch, tokens)
            losses = losses * mask
            metrics = {"entropy": Mean.of(tokens.entropy), **metrics}
            if args.beta:
                kl = policy.kl_estimate(tokens, unbiased=args.use_bias_correction_kl)
                losses, metrics["kl"] = losses + args.beta * kl, Mean.of(kl)
            value = (losses * batch.per_row(weights)[batch.sequence_index]).sum() / denominator
            if not args.has_entropy_bonus:
                return Loss(value, metrics)
            entropy = (tokens.entropy * mask).sum() / num_unmasked
            return Loss(value - entropy_coef * entropy, metrics, {"policy_loss": value, "bonus_entropy": entropy})

        # A row of zero advantage has no gradient only where every term is a multiple of the advantage.
        needs_all_rows = self.loss_fn or args.beta or args.has_entropy_bonus
        zero_gradient = [] if needs_all_rows else zero_advantage_rows(advantages)
        return Update(rows, loss, denominator=denominator, zero_gradient=zero_gradient)

    def step(self, prompts: list[Prompt], context: Context) -> Result:
        result = super().step(prompts, context)
        if not context.training or "bonus_entropy" not in result.metrics:
            return result
        if self.args.use_adaptive_entropy:
            self._adapt_entropy_coef(result.metrics["bonus_entropy"].value)
        return replace(result, metrics={**result.metrics, "entropy_coef": Mean(self.entropy_coef)})

    def _policy_term(self, batch: MicroBatch, tokens: PolicyTokens) -> tuple[Tensor, Metrics]:
        """[token]: the policy loss, with importance weights and the off-policy mask applied."""
        args = self.args
        importance = importance_weights(batch, tokens.old_log_probs, args)
        weights = importance.per_token if importance else None
        if self.loss_fn:
            logged = ("entropy", "kl") if args.beta else ("entropy",)
            losses, metrics = call_loss_fn(self.loss_fn, tokens, tokens.log_probs, "token", logged)
        else:
            losses, extras = self._builtin_loss(tokens, weights)
            metrics = self._clip_metrics(tokens, extras)
            if weights is not None and args.loss_type == "vespo":
                weights = weights > 0  # vespo has taken them into its own, so only their mask is left to apply
        if weights is not None:
            losses = losses * weights
        if args.off_policy_mask_threshold is not None:
            known = self.external_sampler and batch.has("sampler_log_probs")
            sampler_log_probs = batch.per_token("sampler_log_probs") if known else tokens.old_log_probs
            losses = losses * policy.off_policy_mask(tokens, sampler_log_probs, args.off_policy_mask_threshold)
        return losses, metrics | (importance.metrics if importance else {})

    def _builtin_loss(self, tokens: PolicyTokens, weights: Tensor | None) -> policy.LossAndMetrics:
        args, level = self.args, self.args.importance_sampling_level
        match args.loss_type:
            case "cispo":
                cap = args.epsilon if args.epsilon_high is None else args.epsilon_high
                return policy.cispo_loss(tokens, epsilon_high=cap, level=level)
            case "sapo":
                temperature = args.sapo_temperature_pos, args.sapo_temperature_neg
                return policy.sapo_loss(tokens, temperature=temperature, level=level)
            case "vespo":
                k, decay = (args.vespo_k_pos, args.vespo_k_neg), (args.vespo_lambda_pos, args.vespo_lambda_neg)
                return policy.vespo_loss(tokens, k=k, decay=decay, importance_weights=weights)
        return policy.clipped_loss(
            tokens, epsilon=args.epsilon, epsilon_high=args.epsilon_high, delta=args.delta, level=level
        )

    def _clip_metrics(self, tokens: PolicyTokens, per_token: dict[str, Tensor]) -> Metrics:
        """Where a sequence has one ratio, each sequence counts once."""
        per_sequence = {name: tokens.sequence_mean(values.float()) for name, values in per_token.items()}
        one_ratio = self.args.importance_sampling_level == "sequence" or self.args.loss_type == "vespo"
        counted = per_sequence if one_ratio else per_token
        metrics: Metrics = {name: Mean.of(values) for name, values in counted.items()}
        if "clip_ratio/low_mean" in per_sequence:
            metrics["clip_ratio/low_min"] = Min.of(per_sequence["clip_ratio/low_mean"])
            metrics["clip_ratio/high_max"] = Max.of(per_sequence["clip_ratio/high_mean"])
        return metrics

    @property
    def entropy_coef(self) -> float:
        return self.args.entropy_coef if self.state.entropy_coef is None else self.state.entropy_coef

    def _entropy_coef_in_effect(self) -> float:
        """The adaptive bonus is off while entropy is above its target."""
        paused = self.args.use_adaptive_entropy and self.state.last_entropy > self.args.entropy_target
        return 0.0 if paused else self.entropy_coef

    def _adapt_entropy_coef(self, entropy: float) -> None:
        args = self.args
        if entropy <= args.entropy_target:
            self.state.entropy_coef = min(self.entropy_coef + args.entropy_coef_delta, args.entropy_coef_max)
        else:
            self.state.entropy_coef = max(self.entropy_coef - args.entropy_coef_delta, args.entropy_coef_min)
        self.state.last_entropy = entropy


def _policy_masks(samples: list[Sample], fraction: float, context: Context) -> list[np.ndarray]:
    """Which trained tokens the policy loss applies to, under `top_entropy_quantile`."""
    if fraction >= 1:
        return [np.ones(len(sample.targets), bool) for sample in samples]
    if all("entropy" in sample.per_token for sample in samples):
        entropies = [sample.per_token["entropy"] for sample in samples]
    else:
        entropies = context.forward(as_rows(samples), lambda _, outputs: outputs.entropy)
    return top_entropy_masks(samples, entropies, fraction)


def top_entropy_masks(samples: list[Sample], entropies: list[np.ndarray], fraction: float) -> list[np.ndarray]:
    """Marks the `fraction` of all trained tokens that have most entropy, by the exact quantile."""
    # Positions after the same tokens get the same entropy, so that rounding cannot put the threshold between them.
    # In sorted order, each sample shares its longest prefix with its neighbour.
    entropies = [entropy.copy() for entropy in entropies]
    trained = [index for index, entropy in enumerate(entropies) if len(entropy)]
    for earlier, later in itertools.pairwise(sorted(trained, key=lambda index: samples[index].tokens.tobytes())):
        first, second = samples[earlier], samples[later]
        positions, source, target = np.intersect1d(
            first.loss_positions, second.loss_positions, assume_unique=True, return_indices=True
        )
        shared = positions < common_length(first.tokens, second.tokens)
        entropies[later][target[shared]] = entropies[earlier][source[shared]]

    threshold = exact_quantile(torch.from_numpy(np.concatenate(entropies)), 1 - fraction)
    return [entropy >= (0 if threshold is None else threshold.item()) for entropy in entropies]
