"""The flags that a training script has besides its trainer's config: which model, which adapter, and which data.

The command has the same flags, so this imports nothing that is slow to load.
"""

import dataclasses
import importlib.util
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from abreast.errors import InputError
from abreast.log import logger

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import BitsAndBytesConfig

T = TypeVar("T")

_DTYPES = ("auto", "bfloat16", "float16", "float32")


class _Help(str):
    """Carries `requires`, because `HfArgumentParser` would hand any other metadata to argparse."""

    requires: str


def argument(default: T, help: str, *, requires: str = "") -> T:
    """Declare a flag. One that `requires` another has no effect unless that one is set."""
    text = _Help(help)
    text.requires = requires
    return dataclasses.field(default=default, metadata={"help": text})


def required_flag(field: dataclasses.Field[object]) -> str:
    """The name of the flag without which `field` has no effect, if there is one."""
    return getattr(field.metadata.get("help"), "requires", "")


@dataclass
class ModelConfig:
    """Which model to load, and how. `get_peft_config` and `get_quantization_config` read it."""

    model_name_or_path: str | None = argument(None, "A model or an adapter: a folder, or a name on the hub.")
    model_revision: str | None = argument(None, "Its branch, tag or commit on the hub.")
    dtype: str | None = argument("float32", "Load it as auto, bfloat16, float16 or float32.")
    attn_implementation: str | None = argument(None, "The attention that it is loaded with.")

    use_peft: bool = argument(False, "Train a LoRA adapter in place of the whole model.")
    lora_r: int = argument(16, "The adapter's rank.", requires="use_peft")
    lora_alpha: int = argument(32, "Scales its output, as lora_alpha / lora_r.", requires="use_peft")
    lora_dropout: float = argument(0.05, "Dropout on its input.", requires="use_peft")
    lora_target_modules: list[str] | None = argument(
        None, "Modules to adapt: names, a pattern, or all-linear.", requires="use_peft"
    )
    lora_target_parameters: list[str] | None = argument(None, "Parameters to adapt.", requires="use_peft")
    lora_modules_to_save: list[str] | None = argument(None, "Modules to train whole.", requires="use_peft")
    lora_task_type: str | None = argument("CAUSAL_LM", "SEQ_CLS for a reward model.", requires="use_peft")
    use_rslora: bool = argument(False, "Scale by the root of the rank.", requires="use_peft")
    use_dora: bool = argument(False, "Learn each weight's length apart from its direction.", requires="use_peft")

    load_in_8bit: bool = argument(False, "Quantise the frozen weights to 8 bits, with bitsandbytes.")
    load_in_4bit: bool = argument(False, "Or to 4 bits.")
    bnb_4bit_quant_type: str = argument("nf4", "nf4 or fp4.", requires="load_in_4bit")
    use_bnb_nested_quant: bool = argument(False, "Quantise the scales too.", requires="load_in_4bit")
    bnb_4bit_quant_storage: str | None = argument(None, "The type in which they are stored.", requires="load_in_4bit")

    def __post_init__(self) -> None:
        if isinstance(self.dtype, str) and self.dtype not in _DTYPES:
            raise InputError(f"--dtype {self.dtype} is refused. Use one of {', '.join(_DTYPES)}.")
        if self.bnb_4bit_quant_type not in ("nf4", "fp4"):
            raise InputError(f"--bnb_4bit_quant_type {self.bnb_4bit_quant_type} is refused. Use nf4 or fp4.")
        if self.load_in_4bit and self.load_in_8bit:
            raise InputError("--load_in_4bit and --load_in_8bit exclude each other. Remove one.")
        names = [self.lora_target_modules] if isinstance(self.lora_target_modules, str) else self.lora_target_modules
        # peft takes a pattern, or "all-linear", only as a single string, and a module's name only in a list.
        is_pattern = names and len(names) == 1 and re.search(r"[^\w.]", names[0])
        self.lora_target_modules = names[0] if is_pattern else names  # type: ignore[assignment, index]


@dataclass
class ScriptArguments:
    """Which data set a script loads."""

    dataset_name: str | None = argument(None, "A data set's name on the hub, or its folder.")
    dataset_config: str | None = argument(None, "The subset, on the hub.", requires="dataset_name")
    dataset_train_split: str = argument("train", "The split to train on.", requires="dataset_name")
    dataset_test_split: str = argument("test", "The split to evaluate on.")
    dataset_streaming: bool = argument(False, "Read rows as they are needed. It takes max_steps.")
    ignore_bias_buffers: bool = argument(False, "No effect: gradients are summed without the DDP wrapper.")


def get_peft_config(model_args: ModelConfig) -> "LoraConfig | None":
    """A trainer's `peft_config`. It is None without `use_peft`."""
    if not model_args.use_peft:
        _warn_of_dependents(model_args, "use_peft")
        return None
    _require_package("peft", "--use_peft")
    from peft import LoraConfig

    return LoraConfig(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=model_args.lora_target_modules,
        target_parameters=model_args.lora_target_parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def get_quantization_config(model_args: ModelConfig) -> "BitsAndBytesConfig | None":
    """A trainer's `quantization_config`. It is None without `load_in_4bit` or `load_in_8bit`."""
    from transformers import BitsAndBytesConfig

    if not model_args.load_in_4bit:
        _warn_of_dependents(model_args, "load_in_4bit")
        if not model_args.load_in_8bit:
            return None
        _require_package("bitsandbytes", "--load_in_8bit")
        return BitsAndBytesConfig(load_in_8bit=True)
    _require_package("bitsandbytes", "--load_in_4bit")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
        bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
        bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
        bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
    )


def _warn_of_dependents(model_args: ModelConfig, flag: str) -> None:
    for field in dataclasses.fields(model_args):
        if required_flag(field) == flag and getattr(model_args, field.name) != field.default:
            logger.warning(f"{field.name} has no effect: {flag} is off.")


def _require_package(package: str, flag: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f"{flag} needs a package that is missing. Run: pip install {package}")
