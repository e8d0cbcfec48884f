"""The flags that are not fields of a method's config, and the page of `--help-all`.

Flags that TRL has keep its names and defaults.
"""

import dataclasses
import enum
import functools
import textwrap
import typing
from dataclasses import dataclass
from typing import TypeVar

from abreast.cli.methods import Method

T = TypeVar("T")

# Fields that a config keeps for a script to read, and the flags to use instead. The command would ignore them.
SCRIPT_ONLY_FIELDS = {
    "model_name": "--model_name_or_path",
    "query_dataset": "--dataset_name",
    "reward_model": "--reward_model_name_or_path",
    "steps": "--max_steps",
    "do_predict": "--do_eval",
}
# Fields that take more types than their annotations say.
_EXTRA_TYPES = {"resume_from_checkpoint": bool, "scale_rewards": bool, "fsdp": bool | list[str]}
_HELP_WIDTH = 100
_HELP_INDENT = 30


def argument(default: T, help: str, *, requires: str = "") -> T:
    """Declare a flag. One that `requires` another has no effect unless that one is set."""
    return dataclasses.field(default=default, metadata={"help": help, "requires": requires})


@dataclass(frozen=True)
class ModelArguments:
    model_name_or_path: str | None = argument(None, "A model or an adapter: a folder, or a name on the hub.")
    model_revision: str | None = argument(None, "Its branch, tag or commit on the hub.")
    dtype: str | None = argument(None, "Load it as auto, bfloat16, float16 or float32. See docs/precision.md.")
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
    lora_task_type: str | None = argument(None, "SEQ_CLS for a reward model, and else CAUSAL_LM.", requires="use_peft")
    use_rslora: bool = argument(False, "Scale by the root of the rank.", requires="use_peft")
    use_dora: bool = argument(False, "Learn each weight's length apart from its direction.", requires="use_peft")

    load_in_8bit: bool = argument(False, "Quantise the frozen weights to 8 bits, with bitsandbytes.")
    load_in_4bit: bool = argument(False, "Or to 4 bits.")
    bnb_4bit_quant_type: str = argument("nf4", "nf4 or fp4.", requires="load_in_4bit")
    use_bnb_nested_quant: bool = argument(False, "Quantise the scales too.", requires="load_in_4bit")
    bnb_4bit_quant_storage: str | None = argument(None, "The type in which they are stored.", requires="load_in_4bit")


@dataclass(frozen=True)
class DataArguments:
    dataset_name: str | None = argument(None, "A JSONL, JSON, CSV, TSV, Parquet or text file, a folder, or a hub name.")
    dataset_config: str | None = argument(None, "The subset, on the hub.", requires="dataset_name")
    dataset_train_split: str = argument("train", "The split to train on.", requires="dataset_name")
    dataset_test_split: str = argument("test", "The split to evaluate on.")
    dataset_streaming: bool = argument(False, "Read rows as they are needed. It takes max_steps.")
    dataset_encoding: str | None = argument(
        None, "The files' encoding, such as gbk. By default Unicode or Windows-1252."
    )
    datasets: list[dict[str, object]] | None = argument(
        None, "A mixture, in place of dataset_name. See docs/command.md."
    )
    eval_dataset_name: str | None = argument(None, "Data to evaluate on, in place of a split.")
    test_split_size: float | None = argument(None, "Or hold this share, or this number, of the rows out.")
    columns: dict[str, str] | list[str] | None = argument(None, "Rename columns: prompt=question,completion=answer.")
    group_by: str | None = argument(None, "Where each line is one turn: the column that names its conversation.")
    speakers: dict[str, str] | list[str] | None = argument(
        None, "The roles of those who speak there: Kim=assistant,*=user."
    )
    as_chat: bool | None = argument(None, "Make plain prompts and answers into messages. By default only Alpaca's.")
    ignore_bias_buffers: bool = argument(False, "No effect: gradients are summed without the DDP wrapper.")


@dataclass(frozen=True)
class RewardArguments:
    reward: list[str] | None = argument(None, "Names in abreast.rewards, file.py:function or module.function.")
    reward_model_name_or_path: str | None = argument(None, "A reward model. It comes before the functions.")


@dataclass(frozen=True)
class LaunchArguments:
    processes: int | None = argument(None, "Processes on this machine. By default one for each GPU, or else one.")
    num_processes: int | None = argument(None, "Processes on all machines, as accelerate counts them.")
    accelerate_config: str | None = argument(None, "Launch through accelerate, with this config file.")
    env: dict[str, object] | None = argument(None, "Environment variables to set first.")


@dataclass(frozen=True)
class CheckArguments:
    json: bool = argument(False, "Print JSON, for scripts.")
    rows: int = argument(3, "How many rows to show.")
    samples: int = argument(2, "How many prompts to complete and score, where the method has rewards.")
    memory: str | None = argument(None, "A GPU's memory to plan for, such as 24GB. By default, this machine's.")


_HELP_TITLES = {
    ModelArguments: "Model",
    DataArguments: "Data",
    RewardArguments: "Rewards",
    LaunchArguments: "Launch",
    CheckArguments: "Check",
}


def argument_groups(method: Method) -> list[type]:
    """Return the dataclasses whose fields are the method's flags. The last is its config, which this imports."""
    rewards = [RewardArguments] if method.generates else []
    return [ModelArguments, DataArguments, *rewards, LaunchArguments, method.config_class]


@functools.cache
def field_types(group: type) -> dict[str, object]:
    """Return the type annotation of each field that a dataclass's constructor takes."""
    hints = typing.get_type_hints(group)
    for name in hints.keys() & _EXTRA_TYPES.keys():
        hints[name] |= _EXTRA_TYPES[name]
    return {field.name: hints[field.name] for field in dataclasses.fields(group) if field.init}


def format_full_help(method: Method, *extra_groups: type) -> str:
    """Return the page of `--help-all`. It imports the method's config, which is slow."""
    from abreast.configs.options import Use, use_of

    *groups, config = argument_groups(method)
    lines = [method.format_help()]
    for group in (*extra_groups, *groups):
        lines.append(f"\n{_HELP_TITLES[group]}:")
        lines.extend(map(_format_flag, dataclasses.fields(group)))
    lines.append("  Other flags of torchrun and of accelerate launch are passed on to them.")

    fields = [field for field in dataclasses.fields(config) if field.init and field.name not in SCRIPT_ONLY_FIELDS]
    lines.append(f"\n{config.__name__}:")
    lines.extend(_format_flag(field) for field in fields if use_of(field)[0] not in (Use.UNNEEDED, Use.REFUSED))
    for title, use in (("Accepted, without effect", Use.UNNEEDED), ("Refused", Use.REFUSED)):
        names = " ".join(f"--{field.name}" for field in fields if use_of(field)[0] is use)
        lines.append(f"\n{title}:")
        lines.append(textwrap.fill(names, _HELP_WIDTH, initial_indent="  ", subsequent_indent="  "))
    return "\n".join(lines)


def _format_flag(field: dataclasses.Field[object]) -> str:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if isinstance(default, enum.Enum):
        default = default.value
    help = field.metadata.get("help", "").replace("%%", "%")
    if default is not None and default is not False:
        help += f" Default: {default}."
    name = f"  --{field.name} ".ljust(_HELP_INDENT)
    return textwrap.fill(help, _HELP_WIDTH, initial_indent=name, subsequent_indent=" " * _HELP_INDENT) or name.rstrip()
