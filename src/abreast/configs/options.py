"""What abreast does with each field of a config. No field is silently ignored.

A field of `TrainingArguments` that is listed nowhere, as one that a later release adds, is refused once it is set.
"""

import copy
import dataclasses
import enum
import json
import math
import numbers
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from transformers import TrainingArguments

from abreast.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T")


class Use(enum.Enum):
    SHAPES = "works, and shapes the run: all ranks must agree on it, and so must a resume"
    FREE = "works, and may differ on a resume"
    UNNEEDED = "accepted, and the log says why it has no effect"
    REFUSED = "an error that names it"


class _Help(str):
    """Carries the use, because `HfArgumentParser` would hand any other metadata to argparse."""

    use: Use


def option(default: T, help: str, use: Use = Use.SHAPES) -> T:
    """A config field. By default it shapes the run, so all ranks and a resume must agree on its value.

    For a field that is unneeded or refused, `help` gives the reason.
    """
    text = _Help(help)
    text.use = use
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={"help": text})
    return dataclasses.field(default=default, metadata={"help": text})


# These are read when `train` is called, so a script may still set them after it has made the trainer.
_READ_LATE = """
    num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args
    weight_decay adam_beta1 adam_beta2 adam_epsilon optim_target_modules max_grad_norm full_determinism
    dataloader_drop_last train_sampling_strategy neftune_noise_alpha label_smoothing_factor
"""
_SHAPES = f"{_READ_LATE} tf32 seed data_seed"
# The batch sizes are here because it is their product, the global batch, that shapes the run.
_FREE = """
    output_dir per_device_train_batch_size gradient_accumulation_steps per_device_eval_batch_size torch_compile
    torch_compile_backend torch_compile_mode torch_empty_cache_steps logging_strategy logging_first_step
    log_on_each_node logging_nan_inf_filter include_num_input_tokens_seen log_level log_level_replica disable_tqdm
    report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id eval_strategy eval_steps
    eval_delay eval_on_start prediction_loss_only save_only_model save_strategy save_steps save_total_limit
    load_best_model_at_end metric_for_best_model greater_is_better resume_from_checkpoint use_cpu ddp_backend
    ddp_timeout ddp_bucket_cap_mb do_train do_eval do_predict local_rank fsdp fsdp_config deepspeed
    remove_unused_columns include_for_metrics batch_eval_metrics eval_do_concat_batches accelerator_config
    push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
"""
_UNNEEDED = {
    "rows are read without a DataLoader": """
        dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
        dataloader_multiprocessing_context dataloader_in_order length_column_name
    """,
    "gradients are summed without the DDP wrapper": "ddp_find_unused_parameters ddp_broadcast_buffers ddp_static_graph",
    "predictions of any shape leave the device at once": "eval_use_gather_object eval_accumulation_steps",
    "evaluation runs at the precision of training, on the weights that train": "bf16_full_eval fp16_full_eval",
    "a rank that runs out of memory always tries again, with smaller micro-batches": "auto_find_batch_size",
    "a resumed run goes straight to its next batch": "ignore_data_skip",
    "targets are always in 'labels'": "label_names",
    "norms, rotary embeddings, the MLP and the head are fused already": "use_liger_kernel liger_kernel_config",
    "SIGTERM always saves a checkpoint": "enable_jit_checkpoint",
    "the sampler has a cache of its own, and training needs none": "use_cache",
}
_REFUSED = {
    "a model is split by fsdp or deepspeed only": "parallelism_config",
    "a rank's own count would make the loss depend on the number of processes": "average_tokens_across_devices",
    "rank 0 writes checkpoints, to a folder that all ranks share": "save_on_each_node",
    "its hooks stop one rank alone. A gradient that is not finite is traced to its weight without them": "debug",
    "its tracker spins on a core of its own, which slows every step. Use abreast check": "skip_memory_metrics",
}
# Bounds and thresholds, where infinity means that there is none. Every other number must be finite.
_UNBOUNDED = """
    max_grad_norm eval_delay epsilon epsilon_high delta off_policy_mask_threshold entropy_target entropy_coef_min
    entropy_coef_max reward_clip_range vllm_importance_sampling_clip_max vllm_importance_sampling_cap cliprange
    cliprange_value ratio_threshold score_clip target target_kl horizon
"""
# Dicts whose numbers are settings of the run. Others, such as model_init_kwargs, are passed on unread.
_NESTED_SETTINGS = ("lr_scheduler_kwargs", "generation_kwargs")
_UNKNOWN = (Use.REFUSED, "this release of abreast does not know it")
INHERITED = {
    **dict.fromkeys(_SHAPES.split(), (Use.SHAPES, "")),
    **dict.fromkeys(_FREE.split(), (Use.FREE, "")),
    **{name: (Use.UNNEEDED, reason) for reason, names in _UNNEEDED.items() for name in names.split()},
    **{name: (Use.REFUSED, reason) for reason, names in _REFUSED.items() for name in names.split()},
}


