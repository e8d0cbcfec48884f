"""The trainers that learn from judged answers: DPO, KTO and reward models."""

import copy
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast import user_code
from abreast.algorithms.dpo import DPO
from abreast.algorithms.hooks import LossFn
from abreast.algorithms.interface import Item
from abreast.algorithms.kto import KTO
from abreast.algorithms.reward import RewardModeling
from abreast.configs import options
from abreast.configs.base import Config
from abreast.configs.offline import DPOConfig, KTOConfig, PreferenceConfig, RewardConfig
from abreast.data.examples import Collator, DPOFormat, Format, KTOFormat, RewardFormat
from abreast.data.keys import key
from abreast.data.plan import Limit
from abreast.data.preferences import DPOPreprocessor, KTOPreprocessor, LabeledExample, MarginPair, RewardPreprocessor
from abreast.data.sample import Row, Sample
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loader import DataLoader, Preprocessor
from abreast.model import loading
from abreast.model.introspection import context_limit, has_adapter, vocab_size
from abreast.model.network import Policy, Scorer
from abreast.model.whole_logits import has_virtual_tokens
from abreast.objectives import Pairs
from abreast.trainers import setup
from abreast.trainers.attributes import REF_MODEL, settings
from abreast.trainers.base import Dataset, EvalDataset, OptimizerClassAndKwargs, Optimizers, Trainer
from abreast.trainers.compat import Hooks
from abreast.trainers.predictions import ComputeMetrics, PreprocessLogits
from abreast.trainers.setup import ModelOrName

if TYPE_CHECKING:
    from peft import PeftConfig

_PRECOMPUTED_AT_ONCE = 1024  # rows
_BUILTIN_LOSS_FIELDS = (
    "loss_type",
    "loss_weights",
    "label_smoothing",
    "f_divergence_type",
    "f_alpha_divergence_coef",
    "discopop_tau",
)


class PreferenceTrainer(Trainer[Item]):
    """The base of a trainer on pairs. Its algorithm gets rows of two samples: the chosen, then the rejected.

    A subclass sets `config_class` and implements `create_algorithm`. See docs/extending.md.
    """

    config_class = PreferenceConfig
    args: PreferenceConfig
    _takes_images = True
    ref_model = REF_MODEL

    def __init__(
        self,
        model: ModelOrName,
        ref_model: ModelOrName | None = None,
        args: PreferenceConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
    ) -> None:
        self.data_collator, self.compute_metrics = data_collator, compute_metrics
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
            ref_model=ref_model,
        )
        self._reference_identity = super()._identity()  # taken now, since the reference may be let go
        if self.args.precompute_ref_log_probs:
            self._precompute_ref_log_probs()
            # An adapter's reference costs next to nothing, and the script holds one that it has loaded.
            if not isinstance(ref_model, torch.nn.Module) and (ref_model or not has_adapter(self.model)):
                self._reference = None

    def _probe(self, model: PreTrainedModel, dtype: torch.dtype) -> Policy:
        policy = setup.probe_policy(model, dtype)
        return replace(policy, head=replace(policy.head, detailed=True))

    def _create_preprocessor(self, *, evaluation: bool) -> Preprocessor[Any, Any]:
        keep_end = getattr(self.args, "truncation_mode", None) == "keep_end"
        return DPOPreprocessor(self._encoder(), vocab_size(self.model), self._max_length(), keep_end)

    def _create_format(self, preprocessor: Preprocessor[Any, Any] | None = None) -> Format[Any]:
        return DPOFormat(self._pad_token_id, vocab_size(self.model))

    def _identity(self) -> dict[str, object]:
        return self._reference_identity

    def _encoder(self) -> Encoder:
        """An answer is scored with the token that ends it, so the saved model must stop there."""
        encoder = Encoder(self.processing_class)
        loading.add_stop_tokens(self.model, *encoder.stop_tokens())
        return encoder

    def _max_length(self) -> int | None:
        return context_limit(self.model, self.args.max_length)

    def _precompute_ref_log_probs(self) -> None:
        """Score all the trainer's data with the reference."""
        args, precomputed = self.args, dict[bytes, np.ndarray]()
        limit = Limit(args.precompute_ref_batch_size) if args.precompute_ref_batch_size else args.limit()
        context = replace(self._create_context(args.sizes()), limit=limit)
        for name, (_, loader) in self._loaders.items():
            if loader.items is None:
                raise InputError(f"precompute_ref_log_probs=True is refused: {name} is a stream, or too large to hold.")
            for start in range(0, len(loader.items), _PRECOMPUTED_AT_ONCE):
                rows = [_samples_of(item) for item in loader.items[start : start + _PRECOMPUTED_AT_ONCE]]
                with setup.deterministic_kernels(args.full_determinism):
                    log_probs = context.log_probs(rows, "reference")
                precomputed |= dict(zip((sample.digest() for row in rows for sample in row), log_probs, strict=True))
        self._precomputed_ref_log_probs = precomputed


def _samples_of(item: object) -> tuple[Sample, ...]:
    assert isinstance(item, LabeledExample | tuple)
    return item.samples if isinstance(item, LabeledExample) else item


