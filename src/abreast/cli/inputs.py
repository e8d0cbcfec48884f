"""What a trainer is made from. Finding it loads no weights, so a mistake shows before any process is launched."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abreast.cli import data, models, rewards
from abreast.cli.job import Job
from abreast.cli.mistakes import blamed_on
from abreast.data.rows import Rows
from abreast.errors import InputError
from abreast.log import logger


@dataclass(frozen=True)
class Inputs:
    """`settings` are for the config, and `arguments` for the trainer."""

    job: Job
    splits: data.Splits
    settings: dict[str, Any]
    arguments: dict[str, Any]

    def config(self, kind: Any) -> Any:
        with blamed_on("The settings are refused", ValueError, OSError, ImportError):
            return kind(**self.settings)

    def trainer(self, kind: Any, args: Any) -> Any:
        name = self.job.model.model_name_or_path
        with blamed_on(f"Training cannot be set up for {name}", ValueError, OSError, ImportError):
            return kind(
                model=name, args=args, train_dataset=self.splits.train, eval_dataset=self.splits.test, **self.arguments
            )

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
    options, arguments = models.load_options(job), models.arguments(job)
    functions = [rewards.load(spec) for spec in job.rewards.reward or () if users_code or rewards.is_ready_made(spec)]
    splits = data.load(job, [name for function in functions for name in rewards.parameters(function)])
    models.require(job.model.model_name_or_path or "", options)
    if judge := job.rewards.reward_model_name_or_path:
        models.require(judge, {})
    if job.method.generates:
        arguments["reward_funcs"] = [judge, *functions] if judge else functions
    return Inputs(job, splits, {**job.config, "model_init_kwargs": options or None}, arguments)


def _require_writable(folder: Path) -> None:
    """Or the run would find out at its end."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"--output_dir {folder} cannot be written: {nearest} is not a folder that you may write to.")
