"""Supervised fine-tuning on the one loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from abreast.configs.base import Sizes
from abreast.data.examples import Examples
from abreast.data.fitting import Fitted
from abreast.data.sample import Row, count_targets, count_tokens
from abreast.data.tokenizer import Encoder
from abreast.loop.engine import Engine
from abreast.loop.step import Loss, Method, Step
from abreast.metrics import Mean
from abreast.model import loading
from abreast.model.policy import Outputs
from abreast.objectives.likelihood import LOSSES
from abreast.trainers import experts, setup, tokens
from abreast.trainers.sft.config import SFTConfig
from abreast.trainers.trainer import Trainer


@dataclass(frozen=True)
class Supervised(Method):
    """The mean of a loss over the batch's targets."""

    engine: Engine[Any]
    objective: Callable[[torch.Tensor], torch.Tensor]
    router_weight: float

    def step(self, batch: list[Row], part: int) -> Step:
        targets = count_targets(batch)

        def loss(_: tuple[int, ...], scores: Outputs) -> Loss:
            statistics = {"entropy": Mean.of(scores.entropy), "mean_token_accuracy": Mean.of(scores.correct)}
            return Loss({"loss": self.objective(scores.log_probs).sum() / targets}, {**statistics})

        return experts.balanced(Step(batch, loss, targets, count_tokens(batch)), self.engine, self.router_weight)


class SFTTrainer(Trainer):
    """Trains a causal language model on text, conversations, prompt-completion pairs or ready tokens.

    The arguments are those of TRL's `SFTTrainer`. A data set may also be a list of dicts.
    """

    _config = SFTConfig

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: None = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        setup.refuse_collating(
            data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        super().__init__(
            model, args, processing_class, callbacks, optimizers, quantization_config, optimizer_cls_and_kwargs
        )
        tokens.adapt(self.model, self.processing_class, self.args, peft_config)
        self._formatter = formatting_func
        self._prepare(train_dataset, eval_dataset, peft_config)

    def _recipe(self, *, evaluation: bool) -> Fitted:
        args, encoder = self.args, Encoder(self.processing_class)
        loading.stop_tokens(self.model, *encoder.stop_tokens())
        examples = Examples(
            encoder,
            loading.vocabulary(self.model),
            args.dataset_text_field,
            args.completion_only_loss,
            args.assistant_only_loss,
            self._formatter,
        )
        packs = args.eval_packing if evaluation and args.eval_packing is not None else args.packing
        return Fitted(
            examples,
            loading.context_limit(self.model, None if args.takes_rows_as_they_are else args.max_length),
            keep_end=args.truncation_mode == "keep_end",
            packing=args.packing_strategy if packs else None,
            shuffle_seed=args.seed if args.shuffle_dataset else None,
        )

    def _shuffles(self) -> bool:
        return self.args.shuffle_dataset or super()._shuffles()

    def _method(self, engine: Engine, sizes: Sizes) -> Method:
        return Supervised(
            engine, LOSSES[self.args.loss_type], experts.coefficient(self.model, self.args.router_aux_loss_coef)
        )
