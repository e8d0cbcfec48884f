"""Direct preference optimisation."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast.configs import options
from abreast.configs.base import Sizes
from abreast.configs.options import Use, option
from abreast.data.preferences import Item, Pairs
from abreast.data.sample import Row, count_tokens
from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.loop.step import Loss, Step
from abreast.metrics import Mean, Metrics
from abreast.model import loading
from abreast.model.policy import Outputs, Policy
from abreast.objectives import preference
from abreast.trainers.preference.common import PreferenceConfig, PreferenceMethod, PreferenceTrainer, Sums
from abreast.trainers.surveys import flat, survey

# These are losses of the batch, not of each pair.
_OF_THE_BATCH = ("aot", "aot_unpaired", "sft")
_SMOOTHED = {"robust", "exo_pair", "aot", "aot_unpaired", "udpo"}


@dataclass(repr=False)
class DPOConfig(PreferenceConfig):
    """`TrainingArguments`, with the fields of TRL's `DPOConfig`."""

    loss_type: list[str] = option(["sigmoid"], f"Any of {', '.join([*preference.PAIRWISE, *_OF_THE_BATCH])}.")
    loss_weights: list[float] | None = option(None, "A weight for each loss. By default all are 1.")
    label_smoothing: float = option(0.0, f"The share of labels taken to be wrong, by {', '.join(sorted(_SMOOTHED))}.")
    ld_alpha: float | None = option(None, "Weight of the tokens by which one answer is longer than the other.")
    f_divergence_type: str = option("reverse_kl", "Or 'forward_kl', 'js_divergence' or 'alpha_divergence'.")
    f_alpha_divergence_coef: float = option(0.5, "The alpha of that divergence.")
    use_weighting: bool = option(False, "Weigh each pair by how likely the policy is to write it (WPO).")
    discopop_tau: float = option(0.05, "The temperature of discopop's blend.")
    truncation_mode: str = option("keep_start", "'keep_start' or 'keep_end'.")
    pad_token: str | None = option(None, "The pad token of the saved tokenizer.")
    padding_free: bool = option(False, "tokens are always laid flat, without padding", Use.UNNEEDED)

    def __post_init__(self) -> None:
        self.loss_type = [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        kinds = set(self.loss_type)
        if not kinds or not kinds <= {*preference.PAIRWISE, *_OF_THE_BATCH}:
            known = ", ".join([*preference.PAIRWISE, *_OF_THE_BATCH])
            raise InputError(f"loss_type={self.loss_type!r} is refused. Use any of {known}.")
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise InputError(f"loss_weights has {len(self.loss_weights)} entries for {len(self.loss_type)} losses.")
        options.one_of(self, "f_divergence_type", "reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")
        options.one_of(self, "truncation_mode", "keep_start", "keep_end")
        options.within(self, "label_smoothing", 1e-12 if "exo_pair" in kinds else 0, 0.499)
        if self.label_smoothing and not kinds & _SMOOTHED:
            raise InputError(f"label_smoothing is refused: only {', '.join(sorted(_SMOOTHED))} use it. Choose one.")
        if self.use_weighting and kinds & set(_OF_THE_BATCH):
            raise InputError(f"use_weighting is refused with {', '.join(_OF_THE_BATCH)}, which have no loss per pair.")


@dataclass(frozen=True)
class DPO(PreferenceMethod):
    args: DPOConfig

    def step(self, batch: list[Item], part: int) -> Step:
        rows = [item.sequences for item in batch]
        emphasis = [_emphasis(row, self.args.ld_alpha) for row in rows]
        references = self._references(batch, slice(None))
        partners = self._partners(rows, emphasis, references) if batch else {}
        loss = _StepLoss(self.args, rows, emphasis, references, partners, sum(len(row[0].targets) for row in rows))
        return self._balanced(Step(rows, loss, len(rows), count_tokens(rows)))

    def _partners(self, rows: list[Row], emphasis: list[Any], references: list[Any]) -> dict[str, torch.Tensor]:
        """AOT matches quantiles of the whole batch, so what each pair is compared with takes a survey."""
        if not {"aot", "aot_unpaired"} & set(self.args.loss_type):
            return {}
        weights = [side for row in emphasis for side in row]
        now, reference = (
            torch.tensor(
                [float(values @ weight.astype(np.float64)) for values, weight in zip(sides, weights, strict=True)]
            ).view(-1, 2)
            for sides in (survey(self.engine, rows, "log_probs"), [side for row in references for side in row])
        )
        ratios, reference_lead = now - reference, preference.lead(reference)
        unpaired = [preference.transported(ratios[:, side], ratios[:, 1 - side]) for side in (0, 1)]
        return {
            "aot": preference.transported(preference.lead(now), reference_lead) - reference_lead,
            "aot_unpaired": torch.stack(unpaired, 1),
        }


def _emphasis(row: Row, alpha: float | None) -> list[np.ndarray]:
    """How much each token counts towards its sequence's log-prob."""
    lengths = [len(sequence.targets) for sequence in row]
    return [np.where(np.arange(n) < min(lengths), 1, 1 if alpha is None else alpha).astype(np.float32) for n in lengths]


@dataclass(frozen=True)
class _StepLoss:
    args: DPOConfig
    rows: list[Row]
    emphasis: list[list[np.ndarray]]
    references: list[list[np.ndarray]]
    partners: dict[str, torch.Tensor]
    chosen_tokens: int

    def __call__(self, numbers: tuple[int, ...], scores: Outputs) -> Loss:
        args, device = self.args, scores.log_probs.device
        sums = Sums([sequence for number in numbers for sequence in self.rows[number]], device)
        emphasis, reference = (
            flat([side for n in numbers for side in held[n]], scores) for held in (self.emphasis, self.references)
        )
        ratios = sums((scores.log_probs - reference) * emphasis).view(-1, 2)
        slopes = preference.slope(ratios, args.f_divergence_type, args.f_alpha_divergence_coef)
        pairs = preference.Pairs(
            ratios, slopes, sums.lengths.view(-1, 2), args.beta, args.label_smoothing, args.discopop_tau
        )
        partners = {kind: values[list(numbers)].to(device, non_blocking=True) for kind, values in self.partners.items()}

        losses = {kind: self._per_pair(kind, pairs, partners, sums(scores.log_probs)[::2]) for kind in args.loss_type}
        total: Any = sum(
            w * losses[kind]
            for kind, w in zip(args.loss_type, args.loss_weights or [1.0] * len(args.loss_type), strict=True)
        )
        if args.use_weighting:
            total = total * (sums(scores.log_probs.detach() - scores.collision) / sums.lengths).view(-1, 2).sum(1).exp()
        return Loss({"loss": total.sum() / len(self.rows)}, self._describe(scores, sums, ratios, emphasis))

    def _per_pair(
        self, kind: str, pairs: preference.Pairs, partners: dict[str, torch.Tensor], chosen: torch.Tensor
    ) -> torch.Tensor:
        if kind == "sft":
            return -chosen * len(self.rows) / self.chosen_tokens
        if kind == "aot":
            return preference.smoothed(pairs.beta * (preference.lead(pairs.ratios) - partners[kind]), pairs.smoothing)
        if kind == "aot_unpaired":
            return preference.aot_unpaired(pairs.ratios, partners[kind], pairs.beta, pairs.smoothing)
        return preference.PAIRWISE[kind](pairs)

    def _describe(self, scores: Outputs, sums: Sums, ratios: torch.Tensor, emphasis: torch.Tensor) -> Metrics:
        rewards, tokens = self.args.beta * ratios, sums.lengths.view(-1, 2).sum(0)
        log_probs, logits = (sums(values).view(-1, 2) for values in (scores.log_probs * emphasis, scores.mean_logit))
        statistics: Metrics = {
            "entropy": Mean.of(scores.entropy),
            "mean_token_accuracy": Mean(sums(scores.correct.float())[::2].sum(), tokens[0]),
            "rewards/accuracies": Mean.of(preference.lead(rewards) > 0),
            "rewards/margins": Mean.of(preference.lead(rewards)),
        }
        for side, name in enumerate(("chosen", "rejected")):
            statistics[f"rewards/{name}"] = Mean.of(rewards[:, side])
            statistics[f"logps/{name}"] = Mean.of(log_probs[:, side])
            statistics[f"logits/{name}"] = Mean(logits[:, side].sum(), tokens[side])
        return statistics


class DPOTrainer(PreferenceTrainer):
    """Trains a causal language model to prefer `chosen` answers to `rejected` ones.

    The arguments are those of TRL's `DPOTrainer`. A data set may also be a list of dicts.
    """

    _config = DPOConfig

    def _recipe(self, *, evaluation: bool) -> Pairs:
        length = loading.context_limit(self.model, self.args.max_length)
        return Pairs(
            self._encoder(),
            loading.vocabulary(self.model),
            length,
            self.args.truncation_mode == "keep_end",
        )

    def _method(self, engine: Engine[Policy], sizes: Sizes) -> DPO:
        return DPO(self.args, engine, self._reference, self._callbacks)
