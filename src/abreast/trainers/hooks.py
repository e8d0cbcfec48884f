"""A trainer's hooks, as transformers and TRL name them. A step that has any takes the path in `compat.py`."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar, Generic, cast

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.trainer_pt_utils import LabelSmoother

from abreast.algorithms.interface import Item
from abreast.configs.base import Config
from abreast.data.collators import Inputs
from abreast.data.examples import Collator, Format
from abreast.errors import InputError
from abreast.loader import Preprocessor
from abreast.log import logger
from abreast.ranks.sync import require_same
from abreast.trainers import setup
from abreast.trainers.accelerator import Accelerator
from abreast.trainers.compat import ComputeLossFunc, Hooks, LossAndOutputs, Pass, loss_outside_a_step
from abreast.trainers.predictions import ComputeMetrics, Predictions, PreprocessLogits

if TYPE_CHECKING:
    from abreast.trainers.base import Trainer

_FUNCTIONS = ("data_collator", "compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")


class _DuringComputeLoss:
    """An attribute of TRL's trainers that a hook reads from the micro-batch under way. A subclass may set its own."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: "Hooked[Any] | None", _: type | None = None) -> Any:
        if trainer is None or trainer._pass is None:
            raise AttributeError(f"trainer.{self._name} exists only inside compute_loss. Elsewhere, call trainer.log.")
        return getattr(trainer._pass, self._field)


class Hooked(Generic[Item]):
    """A script may set any hook at any time, on every rank alike."""

    args: Config
    model: PreTrainedModel
    processing_class: PreTrainedTokenizerBase
    accelerator: Accelerator

    data_collator: Collator | None = None
    compute_loss_func: ComputeLossFunc | None = None
    compute_metrics: ComputeMetrics | None = None
    preprocess_logits_for_metrics: PreprocessLogits | None = None
    # Whether `compute_loss` returns a part of the step's loss, and not a micro-batch's mean. If None, it does when it
    # has used `num_items_in_batch`.
    loss_is_scaled_for_ga: bool | None = None

    _calls_compute_loss: ClassVar[bool] = True
    _pass: Pass | None = None
    _metrics = _DuringComputeLoss("logged_by_mode")
    current_gradient_accumulation_steps = _DuringComputeLoss("micro_batches")

    def compute_loss(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> LossAndOutputs:
        """The built-in loss of a padded micro-batch. A subclass may override it: see docs/hooks.md."""
        if self._pass:
            loss, outputs = self._pass.builtin_loss(model, inputs, num_items_in_batch)
        else:
            trainer, hooks = cast("Trainer[Item]", self), self._create_hooks()
            context = trainer._create_context(self.args.sizes(), evaluation=True)
            loss, outputs = loss_outside_a_step(trainer._algorithm, context, hooks, inputs, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _create_format(self, preprocessor: Preprocessor[Any, Item] | None = None) -> Format[Item] | None:
        """The columns and tensors of the items that this preprocessor makes. None for a method that samples."""
        return None

    @property
    def _pad_token_id(self) -> int:
        tokenizer = self.processing_class
        return next(token for token in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if token is not None)

    @property
    def _skips_preparation(self) -> bool:
        return False

    @property
    def _keeps_columns(self) -> bool:
        """Whether a collator gets the data set's own columns."""
        return self._skips_preparation or not self.args.remove_unused_columns

    def _set_up_hooks(self) -> None:
        self._announced: set[str] = set()
        self._default_collator = None
        if form := self._create_format():
            # Two of them, so that a change to the one that scripts see makes it a hook.
            self._default_collator, self.data_collator = form.collator(), self.data_collator or form.collator()
        self._hook_names(training=False)
        self._announce(self._hook_names(training=True))

    def _hook_names(self, *, training: bool) -> list[str]:
        """Those that training, or an evaluation, must call. One that is of no use to this method is refused."""
        form, args = self._create_format(), self.args
        setup.require_callable(**{name: getattr(self, name) for name in _FUNCTIONS})
        present = {
            "data_collator": self.data_collator not in (None, self._default_collator),
            "compute_loss": getattr(self.compute_loss, "__func__", None) is not Hooked.compute_loss,
            "compute_loss_func": self.compute_loss_func is not None,
            "label_smoothing_factor": bool(args.label_smoothing_factor),
            "compute_metrics": self.compute_metrics is not None,
            "preprocess_logits_for_metrics": self.preprocess_logits_for_metrics is not None,
        }
        names = [name for name, is_present in present.items() if is_present]
        for name in names:
            if form is None and name != "compute_loss":
                raise InputError(f"{name} is refused: this method samples its rows. Use a reward function or loss_fn.")
            if name in ("compute_loss_func", "label_smoothing_factor") and form and form.labels != "labels":
                raise InputError(f"{name} is refused: only SFT has labels. Use loss_fn, or override compute_loss.")
        return [name for name in names if not (training and name.endswith("_metrics"))]

    def _find_hooks(self, *, predicts: bool) -> Hooks[Item] | None:
        if not (names := self._hook_names(training=True)) and not predicts:
            return None
        self._announce(names)
        return self._create_hooks()

    def _create_hooks(self) -> Hooks[Item]:
        loss_func = self.compute_loss_func
        if smoothing := self.args.label_smoothing_factor:
            loss_func = functools.partial(LabelSmoother(smoothing), shift_labels=True)

        def enter(work: Pass | None) -> None:
            self._pass = work

        return Hooks(
            format=self._create_format(),
            collator=self.data_collator or self._default_collator,
            keeps_columns=self._keeps_columns,
            pad_token_id=self._pad_token_id,
            compute_loss=self.compute_loss,
            overridden="compute_loss" in self._hook_names(training=True),
            compute_loss_func=loss_func,
            loss_is_scaled=self.loss_is_scaled_for_ga,
            accelerator=self.accelerator,
            enter=enter,
        )

    def _create_predictions(self, *, keep: bool) -> Predictions | None:
        """What collects an evaluation's logits, if anything needs them. All ranks must call it."""
        names = self._hook_names(training=False)
        require_same("compare the hooks", {"the hooks": names}, "Give every rank the same ones.")
        wanted = self.compute_metrics and not self.args.prediction_loss_only
        if not (keep or wanted) or self._create_format() is None:
            if unused := [name for name in names if name.endswith("_metrics")]:
                reason = "prediction_loss_only is on" if self.compute_metrics else "there is no compute_metrics"
                logger.info(f"{unused[0]} has no effect on this evaluation: {reason}.")
            return None
        if wanted:
            self._announce(["compute_metrics"], "evaluation")
        return Predictions(self.args, self.compute_metrics, self.preprocess_logits_for_metrics, keep)

    def _announce(self, names: list[str], what: str = "every step") -> None:
        if new := [name for name in names if name not in self._announced]:
            self._announced.update(new)
            logger.warning(
                f"With {' and '.join(new)}, {what} takes the compatibility path, which is slower and needs more "
                "memory: rows are padded, and logits are whole. loss_fn keeps the fast path. See docs/hooks.md."
            )
