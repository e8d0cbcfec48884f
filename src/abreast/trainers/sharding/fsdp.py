"""`fsdp` and `fsdp_config`. Each key works, is refused by name, or is logged as having no effect."""

import os
from typing import Any

from abreast.errors import InputError
from abreast.trainers.sharding.files import read, switched_on

_FROM_ACCELERATE = {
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
# Whether each name for a strategy frees a block's weights after its forward pass.
_RESHARDS = {"true": True, "full_shard": True, "1": True, "false": False, "shard_grad_op": False, "2": False}
_WORKING = ("reshard_after_forward", "sharding_strategy", "activation_checkpointing", "transformer_layer_cls_to_wrap")
_UNNEEDED = {
    "version": "it is always FSDP2",
    "state_dict_type": "checkpoints have one format",
    "cpu_ram_efficient_loading": "only rank 0 ever reads the weights",
    "sync_module_states": "every rank always gets rank 0's weights",
    **dict.fromkeys(
        ("use_orig_params", "forward_prefetch", "backward_prefetch", "limit_all_gathers"), "FSDP2 has no such setting"
    ),
}


def settle(args: Any) -> None:
    """Leave `fsdp` true or unset, and all else in `fsdp_config`."""
    given = args.fsdp if isinstance(args.fsdp, list) else str(args.fsdp or "").split()
    words = [str(getattr(word, "value", word)).lower() for word in given if str(word).lower() != "false"]
    launched = switched_on(os.environ.get("ACCELERATE_USE_FSDP"))
    if not (words or launched):
        if args.fsdp_config:
            raise InputError("fsdp_config is refused without fsdp. Set fsdp=True, or remove it.")
        args.fsdp = None
        return
    if launched:  # or transformers would fill the ranks' empty models with zeros
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    config = {key: os.environ[name] for name, key in _FROM_ACCELERATE.items() if launched and name in os.environ}
    for word in words:
        if word in ("full_shard", "shard_grad_op"):
            config["reshard_after_forward"] = word
        elif word not in ("true", "auto_wrap"):
            raise InputError(f"fsdp={word!r} is refused. Use True, 'full_shard' or 'shard_grad_op'.")
    config |= {key.removeprefix("fsdp_"): value for key, value in read("fsdp_config", args.fsdp_config or {}).items()}
    args.fsdp, args.fsdp_config = True, config
    if switched_on(config.get("activation_checkpointing")):
        args.activation_checkpointing = args.gradient_checkpointing = True


def check(args: Any) -> None:
    for key, value in args.fsdp_config.items():
        unset = str(value).lower() in ("false", "none", "0", "[]")
        if key in ("reshard_after_forward", "sharding_strategy") and str(value).lower() not in _RESHARDS:
            raise InputError(f"fsdp_config: {key}={value!r} is refused. Use true or false: sharding spans all ranks.")
        if key == "auto_wrap_policy" and str(value).upper() != "TRANSFORMER_BASED_WRAP":
            raise InputError(f"fsdp_config: {key}={value!r} is refused: the model is sharded block by block.")
        if key not in (*_WORKING, *_UNNEEDED, "auto_wrap_policy") and not unset:
            raise InputError(f"fsdp_config: {key}={value!r} is refused. It takes {', '.join(_WORKING)}.")


def unneeded(args: Any) -> dict[str, str]:
    return {f"fsdp_config's {key}": _UNNEEDED[key] for key in args.fsdp_config or () if key in _UNNEEDED}


def reshards(args: Any) -> bool:
    named = (args.fsdp_config.get(key, True) for key in ("reshard_after_forward", "sharding_strategy"))
    return all(_RESHARDS[str(value).lower()] for value in named)


def wrapped_classes(args: Any) -> list[str]:
    names = args.fsdp_config.get("transformer_layer_cls_to_wrap") or []
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
