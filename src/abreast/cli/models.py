"""Turning the model's flags into a trainer's arguments: how to load it, its adapter and its quantisation."""

import dataclasses
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import BitsAndBytesConfig

from abreast.cli.arguments import ModelArguments
from abreast.cli.errors import as_input_error
from abreast.cli.sources import HUB_NAME
from abreast.configs.script import get_peft_config, get_quantization_config
from abreast.errors import InputError, suggest
from abreast.log import logger
from abreast.model import loading

if TYPE_CHECKING:
    from peft import LoraConfig

# The keys of an adapter's config, by their flags.
_ADAPTER_KEYS = {
    **{f"lora_{key}": key for key in ("r", "target_modules", "target_parameters", "modules_to_save")},
    **{key: key for key in ("lora_alpha", "lora_dropout", "use_rslora", "use_dora")},
}


def merge_init_kwargs(args: ModelArguments, model_init_kwargs: object) -> dict[str, object]:
    """Return the config's `model_init_kwargs`, with the flags that belong there."""
    kwargs = model_init_kwargs or {}
    if not isinstance(kwargs, dict):
        raise InputError(f"--model_init_kwargs needs a JSON object, not {kwargs!r:.60}.")
    flags = {"revision": args.model_revision, "dtype": args.dtype, "attn_implementation": args.attn_implementation}
    flags = {name: value for name, value in flags.items() if value is not None}
    for name, value in flags.items():
        if kwargs.get(name, value) != value:
            raise InputError(f"model_init_kwargs has {name}={kwargs[name]!r}, and a flag {value!r}. Remove one.")
    return {**flags, **kwargs}


def require_model(name: str, init_kwargs: dict[str, object]) -> None:
    """Raise unless a folder or the hub has this model or adapter. No weights are loaded."""
    path = Path(name)
    hint = suggest(name, (str(sibling) for sibling in path.parent.glob("*") if sibling.is_dir() and sibling != path))
    with as_input_error(f"There is no folder {name}.{hint} The hub answers", OSError, ValueError):
        may_be_model = not path.is_file() and (path.is_dir() or HUB_NAME.fullmatch(name))
        config_files = ("config.json", "adapter_config.json")
        if not (may_be_model and any(loading.find_file(name, file, init_kwargs) for file in config_files)):
            raise InputError(f"There is no model at {name}. Give a folder with config.json, or a hub name.{hint}")


def create_peft_config(args: ModelArguments, method_name: str) -> "LoraConfig | None":
    if not args.use_peft:
        return None
    task_type = "SEQ_CLS" if method_name == "reward" else "CAUSAL_LM"
    if args.lora_task_type not in (None, task_type):
        raise InputError(f"--lora_task_type {args.lora_task_type} is refused: {method_name} trains a {task_type}.")
    return get_peft_config(dataclasses.replace(args, lora_task_type=task_type))


def require_same_adapter(
    name: str, init_kwargs: dict[str, object], config: "LoraConfig", given: Container[str]
) -> None:
    """A saved adapter goes on training as it is, so the LoRA flags that were `given` may only repeat its settings."""
    from peft import PeftConfig

    saved = PeftConfig.from_json_file(loading.find_file(name, "adapter_config.json", init_kwargs))
    for flag, key in _ADAPTER_KEYS.items():
        wanted, actual = getattr(config, key), saved.get(key)
        if isinstance(wanted, set | list):
            wanted, actual = sorted(wanted), sorted(actual) if isinstance(actual, list) else actual
        # peft saves the names that "all-linear" stood for.
        if flag in given and wanted not in (actual, "all-linear"):
            raise InputError(
                f"--{flag} is refused: {name} is an adapter with {key}={actual!r}, and would go on training. Remove "
                f"the flag; or for a new adapter, run abreast export {name} --output_dir merged, and train that."
            )
    logger.info(f"{name} is an adapter already, and goes on training with its own settings.")


def create_quantization_config(args: ModelArguments, method_name: str) -> BitsAndBytesConfig | None:
    if not (args.load_in_4bit or args.load_in_8bit):
        return None
    if method_name == "ppo":
        raise InputError("--load_in_4bit and --load_in_8bit are refused for ppo. Use --dtype bfloat16 and --use_peft.")
    return get_quantization_config(args)
