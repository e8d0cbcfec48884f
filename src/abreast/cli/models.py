"""Turning the model's flags into a trainer's arguments: how to load it, its adapter and its quantisation."""

import importlib.util
import re
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import BitsAndBytesConfig

from abreast.cli.arguments import ModelArguments
from abreast.cli.errors import as_input_error
from abreast.cli.sources import HUB_NAME
from abreast.errors import InputError, suggest
from abreast.model import loading

if TYPE_CHECKING:
    from peft import LoraConfig

_DTYPES = ("auto", "bfloat16", "float16", "float32")


def merge_init_kwargs(args: ModelArguments, model_init_kwargs: object) -> dict[str, object]:
    """Return the config's `model_init_kwargs`, with the flags that belong there."""
    kwargs = model_init_kwargs or {}
    if not isinstance(kwargs, dict):
        raise InputError(f"--model_init_kwargs needs a JSON object, not {kwargs!r:.60}.")
    if args.dtype not in (None, *_DTYPES):
        raise InputError(f"--dtype {args.dtype} is refused. Use one of {', '.join(_DTYPES)}.")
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
    _require_package("peft", "--use_peft")
    from peft import LoraConfig

    task_type = "SEQ_CLS" if method_name == "reward" else "CAUSAL_LM"
    if args.lora_task_type not in (None, task_type):
        raise InputError(f"--lora_task_type {args.lora_task_type} is refused: {method_name} trains a {task_type}.")
    target_modules: str | list[str] | None = args.lora_target_modules
    # peft takes a pattern, or "all-linear", only as a single string.
    if target_modules and len(target_modules) == 1 and re.search(r"[^\w.]", target_modules[0]):
        target_modules = target_modules[0]
    return LoraConfig(
        task_type=task_type,
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        target_modules=target_modules,
        target_parameters=args.lora_target_parameters,
        modules_to_save=args.lora_modules_to_save,
        use_rslora=args.use_rslora,
        use_dora=args.use_dora,
    )


def create_quantization_config(args: ModelArguments, method_name: str) -> BitsAndBytesConfig | None:
    if not (args.load_in_4bit or args.load_in_8bit):
        return None
    if args.load_in_4bit and args.load_in_8bit:
        raise InputError("--load_in_4bit and --load_in_8bit exclude each other. Remove one.")
    _require_package("bitsandbytes", "--load_in_4bit" if args.load_in_4bit else "--load_in_8bit")
    if method_name == "ppo":
        raise InputError("--load_in_4bit and --load_in_8bit are refused for ppo. Use --dtype bfloat16 and --use_peft.")
    return BitsAndBytesConfig(
        load_in_8bit=args.load_in_8bit,
        load_in_4bit=args.load_in_4bit,
        bnb_4bit_compute_dtype=None if args.dtype == "auto" else args.dtype,
        bnb_4bit_quant_type=args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=args.bnb_4bit_quant_storage,
    )


def _require_package(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is missing. Run: pip install {package}")
