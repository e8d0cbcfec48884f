"""GRPO's advantages and steps."""

from dataclasses import dataclass

import numpy as np
import torch

from abreast.data.prompts import Prompt
from abreast.log import logger
from abreast.loop.step import Step
from abreast.metrics import Mean, Metrics
from abreast.objectives import advantages, policy
from abreast.objectives.entropy import Bonus
from abreast.rollout.sources import Custom
from abreast.rollout.tools.calls import needs_main_thread
from abreast.trainers.grpo.config import GRPOConfig
from abreast.trainers.grpo.loss import StepLoss
from abreast.trainers.grpo.uncertain import most_uncertain
from abreast.trainers.online.method import GroupMethod
from abreast.trainers.online.rollouts import Rollouts
from abreast.trainers.online.samples import OnlineSample, rows_of
from abreast.trainers.surveys import survey


@dataclass(frozen=True)
class GRPO(GroupMethod):
    args: GRPOConfig

    def after(self, statistics: Metrics) -> Metrics | None:
        if entropy := statistics.get("bonus_entropy"):
            if controller := self.args.entropy_controller():
                self.carried["bonus"] = vars(self._bonus().after(entropy.value, controller))
            statistics = {**statistics, "entropy_coef": Mean(self._bonus().coefficient)}
        return super().after(statistics)

    def _needs_all_rows(self) -> bool:
        return bool(self.args.beta or self.args.entropy_coef or self.args.use_adaptive_entropy)

    def _collect(self, batch: list[Prompt], *, evaluation: bool) -> tuple[Rollouts, torch.Tensor, Metrics]:
        rollouts, totals, statistics = super()._collect(batch, evaluation=evaluation)
        messages = [message for one in rollouts.completions if one.dialogue for message in one.dialogue.messages]
        if self.args.max_concurrent_tools > 1 and (tool := needs_main_thread(messages)):
            logger.warning(f"The tool {tool} failed because it ran on a thread of its own. Set max_concurrent_tools=1.")
        return rollouts, totals, statistics

    def _bonus(self) -> Bonus:
        return Bonus(**self.carried.get("bonus", {"coefficient": self.args.entropy_coef}))

    def _advantages(
        self, rollouts: Rollouts, totals: torch.Tensor, samples: list[OnlineSample]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if self.args.multi_objective_aggregation == "sum_then_normalize":
            return advantages.sum_then_normalize(rollouts.rewards, self._reward_weights(), self.args.scale_rewards)
        return advantages.normalize_then_sum(rollouts.rewards, self._reward_weights())

    def _step(self, samples: list[OnlineSample], generated: list[OnlineSample], entropies: list[np.ndarray]) -> Step:
        args, rows, lengths = self.args, rows_of(samples), [len(sample.sequence.targets) for sample in samples]
        if args.top_entropy_quantile < 1:
            entropies = entropies or survey(self.engine, rows, "entropy")
            chosen = most_uncertain([sample.sequence for sample in samples], entropies, args.top_entropy_quantile)
        else:
            chosen = [np.ones(length, bool) for length in lengths]
        weights, denominator = policy.weights(
            policy.VARIANTS[args.loss_type].per,
            torch.tensor(lengths),
            sum(len(sample.sequence.targets) for sample in generated) / len(generated),
            self.collector.sampling.max_new_tokens,
        )
        bonus = (
            self._bonus().applied(args.entropy_controller()) if args.entropy_coef or args.use_adaptive_entropy else None
        )
        count = sum(int(mask.sum()) for mask in chosen)
        external = args.on_server or isinstance(self.collector.source, Custom)
        loss = StepLoss(args, samples, chosen, count, weights, denominator, bonus, external)
        return Step(rows, loss, denominator, tokens=0)
