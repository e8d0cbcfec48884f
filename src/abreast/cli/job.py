"""All that a command line asks for, read and checked."""

import dataclasses
import logging
import os
import sys
from dataclasses import dataclass
from typing import Any

from abreast.cli.flags import groups, sorting, values, words
from abreast.cli.methods import Method
from abreast.errors import InputError
from abreast.log import logger

_LONGEST_VARIABLE = 2**17  # Linux's limit


@dataclass(frozen=True)
class Job:
    """`config` has the fields of the method's config that were given. `notes` tell of flags that have no effect."""

    method: Method
    model: groups.Model
    data: groups.Data
    rewards: groups.Rewards
    launch: groups.Launch
    check: groups.Check
    config: dict[str, Any]
    launcher: list[words.Given]
    notes: list[str]

    @property
    def trains(self) -> bool:
        return self.config.get("do_train", True)

    @property
    def evaluates_on_the_way(self) -> bool:
        return self.config.get("eval_strategy", "no") != "no"

    @property
    def evaluates(self) -> bool:
        asked = self.config.get("do_eval") or self.config.get("eval_on_start") or not self.trains
        return bool(asked or self.evaluates_on_the_way or self.data.eval_dataset_name or self.data.test_split_size)


def read(method: Method, given_words: list[str], *more: type) -> Job:
    given = words.read(given_words)
    # Before anything is imported that reads the environment.
    for flag in given:
        if flag.name == "env":
            _set_environment(flag)
    settings, launcher = sorting.sort(given, method, *more)
    own: tuple[type, ...] = (groups.Model, groups.Data, groups.Rewards, groups.Launch, groups.Check)
    notes = [note for group in own for note in _idle(group, settings.get(group, {}))]
    made = {group.__name__.lower(): group(**settings.get(group, {})) for group in own}
    job = Job(method, config=settings[method.config], launcher=launcher, notes=notes, **made)
    _require_inputs(job)
    if job.config.get("full_determinism") and "OMP_NUM_THREADS" not in os.environ:
        _use_one_thread()
    if job.data.ignore_bias_buffers:
        notes.append("ignore_bias_buffers has no effect: gradients are summed without the DDP wrapper.")
    if "dataset_test_split" in settings[groups.Data] and not job.evaluates:
        notes.append("dataset_test_split has no effect: nothing asks for evaluation. Set eval_strategy or do_eval.")
    return job


def speak(aloud: bool) -> None:
    """Every process reads the same flags and files, so one is enough to tell of them."""
    logger.setLevel(logging.INFO if aloud else logging.ERROR)
    if not (aloud and sys.stderr.isatty()):
        import transformers

        transformers.logging.disable_progress_bar()


def _set_environment(flag: words.Given) -> None:
    for name, value in (values.read(flag, dict | None) or {}).items():
        refused = f"{flag.origin} cannot set {name!r:.60}"
        if not name or "=" in name:
            raise InputError(f"{refused}: a variable's name is not empty, and has no = in it.")
        if not isinstance(value, str | int | float):
            found = "nothing" if value is None else f"a {type(value).__name__}"
            raise InputError(f'{refused} to {found}. Give text or a number, or "" for an empty value.')
        try:
            if len(os.fsencode(f"{name}={value}")) >= _LONGEST_VARIABLE:
                raise ValueError(f"no process can be started with one of {_LONGEST_VARIABLE:,} bytes or more")
            os.environ[name] = str(value)
        except ValueError as error:
            raise InputError(f"{refused}: {error}.") from None


def _use_one_thread() -> None:
    """Rounding depends on a process's threads, which would otherwise follow the number of processes."""
    import torch

    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def _idle(group: type, given: dict[str, Any]) -> list[str]:
    """A flag is refused without the one that it needs. Files often turn that one off and keep the rest."""
    notes = []
    for field in dataclasses.fields(group):
        needs = field.metadata["needs"]
        if needs and given.get(field.name, field.default) != field.default and not given.get(needs):
            if given.get(needs) is not False:
                raise InputError(f"--{field.name} would have no effect without --{needs}. Add that, or remove it.")
            notes.append(f"{field.name} has no effect: {needs} is off.")
    return notes


def _require_inputs(job: Job) -> None:
    data, name = job.data, job.method.name
    if not job.model.model_name_or_path:
        raise InputError(f"{name} needs a model. Add --model_name_or_path, with a folder or a name on the hub.")
    if data.dataset_name and data.datasets:
        raise InputError("dataset_name and datasets both give the data. Remove one of them.")
    if not (data.dataset_name or data.datasets or (data.eval_dataset_name and not job.trains)):
        raise InputError(f"{name} needs data. Add --dataset_name, with a file, a folder or a name on the hub.")
    if data.eval_dataset_name and data.test_split_size:
        raise InputError("--eval_dataset_name and --test_split_size both give the rows to evaluate. Remove one.")
    if job.config.get("resume_from_checkpoint") and not job.trains:
        raise InputError("--resume_from_checkpoint is for training. To evaluate one, give it as --model_name_or_path.")
    if job.method.generates and not (job.rewards.reward or job.rewards.reward_model_name_or_path):
        raise InputError(f"{name} needs a reward. Add --reward, as in exact_match_reward or file.py:function.")
