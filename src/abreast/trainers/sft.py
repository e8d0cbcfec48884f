"""`SFTTrainer`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast import user_code
from abreast.algorithms.hooks import LossFn
from abreast.algorithms.sft import SFT
from abreast.configs.offline import SFTConfig
from abreast.data.examples import Collator, SFTFormat
from abreast.data.sample import Row
from abreast.data.sft import RawPreprocessor, SFTPreprocessor
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loader import DataLoader, Preprocessor
from abreast.model import loading
from abreast.model.introspection import context_limit, vocab_size
from abreast.objectives.likelihood import SFT_LOSSES, Tokens
from abreast.trainers import setup
from abreast.trainers.attributes import settings
from abreast.trainers.base import Dataset, EvalDataset, OptimizerClassAndKwargs, Optimizers, Trainer
from abreast.trainers.compat import ComputeLossFunc
from abreast.trainers.predictions import ComputeMetrics, PreprocessLogits
from abreast.trainers.setup import ModelOrName

if TYPE_CHECKING:
    from peft import PeftConfig


@settings(fixed="completion_only_loss padding_free")
class SFTTrainer(Trainer[Row]):
    """Trains a causal language model on text, conversations, prompt-completion pairs or ready tokens.

    The arguments are those of TRL's `SFTTrainer`. A data set may also be a list of dicts. `loss_fn` gives a loss for
    each token, in place of `loss_type`'s: see docs/extending.md.
    """

    config_class = SFTConfig
    args: SFTConfig
    _takes_images = True

    def __init__(
        self,
        model: ModelOrName,
        args: SFTConfig | None = None,
        data_collator: Collator | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_loss_func: ComputeLossFunc | None = None,
        compute_metrics: ComputeMetrics | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        optimizer_cls_and_kwargs: OptimizerClassAndKwargs | None = None,
        preprocess_logits_for_metrics: PreprocessLogits | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        *,
        loss_fn: LossFn[Tokens] | None = None,
    ) -> None:
        self.data_collator, self.compute_loss_func = data_collator, compute_loss_func
        self.compute_metrics, self.preprocess_logits_for_metrics = compute_metrics, preprocess_logits_for_metrics
        setup.require_callable(loss_fn=loss_fn)
        self._formatting_func, self._loss_fn = formatting_func, loss_fn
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

    def create_algorithm(self) -> SFT:
        return SFT(self._loss_fn or SFT_LOSSES[self.args.loss_type])

    def _hook_names(self, *, training: bool) -> list[str]:
        args = self.args
        losses = {
            "loss_fn": self._loss_fn,
            "compute_loss_func": self.compute_loss_func,
            "label_smoothing_factor": args.label_smoothing_factor,
            f"loss_type={args.loss_type!r}": args.loss_type != "nll",
        }
        if len(given := [name for name, value in losses.items() if value]) > 1:
            raise InputError(f"{given[0]} and {given[1]} both give the loss. Remove one of them.")
        return super()._hook_names(training=training)

    def _create_format(self, preprocessor: Preprocessor[Any, Row] | None = None) -> SFTFormat:
        packs = getattr(preprocessor, "packing", None) in ("bfd", "bfd_split")
        return SFTFormat(self._pad_token_id, vocab_size(self.model), packs, self.args.completion_only_loss is not False)

    @property
    def _skips_preparation(self) -> bool:
        return self.args.skips_preparation

    def _create_preprocessor(self, *, evaluation: bool) -> SFTPreprocessor | RawPreprocessor:
        if self.args.skips_preparation and "data_collator" in self._hook_names(training=True):
            setup.refuse_arguments(
                "under skip_prepare_dataset, only data_collator reads the rows",
                formatting_func=self._formatting_func,
                max_tokens_per_micro_batch=self.args.max_tokens_per_micro_batch,
            )
            return RawPreprocessor()
        args, encoder = self.args, Encoder(self.processing_class)
        loading.add_stop_tokens(self.model, *encoder.stop_tokens())
        packs = args.eval_packing if evaluation and args.eval_packing is not None else args.packing
        return SFTPreprocessor(
            encoder,
            vocab_size(self.model),
            max_length=context_limit(self.model, None if args.skips_preparation else args.max_length),
            text_field=args.dataset_text_field,
            completion_only=args.completion_only_loss,
            assistant_only=args.assistant_only_loss,
            formatter=self._formatting_func,
            keep_end=args.truncation_mode == "keep_end",
            packing=args.packing_strategy if packs else None,
            shuffle_seed=args.seed if args.shuffle_dataset else None,
        )

    def _shuffles(self, loader: DataLoader[Row]) -> bool:
        return self.args.shuffle_dataset or super()._shuffles(loader)

    def _identity(self) -> dict[str, object]:
        return {"loss_fn": self._loss_fn and user_code.name_of(self._loss_fn)}
