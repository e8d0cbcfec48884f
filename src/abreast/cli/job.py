"""Turning a command line into a `Job`: each flag goes to its dataclass or to the launcher, or is refused."""

import copy
import dataclasses
import os
import typing
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from abreast.cli.arguments import (
    NAMED_CONFIGS,
    SCRIPT_ONLY_FIELDS,
    CheckArguments,
    DataArguments,
    EvalArguments,
    LaunchArguments,
    LoadArguments,
    ModelArguments,
    RewardArguments,
    TaskArguments,
    argument_groups,
    field_types,
)
from abreast.cli.flags import Flag, accepted_types, parse_value, read_flags
from abreast.cli.methods import EVAL, METHODS, Method
from abreast.configs.script import required_flag
from abreast.errors import InputError, suggest

T = TypeVar("T")

_REPEATABLE_FLAGS = ("reward", "columns", "speakers")
_MAX_VARIABLE_BYTES = 2**17  # Linux's limit


@dataclass(frozen=True)
class Job:
    """Everything that a command line asks for."""

    method: Method
    model: ModelArguments
    data: DataArguments
    rewards: RewardArguments
    launch: LaunchArguments
    check: CheckArguments
    evaluation: EvalArguments
    config: dict[str, Any]  # the keyword arguments of the method's config
    launcher_flags: list[Flag]
    given: frozenset[str]  # the names of all flags that were given
    notes: list[str]  # on flags that have no effect

    @property
    def do_train(self) -> bool:
        return self.config.get("do_train", True)

    @property
    def do_eval(self) -> bool:
        return bool(
            not self.do_train
            or self.config.get("do_eval")
            or self.config.get("eval_on_start")
            or self.config.get("eval_strategy", "no") != "no"
            or self.data.eval_dataset_name
            or self.data.test_split_size
        )

    @property
    def use_cpu(self) -> bool:
        return self.config.get("use_cpu", False)


def parse_job(method: Method, argv: list[str], *extra_groups: type) -> Job:
    """Parse and check a method's flags, and those of any `extra_groups`.

    It sets the variables of `--env` before it imports torch, so callers must not import torch first.
    """
    return create_job(method, _read_and_set_environment(argv), extra_groups)


def parse_evaluation(argv: list[str]) -> Job | tuple[str, TaskArguments]:
    """Parse `RUN FLAGS` of `abreast eval`: GRPO's flags, or with `--tasks` those for lm-eval.

    A YAML file may be a training run's. Its model, its output folder and what concerns only training are left out.
    """
    run, rest = _split_run("eval", argv)
    flags = _read_and_set_environment(rest)
    if any(flag.name == "tasks" for flag in flags):
        return run, _parse_group("eval --tasks", flags, TaskArguments)
    from abreast.trained.evaluation import SETTINGS

    typed = {flag.name for flag in flags if not flag.from_file}
    training = field_types(argument_groups(EVAL)[-1]).keys() - {*SETTINGS, "data_seed", "output_dir"}
    training |= field_types(ModelArguments).keys() - {"dtype", "attn_implementation"}
    # On the command line these are about RUN and the evaluation, and in a file about the training run.
    of_training_run = {"output_dir", *field_types(LoadArguments)} - {"trust_remote_code"}
    if "dataset_name" in typed:
        of_training_run |= {"eval_dataset_name", "test_split_size", "datasets", "dataset_config"}
    kept, unused = [], []
    for flag in flags:
        if flag.name not in training | of_training_run or (flag.name in of_training_run and not flag.from_file):
            kept.append(flag)
        elif flag.from_file:
            unused.append(flag.name)
        else:
            raise InputError(f"{flag.origin} is for training, and eval does not train. Remove it.")
    fixed = [Flag("model_name_or_path", [run], "RUN"), Flag("do_train", ["false"], "eval")]
    job = create_job(EVAL, [*kept, *fixed], (EvalArguments,))
    if unused:
        job.notes.append(f"These settings of the training run have no effect on eval: {', '.join(unused)}.")
    return job


def parse_command(command: str, argv: list[str], group: type[T]) -> tuple[str, T]:
    """Parse `RUN FLAGS`, where the flags are the fields of one dataclass."""
    run, rest = _split_run(command, argv)
    return run, _parse_group(command, read_flags(rest), group)


def _split_run(command: str, argv: list[str]) -> tuple[str, list[str]]:
    if argv[0].startswith("--"):
        raise InputError(f"{command} needs a model first, as in: abreast {command} out {argv[0]} ...")
    return argv[0], argv[1:]


