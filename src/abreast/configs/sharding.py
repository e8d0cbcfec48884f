"""The fields `fsdp`, `fsdp_config` and `deepspeed`, or what an accelerate config file has put in their place.

Each key works, is refused by name, or is logged as having no effect. The trainer's config decides the batch, the
precision and the optimizer, so a DeepSpeed file may only agree with it. A file for ZeRO stage 3 runs on FSDP2.
"""

from __future__ import annotations

import copy
import importlib.util
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abreast.errors import InputError
from abreast.ranks import world

if TYPE_CHECKING:
    from abreast.configs.base import Config

_FSDP_VARIABLES = {
    "FSDP_RESHARD_AFTER_FORWARD": "reshard_after_forward",
    "FSDP_SHARDING_STRATEGY": "sharding_strategy",
    "FSDP_OFFLOAD_PARAMS": "cpu_offload",
    "FSDP_AUTO_WRAP_POLICY": "auto_wrap_policy",
    "FSDP_TRANSFORMER_CLS_TO_WRAP": "transformer_layer_cls_to_wrap",
    "FSDP_ACTIVATION_CHECKPOINTING": "activation_checkpointing",
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": "activation_checkpointing_offload",
    "FSDP_IGNORED_MODULES": "ignored_modules",
    "FSDP_STATE_DICT_TYPE": "state_dict_type",
}
_FSDP_STRATEGY_KEYS = ("reshard_after_forward", "sharding_strategy")
_FSDP_OFFLOAD_KEYS = ("cpu_offload", "offload_params")
_FSDP_SUPPORTED = (
    *_FSDP_STRATEGY_KEYS,
    *_FSDP_OFFLOAD_KEYS,
    "dp_replicate_size",
    "activation_checkpointing",
    "transformer_layer_cls_to_wrap",
)
_FSDP_UNNEEDED = {
    "version": "it is always FSDP2",
    "state_dict_type": "checkpoints have one format",
    "cpu_ram_efficient_loading": "each rank always reads only some of the blocks",
    "sync_module_states": "every rank always gets rank 0's weights",
    **dict.fromkeys(
        ("use_orig_params", "forward_prefetch", "backward_prefetch", "limit_all_gathers"), "FSDP2 has no such setting"
    ),
}
# Whether each name for a strategy frees a block's weights after its forward pass.
_RESHARDS = {
    **dict.fromkeys(("true", "full_shard", "1", "hybrid_shard", "4"), True),
    **dict.fromkeys(("false", "shard_grad_op", "2", "hybrid_shard_zero2", "5"), False),
}
_OFF = ("false", "none", "0", "[]")
_HYBRID_STRATEGIES = ("hybrid_shard", "4", "hybrid_shard_zero2", "5")

# The keys of `zero_optimization` that DeepSpeed gets as they are.
_ZERO_SUPPORTED = (
    "stage",
    "allgather_partitions",
    "allgather_bucket_size",
    "overlap_comm",
    "reduce_scatter",
    "reduce_bucket_size",
    "contiguous_gradients",
    "round_robin_gradients",
)
_ZERO3_OFFLOADS = ("zero_optimization.offload_optimizer", "zero_optimization.offload_param")
_ZERO3_TUNING = (
    *(key for key in _ZERO_SUPPORTED if key != "stage"),
    "sub_group_size",
    "stage3_prefetch_bucket_size",
    "stage3_param_persistence_threshold",
    "stage3_model_persistence_threshold",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
)
_ZERO3_UNNEEDED = {
    **{f"zero_optimization.{key}": "FSDP2 communicates a block at a time" for key in _ZERO3_TUNING},
    **{
        f"zero_optimization.stage3_gather_{width}_weights_on_model_save": "a model is always saved whole"
        for width in ("16bit", "fp16")
    },
}
_DEEPSPEED_UNNEEDED = {
    "steps_per_print": "abreast does the logging",
    "wall_clock_breakdown": "each log entry has the step's time by phase",
    "zero_allow_untested_optimizer": "the optimizer is checked here",
    "scheduler.params.total_num_steps": "the schedule spans the run",
    **dict.fromkeys(
        (f"fp16.{key}" for key in ("loss_scale_window", "initial_scale_power", "hysteresis", "min_loss_scale")),
        "the loss is scaled alike on every engine",
    ),
}
_DEEPSPEED_FIELDS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "bf16.enabled": "bf16",
    "fp16.enabled": "fp16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_DEEPSPEED_SCHEDULERS = {"linear": "WarmupDecayLR", "constant_with_warmup": "WarmupLR", "cosine": "WarmupCosineLR"}


