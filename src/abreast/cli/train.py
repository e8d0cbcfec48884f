"""`abreast sft`, `abreast grpo` and the other methods: check the inputs, then launch processes or train in this one."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import transformers
from transformers.integrations import get_available_reporting_integrations

from abreast.cli import models, rewards
from abreast.cli.data import Splits, load_splits
from abreast.cli.errors import as_input_error, summarize_error
from abreast.cli.flags import read_flags
from abreast.cli.job import Job
from abreast.cli.launch import choose_launcher
from abreast.cli.sources import HUB_NAME
from abreast.data.rows import RowDataset
from abreast.errors import InputError
from abreast.log import logger
from abreast.model import loading

if TYPE_CHECKING:
    from abreast.configs.base import Config
    from abreast.trainers.base import Trainer

_SECRET_FLAGS = ("hub_token", "env")  # which the record for a replay leaves out
# What transformers, peft and torch raise for a bad setting.
_SETTING_ERRORS = (ValueError, TypeError, OSError, ImportError)


@dataclass(frozen=True)
class TrainerInputs:
    """Everything that a config and a trainer are built from."""

    model: str
    splits: Splits
    config_kwargs: dict[str, object]
    trainer_kwargs: dict[str, object]

    def create_trainer(
        self, config_class: "Callable[..., Config]", trainer_class: "Callable[..., Trainer]"
    ) -> "Trainer":
        with as_input_error("The settings are refused", *_SETTING_ERRORS):
            args = config_class(**self.config_kwargs)
        with as_input_error(f"Training cannot be set up for {self.model}", *_SETTING_ERRORS):
            datasets = {"train_dataset": self.splits.train, "eval_dataset": self.splits.test}
            return trainer_class(model=self.model, args=args, **datasets, **self.trainer_kwargs)


def run_job(job: Job, argv: list[str]) -> None:
    """Train, save and evaluate. If the job needs several processes, each parses the flags in `argv` again."""
    launcher = choose_launcher(job.launch, job.launcher_flags, use_cpu=job.use_cpu)
    configure_logging(verbose=launcher is None and os.environ.get("RANK", "0") == "0")
    if launcher:
        # A user's reward may load a model, which would stay in the launcher's memory.
        prepare_inputs(job, import_user_code=False)
        launcher.run([job.method.name, *argv])
        return

    inputs = prepare_inputs(job)
    trainer = inputs.create_trainer(job.method.config_class, job.method.trainer_class)
    flags = [(flag.name, flag.values) for flag in read_flags(argv) if flag.name not in _SECRET_FLAGS]
    trainer._command = {"method": job.method.name, "flags": flags}
    with locate_reward_errors(inputs.splits):
        if job.do_train:
            _train(trainer)
            trainer.save_model()
            logger.info(f"The model is saved in {trainer.args.output_dir}.")
        evaluated_steps = {entry["step"] for entry in trainer.state.log_history if "eval_runtime" in entry}
        if job.do_eval and trainer.state.global_step not in evaluated_steps:
            trainer.evaluate()
    if job.do_train and trainer.args.push_to_hub:
        trainer.push_to_hub(dataset_name=_hub_dataset_name(job))


def _hub_dataset_name(job: Job) -> str | None:
    """A model card links to its data set, which a local file cannot be."""
    name = job.data.dataset_name
    return name if name and HUB_NAME.fullmatch(name) and not Path(name).exists() else None


def configure_logging(*, verbose: bool) -> None:
    """Every process reads the same flags and files, so only one needs to be `verbose`."""
    logger.setLevel(logging.INFO if verbose else logging.ERROR)
    if not (verbose and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()


def prepare_inputs(job: Job, *, import_user_code: bool = True) -> TrainerInputs:
    """Check and open what the job names. This loads no weights, so a mistake shows before any process is launched."""
    _validate_settings(job)
    init_kwargs = models.merge_init_kwargs(job.model, job.config.get("model_init_kwargs"))
    peft_config = models.create_peft_config(job.model, job.method.name)
    trainer_kwargs: dict[str, object] = {}
    if (quantization_config := models.create_quantization_config(job.model, job.method.name)) is not None:
        trainer_kwargs["quantization_config"] = quantization_config

    splits, reward_funcs = load_inputs(job, import_user_code=import_user_code)
    if job.method.needs_rewards:
        trainer_kwargs["reward_funcs"] = reward_funcs
    model = job.model.model_name_or_path or ""
    models.require_model(model, init_kwargs)
    if peft_config is not None and loading.find_file(model, "adapter_config.json", init_kwargs):
        models.require_same_adapter(model, init_kwargs, peft_config, job.given)
    elif peft_config is not None:
        trainer_kwargs["peft_config"] = peft_config
    return TrainerInputs(model, splits, {**job.config, "model_init_kwargs": init_kwargs or None}, trainer_kwargs)


def load_inputs(job: Job, *, import_user_code: bool) -> tuple[Splits, list[rewards.RewardFunction | str]]:
    """Return the job's data, and its rewards: the name of any reward model, and then the functions."""
    for note in job.notes:
        logger.info(note)
    specs = [spec for spec in job.rewards.reward or () if import_user_code or not rewards.runs_user_code(spec)]
    functions = [rewards.load_reward(spec) for spec in specs]
    splits = load_splits(job, [name for function in functions for name in rewards.parameter_names(function)])
    if not (reward_model := job.rewards.reward_model_name_or_path):
        return splits, [*functions]
    models.require_model(reward_model, {})
    return splits, [reward_model, *functions]


@contextmanager
def locate_reward_errors(splits: Splits) -> Iterator[None]:
    """An error about a reward knows a row only by its number. Add its file and line."""
    try:
        yield
    except InputError as error:
        match = re.search(r"completions? of row (\d+)", str(error))
        if not match:
            raise
        index = int(match[1])
        places = [rows[index].place for rows in splits if isinstance(rows, RowDataset) and index < len(rows)]
        if not places:
            raise
        raise InputError(f"{error} Row {index} is {', or in evaluation '.join(places)}.") from error


def _train(trainer: "Trainer") -> None:
    """Some settings are first read when `train` creates the optimizer and its schedule."""
    try:
        trainer.train()
    except _SETTING_ERRORS as error:
        if isinstance(error, InputError) or trainer.lr_scheduler is not None:
            raise
        raise InputError(f"The optimizer or its schedule cannot be made: {summarize_error(error)}") from error


def _validate_settings(job: Job) -> None:
    """Refuse now what a run would find out only later, or at its end."""
    output_dir = Path(job.config.get("output_dir") or "trainer_output")
    absolute = output_dir.absolute()
    nearest = next(path for path in (absolute, *absolute.parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"--output_dir {output_dir} cannot be written: {nearest} is not a folder that you may write to."
        )

    report_to = job.config.get("report_to") or []
    for name in [report_to] if isinstance(report_to, str) else report_to:
        if name not in ("none", "all") and name not in get_available_reporting_integrations():
            raise InputError(f"--report_to {name} is not an installed tracker. Install it, or use --report_to none.")

    backend = job.config.get("torch_compile_backend")
    if backend and backend not in torch.compiler.list_backends(()):
        raise InputError(f"--torch_compile_backend {backend} is unknown. Use one such as inductor.")
