"""Logs the latest generation batch: a few completions with each entry, and all of them with `log_completions`."""

import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from abreast.algorithms.interface import Rollouts
from abreast.configs.online import OnlineConfig
from abreast.data.image_rows import prompt_without_pixels, thumbnails
from abreast.log import escape_controls, logger, shorten, transcript
from abreast.ranks import world

FORMAT = 1
_NUM_EXCERPTS = 4  # completions that go into each entry of metrics.jsonl
_EXCERPT_CHARACTERS = 1200  # of each text there


class _Line(TypedDict):
    """One completion. `prompt` and `completion` are text or conversations."""

    row: int
    prompt: object
    completion: object
    rewards: dict[str, float | None]
    advantage: float | None
    extra: dict[str, object]
    images: NotRequired[list[str]]  # thumbnails as `data:` URLs, with a prompt's first completion


class CompletionLog(TrainerCallback):
    """Keeps rank 0's latest rollouts until the next log entry. `wanted` is the config's `log_completions`."""

    def __init__(self, wanted: bool, with_images: bool = True) -> None:
        self._wanted, self._with_images, self._warned = wanted, with_images, False
        self._limit = None if wanted else _NUM_EXCERPTS
        self._pending: dict[bool, list[_Line]] = {False: [], True: []}  # by whether they are an evaluation's
        self._latest: list[_Line] = []
        self._excerpts: list[_Line] = []

    def record(self, rollouts: Rollouts, *, evaluation: bool) -> None:
        """Keep these rollouts: in training in place of the last, and in an evaluation after them."""
        if world.rank() == 0:
            lines = self._latest = self._lines(rollouts)
            self._pending[evaluation] = [*self._pending[evaluation], *lines][: self._limit] if evaluation else lines

    def to_json(self, rollouts: Rollouts, advantages: torch.Tensor) -> str:
        """What `record_json` takes, for rollouts that a later step trains on. It is empty but on rank 0."""
        if world.rank() != 0:
            return ""
        pairs = zip(self._lines(rollouts), advantages.flatten().tolist(), strict=False)
        return json.dumps([{**line, "advantage": value} for line, value in pairs], default=str, skipkeys=True)

    def record_json(self, text: str) -> None:
        if text and world.rank() == 0:  # after a fault, another rank may have saved the checkpoint
            self._pending[False] = json.loads(text)

    def _lines(self, rollouts: Rollouts) -> list[_Line]:
        group_size = rollouts.rewards.shape[1]
        lines: list[_Line] = []
        for index, rewards in enumerate(rollouts.rewards.flatten(0, 1)[: self._limit].tolist()):
            record = rollouts.prompts[index // group_size].record
            named_rewards = zip(rollouts.reward_names, rewards, strict=True)
            line = _Line(
                row=record.number,
                prompt=prompt_without_pixels(record.fields) if record.pictures else record.fields["prompt"],
                completion=rollouts.replies[index],
                rewards={name: None if math.isnan(reward) else reward for name, reward in named_rewards},
                advantage=None,
                extra={column: values[index] for column, values in rollouts.extra.items()},
            )
            if self._with_images and record.pictures and not index % group_size:
                line["images"] = thumbnails(record.fields)
            lines.append(line)
        return lines

    def record_advantages(self, advantages: torch.Tensor) -> None:
        """Add `advantages` [group, completion] to the rollouts that were last recorded."""
        lines = self._latest
        for line, advantage in zip(lines, advantages.flatten()[: len(lines)].tolist(), strict=True):
            line["advantage"] = advantage

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        evaluation = bool(self._pending[True])
        lines, self._pending[evaluation] = self._pending[evaluation], []
        self._excerpts = lines[:_NUM_EXCERPTS]
        if not (lines and self._wanted):
            return
        config, step = cast(OnlineConfig, args), state.global_step
        prefix = "eval_" if evaluation else ""
        path = Path(config.output_dir, "completions", f"{prefix}completions_{step:05d}.jsonl")
        try:
            _write_file(path, step, lines)
        except (OSError, TypeError, ValueError, RecursionError) as error:  # a log must not end the run
            if not self._warned:
                logger.warning(f"{path} could not be written, and later ones may be missing: {error}.")
            self._warned = True
        _log_table(config, step, lines)

    def notes(self) -> dict[str, object]:
        """What `metrics.jsonl` adds to the entry that has just been logged."""
        return {"_samples": [_shorten(line) for line in self._excerpts]} if self._excerpts else {}


def _shorten(line: _Line) -> _Line:
    prompt = shorten(line["prompt"], _EXCERPT_CHARACTERS)
    completion = shorten(line["completion"], _EXCERPT_CHARACTERS)
    extra: dict[str, object] = {
        column: value if isinstance(value, int | float | None) else shorten(value, _EXCERPT_CHARACTERS)
        for column, value in line["extra"].items()
    }
    return {**line, "prompt": prompt, "completion": completion, "extra": extra}


def _write_file(path: Path, step: int, lines: list[_Line]) -> None:
    """Write the whole file, or leave none."""
    text = "".join(json.dumps({"format": FORMAT, "step": step, **line}, default=str) + "\n" for line in lines)
    unfinished = path.with_name(".unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        unfinished.write_text(text)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _log_table(config: OnlineConfig, step: int, lines: list[_Line]) -> None:
    """Print the completions as a table, and send it to the trackers that take tables."""
    if config.log_unique_prompts:
        first_lines: dict[str, _Line] = {}
        for line in lines:
            first_lines.setdefault(transcript(line["prompt"]), line)
        lines = list(first_lines.values())
    columns = ["prompt", "completion", *lines[0]["rewards"], *lines[0]["extra"], "advantage"]
    rows = []
    for line in lines:
        texts = transcript(line["prompt"]), transcript(line["completion"])
        rows.append([*texts, *line["rewards"].values(), *line["extra"].values(), line["advantage"]])
    if printed_rows := rows[: config.num_completions_to_print]:
        print_table(step, columns, printed_rows)
    for name in ("wandb", "trackio"):
        if name in (config.report_to or ()) and (tracker := sys.modules.get(name)):
            tracker.log({"completions": tracker.Table(columns=columns, data=rows)})


def print_table(step: int, columns: list[str], rows: list[list[object]]) -> None:
    table = Table(title=f"Completions at step {step}", show_lines=True)
    for column in columns:
        table.add_column(Text(escape_controls(column)), overflow="fold")
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        table.add_row(*(Text(escape_controls(cell, keep="\n\t")) for cell in cells))
    with suppress(OSError):  # the output may be a file on a full disk
        Console().print(table)
