"""REINFORCE with a leave-one-out baseline. A whole completion is one action."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.groups import GroupAlgorithm, GroupState, importance_weights, policy_tokens, zero_advantage_rows
from abreast.algorithms.interface import Context, Loss, MicroBatch, Rollouts, Update, as_rows
from abreast.configs.grpo import RLOOConfig
from abreast.data.sample import Sample, count_targets
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.model.network import Outputs
from abreast.objectives.advantages import leave_one_out_advantages, reward_std
from abreast.objectives.policy import clipped_surrogate


@dataclass
class RLOO(GroupAlgorithm):
    args: RLOOConfig
    state: GroupState = field(default_factory=GroupState)

    @property
    def advantages_need_log_probs(self) -> bool:
        return bool(self.args.beta)

    def advantages(self, rollouts: Rollouts, samples: list[Sample], context: Context) -> tuple[Tensor, Tensor]:
        args, rewards = self.args, rollouts.total_rewards
        if args.reward_clip_range:
            rewards = rewards.clamp(*args.reward_clip_range)
        if args.beta:
            rewards = rewards - args.beta * torch.tensor([_kl(sample) for sample in samples]).view_as(rewards)
        return leave_one_out_advantages(rewards, normalize=args.normalize_advantages), reward_std(rewards)

    def update(self, samples: list[Sample], advantages: Tensor, context: Context) -> Update:
        args, rows = self.args, as_rows(samples)

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            tokens = policy_tokens(batch, outputs)
            ratio = tokens.sequence_sum(tokens.log_ratio).exp()
            losses, clipped = clipped_surrogate(ratio, batch.per_row(advantages), args.epsilon, args.epsilon_high)
            metrics: Metrics = {
                "entropy": Mean.of(outputs.entropy),
                **{name: Mean.of(values) for name, values in clipped.items()},
                "clip_ratio/low_min": Min.of(clipped["clip_ratio/low_mean"].float()),
                "clip_ratio/high_max": Max.of(clipped["clip_ratio/high_mean"].float()),
            }
            if importance := importance_weights(batch, tokens.old_log_probs, args):
                losses = losses * importance.per_sequence
                metrics |= importance.metrics
            return Loss(losses.sum() / len(samples), metrics)

        metrics = {"kl": Mean(sum(map(_kl, samples)), count_targets(rows))} if args.beta else {}
        return Update(rows, loss, metrics, zero_gradient=zero_advantage_rows(advantages))


def _kl(sample: Sample) -> float:
    return float((sample.per_token["old_log_probs"] - sample.per_token["ref_log_probs"]).sum(dtype=np.float64))
