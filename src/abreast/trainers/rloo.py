"""REINFORCE with a leave-one-out baseline. A whole completion is one action."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast.configs import options
from abreast.configs.options import option
from abreast.errors import InputError
from abreast.loop.step import Loss, Step
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.model.policy import Outputs
from abreast.objectives import advantages, policy
from abreast.trainers.online.config import OnlineConfig
from abreast.trainers.online.method import GroupMethod
from abreast.trainers.online.rollouts import Rollouts
from abreast.trainers.online.samples import OnlineSample, mismatch_of, rows_of, tokens_of
from abreast.trainers.online.trainer import OnlineTrainer


@dataclass(repr=False)
class RLOOConfig(OnlineConfig):
    """`TrainingArguments`, with the fields of TRL's `RLOOConfig`."""

    num_generations: int = option(2, "Completions for each prompt.")
    beta: float = option(0.05, "Weight of the KL to the reference, which is taken off the reward.")
    epsilon: float = option(0.2, "How far below 1 a completion's ratio may go.")
    epsilon_high: float | None = option(None, "How far above. By default epsilon.")
    normalize_advantages: bool = option(False, "Standardise advantages over the generation batch.")
    reward_clip_range: list[float] | None = option(None, "The least and the greatest total reward.")

    def validate(self) -> None:
        super().validate()
        for name in ("beta", "epsilon", "epsilon_high"):
            options.within(self, name, 0)
        if (bounds := self.reward_clip_range) and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise InputError(f"reward_clip_range={bounds!r} is refused. Use (least, greatest).")


@dataclass(frozen=True)
class RLOO(GroupMethod):
    args: RLOOConfig

    def _needs_old(self) -> bool:
        return bool(self.args.beta)

    def _advantages(
        self, rollouts: Rollouts, totals: torch.Tensor, samples: list[OnlineSample]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.args.reward_clip_range:
            totals = totals.clamp(*self.args.reward_clip_range)
        if self.args.beta:
            totals = totals - self.args.beta * torch.tensor([_kl(sample) for sample in samples]).view_as(totals)
        return advantages.leave_one_out(totals, normalize=self.args.normalize_advantages)

    def _step(self, samples: list[OnlineSample], generated: list[OnlineSample], entropies: list[np.ndarray]) -> Step:
        args = self.args
        trust = policy.Trust(args.epsilon, args.epsilon if args.epsilon_high is None else args.epsilon_high)

        def loss(numbers: tuple[int, ...], scores: Outputs) -> Loss:
            chosen = [samples[number] for number in numbers]
            tokens = tokens_of(chosen, scores)
            actions = tokens.as_actions()
            losses, notes = policy.clipped(actions, actions.log_ratio.exp(), trust)
            statistics: Metrics = {name: Mean.of(note) for name, note in {"entropy": scores.entropy, **notes}.items()}
            statistics["clip_ratio/low_min"] = Min.of(notes["clip_ratio/low_mean"].float())
            statistics["clip_ratio/high_max"] = Max.of(notes["clip_ratio/high_mean"].float())
            if mismatch := mismatch_of(chosen, scores, tokens, args):
                losses, statistics = losses * mismatch.sequences, statistics | mismatch.statistics
            return Loss({"loss": losses.sum() / len(samples)}, statistics)

        kl = (
            Mean(sum(map(_kl, samples)), sum(len(sample.sequence.targets) for sample in samples)) if args.beta else None
        )
        return Step(rows_of(samples), loss, len(samples), tokens=0, statistics={"kl": kl} if kl else {})


def _kl(sample: Any) -> float:
    return float((sample.old - sample.reference).sum(dtype=np.float64))


class RLOOTrainer(OnlineTrainer):
    """Samples a group of completions for each prompt, and compares each with the others.

    The arguments are those of TRL's `RLOOTrainer`. A data set may also be a list of dicts.
    """

    _config, _kind = RLOOConfig, RLOO

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: RLOOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        super().__init__(model, args, processing_class, callbacks, optimizers, quantization_config)
        self._take_rewards(reward_funcs, reward_processing_classes)
        self._prepare(train_dataset, eval_dataset, peft_config)
