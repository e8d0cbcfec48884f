"""Direct preference optimisation."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.hooks import LossFn, call_loss_fn
from abreast.algorithms.interface import Algorithm, Context, Loss, MicroBatch, Result, Update, with_values
from abreast.configs.offline import DPOConfig
from abreast.data.sample import Row
from abreast.metrics import Mean, Metrics
from abreast.model.network import Outputs
from abreast.objectives import Pairs, dpo_loss
from abreast.objectives.preference import aot_unpaired_loss, logistic_loss, margin, match_by_rank


@dataclass
class DPO(Algorithm[Row]):
    """A row is the chosen sample and the rejected one."""

    args: DPOConfig
    loss_fn: LossFn[Pairs] | None = None

    def step(self, rows: list[Row], context: Context) -> Result:
        args = self.args
        rows = with_values(rows, "ref_log_probs", context.log_probs(rows, "reference"))
        rows = with_values(rows, "weights", [weights for row in rows for weights in _token_weights(row, args.ld_alpha)])
        matches = _aot_matches(rows, context) if rows and {"aot", "aot_unpaired"} & set(args.loss_type) else {}
        chosen_tokens = sum(len(chosen.targets) for chosen, _ in rows)

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            pairs = _pairs(batch, outputs)
            metrics = _metrics(batch, outputs, pairs, args.beta)
            if self.loss_fn:
                losses, extras = call_loss_fn(self.loss_fn, pairs, pairs.chosen_log_probs, "pair", metrics)
                metrics |= extras
            else:
                losses = torch.zeros_like(pairs.chosen_log_probs)
                for kind, weight in zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True):
                    if kind == "sft":  # a mean over the chosen tokens, not over the pairs
                        term = -batch.sequence_sum(outputs.log_probs)[::2] * len(rows) / chosen_tokens
                    else:
                        term = self._pair_loss(kind, pairs, batch, matches)
                    losses = losses + weight * term
            if args.use_weighting:
                losses = losses * _wpo_weights(batch, outputs)
            return Loss(losses.sum() / len(rows), metrics)

        return context.update(Update(rows, loss))

    def _pair_loss(self, kind: str, pairs: Pairs, batch: MicroBatch, matches: dict[str, Tensor]) -> Tensor:
        args, log_ratios = self.args, pairs.log_ratios
        if kind == "aot":
            return logistic_loss(args.beta * (margin(log_ratios) - batch.per_row(matches[kind])), args.label_smoothing)
        if kind == "aot_unpaired":
            return aot_unpaired_loss(log_ratios, batch.per_row(matches[kind]), args.beta, args.label_smoothing)
        return dpo_loss(
            pairs,
            loss_type=kind,
            beta=args.beta,
            label_smoothing=args.label_smoothing,
            f_divergence_type=args.f_divergence_type,
            f_alpha_divergence_coef=args.f_alpha_divergence_coef,
            discopop_tau=args.discopop_tau,
        )


def _token_weights(row: Row, ld_alpha: float | None) -> list[np.ndarray]:
    """LD-DPO: the tokens by which one answer is longer than the other count `ld_alpha` towards its log-prob."""
    lengths = [len(sample.targets) for sample in row]
    tail = 1 if ld_alpha is None else ld_alpha
    return [np.where(np.arange(length) < min(lengths), 1, tail).astype(np.float32) for length in lengths]


def _pairs(batch: MicroBatch, outputs: Outputs) -> Pairs:
    weights, ref_log_probs = batch.per_token("weights"), batch.per_token("ref_log_probs")

    def weighted_sums(values: Tensor) -> Tensor:
        return batch.sequence_sum(values * weights).view(-1, 2)

    policy, reference = weighted_sums(outputs.log_probs), weighted_sums(ref_log_probs)
    return Pairs(
        chosen_log_probs=policy[:, 0],
        rejected_log_probs=policy[:, 1],
        ref_chosen_log_probs=reference[:, 0],
        ref_rejected_log_probs=reference[:, 1],
        chosen_lengths=batch.lengths[::2],
        rejected_lengths=batch.lengths[1::2],
        log_ratios=weighted_sums(outputs.log_probs - ref_log_probs),
    )


def _aot_matches(rows: list[Row], context: Context) -> dict[str, Tensor]:
    """What each pair is compared with. AOT matches quantiles of the whole batch, which takes a pass of its own."""
    samples = [sample for row in rows for sample in row]

    def weighted_sums(log_probs: list[np.ndarray]) -> Tensor:
        both = zip(log_probs, samples, strict=True)
        sums = [float(values @ sample.per_token["weights"].astype(np.float64)) for values, sample in both]
        return torch.tensor(sums).view(-1, 2)

    policy = weighted_sums(context.log_probs(rows))
    reference = weighted_sums([sample.per_token["ref_log_probs"] for sample in samples])
    chosen, rejected = (policy - reference).unbind(1)
    return {
        "aot": match_by_rank(margin(policy), margin(reference)) - margin(reference),
        "aot_unpaired": torch.stack([match_by_rank(chosen, rejected), match_by_rank(rejected, chosen)], 1),
    }


def _wpo_weights(batch: MicroBatch, outputs: Outputs) -> Tensor:
    """[pair]: how likely the policy is to write both answers, per token."""
    mean_log_probs = batch.sequence_sum(outputs.log_probs.detach() - outputs.collision) / batch.lengths
    return mean_log_probs.view(-1, 2).sum(1).exp()


def _metrics(batch: MicroBatch, outputs: Outputs, pairs: Pairs, beta: float) -> Metrics:
    rewards, tokens = beta * pairs.log_ratios, batch.lengths.view(-1, 2).sum(0)
    logits = batch.sequence_sum(outputs.mean_logit).view(-1, 2).sum(0)
    return {
        "entropy": Mean.of(outputs.entropy),
        "mean_token_accuracy": Mean(batch.sequence_sum(outputs.correct.float())[::2].sum(), tokens[0]),
        "rewards/accuracies": Mean.of(margin(rewards) > 0),
        "rewards/margins": Mean.of(margin(rewards)),
        "rewards/chosen": Mean.of(rewards[:, 0]),
        "logps/chosen": Mean.of(pairs.chosen_log_probs),
        "logits/chosen": Mean(logits[0], tokens[0]),
        "rewards/rejected": Mean.of(rewards[:, 1]),
        "logps/rejected": Mean.of(pairs.rejected_log_probs),
        "logits/rejected": Mean(logits[1], tokens[1]),
    }
