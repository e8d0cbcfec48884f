"""`--help`, which fits a screen and imports nothing slow; and `--help-all`, which is made from the dataclasses."""

import dataclasses
import enum
import textwrap
from typing import Any

from abreast.cli.methods import Method

_WIDTH, _COLUMN = 100, 30
_INPUTS = {
    "--model_name_or_path NAME": "a folder, or a name on the hub",
    "--dataset_name DATA": "a file (JSONL, CSV, ...), a folder or a hub name",
    "--columns NEW=OLD,...": "rename columns, as in prompt=question",
    "--group_by COLUMN": "make conversations of a table with one turn a line",
    "--as_chat": "put plain prompts and answers in the chat template",
    "--eval_dataset_name DATA": "held-out rows to evaluate on",
}
_REWARDS = {"--reward NAME...": "required: exact_match_reward, file.py:function, ..."}
_RUN = {
    "--output_dir DIR": "where the model, checkpoints and metrics go",
    "--learning_rate X": "the peak learning rate",
    "--num_train_epochs N": "passes over the data; or set --max_steps",
    "--global_batch_size N": "rows in a step, on any number of processes",
    "--use_peft": "train a LoRA adapter",
    "--processes N": "how many to launch; by default one for each GPU",
    "--config FILE": "a YAML file of flags, without their dashes",
    "--help-all": "list every flag",
}


def asked(words: list[str], method: Method, *more: type) -> str | None:
    if "--help-all" in words or "--help_all" in words:
        return _whole(method, *more)
    return short(method) if not words or "--help" in words or "-h" in words else None


def short(method: Method) -> str:
    flags = _INPUTS | (_REWARDS if method.generates else {}) | method.usual_flags | _RUN
    forms = "; or ".join(", ".join(form) for form in method.forms[:3] if "_ids" not in form[0])
    return "\n".join(
        [
            f"usage: abreast {method.name} --model_name_or_path NAME --dataset_name DATA [FLAGS]\n",
            f"{method.summary.capitalize()}.",
            f"Columns: {forms}.\n",
            *(f"  {flag:<25}  {meaning}" for flag, meaning in flags.items()),
            f"\nTo see what a run would do: abreast check {method.name} ...",
        ]
    )


def _whole(method: Method, *more: type) -> str:
    from abreast.cli.flags.sorting import FOR_SCRIPTS, groups_of
    from abreast.configs.options import Use, use_of

    *own, config = groups_of(method)
    fields = [field for field in dataclasses.fields(config) if field.init and field.name not in FOR_SCRIPTS]
    lines = [short(method)]
    for group in (*more, *own):
        lines += [f"\n{group.__name__}:", *map(_entry, dataclasses.fields(group))]
    lines += ["  Other flags of torchrun and of accelerate launch are passed on to them.", f"\n{config.__name__}:"]
    lines += [_entry(field) for field in fields if use_of(field)[0] in (Use.SHAPES, Use.FREE)]
    for title, use in (("Accepted, without effect", Use.UNNEEDED), ("Refused", Use.REFUSED)):
        names = " ".join(f"--{field.name}" for field in fields if use_of(field)[0] is use)
        lines += [f"\n{title}:", textwrap.fill(names, _WIDTH, initial_indent="  ", subsequent_indent="  ")]
    return "\n".join(lines)


def _entry(field: dataclasses.Field[Any]) -> str:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    default = default.value if isinstance(default, enum.Enum) else default
    meaning = field.metadata.get("help", "").replace("%%", "%")
    meaning += "" if default is None or default is False else f" Default: {default}."
    start = f"  --{field.name} ".ljust(_COLUMN)
    return textwrap.fill(meaning, _WIDTH, initial_indent=start, subsequent_indent=" " * _COLUMN) or start.rstrip()
