"""What a trainer is made from. Finding it loads no weights, so a mistake shows before any process is launched."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import integrations

from abreast.cli import data, models, rewards
from abreast.cli.job import Job
from abreast.cli.mistakes import blamed_on, summary
from abreast.data.rows import Rows
from abreast.errors import InputError
from abreast.log import logger

# How transformers, peft and torch refuse a setting.
_REFUSALS = (ValueError, TypeError, OSError, ImportError)


@dataclass(frozen=True)
class Inputs:
    """`settings` are for the config, and `arguments` for the trainer."""

    job: Job
    splits: data.Splits
    settings: dict[str, Any]
    arguments: dict[str, Any]

    def config(self, kind: Any) -> Any:
        with blamed_on("The settings are refused", *_REFUSALS):
            return kind(**self.settings)

    def trainer(self, kind: Any, args: Any) -> Any:
        name = self.job.model.model_name_or_path
        with blamed_on(f"Training cannot be set up for {name}", *_REFUSALS):
            return kind(
                model=name, args=args, train_dataset=self.splits.train, eval_dataset=self.splits.test, **self.arguments
            )

    def train(self, trainer: Any) -> None:
        """Some settings are first read when `train` makes the optimizer and its schedule."""
        try:
            trainer.train()
        except _REFUSALS as error:
            if isinstance(error, InputError) or trainer.lr_scheduler is not None:
                raise
            raise InputError(f"The optimizer or its schedule cannot be made: {summary(error)}") from error

    @contextmanager
    def naming_rows(self) -> Iterator[None]:
        """Errors about a reward know a row only by its number. Add its file and line."""
        try:
            yield
        except InputError as error:
            if not (found := re.search(r"completions? of row (\d+)", str(error))):
                raise
            number, tables = int(found[1]), [rows for rows in self.splits if isinstance(rows, Rows)]
            places = ", or in evaluation ".join(rows[number].place for rows in tables if number < len(rows))
            raise InputError(f"{error} Row {number} is {places}." if places else str(error)) from error


def find(job: Job, *, users_code: bool = True) -> Inputs:
    """A launcher leaves `users_code` to its processes: it may load a model, which would stay in memory."""
    for note in job.notes:
        logger.info(note)
    _require_writable(Path(job.config.get("output_dir") or "trainer_output"))
    _require_tools(job.config)
    options, arguments = models.load_options(job), models.arguments(job)
    functions = [rewards.load(spec) for spec in job.rewards.reward or () if users_code or rewards.is_ready_made(spec)]
    splits = data.load(job, [name for function in functions for name in rewards.parameters(function)])
    models.require(job.model.model_name_or_path or "", options)
    if judge := job.rewards.reward_model_name_or_path:
        models.require(judge, {})
    if job.method.generates:
        arguments["reward_funcs"] = [judge, *functions] if judge else functions
    return Inputs(job, splits, {**job.config, "model_init_kwargs": options or None}, arguments)


def _require_tools(settings: dict[str, Any]) -> None:
    trackers = settings.get("report_to") or []
    for name in [trackers] if isinstance(trackers, str) else trackers:
        if name not in ("none", "all") and name not in integrations.get_available_reporting_integrations():
            raise InputError(f"--report_to {name} is not an installed tracker. Install it, or use --report_to none.")
    if (backend := settings.get("torch_compile_backend")) and backend not in torch.compiler.list_backends(()):
        raise InputError(f"--torch_compile_backend {backend} is unknown. Use one such as inductor.")


def _require_writable(folder: Path) -> None:
    """Or the run would find out at its end."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"--output_dir {folder} cannot be written: {nearest} is not a folder that you may write to.")
