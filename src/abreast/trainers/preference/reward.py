"""Training a reward model."""

import copy
import os
from dataclasses import dataclass
from typing import Any

import torch

from abreast.configs import options
from abreast.configs.base import Config, Sizes
from abreast.configs.options import Use, option
from abreast.data.preferences import Item, Ranked
from abreast.data.sample import count_tokens
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.loop.step import Loss, Method, Step
from abreast.metrics import Max, Mean, Metrics, Min
from abreast.model import loading, probe
from abreast.model.scorer import Rewards, Scorer
from abreast.objectives import preference
from abreast.trainers import setup, tokens
from abreast.trainers.trainer import Trainer


@dataclass(repr=False)
class RewardConfig(Config):
    """`TrainingArguments`, with the fields of TRL's `RewardConfig`."""

    learning_rate: float = option(1e-4, "The peak learning rate.")
    center_rewards_coefficient: float | None = option(None, "Weight of a pull of each pair's mean reward towards 0.")
    disable_dropout: bool = option(True, "Turn dropout off, so that a pair's rewards can be compared.")
    max_length: int | None = option(1024, "Pairs with a longer text are left out.")
    chat_template_path: str | None = option(None, "A Jinja file, or a tokenizer to take the chat template from.")
    eos_token: str | None = option(None, "The token that ends a text. By default the tokenizer's.")
    pad_token: str | None = option(None, "The pad token of the saved model and tokenizer.")
    router_aux_loss_coef: float | None = option(0.0, "a reward model has no balancing loss", Use.REFUSED)
    dataset_num_proc: int | None = option(None, "each rank tokenises its own share of the rows", Use.UNNEEDED)
    activation_offloading: bool = option(False, "it is not built. Use activation_checkpointing", Use.REFUSED)

    def validate(self) -> None:
        super().validate()
        options.within(self, "max_length", 1, whole=True, optional=True)
        options.within(self, "center_rewards_coefficient", 0)


@dataclass(frozen=True)
class Ranking(Method):
    centring: float

    def step(self, batch: list[Item], part: int) -> Step:
        rows = [item.sequences for item in batch]

        def loss(numbers: tuple[int, ...], scores: Rewards) -> Loss:
            rewards = scores.rewards.view(-1, 2)
            margins = torch.tensor([batch[number].margin for number in numbers]).to(rewards.device, non_blocking=True)
            statistics: Metrics = {
                "accuracy": Mean.of(preference.lead(rewards) > 0),
                "margin": Mean.of(preference.lead(rewards)),
                **{f"{kind.__name__.lower()}_reward": kind.of(rewards) for kind in (Min, Mean, Max)},
            }
            return Loss(
                {"loss": preference.bradley_terry(rewards, margins, self.centring).sum() / len(batch)}, statistics
            )

        return Step(rows, loss, len(batch), count_tokens(rows))


class RewardTrainer(Trainer):
    """Trains a decoder or an encoder to score `chosen` texts above `rejected` ones.

    The arguments are those of TRL's `RewardTrainer`. A data set may also be a list of dicts.
    """

    _config = RewardConfig

    def __init__(
        self,
        model: Any,
        args: RewardConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: None = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: None = None,
        quantization_config: Any = None,
        peft_config: Any = None,
    ) -> None:
        setup.refuse_collating(
            data_collator, compute_metrics=compute_metrics, preprocess_logits_for_metrics=preprocess_logits_for_metrics
        )
        super().__init__(
            model, args, processing_class, callbacks, optimizers, quantization_config, optimizer_cls_and_kwargs
        )
        tokens.adapt(self.model, self.processing_class, self.args, peft_config)
        self.model.config.get_text_config().pad_token_id = self.processing_class.pad_token_id
        # Tells the online trainers to end plain text with EOS, as it is ended here. An adapter saves no config.
        if hasattr(self.model, "score"):
            self.model.config.scores_closed_text = self.processing_class.init_kwargs["scores_closed_text"] = True
        if peft_config is not None and peft_config.task_type is None:
            peft_config = copy.copy(peft_config)
            peft_config.task_type = "SEQ_CLS"  # or the new head would be neither trained nor saved
        self._prepare(train_dataset, eval_dataset, peft_config)

    def _load_model(self, model: Any, options: dict[str, Any]) -> Any:
        one_output = {"num_labels": 1, "ignore_mismatched_sizes": True} if isinstance(model, str | os.PathLike) else {}
        model = loading.load_model(model, {**one_output, **options}, "SequenceClassification")
        if model.can_generate() or model.config.num_labels != 1:
            raise InputError("A reward model is a sequence classifier with num_labels=1. Load it so, or pass its name.")
        return model

    def _make_policy(self) -> Scorer:
        return self._make_network(probe.serve_scorer)

    def _recipe(self, *, evaluation: bool) -> Ranked:
        tokenizer = self.processing_class
        # An encoder's table of positions may have rows that no token uses, which its tokenizer knows.
        longest = (
            self.args.max_length
            if hasattr(self.model, "score")
            else min(self.args.max_length or 2**31, tokenizer.model_max_length)
        )
        return Ranked(
            Encoder(tokenizer),
            loading.vocabulary(self.model),
            loading.context_limit(self.model, longest),
            tokenizer.pad_token_id,
        )

    def _method(self, engine: Engine[Scorer], sizes: Sizes) -> Ranking:
        return Ranking(self.args.center_rewards_coefficient or 0.0)