def use_of(field: dataclasses.Field[object]) -> tuple[Use, str]:
    if isinstance(text := field.metadata.get("help"), _Help):
        return text.use, text
    if field.name not in TrainingArguments.__dataclass_fields__:
        return Use.FREE, ""  # a script's own, in a subclass
    return INHERITED.get(field.name, _UNKNOWN)


def changed_fields(config: TrainingArguments, use: Use) -> dict[str, str]:
    """The fields with this `use` that were set, and the reason for each."""
    fields = (field for field in dataclasses.fields(config) if use_of(field)[0] is use)
    return {field.name: use_of(field)[1] for field in fields if not is_default(config, field)}


def refuse_unsupported(config: TrainingArguments) -> None:
    if refused := changed_fields(config, Use.REFUSED):
        lines = (f"{name}={getattr(config, name)!r} is refused: {reason}." for name, reason in refused.items())
        raise InputError(" ".join(lines))


def refuse_non_finite(config: TrainingArguments) -> None:
    """No setting may be NaN, and only a bound may be infinite."""
    unbounded = _UNBOUNDED.split() + ["num_train_epochs"] * (config.max_steps > 0)  # which max_steps overrides
    for field in dataclasses.fields(config):
        value = getattr(config, field.name, None)
        ours = isinstance(field.metadata.get("help"), _Help) or field.name in INHERITED
        if not ours or (isinstance(value, dict) and field.name not in _NESTED_SETTINGS):
            continue
        for number in _numbers(value):
            limit = math.inf if field.name in unbounded else sys.float_info.max
            if not abs(number) <= limit:  # type: ignore[operator]
                needed = "a number" if field.name in unbounded else "a finite number"
                raise InputError(f"{field.name}={value!r:.80} is refused. Use {needed}.")


def shaping(config: TrainingArguments) -> dict[str, object]:
    """The settings that shape the run, as JSON holds them."""
    names = (field.name for field in dataclasses.fields(config) if use_of(field)[0] is Use.SHAPES)
    return json.loads(json.dumps({name: getattr(config, name) for name in names}, default=_plain))


def refuse_late_changes(config: TrainingArguments, original: Mapping[str, object], live: Collection[str]) -> None:
    """`original` is what `shaping` gave when the trainer read the config. It reads the `live` fields at every step."""
    allowed = {*_READ_LATE.split(), *live}
    late = [name for name, value in shaping(config).items() if value != original[name] and name not in allowed]
    if late:
        raise InputError(f"{', '.join(late)} changed after the trainer was made, which is refused. Make a new trainer.")


def non_default(config: TrainingArguments, *names: str) -> list[str]:
    """Those of the named fields that differ from their defaults."""
    return [name for name in names if getattr(config, name) != _default(config.__dataclass_fields__[name])]


def one_of(config: TrainingArguments, name: str, *choices: str) -> None:
    if getattr(config, name) not in choices:
        raise InputError(f"{name}={getattr(config, name)!r} is refused. Use one of {', '.join(map(repr, choices))}.")


def within(
    config: "DataclassInstance",
    name: str,
    least: float,
    most: float = math.inf,
    *,
    whole: bool = False,
    optional: bool = False,
) -> None:
    """Check a number's range. None passes where it is the default, or the field is `optional`."""
    value = getattr(config, name)
    if value is None and (optional or config.__dataclass_fields__[name].default is None):
        return
    if not isinstance(value, numbers.Integral if whole else numbers.Real) or not least <= float(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name}={value!r} is refused. Use a {'whole ' * whole}number {bounds}.")


def _numbers(value: object) -> Iterator[numbers.Real]:
    if isinstance(value, numbers.Real):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _numbers(item)


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _default(field: dataclasses.Field[object]) -> object:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def is_default(config: TrainingArguments, field: dataclasses.Field[object]) -> bool:
    value, default = getattr(config, field.name), _default(field)
    # TrainingArguments rewrites it by itself.
    if field.name == "dataloader_pin_memory" and config.use_cpu:
        return True
    return value == default or not (value or default)
