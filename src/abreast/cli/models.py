"""The model's flags, as a trainer's arguments."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import transformers

from abreast.cli.flags.groups import Model
from abreast.cli.job import Job
from abreast.cli.mistakes import blamed_on
from abreast.errors import InputError, suggest
from abreast.model import loading

_DTYPES = ("auto", "bfloat16", "float16", "float32")


def load_options(job: Job) -> dict[str, Any]:
    """The config's `model_init_kwargs`, with the flags that belong there."""
    flags, given = job.model, job.config.get("model_init_kwargs") or {}
    if not isinstance(given, dict):
        raise InputError(f"--model_init_kwargs needs a JSON object, not {given!r:.60}.")
    if flags.dtype not in (None, *_DTYPES):
        raise InputError(f"--dtype {flags.dtype} is refused. Use one of {', '.join(_DTYPES)}.")
    own = {"revision": flags.model_revision, "dtype": flags.dtype, "attn_implementation": flags.attn_implementation}
    own = {name: value for name, value in own.items() if value is not None}
    for name in own.keys() & given.keys():
        if own[name] != given[name]:
            raise InputError(f"model_init_kwargs has {name}={given[name]!r}, and a flag {own[name]!r}. Remove one.")
    return own | given


def require(name: str, options: dict[str, Any]) -> None:
    """Make sure that there is such a model, without loading it."""
    folder = Path(name)
    hint = suggest(name, (str(other) for other in folder.parent.glob("*") if other.is_dir() and other != folder))
    with blamed_on(f"There is no folder {name}.{hint} The hub answers", OSError, ValueError):
        is_path = folder.is_file() or not (folder.is_dir() or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))
        if is_path or not any(loading.find_file(name, f, options) for f in ("config.json", "adapter_config.json")):
            raise InputError(f"There is no model at {name}. Give a folder with config.json, or a hub name.{hint}")


def arguments(job: Job) -> dict[str, Any]:
    made = {"peft_config": _adapter(job), "quantization_config": _quantization(job.model)}
    if made["quantization_config"] and job.method.name == "ppo":
        raise InputError("--load_in_4bit and --load_in_8bit are refused for ppo. Use --dtype bfloat16 and --use_peft.")
    return {name: value for name, value in made.items() if value is not None}


def _adapter(job: Job) -> Any:
    flags, task = job.model, "SEQ_CLS" if job.method.name == "reward" else "CAUSAL_LM"
    if not flags.use_peft:
        return None
    _need("peft", "--use_peft")
    import peft

    if flags.lora_task_type not in (None, task):
        raise InputError(f"--lora_task_type {flags.lora_task_type} is refused: {job.method.name} trains a {task}.")
    targets: Any = flags.lora_target_modules
    # peft takes a pattern, and "all-linear", only where they stand alone.
    if targets and len(targets) == 1 and re.search(r"[^\w.]", targets[0]):
        targets = targets[0]
    return peft.LoraConfig(
        task_type=task,
        r=flags.lora_r,
        lora_alpha=flags.lora_alpha,
        lora_dropout=flags.lora_dropout,
        target_modules=targets,
        target_parameters=flags.lora_target_parameters,
        modules_to_save=flags.lora_modules_to_save,
        use_rslora=flags.use_rslora,
        use_dora=flags.use_dora,
    )


def _quantization(flags: Model) -> Any:
    if not (flags.load_in_4bit or flags.load_in_8bit):
        return None
    if flags.load_in_4bit and flags.load_in_8bit:
        raise InputError("--load_in_4bit and --load_in_8bit exclude each other. Remove one.")
    _need("bitsandbytes", "--load_in_4bit" if flags.load_in_4bit else "--load_in_8bit")
    return transformers.BitsAndBytesConfig(
        load_in_8bit=flags.load_in_8bit,
        load_in_4bit=flags.load_in_4bit,
        bnb_4bit_compute_dtype=None if flags.dtype == "auto" else flags.dtype,
        bnb_4bit_quant_type=flags.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=flags.use_bnb_nested_quant,
        bnb_4bit_quant_storage=flags.bnb_4bit_quant_storage,
    )


def _need(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is missing. Run: pip install {package}")