def resolve(args: Config) -> None:
    """Leave `fsdp` True or None with its settings in the dict `fsdp_config`, and `deepspeed` a dict or None."""
    _resolve_fsdp(args)
    _resolve_deepspeed(args)


def validate(args: Config) -> None:
    """Refuse what no engine supports. It resolves the fields again, since a script may have set them since."""
    resolve(args)
    if args.fsdp and args.deepspeed:
        raise InputError("fsdp and deepspeed exclude each other. Choose one.")
    if args.full_determinism and (args.fsdp or args.deepspeed):
        raise InputError("full_determinism is refused with fsdp and deepspeed, which sum gradients their own way.")
    if args.fsdp:
        _validate_fsdp(args)
    if args.deepspeed:
        _validate_deepspeed(args)


def unneeded(args: Config) -> dict[str, str]:
    """The keys that were given and have no effect, with the reason for each."""
    fsdp = {f"fsdp_config's {key}": _FSDP_UNNEEDED[key] for key in _fsdp_config(args) if key in _FSDP_UNNEEDED}
    reasons = _DEEPSPEED_UNNEEDED | (_ZERO3_UNNEEDED if _is_zero3(args) else {})
    return fsdp | {f"deepspeed's {key}": reasons[key] for key in _deepspeed_settings(args) if key in reasons}


def is_true(value: object) -> bool:
    """For a setting that may be a bool, or the text of an environment variable."""
    return str(value).lower() in ("1", "true", "yes")


def _read_json(name: str, value: object) -> dict[str, Any]:
    """A copy of the field `name`, which is a dict, a JSON object, or the path of a file that holds one."""
    if isinstance(value, str | os.PathLike):
        inline = str(value).lstrip().startswith("{")
        try:
            # From bytes, JSON finds the encoding and any BOM by itself.
            value = json.loads(str(value) if inline else Path(value).read_bytes())
        except OSError as error:
            raise InputError(f"{name}: cannot read {value}: {error.strerror}. Give a JSON file, or a dict.") from None
        except ValueError as error:
            raise InputError(f"{name}: {'the text' if inline else value} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{name}={value!r} is refused. Use a dict, or the path of a JSON file.")
    return copy.deepcopy(value)


def _enum_text(value: object) -> str:
    return str(getattr(value, "value", value))


# FSDP2


def reshard_after_forward(args: Config) -> bool:
    config = _fsdp_config(args)
    return all(_RESHARDS[str(config.get(key, True)).lower()] for key in _FSDP_STRATEGY_KEYS)


def num_replicas(args: Config) -> int | None:
    """How many groups of ranks each hold the whole model. None for one on each host."""
    config = _fsdp_config(args)
    if size := config.get("dp_replicate_size"):
        return int(size)
    return None if any(str(config.get(key)).lower() in _HYBRID_STRATEGIES for key in _FSDP_STRATEGY_KEYS) else 1


def cpu_offload(args: Config) -> bool:
    """Whether shards stay in host memory. FSDP2 cannot offload the optimizer without the weights, or the reverse."""
    config, for_zero3 = _fsdp_config(args), bool(_offloaded_sections(_deepspeed_settings(args)))
    return for_zero3 or any(is_true(config.get(key)) for key in _FSDP_OFFLOAD_KEYS)


def pin_memory(args: Config) -> bool:
    """Whether offloaded shards are pinned. They are, unless a DeepSpeed file says otherwise."""
    settings = _deepspeed_settings(args)
    return all(settings.get(f"{section}.pin_memory") is not False for section in _offloaded_sections(settings))


def _offloaded_sections(settings: Mapping[str, object]) -> list[str]:
    return [section for section in _ZERO3_OFFLOADS if settings.get(f"{section}.device") == "cpu"]


def layer_classes_to_wrap(args: Config) -> list[str]:
    names = _fsdp_config(args).get("transformer_layer_cls_to_wrap") or []
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)


