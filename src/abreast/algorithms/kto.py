"""Kahneman-Tversky optimisation: learning from answers that are each labelled good or bad."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Update, with_values
from abreast.configs.offline import KTOConfig
from abreast.data.preferences import LabeledExample
from abreast.metrics import Mean, Metrics
from abreast.model.network import Outputs
from abreast.objectives.preference import kto_loss


@dataclass
class KTO(Algorithm[LabeledExample]):
    """An example's first sample is its prompt and answer. The second is its prompt with another example's answer."""

    args: KTOConfig

    def step(self, examples: list[LabeledExample], context: Context) -> Result:
        args = self.args
        rows = [example.samples[:1] for example in examples]
        rows = with_values(rows, "ref_log_probs", context.log_probs(rows, "reference"))
        kl = _reference_point(examples, context) if args.loss_type == "kto" and examples else 0.0
        labels = torch.tensor([example.desirable for example in examples])
        num_good = int(labels.sum())
        num_bad = len(examples) - num_good

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            desirable = batch.per_row(labels)
            log_ratios = batch.sequence_sum(outputs.log_probs - batch.per_token("ref_log_probs"))
            weights = torch.where(desirable, args.desirable_weight, args.undesirable_weight)
            losses = weights * kto_loss(log_ratios, desirable, kl, args.beta)
            terms = {}
            if num_good and num_bad:
                terms["rewards/margins"] = args.beta * (log_ratios / torch.where(desirable, num_good, -num_bad)).sum()
            metrics = _metrics(batch, outputs, args.beta * log_ratios.detach(), desirable)
            return Loss(losses.sum() / len(examples), metrics, terms)

        return context.update(Update(rows, loss, {"kl": Mean(kl, bool(examples))}))


def _reference_point(examples: list[LabeledExample], context: Context) -> float:
    """An estimate of the KL: the mean log-ratio of answers to prompts that are not their own."""
    rows = [example.samples[1:] for example in examples]
    both = zip(context.log_probs(rows), context.log_probs(rows, "reference"), strict=True)
    return max(0.0, float(np.mean([(policy - reference).sum(dtype=np.float64) for policy, reference in both])))


def _metrics(batch: MicroBatch, outputs: Outputs, rewards: Tensor, desirable: Tensor) -> Metrics:
    log_probs, logits = batch.sequence_sum(outputs.log_probs.detach()), batch.sequence_sum(outputs.mean_logit)
    metrics: Metrics = {"entropy": Mean.of(outputs.entropy)}
    for side, mask in (("chosen", desirable), ("rejected", ~desirable)):
        metrics[f"rewards/{side}"] = Mean((rewards * mask).sum(), mask.sum())
        metrics[f"logps/{side}"] = Mean((log_probs * mask).sum(), mask.sum())
        metrics[f"logits/{side}"] = Mean((logits * mask).sum(), (batch.lengths * mask).sum())
    return metrics
