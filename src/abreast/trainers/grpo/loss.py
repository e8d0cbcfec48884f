"""GRPO's loss for one step, from the pure objectives."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from abreast.loop.step import Loss
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.model.policy import Outputs
from abreast.objectives import policy
from abreast.trainers.grpo.config import GRPOConfig
from abreast.trainers.online.samples import OnlineSample, mismatch_of, tokens_of
from abreast.trainers.surveys import flat


@dataclass(frozen=True)
class StepLoss:
    """What is known of the whole step before any backward pass. `chosen` marks the targets of the policy loss.

    The samples are `external` if a server or a `rollout_func` made them. Only then do their log-probs enter the loss.
    """

    args: GRPOConfig
    samples: list[OnlineSample]
    chosen: list[np.ndarray]
    chosen_count: int
    weights: torch.Tensor
    denominator: float
    entropy_weight: float | None
    external: bool

    def __call__(self, numbers: tuple[int, ...], scores: Outputs) -> Loss:
        args, samples = self.args, [self.samples[number] for number in numbers]
        tokens = tokens_of(samples, scores)
        losses, statistics = self._surrogate(samples, scores, tokens)

        chosen = flat([self.chosen[number] for number in numbers], scores)
        losses = losses * chosen
        if args.off_policy_mask_threshold is not None:
            known = self.external and all(sample.sampled is not None for sample in samples)
            sampled = flat([sample.sampled for sample in samples], scores) if known else tokens.old_log_probs
            losses = losses * policy.near_policy(tokens, sampled, args.off_policy_mask_threshold)
        if args.beta:
            kl = policy.kl(
                tokens, flat([sample.reference for sample in samples], scores), corrected=args.use_bias_correction_kl
            )
            losses, statistics["kl"] = losses + args.beta * kl, Mean.of(kl)

        loss = (losses * flat([self.weights[list(numbers)].numpy()], scores)[tokens.owner]).sum() / self.denominator
        if self.entropy_weight is None:
            return Loss({"loss": loss}, statistics)
        entropy = (scores.entropy * chosen).sum() / self.chosen_count
        return Loss(
            {"loss": loss - self.entropy_weight * entropy, "policy_loss": loss, "bonus_entropy": entropy}, statistics
        )

    def _surrogate(
        self, samples: list[OnlineSample], scores: Outputs, tokens: policy.Tokens
    ) -> tuple[torch.Tensor, Metrics]:
        args, mismatch = self.args, mismatch_of(samples, scores, tokens, self.args)
        tokens = replace(tokens, weights=mismatch.tokens) if mismatch else tokens
        ratio = policy.importance_ratio(tokens, args.importance_sampling_level)
        losses, notes = policy.VARIANTS[args.loss_type].surrogate(tokens, ratio, args.trust())
        statistics: Metrics = {"entropy": Mean.of(scores.entropy), **self._describe(tokens, notes)}
        if not mismatch:
            return losses, statistics
        # vespo has taken the weights into its own, so only their mask is left to apply.
        weights = mismatch.tokens > 0 if args.loss_type == "vespo" else mismatch.tokens
        return losses * weights, statistics | mismatch.statistics

    def _describe(self, tokens: policy.Tokens, notes: dict[str, torch.Tensor]) -> Metrics:
        """Where a sequence has one ratio, each sequence counts once."""
        by_sequence = {name: tokens.sequence_mean(note.float()) for name, note in notes.items()}
        one_ratio = self.args.importance_sampling_level == "sequence" or self.args.loss_type == "vespo"
        statistics: Metrics = {name: Mean.of(note) for name, note in (by_sequence if one_ratio else notes).items()}
        if "clip_ratio/low_mean" in notes:
            statistics["clip_ratio/low_min"] = Min.of(by_sequence["clip_ratio/low_mean"])
            statistics["clip_ratio/high_max"] = Max.of(by_sequence["clip_ratio/high_mean"])
        return statistics