def _fsdp_config(args: Config) -> dict[str, Any]:
    return _read_json("fsdp_config", args.fsdp_config or {})


def _resolve_fsdp(args: Config) -> None:
    values = args.fsdp if isinstance(args.fsdp, list) else str(args.fsdp or "").split()
    options = [_enum_text(value).lower() for value in values if str(value).lower() != "false"]
    from_launcher = is_true(os.environ.get("ACCELERATE_USE_FSDP"))
    if not (options or from_launcher):
        if args.fsdp_config:
            raise InputError("fsdp_config is refused without fsdp. Set fsdp=True, or remove it.")
        args.fsdp = None
        return
    config: dict[str, object] = {}
    if from_launcher:
        # Or transformers would fill the other ranks' empty models with zeros.
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
        config |= {key: os.environ[variable] for variable, key in _FSDP_VARIABLES.items() if variable in os.environ}
        config |= _replicas_from_launcher()
    for option in options:
        if option in ("full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2"):
            config["reshard_after_forward"] = option
        elif option == "offload":
            config["cpu_offload"] = True
        elif option not in ("true", "auto_wrap"):
            raise InputError(
                f"fsdp={option!r} is refused. Use True, or 'full_shard', 'shard_grad_op', 'hybrid_shard' or "
                "'hybrid_shard_zero2', with or without 'offload'."
            )
    config |= {key.removeprefix("fsdp_"): value for key, value in _fsdp_config(args).items()}
    args.fsdp = True  # type: ignore[assignment]  # transformers accepts a bool, but annotates only a str
    args.fsdp_config = config
    if is_true(config.get("activation_checkpointing")):
        args.activation_checkpointing = args.gradient_checkpointing = True


def _replicas_from_launcher() -> dict[str, object]:
    """accelerate's `parallelism_config`, which is how it asks FSDP2 for hybrid sharding."""
    if not is_true(os.environ.get("ACCELERATE_USE_PARALLELISM_CONFIG")):
        return {}

    def size(kind: str) -> int:
        return int(os.environ.get(f"PARALLELISM_CONFIG_{kind.upper()}_SIZE", "1"))

    if kind := next((kind for kind in ("tp", "cp", "sp") if size(kind) > 1), None):
        raise InputError(f"parallelism_config: {kind}_size={size(kind)} is refused. Only rows are split among ranks.")
    return {"dp_replicate_size": size("dp_replicate")} if size("dp_replicate") > 1 else {}


def _validate_fsdp(args: Config) -> None:
    for key, value in _fsdp_config(args).items():
        refusal, text = f"fsdp_config: {key}={value!r} is refused", str(value).lower()
        if key in _FSDP_STRATEGY_KEYS and text not in _RESHARDS:
            raise InputError(f"{refusal}. Use true, false, 'hybrid_shard' or 'hybrid_shard_zero2'.")
        if key in _FSDP_OFFLOAD_KEYS and not is_true(value) and text not in _OFF:
            raise InputError(f"{refusal}. Use true or false.")
        if key == "dp_replicate_size" and value and not (type(value) is int and value > 0):
            raise InputError(f"{refusal}. Use a whole number of at least 1.")
        if key == "auto_wrap_policy" and text != "transformer_based_wrap":
            raise InputError(f"{refusal}: the model is sharded block by block.")
        if key not in (*_FSDP_SUPPORTED, *_FSDP_UNNEEDED, "auto_wrap_policy") and text not in _OFF:
            raise InputError(f"{refusal}. It takes {', '.join(_FSDP_SUPPORTED)}.")


# DeepSpeed


def uses_deepspeed(args: Config) -> bool:
    return bool(args.deepspeed) and not _is_zero3(args)


def zero_optimization(args: Config) -> dict[str, object]:
    """The section of that name in the config that DeepSpeed gets."""
    section = _read_json("deepspeed", args.deepspeed)["zero_optimization"]
    supported = {key: value for key, value in section.items() if key in _ZERO_SUPPORTED and value != "auto"}
    return {key: int(value) if key.endswith("_size") else value for key, value in supported.items()}


def _is_zero3(args: Config) -> bool:
    return _deepspeed_settings(args).get("zero_optimization.stage") == 3


