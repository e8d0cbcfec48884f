"""Training a reward model on pairs."""

from dataclasses import dataclass

import torch

from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Update
from abreast.data.preferences import MarginPair
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.model.network import Outputs
from abreast.objectives.preference import bradley_terry_loss, margin


@dataclass
class RewardModeling(Algorithm[MarginPair]):
    center_coef: float

    def step(self, pairs: list[MarginPair], context: Context) -> Result:
        margins = torch.tensor([pair.margin for pair in pairs])

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            rewards = outputs.values.view(-1, 2)
            metrics: Metrics = {
                "accuracy": Mean.of(margin(rewards) > 0),
                "margin": Mean.of(margin(rewards)),
                "min_reward": Min.of(rewards),
                "mean_reward": Mean.of(rewards),
                "max_reward": Max.of(rewards),
            }
            losses = bradley_terry_loss(rewards, batch.per_row(margins), self.center_coef)
            return Loss(losses.sum() / len(pairs), metrics)

        return context.update(Update([pair.samples for pair in pairs], loss))
