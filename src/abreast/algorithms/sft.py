"""Supervised fine-tuning."""

from dataclasses import dataclass

from abreast.algorithms.hooks import LossFn, call_loss_fn
from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Update
from abreast.data.sample import Row, count_targets
from abreast.metrics import Mean, Metrics
from abreast.model.network import Outputs
from abreast.objectives import Tokens


@dataclass
class SFT(Algorithm[Row]):
    """Minimises the mean of `loss_fn` over the batch's trained tokens."""

    loss_fn: LossFn[Tokens]

    def step(self, rows: list[Row], context: Context) -> Result:
        num_targets = count_targets(rows)

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            tokens = Tokens(
                log_probs=outputs.log_probs,
                entropy=outputs.entropy,
                sequence_index=batch.sequence_index,
                lengths=batch.lengths,
            )
            metrics: Metrics = {"entropy": Mean.of(outputs.entropy), "mean_token_accuracy": Mean.of(outputs.correct)}
            losses, extras = call_loss_fn(self.loss_fn, tokens, tokens.log_probs, "token", metrics)
            return Loss(losses.sum() / max(num_targets, 1), metrics | extras)

        return context.update(Update(rows, loss, denominator=num_targets))