def _deepspeed_settings(args: Config) -> dict[str, object]:
    """The DeepSpeed config with dotted keys, such as `bf16.enabled`."""
    return dict(_flatten(_read_json("deepspeed", args.deepspeed or {})))


def _flatten(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _resolve_deepspeed(args: Config) -> None:
    if not args.deepspeed and is_true(os.environ.get("ACCELERATE_USE_DEEPSPEED")):
        args.deepspeed = _deepspeed_from_launcher()
    args.deepspeed = _read_json("deepspeed", args.deepspeed) if args.deepspeed else None
    # A precision that the file names becomes the default.
    settings = _deepspeed_settings(args)
    bf16, fp16 = settings.get("bf16.enabled"), settings.get("fp16.enabled")
    if args.bf16 is None and not args.fp16 and True in (bf16, fp16):
        args.bf16, args.fp16 = bf16 is True, fp16 is True


def _deepspeed_from_launcher() -> str | dict[str, object]:
    """The config, or its path, that `accelerate launch` has left in the environment."""

    def variable(name: str, default: str = "none") -> str:
        return os.environ.get(f"ACCELERATE_{name}", default)

    if (path := variable("DEEPSPEED_CONFIG_FILE")).lower() != "none":
        return path
    config: dict[str, object] = {
        "zero_optimization": {
            "stage": int(variable("DEEPSPEED_ZERO_STAGE", "2")),
            "offload_optimizer": {"device": variable("DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE")},
            "offload_param": {"device": variable("DEEPSPEED_OFFLOAD_PARAM_DEVICE")},
        }
    }
    if (clipping := variable("GRADIENT_CLIPPING")) not in ("none", "auto"):
        config["gradient_clipping"] = float(clipping)
    # accelerate says 1 where its file says nothing.
    if (accumulation := variable("GRADIENT_ACCUMULATION_STEPS")) not in ("none", "auto", "1"):
        config["gradient_accumulation_steps"] = int(accumulation)
    return config


def _validate_deepspeed(args: Config) -> None:
    settings = _deepspeed_settings(args)
    if (stage := settings.get("zero_optimization.stage")) not in (1, 2, 3):
        raise InputError(f"deepspeed: zero_optimization.stage={stage} is refused. Use stage 1, 2 or 3.")
    accepted = {*(f"zero_optimization.{key}" for key in _ZERO_SUPPORTED), *_DEEPSPEED_UNNEEDED}
    if stage == 3:
        offloaded = _offloaded_sections(settings)
        accepted |= {
            *_ZERO3_UNNEEDED,
            *(f"{section}.{key}" for section in offloaded for key in ("device", "pin_memory")),
        }
    derived = _derive_deepspeed_settings(args)
    for key, value in settings.items():
        if value == "auto" or key in accepted:
            continue
        # An offload to no device may still carry its other keys.
        is_off = value in (False, None, "none") or settings.get(f"{key.rpartition('.')[0]}.device") == "none"
        if key in derived:
            field, expected = derived[key]
            if value != expected and str(value).lower() != str(expected).lower():
                raise InputError(
                    f"deepspeed: {key}={value!r} disagrees with {field}, which makes it {expected!r}. "
                    "Remove it, or set it to 'auto'."
                )
        elif not is_off:
            raise InputError(f"deepspeed: {key}={value!r} is refused. See docs/engines.md for the keys that work.")
    if stage != 3 and importlib.util.find_spec("deepspeed") is None:
        raise InputError('deepspeed is not installed. Install the extra: pip install ".[deepspeed]" in a clone.')


def _derive_deepspeed_settings(args: Config) -> dict[str, tuple[str, object]]:
    """For each DeepSpeed key that the trainer's config decides: the deciding field, and the value it gives."""
    scheduler = _enum_text(args.lr_scheduler_type)
    return {
        **{key: (field, getattr(args, field)) for key, field in _DEEPSPEED_FIELDS.items()},
        "train_batch_size": (f"the global batch on {world.size()} processes", args.sizes().step),
        "optimizer.type": ("optim", _enum_text(args.optim).partition("_")[0]),
        "optimizer.params.betas": ("adam_beta1 and adam_beta2", [args.adam_beta1, args.adam_beta2]),
        "scheduler.type": ("lr_scheduler_type", _DEEPSPEED_SCHEDULERS.get(scheduler, scheduler)),
    }
