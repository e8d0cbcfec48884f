"""`deepspeed`. The trainer's config decides the batch, the precision and the optimizer, so the file may only agree."""

import importlib.util
import os
from collections.abc import Iterator
from typing import Any

from abreast.errors import InputError
from abreast.ranks import world
from abreast.trainers.sharding.files import read, switched_on

_PASSED_ON = """
    stage allgather_partitions allgather_bucket_size overlap_comm reduce_scatter reduce_bucket_size
    contiguous_gradients round_robin_gradients
""".split()  # noqa: SIM905
_UNNEEDED = {
    "steps_per_print": "abreast does the logging",
    "wall_clock_breakdown": "each log entry has the step's time by phase",
    "zero_allow_untested_optimizer": "the optimizer is checked here",
    "scheduler.params.total_num_steps": "the schedule spans the run",
    **dict.fromkeys(
        (f"fp16.{key}" for key in ("loss_scale_window", "initial_scale_power", "hysteresis", "min_loss_scale")),
        "the loss is scaled alike on every engine",
    ),
}


def settle(args: Any) -> None:
    """Leave `deepspeed` a dict or unset. A precision that it names becomes the default."""
    if not args.deepspeed and switched_on(os.environ.get("ACCELERATE_USE_DEEPSPEED")):
        args.deepspeed = _from_accelerate()
    args.deepspeed = read("deepspeed", args.deepspeed) if args.deepspeed else None
    named = dict(_leaves(args.deepspeed or {}))
    if args.bf16 is None and not args.fp16 and True in (named.get("bf16.enabled"), named.get("fp16.enabled")):
        args.bf16, args.fp16 = named.get("bf16.enabled") is True, named.get("fp16.enabled") is True


def check(args: Any) -> None:
    given = dict(_leaves(args.deepspeed))
    if (stage := given.get("zero_optimization.stage")) not in (1, 2):
        remedy = "Use fsdp=True, which also shards the weights" if stage == 3 else "Use stage 1 or 2"
        raise InputError(f"deepspeed: zero_optimization.stage={stage} is refused. {remedy}.")
    fixed, passed = _fixed(args), [f"zero_optimization.{key}" for key in _PASSED_ON]
    for key, value in given.items():
        if value == "auto" or key in (*passed, *_UNNEEDED):
            continue
        if key in fixed and str(value).lower() != str(fixed[key][1]).lower() and value != fixed[key][1]:
            raise InputError(
                f"deepspeed: {key}={value!r} disagrees with {fixed[key][0]}, which makes it {fixed[key][1]!r}. "
                "Remove it, or set it to 'auto'."
            )
        # An offload that goes nowhere may still carry its other keys.
        off = value in (False, None, "none") or given.get(f"{key.rpartition('.')[0]}.device") == "none"
        if key not in fixed and not off:
            raise InputError(f"deepspeed: {key}={value!r} is refused. See docs/engines.md for the keys that work.")
    if importlib.util.find_spec("deepspeed") is None:
        raise InputError('deepspeed is not installed. Install the extra: pip install ".[deepspeed]" in a clone.')


def unneeded(args: Any) -> dict[str, str]:
    return {f"deepspeed's {key}": _UNNEEDED[key] for key, _ in _leaves(args.deepspeed or {}) if key in _UNNEEDED}


def partitioning(args: Any) -> dict[str, Any]:
    """DeepSpeed's `zero_optimization`."""
    given = args.deepspeed["zero_optimization"].items()
    kept = {key: value for key, value in given if key in _PASSED_ON and value != "auto"}
    return {key: int(value) if key.endswith("_size") else value for key, value in kept.items()}


def _fixed(args: Any) -> dict[str, tuple[str, Any]]:
    """The keys that a field decides: that field, and the value it gives."""
    optimizer = str(getattr(args.optim, "value", args.optim)).partition("_")[0]
    schedule = str(getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type))
    names = {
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
    schedules = {"linear": "WarmupDecayLR", "constant_with_warmup": "WarmupLR", "cosine": "WarmupCosineLR"}
    return {
        **{key: (name, getattr(args, name)) for key, name in names.items()},
        "train_batch_size": (f"the global batch on {world.size()} processes", args.sizes().step),
        "optimizer.type": ("optim", optimizer),
        "optimizer.params.betas": ("adam_beta1 and adam_beta2", [args.adam_beta1, args.adam_beta2]),
        "scheduler.type": ("lr_scheduler_type", schedules.get(schedule, schedule)),
    }


def _leaves(config: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        yield from _leaves(value, f"{path}{key}.") if isinstance(value, dict) else [(f"{path}{key}", value)]


def _from_accelerate() -> Any:
    def said(name: str, default: str = "none") -> str:
        return os.environ.get(f"ACCELERATE_{name}", default)

    if said("DEEPSPEED_CONFIG_FILE").lower() != "none":
        return said("DEEPSPEED_CONFIG_FILE")
    offloads = {
        f"offload_{part}": {"device": said(f"DEEPSPEED_OFFLOAD_{part.upper()}_DEVICE")}
        for part in ("optimizer", "param")
    }
    config: dict[str, Any] = {"zero_optimization": {"stage": int(said("DEEPSPEED_ZERO_STAGE", "2")), **offloads}}
    if said("GRADIENT_CLIPPING") not in ("none", "auto"):
        config["gradient_clipping"] = float(said("GRADIENT_CLIPPING"))
    # accelerate says 1 where its file says nothing.
    if said("GRADIENT_ACCUMULATION_STEPS") not in ("none", "auto", "1"):
        config["gradient_accumulation_steps"] = int(said("GRADIENT_ACCUMULATION_STEPS"))
    return config
