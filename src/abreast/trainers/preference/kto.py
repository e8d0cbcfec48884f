"""Kahneman-Tversky optimisation: learning from answers that are each judged alone."""

from dataclasses import dataclass

import numpy as np
import torch

from abreast.configs import options
from abreast.configs.base import Sizes
from abreast.configs.options import option
from abreast.data.keys import key
from abreast.data.preferences import Item, Judged
from abreast.data.sample import count_tokens
from abreast.loop.engine import Engine
from abreast.loop.step import Loss, Step
from abreast.metrics import Mean, Metrics
from abreast.model import loading
from abreast.model.policy import Outputs, Policy
from abreast.objectives import preference
from abreast.trainers.preference.common import PreferenceConfig, PreferenceMethod, PreferenceTrainer, Sums
from abreast.trainers.surveys import flat, survey

_OWN, _MISMATCHED = slice(0, 1), slice(1, 2)


@dataclass(repr=False)
class KTOConfig(PreferenceConfig):
    """`TrainingArguments`, with the fields of TRL's `KTOConfig`."""

    loss_type: str = option("kto", "'kto', or 'apo_zero_unpaired', which needs no estimate of the KL.")
    desirable_weight: float = option(1.0, "Weight of the examples labelled true.")
    undesirable_weight: float = option(1.0, "Weight of those labelled false.")
    train_sampling_strategy: str = option("sequential", "'sequential' shuffles once, and 'random' in each epoch.")

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "loss_type", "kto", "apo_zero_unpaired")


@dataclass(frozen=True)
class KTO(PreferenceMethod):
    args: KTOConfig

    def step(self, batch: list[Item], part: int) -> Step:
        args, rows = self.args, [item.sequences[_OWN] for item in batch]
        references, kl = self._references(batch, _OWN), self._kl(batch) if args.loss_type == "kto" and batch else 0.0
        good = sum(item.desirable for item in batch)

        def loss(numbers: tuple[int, ...], scores: Outputs) -> Loss:
            sums = Sums([rows[number][0] for number in numbers], scores.log_probs.device)
            desirable = flat([[batch[number].desirable for number in numbers]], scores)
            ratios = sums(scores.log_probs - flat([references[number][0] for number in numbers], scores))
            weights = torch.where(desirable, args.desirable_weight, args.undesirable_weight)
            shares = {"loss": (weights * preference.kto(ratios, desirable, kl, args.beta)).sum() / len(batch)}
            if 0 < good < len(batch):
                shares["rewards/margins"] = args.beta * (ratios / torch.where(desirable, good, good - len(batch))).sum()
            return Loss(shares, _describe(scores, sums, args.beta * ratios.detach(), desirable))

        return self._balanced(Step(rows, loss, len(batch), count_tokens(rows), {"kl": Mean(kl, bool(batch))}))

    def _kl(self, batch: list[Item]) -> float:
        """The reference point: the mean log-ratio of answers to prompts that are not their own."""
        now = survey(self.engine, [item.sequences[_MISMATCHED] for item in batch], "log_probs")
        pairs = zip(now, self._references(batch, _MISMATCHED), strict=True)
        return max(0.0, float(np.mean([(own - reference).sum(dtype=np.float64) for own, (reference,) in pairs])))


def _describe(scores: Outputs, sums: Sums, rewards: torch.Tensor, desirable: torch.Tensor) -> Metrics:
    statistics: Metrics = {"entropy": Mean.of(scores.entropy)}
    for name, mask in (("chosen", desirable), ("rejected", ~desirable)):
        statistics[f"rewards/{name}"] = Mean((rewards * mask).sum(), mask.sum())
        statistics[f"logps/{name}"] = Mean((sums(scores.log_probs.detach()) * mask).sum(), mask.sum())
        statistics[f"logits/{name}"] = Mean((sums(scores.mean_logit) * mask).sum(), (sums.lengths * mask).sum())
    return statistics


class KTOTrainer(PreferenceTrainer):
    """Trains a causal language model on answers labelled true or false, or on the two sides of pairs.

    The arguments are those of TRL's `KTOTrainer`. A data set may also be a list of dicts.
    """

    _config = KTOConfig

    def _recipe(self, *, evaluation: bool) -> Judged:
        length = loading.context_limit(self.model, self.args.max_length)
        seed = None if evaluation else key(self.args.order_seed, "once")
        return Judged(self._encoder(), loading.vocabulary(self.model), length, seed)

    def _shuffles(self) -> bool:
        # Labels often come in runs, and a data set that is not held whole has not been shuffled beforehand.
        return super()._shuffles() or self._feed("train_dataset", self.train_dataset).items is None

    def _method(self, engine: Engine[Policy], sizes: Sizes) -> KTO:
        return KTO(self.args, engine, self._reference, self._callbacks)