def _parse_group(command: str, flags: list[Flag], group: type[T]) -> T:
    annotations, values = typing.get_type_hints(group), {}
    for flag in (_resolve_negation(flag, annotations) for flag in flags):
        if flag.name not in annotations:
            hint = suggest(f"--{flag.name.lower()}", (f"--{name}" for name in annotations), "--help-all lists them.")
            raise InputError(f"{flag.origin} is not a setting of {command}.{hint}")
        values[flag.name] = parse_value(flag, annotations[flag.name])
    _check_required_flags(group, values)
    return group(**values)


def _read_and_set_environment(argv: list[str]) -> list[Flag]:
    flags = read_flags(argv)
    for flag in flags:
        if flag.name == "env":
            _set_environment(flag)
    return flags


def create_job(method: Method, flags: list[Flag], extra_groups: tuple[type, ...]) -> Job:
    values, launcher_flags = _assign_flags(flags, method, extra_groups)
    groups = (ModelArguments, DataArguments, RewardArguments, LaunchArguments, CheckArguments)
    notes = [note for group in groups for note in _check_required_flags(group, values[group])]
    notes += _apply_named_config(values[LaunchArguments], values[method.config_class], method)
    job = Job(
        method=method.configured(values[method.config_class]),
        model=ModelArguments(**values[ModelArguments]),
        data=DataArguments(**values[DataArguments]),
        rewards=RewardArguments(**values[RewardArguments]),
        launch=LaunchArguments(**values[LaunchArguments]),
        check=CheckArguments(**values[CheckArguments]),
        evaluation=EvalArguments(**values[EvalArguments]),
        config=values[method.config_class],
        launcher_flags=launcher_flags,
        given=frozenset(flag.name for flag in flags),
        notes=notes,
    )
    _validate_job(job)
    if job.config.get("full_determinism") and "OMP_NUM_THREADS" not in os.environ:
        import torch

        # Rounding depends on a process's threads, which would otherwise follow the number of processes.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)
    if job.data.ignore_bias_buffers:
        notes.append("ignore_bias_buffers has no effect: gradients are summed without the DDP wrapper.")
    if "dataset_test_split" in values[DataArguments] and not job.do_eval:
        notes.append("dataset_test_split has no effect: nothing asks for evaluation. Set eval_strategy or do_eval.")
    return job


def _apply_named_config(launch: dict[str, Any], config: dict[str, Any], method: Method) -> list[str]:
    """Put the settings that one of TRL's named accelerate configs stands for in its place. Return notes on it."""
    name = launch.get("accelerate_config")
    if name not in NAMED_CONFIGS or Path(name).is_file():
        return []
    del launch["accelerate_config"]
    settings = NAMED_CONFIGS[name]
    if settings and method is EVAL:
        return [f"accelerate_config={name} has no effect: each process of eval holds the whole model."]
    if engine := next((engine for engine in ("fsdp", "deepspeed") if config.get(engine)), None):
        raise InputError(f"--accelerate_config {name} and --{engine} both choose the engine. Remove one.")
    config |= copy.deepcopy(settings)
    notes = ["accelerate_config=fsdp1 runs on FSDP2."] if name == "fsdp1" else []
    if name == "single_gpu" and "num_processes" not in launch:
        launch.setdefault("processes", 1)
    if launch.keys().isdisjoint({"processes", "num_processes"}):
        notes.append(f"accelerate_config={name} starts one process for each GPU, where TRL's starts 8.")
    return notes


def _set_environment(flag: Flag) -> None:
    variables = typing.cast("dict[str, object] | None", parse_value(flag, dict | None))
    for name, value in (variables or {}).items():
        problem = f"{flag.origin} cannot set {name!r:.60}"
        if not name or "=" in name:
            raise InputError(f"{problem}: a variable's name is not empty, and has no = in it.")
        if not isinstance(value, str | int | float):
            shown = "nothing" if value is None else f"a {type(value).__name__}"
            raise InputError(f'{problem} to {shown}. Give text or a number, or "" for an empty value.')
        try:
            if len(os.fsencode(f"{name}={value}")) >= _MAX_VARIABLE_BYTES:
                raise ValueError(f"no process can be started with one of {_MAX_VARIABLE_BYTES:,} bytes or more")
            os.environ[name] = str(value)
        except ValueError as error:
            raise InputError(f"{problem}: {error}.") from None


