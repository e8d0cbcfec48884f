"""The training methods, and their `--help`. Nothing here imports a trainer until it is asked for."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import abreast

if TYPE_CHECKING:
    from abreast.configs.base import Config
    from abreast.trainers.base import Trainer

_PAIR = ("chosen", "rejected")
_PROMPT_ONLY = (("prompt",),)
_SFT_FORMATS = (("prompt", "completion"), ("messages",), ("text",), ("conversations",), ("input_ids",))

# The flags that `--help` lists.
_DATA_FLAGS = {
    "--model_name_or_path NAME": "a folder, or a name on the hub",
    "--dataset_name DATA": "a file (JSONL, CSV, ...), a folder or a hub name",
    "--columns NEW=OLD,...": "rename columns, as in prompt=question",
    "--group_by COLUMN": "make conversations of a table with one turn a line",
    "--as_chat": "put plain prompts and answers in the chat template",
    "--eval_dataset_name DATA": "held-out rows to evaluate on",
}
_LENGTH_FLAGS = {"--max_length N": "the most tokens in a row"}
_SFT_FLAGS = {**_LENGTH_FLAGS, "--packing": "fill each row with several examples"}
_PREFERENCE_FLAGS = {**_LENGTH_FLAGS, "--beta X": "how closely the model is held to where it started"}
_REWARD_FLAGS = {"--reward NAME...": "required: exact_match_reward, file.py:function, ..."}
_SAMPLING_FLAGS = {"--max_completion_length N": "the most tokens in a completion"}
_GROUP_FLAGS = {**_REWARD_FLAGS, "--num_generations N": "completions for each prompt", **_SAMPLING_FLAGS}
_ASYNC_FLAGS = {"--max_staleness N": "the lag, in steps", "--rollout_processes N": "how many of the processes generate"}
_TEACHER_FLAGS = {
    "--teacher_model_name_or_path": "required: the model to learn from",
    "--beta X": "0 for the forward KL, 1 for the reverse",
    "--use_dataset_completions": "read rows as sft does, and sample nothing",
}
_RUN_FLAGS = {
    "--output_dir DIR": "where the model, checkpoints and metrics go",
    "--learning_rate X": "the peak learning rate",
    "--num_train_epochs N": "passes over the data; or set --max_steps",
    "--global_batch_size N": "rows in a step, on any number of processes",
    "--use_peft": "train a LoRA adapter",
    "--processes N": "how many to launch; by default one for each GPU",
    "--config FILE": "a YAML file of flags, without their dashes",
    "--help-all": "list every flag",
}


@dataclass(frozen=True)
class Method:
    """`class_prefix` starts the names of its config and trainer. A row needs all the columns of one of `formats`."""

    class_prefix: str
    summary: str
    formats: tuple[tuple[str, ...], ...]
    help_flags: dict[str, str]
    optional_columns: tuple[str, ...] = ()
    command: str = ""  # where it is not `class_prefix` in lower case
    learns_from_teacher: bool = False

    @property
    def name(self) -> str:
        return self.command or self.class_prefix.lower()

    @property
    def generates(self) -> bool:
        """Whether it samples completions."""
        return self.formats == _PROMPT_ONLY

    @property
    def needs_rewards(self) -> bool:
        return self.generates and not self.learns_from_teacher

    def configured(self, config: dict[str, object]) -> "Method":
        """The method, with the formats that these settings make it read."""
        return replace(self, formats=_SFT_FORMATS) if config.get("use_dataset_completions") else self

    @property
    def config_class(self) -> "type[Config]":
        return getattr(abreast, f"{self.class_prefix}Config")

    @property
    def trainer_class(self) -> "type[Trainer[Any]]":
        return getattr(abreast, f"{self.class_prefix}Trainer")

    def format_help(self) -> str:
        """Return the page of `--help`, which fits one screen."""
        flags = _DATA_FLAGS | self.help_flags | _RUN_FLAGS
        formats = [", ".join(columns) for columns in self.formats[:3] if "_ids" not in columns[0]]
        return "\n".join(
            [
                f"usage: abreast {self.name} --model_name_or_path NAME --dataset_name DATA ...\n",
                f"{self.summary.capitalize()}.",
                f"Columns: {'; or '.join(formats)}.\n",
                *(f"  {flag:<25}  {help}" for flag, help in flags.items()),
                f"\nTo see what a run would do: abreast check {self.name} ...",
            ]
        )


METHODS = {
    method.name: method
    for method in (
        Method("SFT", "learn from examples", _SFT_FORMATS, _SFT_FLAGS),
        Method("GRPO", "learn from rewards, by comparing the completions of a prompt", _PROMPT_ONLY, _GROUP_FLAGS),
        Method(
            "AsyncGRPO",
            "learn from rewards, and sample ahead meanwhile",
            _PROMPT_ONLY,
            _REWARD_FLAGS | _ASYNC_FLAGS,
            command="async-grpo",
        ),
        Method("RLOO", "learn from rewards, with a leave-one-out baseline", _PROMPT_ONLY, _GROUP_FLAGS),
        Method("PPO", "learn from rewards, with a value head", _PROMPT_ONLY, _REWARD_FLAGS | _SAMPLING_FLAGS),
        Method("Distillation", "learn from a teacher model", _PROMPT_ONLY, _TEACHER_FLAGS, learns_from_teacher=True),
        Method(
            "DPO", "learn from chosen and rejected answers", (_PAIR,), _PREFERENCE_FLAGS, optional_columns=("prompt",)
        ),
        Method(
            "KTO",
            "learn from answers that are labelled good or bad",
            formats=(("prompt", "completion", "label"), _PAIR),
            help_flags=_PREFERENCE_FLAGS,
            optional_columns=("prompt",),
        ),
        Method(
            "Reward",
            "train a reward model on chosen and rejected answers",
            formats=(_PAIR, ("chosen_ids", "rejected_ids"), ("chosen_input_ids", "rejected_input_ids")),
            help_flags=_LENGTH_FLAGS,
            optional_columns=("prompt", "margin"),
        ),
    )
}
EVAL = replace(METHODS["grpo"], command="eval")