@settings(
    live="beta loss_types loss_weights label_smoothing ld_alpha use_weighting "
    "f_divergence_type f_alpha_divergence_coef",
    fixed="padding_free precompute_ref_logps truncation_mode",
)
class DPOTrainer(PreferenceTrainer[Row]):
    """Trains a causal language model to prefer `chosen` answers to `rejected` ones.

    The arguments are those of TRL's `DPOTrainer`. A data set may also be a list of dicts. `loss_fn` gives a loss for
    each pair, in place of `loss_type`'s: see docs/extending.md.
    """

    config_class = DPOConfig
    args: DPOConfig

    def __init__(
        self,
        model: ModelOrName,
        ref_model: ModelOrName | None = None,
        args: DPOConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
        *,
        loss_fn: LossFn[Pairs] | None = None,
    ) -> None:
        setup.require_callable(loss_fn=loss_fn)
        self._loss_fn = loss_fn
        super().__init__(
            model,
            ref_model,
            args,
            data_collator,
            train_dataset,
            eval_dataset,
            processing_class,
            compute_metrics,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
        )

    def create_algorithm(self) -> DPO:
        return DPO(self.args, self._loss_fn)

    def _check_config(self, args: Config) -> None:
        if self._loss_fn and (names := options.non_default(args, *_BUILTIN_LOSS_FIELDS)):
            raise InputError(f"{names[0]} is refused with loss_fn, which takes the place of the built-in losses.")

    def _identity(self) -> dict[str, object]:
        return {**super()._identity(), "loss_fn": self._loss_fn and user_code.name_of(self._loss_fn)}


@settings(live="beta loss_type desirable_weight undesirable_weight", fixed="precompute_ref_logps")
class KTOTrainer(PreferenceTrainer[LabeledExample]):
    """Trains a causal language model on answers labelled true or false, or on the two sides of pairs.

    The arguments are those of TRL's `KTOTrainer`. A data set may also be a list of dicts.
    """

    config_class = KTOConfig
    args: KTOConfig

    def create_algorithm(self) -> KTO:
        return KTO(self.args)

    def _create_preprocessor(self, *, evaluation: bool) -> KTOPreprocessor:
        seed = None if evaluation else key(self.args.order_seed, "once")
        return KTOPreprocessor(self._encoder(), vocab_size(self.model), self._max_length(), seed)

    def _create_format(self, preprocessor: Preprocessor[Any, Any] | None = None) -> KTOFormat:
        return KTOFormat(self._pad_token_id, vocab_size(self.model))

    def _shuffles(self, loader: DataLoader[LabeledExample]) -> bool:
        # Labels often come in runs, and a data set that is not held whole has not been shuffled beforehand.
        return super()._shuffles(loader) or loader.items is None


class RewardTrainer(Trainer[MarginPair]):
    """Trains a decoder or an encoder to score `chosen` texts above `rejected` ones.

    The arguments are those of TRL's `RewardTrainer`. A data set may also be a list of dicts.
    """

    config_class = RewardConfig
    args: RewardConfig

    def __init__(
        self,
        model: ModelOrName,
        args: RewardConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClassAndKwargs | None = None,
        preprocess_logits_for_metrics: PreprocessLogits | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
    ) -> None:
        self.data_collator, self.compute_metrics = data_collator, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        if peft_config is not None and peft_config.task_type is None:
            peft_config = copy.copy(peft_config)
            peft_config.task_type = "SEQ_CLS"  # or the new head would be neither trained nor saved
        if peft_config is not None and peft_config.task_type == "CAUSAL_LM":
            raise InputError(
                "peft_config has the task_type CAUSAL_LM, and a reward model is a classifier. "
                'Set task_type="SEQ_CLS", or pass --lora_task_type SEQ_CLS.'
            )
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
        )

    def create_algorithm(self) -> RewardModeling:
        return RewardModeling(self.args.center_rewards_coefficient or 0.0)

    def _load_model(self, model: ModelOrName, load_options: dict[str, object]) -> PreTrainedModel:
        one_output = {"num_labels": 1, "ignore_mismatched_sizes": True} if isinstance(model, str | os.PathLike) else {}
        classifier = loading.load_model(model, {**one_output, **load_options}, "SequenceClassification")
        if classifier.can_generate() or classifier.config.num_labels != 1:
            raise InputError("A reward model is a sequence classifier with num_labels=1. Load it so, or pass its name.")
        return classifier

    def _configure(self) -> None:
        super()._configure()
        self.model.config.get_text_config().pad_token_id = self.processing_class.pad_token_id
        # Tells the online trainers to end plain text with EOS, as it is ended here. An adapter saves no config.
        if self._is_decoder:
            self.model.config.scores_closed_text = self.processing_class.init_kwargs["scores_closed_text"] = True

    def _probe(self, model: PreTrainedModel, dtype: torch.dtype) -> Scorer:
        return setup.probe_scorer(model, dtype)

    def _create_preprocessor(self, *, evaluation: bool) -> RewardPreprocessor:
        tokenizer, max_length = self.processing_class, self.args.max_length
        if not self._is_decoder:  # its table of positions may have rows that no token uses, which its tokenizer knows
            max_length = min(max_length or 2**31, tokenizer.model_max_length)
        max_length = context_limit(self.model, max_length)
        return RewardPreprocessor(Encoder(tokenizer), vocab_size(self.model), max_length, tokenizer.pad_token_id)

    def _create_format(self, preprocessor: Preprocessor[Any, Any] | None = None) -> RewardFormat:
        return RewardFormat(self._pad_token_id, vocab_size(self.model))

    @property
    def _pad_token_id(self) -> int:
        """Without a pad token, one that ends no text, since a decoder is read at its last token that is not padding."""
        pad, eos = self.processing_class.pad_token_id, self.processing_class.eos_token_id
        return int(eos == 0) if pad is None else pad

    def _create_hooks(self) -> Hooks[MarginPair]:
        if self.processing_class.pad_token_id is None and "data_collator" in self._hook_names(training=True):
            raise InputError("data_collator needs a pad token, by which the model finds a row's end. Set pad_token.")
        if self._is_decoder and has_virtual_tokens(self.model):
            raise InputError(
                "Hooks are refused on a reward model with virtual tokens: its own forward pass would score the padding."
            )
        return super()._create_hooks()

    @property
    def _is_decoder(self) -> bool:
        return hasattr(self.model, "score")
