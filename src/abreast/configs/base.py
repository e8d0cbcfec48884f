"""The settings that all trainers share."""

import math
import numbers
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from transformers import TrainingArguments
from transformers.trainer_pt_utils import AcceleratorConfig

from abreast import guard
from abreast.configs import options, sharding
from abreast.configs.options import Use, option
from abreast.data.pixels import MAX_PIXELS
from abreast.data.plan import Limit
from abreast.errors import InputError
from abreast.log import count
from abreast.ranks import world

# These step inside the backward pass, or need to be told when the model is evaluated.
_UNSERVED_OPTIMIZERS = ("layerwise", "lomo", "schedule_free")
_TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")


class Sizes(NamedTuple):
    step: int  # rows in a step: the global batch
    items: int  # read from the data set at a time
    rows: int  # that those items give, such as the completions of prompts


@dataclass(repr=False)
class Config(TrainingArguments):
    """`TrainingArguments`, with the fields that every trainer adds."""

    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *TrainingArguments._VALID_DICT_FIELDS,
        "activation_checkpointing_kwargs",
        "model_init_kwargs",
    ]

    if TYPE_CHECKING:  # TrainingArguments fills it in
        output_dir: str = ""

    global_batch_size: int | None = option(
        None, "Rows in a step, on any number of processes. Unset, the batch grows with the processes.", Use.FREE
    )
    max_tokens_per_micro_batch: int | None = option(
        None, "Bound a micro-batch by its tokens, in place of per_device_train_batch_size's rows.", Use.FREE
    )
    skip_bad_rows: bool = option(False, "Leave out rows that would be an error, and list them in the log.", Use.FREE)
    freeze_vision_tower: bool = option(
        False, "Train neither the vision tower nor its projector. An image is then encoded only once.", Use.FREE
    )
    max_image_pixels: int = option(MAX_PIXELS, "A row with a larger image is an error.", Use.FREE)
    fetch_image_urls: bool = option(False, "Download images that rows give by web address.", Use.FREE)
    logging_steps: float = option(10, "Steps between log entries, or a share of the run.", Use.FREE)
    bf16: bool | None = option(None, "Compute in bfloat16. By default on where a GPU has it, and off on a CPU.")  # type: ignore[assignment]
    fp16: bool | None = option(None, "Compute in float16, with loss scaling. By default on where a GPU has no bf16.")  # type: ignore[assignment]
    pure_bf16: bool = option(False, "Keep trained weights and moments in bfloat16, with stochastic rounding.")
    activation_checkpointing: bool | None = option(
        None, "Save memory by computing twice. Unset, only for as many blocks as memory requires.", Use.FREE
    )
    gradient_checkpointing: bool | None = option(None, "Another name for activation_checkpointing.", Use.FREE)
    activation_checkpointing_kwargs: dict[str, Any] | str | None = option(None, "Takes every_n_layers.", Use.FREE)
    gradient_checkpointing_kwargs: dict[str, Any] | str | None = option(
        None, "Another name for activation_checkpointing_kwargs.", Use.FREE
    )
    activation_offloading: bool = option(
        False, "For long rows: keep recomputed blocks' inputs in host memory, and use smaller tiles.", Use.FREE
    )
    restore_callback_states_from_checkpoint: bool = option(True, "A resume restores callbacks' state.", Use.FREE)
    model_init_kwargs: dict[str, Any] | str | None = option(None, "Passed to from_pretrained.", Use.FREE)
    trust_remote_code: bool = option(False, "Run code that comes with a model.", Use.FREE)
    router_aux_loss_coef: float | None = option(None, "Weight of the experts' balancing loss. By default the model's.")
    pad_to_multiple_of: int | str | None = option("auto", "tokens are packed, without padding", Use.UNNEEDED)

    def __post_init__(self) -> None:
        self._resolve_aliases()
        options.refuse_unsupported(self)
        options.refuse_non_finite(self)
        sharding.resolve(self)
        self._resolve_device()
        # Both must come first: TrainingArguments joins the process group.
        guard.install(output_dir=self.output_dir or "trainer_output", timeout=self.ddp_timeout)
        if self.ddp_backend != "mpi":
            device = torch.device("cpu") if self.use_cpu else torch.accelerator.current_accelerator()
            world.join(self.ddp_backend or world.backend_for(device), self.ddp_timeout)
        checkpointing = self.activation_checkpointing
        with _hiding_engines(self):
            super().__post_init__()
        self.activation_checkpointing = self.gradient_checkpointing = checkpointing  # it has made None into False
        self._n_gpu = min(self._n_gpu, 1)
        self.validate()

    def validate(self) -> None:
        """Trainers call this again, since a script may set fields after it has made the config."""
        options.refuse_unsupported(self)
        options.refuse_non_finite(self)
        sizes = ("global_batch_size", "max_tokens_per_micro_batch", "gradient_accumulation_steps", "max_image_pixels")
        for name in (*sizes, "per_device_train_batch_size", "per_device_eval_batch_size"):
            options.within(self, name, 1, whole=True)
        options.one_of(self, "train_sampling_strategy", "random", "sequential", "group_by_length")
        options.within(self, "neftune_noise_alpha", 0)
        options.within(self, "label_smoothing_factor", 0, 1)
        if "split_batches" in self._accelerator_settings():
            raise InputError("accelerator_config: split_batches is refused. global_batch_size pins the batch.")
        if (self._accelerator_settings().get("gradient_accumulation_kwargs") or {}).get("num_steps"):
            raise InputError("accelerator_config: num_steps is refused. Set gradient_accumulation_steps.")
        optimizer = str(getattr(self.optim, "value", self.optim))
        if any(word in optimizer for word in _UNSERVED_OPTIMIZERS):
            raise InputError(
                f"optim={optimizer!r} is refused: it needs a loop of its own. Use another, such as 'adamw_torch'."
            )
        if self.pure_bf16:
            self._check_pure_bf16(optimizer)
        self._check_recomputation()
        self._check_accumulation()
        sharding.validate(self)

    def unneeded(self) -> dict[str, str]:
        """The settings that were given and have no effect, with the reason for each."""
        reasons = options.changed_fields(self, Use.UNNEEDED) | sharding.unneeded(self)
        for name in self._accelerator_settings():
            reasons[f"accelerator_config's {name}"] = "every rank has the whole batch, and no Accelerator is made"
        if self.train_sampling_strategy == "group_by_length":
            reasons["train_sampling_strategy='group_by_length'"] = "tokens are packed, so rows are shuffled as usual"
        if self.activation_checkpointing is False and self.mapping("activation_checkpointing_kwargs"):
            reasons["activation_checkpointing_kwargs"] = "activation_checkpointing is off"
        return reasons

    def _accelerator_settings(self) -> dict[str, Any]:
        """Those of `accelerator_config` that were set."""
        given, defaults = self.accelerator_config or {}, vars(AcceleratorConfig())
        settings = given if isinstance(given, dict) else vars(given)
        return {name: value for name, value in settings.items() if value != defaults.get(name)}

    def _check_pure_bf16(self, optimizer: str) -> None:
        conflicts = {
            "fp16=True: it computes in bfloat16": self.fp16,
            "bf16=False: it computes in bfloat16": not self.bf16,
            f"optim={optimizer!r}: only AdamW rounds stochastically": optimizer not in _TORCH_ADAMW,
            "deepspeed at stage 1 or 2, which keeps float32 weights. Use fsdp=True": sharding.uses_deepspeed(self),
        }
        if conflict := next((text for text, found in conflicts.items() if found), None):
            raise InputError(f"pure_bf16=True is refused with {conflict}.")

    def _check_recomputation(self) -> None:
        given = self.mapping("activation_checkpointing_kwargs")
        if unknown := [
            name for name, value in given.items() if value and name not in ("every_n_layers", "use_reentrant")
        ]:
            raise InputError(
                f"activation_checkpointing_kwargs: {', '.join(unknown)} is refused. It takes every_n_layers."
            )
        if not (isinstance(every := given.get("every_n_layers", 1), numbers.Integral) and int(every) >= 0):
            raise InputError(f"activation_checkpointing_kwargs: every_n_layers={every!r} is refused. Use 1 or more.")
        if self.activation_offloading and self.recompute_every == 0:
            raise InputError(
                "activation_offloading=True is refused with activation_checkpointing=False: it moves the inputs of "
                "recomputed blocks. Leave activation_checkpointing unset."
            )
        if self.activation_offloading and not (self.use_cpu or self._on_cuda()):
            raise InputError("activation_offloading=True is refused: it needs a CUDA device. Set it to False.")

    def _check_accumulation(self) -> None:
        if self.gradient_accumulation_steps > 1 and self.global_batch_size not in (None, self._unpinned_batch_size()):
            raise InputError(
                f"global_batch_size={self.global_batch_size} fixes the batch, and gradient_accumulation_steps="
                f"{self.gradient_accumulation_steps} would make it {self._unpinned_batch_size()}. Remove the latter."
            )

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    @property
    def recompute_every(self) -> int | None:
        """Every n-th block is recomputed, none if 0, and as many as memory requires if None."""
        # A script may have set either name since the config was made.
        enabled = (
            self.gradient_checkpointing if self.activation_checkpointing is None else self.activation_checkpointing
        )
        if enabled is not None and not enabled:
            return 0
        return self.mapping("activation_checkpointing_kwargs").get("every_n_layers", 1 if enabled else None)

    @property
    def needs_reference(self) -> bool:
        """Whether the trainer keeps a reference model."""
        return False

    @property
    def has_constant_schedule(self) -> bool:
        return self.lr_scheduler_type.startswith("constant")

    @property
    def order_seed(self) -> int:
        return self.seed if self.data_seed is None else self.data_seed

    def mapping(self, name: str) -> dict[str, Any]:
        """A copy of a field that holds a dict, which may have been given as JSON."""
        value = getattr(self, name) or {}
        if not isinstance(value, dict):
            raise InputError(f"{name}={value!r} is refused. Use a dict, or a JSON object.")
        return dict(value)

    def sizes(self) -> Sizes:
        rows = self.global_batch_size or self._unpinned_batch_size()
        return Sizes(rows, rows, rows)

    def describe(self, sizes: Sizes) -> str:
        """The run's first log line."""
        return f"{self._describe_batch(sizes, 'row')} {self._describe_pins(global_batch_size=sizes.step)}"

    def describe_precision(self) -> str:
        """For the log, since the default depends on the device."""
        if self.pure_bf16:
            return "Precision: bf16, also of the trained weights and AdamW's moments, with stochastic rounding."
        if not self.fp16:
            return f"Precision: {'bf16' if self.bf16 else 'float32'}."
        reason = ", since this GPU has no bf16" if self._on_cuda() and not _has_bf16() else ""
        return f"Precision: fp16 with loss scaling{reason}. For float32, set fp16=False."

    def limit(self, *, evaluation: bool = False) -> Limit:
        if self.max_tokens_per_micro_batch:
            return Limit(math.inf, self.max_tokens_per_micro_batch)
        return Limit(self.per_device_eval_batch_size if evaluation else self.per_device_train_batch_size)

    def _describe_batch(self, sizes: Sizes, noun: str) -> str:
        return f"Global batch: {count(sizes.step, noun)}, on {count(world.size(), 'process', 'processes')}."

    def _describe_pins(self, **settings: int) -> str:
        listed = " and ".join(f"{name}={value}" for name, value in settings.items())
        if self.global_batch_size:
            return f"It is pinned by {listed}."
        return f"It grows with the processes: for the same run on any number, set {listed}."

    def _unpinned_batch_size(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * world.size()

    def _resolve_aliases(self) -> None:
        for suffix in ("", "_kwargs"):
            names = f"activation_checkpointing{suffix}", f"gradient_checkpointing{suffix}"
            new, old = (getattr(self, name) for name in names)
            if None not in (new, old) and new != old:
                raise InputError(f"{names[0]}={new!r} and {names[1]}={old!r} name one setting. Give only one of them.")
            for name in names:
                setattr(self, name, old if new is None else new)

    def _resolve_device(self) -> None:
        if sharding.is_true(os.environ.get("ACCELERATE_USE_MEGATRON_LM")):
            raise InputError("The accelerate config asks for Megatron-LM, which is refused. Use FSDP or DeepSpeed.")
        # Without this, accelerate would let every rank on a CPU believe that it is alone.
        on_cpu = sharding.is_true(os.environ.get("ACCELERATE_USE_CPU"))
        self.use_cpu = self.use_cpu or on_cpu or not torch.accelerator.is_available()
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if self.bf16 is None and launched not in ("no", "bf16", "fp16"):
            raise InputError(f"The launcher's mixed_precision={launched} is refused. Use bf16, fp16 or none.")
        if launched == "fp16" and not self.bf16:
            self.fp16 = True
        if self.bf16 is None:
            self.bf16 = not self.fp16 and (self.pure_bf16 or launched == "bf16" or (self._on_cuda() and _has_bf16()))
            if self.fp16 is None:
                self.fp16 = self._on_cuda() and not self.bf16
        self.fp16 = bool(self.fp16)
        if self.bf16 and self.fp16:
            raise InputError("bf16 and fp16 exclude each other. Choose one.")

    def _on_cuda(self) -> bool:
        return not self.use_cpu and torch.cuda.is_available()


@dataclass(repr=False)
class ReferenceConfig(Config):
    """For methods that can keep the policy near a reference model."""

    learning_rate: float = option(1e-6, "The peak learning rate.")
    disable_dropout: bool = option(True, "Turn dropout off, so that log-probs can be compared.")
    sync_ref_model: bool = option(False, "Move the reference towards the policy from time to time.")
    ref_model_mixup_alpha: float = option(0.6, "The policy's share in that mixture.")
    ref_model_sync_steps: int = option(512, "Steps between those moves.")

    @property
    def needs_reference(self) -> bool:
        return bool(getattr(self, "beta", True))

    def validate(self) -> None:
        super().validate()
        options.within(self, "ref_model_mixup_alpha", 0, 1)
        options.within(self, "ref_model_sync_steps", 1, whole=True)
        if self.sync_ref_model and self.pure_bf16 and self.ref_model_mixup_alpha <= 0.5:
            raise InputError(
                f"pure_bf16=True is refused with ref_model_mixup_alpha={self.ref_model_mixup_alpha}: in bfloat16, "
                "the reference's small moves would be rounded away. Use more than 0.5."
            )
        if self.sync_ref_model and not self.needs_reference:
            no_beta = getattr(self, "beta", None) == 0
            reason = "with beta=0 there is no reference. Set beta" if no_beta else "this method has no reference"
            raise InputError(f"sync_ref_model=True is refused: {reason}.")


def _has_bf16() -> bool:
    """In hardware. An older GPU emulates it, more slowly than it computes in float32."""
    return torch.cuda.is_bf16_supported(including_emulation=False)


@contextmanager
def _hiding_engines(config: Config) -> Iterator[None]:
    """Told of them, transformers and accelerate would set up engines of their own."""
    fields = config.fsdp, config.fsdp_config, config.deepspeed
    switches = [f"ACCELERATE_USE_{engine}" for engine in ("FSDP", "DEEPSPEED")]
    variables = {name: os.environ.pop(name) for name in switches if name in os.environ}
    config.fsdp = config.fsdp_config = config.deepspeed = None
    try:
        yield
    finally:
        config.fsdp, config.fsdp_config, config.deepspeed = fields
        os.environ.update(variables)
