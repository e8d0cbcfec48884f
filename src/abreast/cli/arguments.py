"""The flags that are not fields of a method's config, and the page of `--help-all`.

Flags that TRL has keep its names and defaults.
"""

import dataclasses
import enum
import functools
import textwrap
import typing
from dataclasses import dataclass

from abreast.cli.methods import Method
from abreast.configs.script import ModelConfig, ScriptArguments, argument

# Fields that a config keeps for a script to read, and the flags to use instead. The command would ignore them.
SCRIPT_ONLY_FIELDS = {
    "model_name": "--model_name_or_path",
    "query_dataset": "--dataset_name",
    "reward_model": "--reward_model_name_or_path",
    "steps": "--max_steps",
    "do_predict": "--do_eval",
}
# TRL's named accelerate configs, and the fields that choose the same engine.
NAMED_CONFIGS: dict[str, dict[str, object]] = {
    "single_gpu": {},
    "multi_gpu": {},
    **{f"fsdp{version}": {"fsdp": True} for version in (1, 2)},
    **{f"zero{stage}": {"deepspeed": {"zero_optimization": {"stage": stage}}} for stage in (1, 2, 3)},
}
# Fields that take more types than their annotations say.
_EXTRA_TYPES = {"resume_from_checkpoint": bool, "scale_rewards": bool, "fsdp": bool | list[str]}
_HELP_WIDTH = 100
_HELP_INDENT = 30


@dataclass
class ModelArguments(ModelConfig):
    """A script's flags, but with no dtype or task by default, so that the trainer chooses."""

    dtype: str | None = argument(None, "Load it as auto, bfloat16, float16 or float32. See docs/precision.md.")
    lora_task_type: str | None = argument(None, "SEQ_CLS for a reward model, and else CAUSAL_LM.", requires="use_peft")


@dataclass
class DataArguments(ScriptArguments):
    dataset_name: str | None = argument(None, "A JSONL, JSON, CSV, TSV, Parquet or text file, a folder, or a hub name.")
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


@dataclass(frozen=True)
class RewardArguments:
    reward: list[str] | None = argument(None, "Names in abreast.rewards, file.py:function or module.function.")
    reward_model_name_or_path: str | None = argument(None, "A reward model. It comes before the functions.")


@dataclass(frozen=True)
class LaunchArguments:
    processes: int | None = argument(None, "Processes on this machine. By default one for each GPU, or else one.")
    num_processes: int | None = argument(None, "Processes on all machines, as accelerate counts them.")
    accelerate_config: str | None = argument(None, "A config file for accelerate, or a name such as zero2 or fsdp2.")
    env: dict[str, object] | None = argument(None, "Environment variables to set first.")


@dataclass(frozen=True)
class CheckArguments:
    json: bool = argument(False, "Print JSON, for scripts.")
    rows: int = argument(3, "How many rows to show.")
    samples: int = argument(2, "How many prompts to complete and score, where the method has rewards.")
    memory: str | None = argument(None, "A GPU's memory to plan for, such as 24GB. By default, this machine's.")


# The commands after training


@dataclass(frozen=True)
class LoadArguments:
    model_revision: str | None = argument(None, "RUN's branch, tag or commit on the hub.")
    trust_remote_code: bool = argument(False, "Run code that comes with the model.")
    load_in_8bit: bool = argument(False, "Quantise to 8 bits. abreast's QLoRA adapters say so themselves.")
    load_in_4bit: bool = argument(False, "Or to 4 bits.")
    bnb_4bit_quant_type: str = argument("nf4", "nf4 or fp4.", requires="load_in_4bit")
    use_bnb_nested_quant: bool = argument(False, "Quantise the scales too.", requires="load_in_4bit")


@dataclass(frozen=True)
class ChatArguments(LoadArguments):
    compare: bool = argument(False, "Show the base model's answer too.")
    base_model: str | None = argument(None, "Compare with this model instead.")
    system: str | None = argument(None, "A system prompt.")
    image: list[str] | None = argument(None, "Images to send with the first prompt. Later, type /image PATH.")
    as_chat: bool | None = argument(None, "false continues plain text, without the chat template.")
    max_completion_length: int = argument(512, "The most tokens in an answer.")
    temperature: float | None = argument(None, "0 takes the likeliest token. By default the model's.")
    top_p: float | None = argument(None, "Sample among the likeliest tokens that hold this much.")
    top_k: int | None = argument(None, "Sample among this many. 0 means all.")
    seed: int = argument(42, "Decides the samples.")
    chat_template_kwargs: dict[str, object] | None = argument(None, "JSON, passed to the chat template.")
    dtype: str | None = argument(None, "Load it as auto, bfloat16, float16 or float32.")


@dataclass(frozen=True)
class ExportArguments(LoadArguments):
    output_dir: str | None = argument(None, "Required: a new or empty folder.")
    format: str = argument("safetensors", "Or gguf, which comes with a Modelfile for Ollama.")
    dtype: str | None = argument(None, "bfloat16, float16 or float32. By default as it is stored.")
    quantize: str | None = argument(None, "For gguf: a type such as q8_0 or q4_k_m.")
    llama_cpp: str | None = argument(None, "For gguf: a clone of llama.cpp. By default $LLAMA_CPP.")
    check: bool = argument(True, "Compare the result's predictions with the trained model's.")


@dataclass(frozen=True)
class CompareArguments:
    compare: bool | None = argument(None, "Evaluate the base model too. By default, if it can be found.")
    base_model: str | None = argument(None, "Compare with this model instead.")


@dataclass(frozen=True)
class EvalArguments(CompareArguments):
    pass_threshold: float = argument(1.0, "The total reward with which a completion passes.")


@dataclass(frozen=True)
class TaskArguments(CompareArguments, LoadArguments):
    tasks: list[str] | None = argument(None, "Names of lm-eval's tasks.")
    include_path: str | None = argument(None, "A folder with YAML files of your own tasks.")
    num_fewshot: int | None = argument(None, "Examples in each prompt. By default the task's.")
    limit: int | None = argument(None, "The most examples of each task.")
    as_chat: bool = argument(False, "Put the prompts in the chat template.")
    batch_size: int = argument(8, "Requests in a batch.")
    output_dir: str | None = argument(None, "A new or empty folder. By default RUN/eval-N.")
    dtype: str | None = argument(None, "Load it as auto, bfloat16, float16 or float32.")


_HELP_TITLES = {
    ModelArguments: "Model",
    DataArguments: "Data",
    RewardArguments: "Rewards",
    LaunchArguments: "Launch",
    CheckArguments: "Check",
}


def argument_groups(method: Method) -> list[type]:
    """Return the dataclasses whose fields are the method's flags. The last is its config, which this imports."""
    rewards = [RewardArguments] if method.needs_rewards else []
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


def format_flags(group: type, *, full: bool) -> str:
    """Return the help on a group's flags. Unless it is `full`, those that say how to load the model are left out."""
    rare = field_types(LoadArguments)
    fields = sorted(dataclasses.fields(group), key=lambda field: field.name in rare)
    lines = [_format_flag(field) for field in fields if full or field.name not in rare]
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