def _assign_flags(
    flags: list[Flag], method: Method, extra_groups: tuple[type, ...]
) -> tuple[Mapping[type, dict[str, Any]], list[Flag]]:
    """Return the keyword arguments of each dataclass, and the flags that are for a launcher."""
    from abreast.cli.launch import launcher_flag_names

    groups = {name: group for group in (*argument_groups(method), *extra_groups) for name in field_types(group)}
    annotations = {name: field_types(group)[name] for name, group in groups.items()}
    values: dict[type, dict[str, object]] = defaultdict(dict)
    launcher_flags: dict[str, Flag] = {}
    for flag in _merge_repeats([_resolve_negation(flag, annotations) for flag in flags]):
        if flag.name in groups and flag.name in SCRIPT_ONLY_FIELDS:
            replacement = SCRIPT_ONLY_FIELDS[flag.name]
            raise InputError(f"{flag.origin} is refused: only a script would read it. Use {replacement}.")
        if flag.name in groups:
            values[groups[flag.name]][flag.name] = parse_value(flag, annotations[flag.name])
        elif flag.name in launcher_flag_names():
            launcher_flags[flag.name] = flag
        else:
            names = [name for name in groups if name not in SCRIPT_ONLY_FIELDS]
            hint = _unknown_flag_hint(flag, names, launcher_flag_names())
            raise InputError(f"{flag.origin} is not a setting of {method.name}.{hint}")
    return values, list(launcher_flags.values())


def _resolve_negation(flag: Flag, annotations: dict[str, object]) -> Flag:
    """`--no_packing` means `--packing false`."""
    name = flag.name.removeprefix("no_")
    if flag.name in annotations or name not in annotations or bool not in accepted_types(annotations[name]):
        return flag
    return flag._replace(name=name, values=[not parse_value(flag, bool)])


def _merge_repeats(flags: list[Flag]) -> list[Flag]:
    """The last of a repeated flag wins, except that `--reward a --reward b` means `--reward a b`."""
    merged: dict[tuple[str, bool], Flag] = {}
    for flag in flags:
        key = (flag.name, flag.from_file)
        if key in merged and flag.name in _REPEATABLE_FLAGS and not flag.from_file:
            flag = flag._replace(values=merged[key].values + flag.values)
        merged[key] = flag
    return list(merged.values())


def _unknown_flag_hint(flag: Flag, method_names: list[str], launcher_names: list[str]) -> str:
    """Return a sentence that names the commands that do take `flag`, or else a flag that it may be a typo of."""
    commands = [
        method.name
        for method in METHODS.values()
        if any(flag.name in field_types(group) for group in argument_groups(method))
    ]
    if flag.name in field_types(CheckArguments):
        commands.append("check")
    if commands and flag.name not in SCRIPT_ONLY_FIELDS:
        return f" It is for {', '.join(commands)}."
    dashes = "" if flag.from_file else "--"
    for names in (method_names, launcher_names):
        if hint := suggest(dashes + flag.name.lower(), (dashes + name for name in names)):
            return hint
    return " --help-all lists them."


def _check_required_flags(group: type, values: Mapping[str, object]) -> list[str]:
    """Refuse a flag without the one that it requires. Return a note if that is turned off, as YAML files often do."""
    notes = []
    for field in dataclasses.fields(group):
        required = required_flag(field)
        is_set = values.get(field.name, field.default) != field.default
        if required and is_set and not values.get(required):
            if values.get(required) is not False:
                raise InputError(f"--{field.name} would have no effect without --{required}. Add that, or remove it.")
            notes.append(f"{field.name} has no effect: {required} is off.")
    return notes


def _validate_job(job: Job) -> None:
    data, name = job.data, job.method.name
    if not job.model.model_name_or_path:
        raise InputError(f"{name} needs a model. Add --model_name_or_path, with a folder or a name on the hub.")
    if data.dataset_name and data.datasets:
        raise InputError("dataset_name and datasets both give the data. Remove one of them.")
    if not (data.dataset_name or data.datasets or (data.eval_dataset_name and not job.do_train)):
        raise InputError(f"{name} needs data. Add --dataset_name, with a file, a folder or a name on the hub.")
    if data.eval_dataset_name and data.test_split_size:
        raise InputError("--eval_dataset_name and --test_split_size both give the rows to evaluate. Remove one.")
    if job.config.get("resume_from_checkpoint") and not job.do_train:
        raise InputError("--resume_from_checkpoint is for training. To evaluate one, give it as --model_name_or_path.")
    if job.method.learns_from_teacher and not job.config.get("teacher_model_name_or_path"):
        raise InputError(f"{name} needs a teacher. Add --teacher_model_name_or_path, with a folder or a hub name.")
    if job.method.needs_rewards and not (job.rewards.reward or job.rewards.reward_model_name_or_path):
        raise InputError(f"{name} needs a reward. Add --reward, as in exact_match_reward or file.py:function.")
