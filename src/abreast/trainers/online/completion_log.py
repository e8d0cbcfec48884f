"""The latest generation batch: a sample of it with each log entry, and all of it with `log_completions`."""

import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from abreast.log import inert, logger, shortened, transcript
from abreast.loop.callbacks import Annotator
from abreast.ranks import world
from abreast.trainers.online.rollouts import Rollouts

FORMAT = 1
_SAMPLE = 4  # completions, of the batch's first rows
_LONGEST = 1200  # characters of each text in the sample

Rows = list[dict[str, Any]]


class CompletionLog(Annotator):
    def __init__(self, wanted: bool) -> None:
        self._wanted, self._failed = wanted, False
        self._rows: dict[bool, Rows] = {False: [], True: []}
        self._sample: Rows = []

    def record(
        self, rollouts: Rollouts, names: list[str], advantages: torch.Tensor | None, *, evaluation: bool
    ) -> None:
        """`advantages` is None where they are per token."""
        if world.rank():
            return
        kept = slice(None if self._wanted else _SAMPLE)
        generations = rollouts.rewards.shape[1]
        rewards = rollouts.rewards.flatten(0, 1)[kept].tolist()
        flat = [None] * len(rewards) if advantages is None else advantages.flatten()[kept].tolist()
        self._rows[evaluation] = [
            {
                "row": rollouts.prompts[number // generations].record.number,
                "prompt": rollouts.prompts[number // generations].record.fields["prompt"],
                "completion": reply,
                "rewards": {name: None if math.isnan(r) else r for name, r in zip(names, rewards[number], strict=True)},
                "advantage": flat[number],
                "extra": {column: values[number] for column, values in rollouts.extra.items()},
            }
            for number, reply in enumerate(rollouts.replies[kept])
        ]

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        evaluation = bool(self._rows[True])
        rows, self._rows[evaluation] = self._rows[evaluation], []
        self._sample = rows[:_SAMPLE]
        if rows and self._wanted:
            name = f"{'eval_' * evaluation}completions_{state.global_step:05d}.jsonl"
            path = Path(args.output_dir, "completions", name)
            try:
                _save(path, state.global_step, rows)
            except (OSError, TypeError, ValueError, RecursionError) as error:  # a run is worth more than its log
                if not self._failed:
                    logger.warning(f"{path} could not be written, and later ones may be missing: {error}.")
                self._failed = True
            _tabulate(args, state.global_step, rows)

    def notes(self) -> dict[str, Any]:
        brief = [
            {
                **row,
                **{name: shortened(row[name], _LONGEST) for name in ("prompt", "completion")},
                "extra": {
                    column: value if isinstance(value, int | float | None) else shortened(value, _LONGEST)
                    for column, value in row["extra"].items()
                },
            }
            for row in self._sample
        ]
        return {"_samples": brief} if brief else {}


def _save(path: Path, step: int, rows: Rows) -> None:
    """The file is whole, or it is not there."""
    text = "".join(json.dumps({"format": FORMAT, "step": step, **row}, default=str) + "\n" for row in rows)
    partial = path.with_name(".unfinished")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        partial.write_text(text)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _tabulate(args: Any, step: int, rows: Rows) -> None:
    """On the terminal, and in the trackers that take tables."""
    if args.log_unique_prompts:
        rows = list({transcript(row["prompt"]): row for row in reversed(rows)}.values())[::-1]
    columns = ["prompt", "completion", *rows[0]["rewards"], *rows[0]["extra"], "advantage"]
    cells = [
        [
            transcript(row["prompt"]),
            transcript(row["completion"]),
            *row["rewards"].values(),
            *row["extra"].values(),
            row["advantage"],
        ]
        for row in rows
    ]
    _show(step, columns, cells[: args.num_completions_to_print])
    for name in ("wandb", "trackio"):
        if name in args.report_to and (tracker := sys.modules.get(name)):
            tracker.log({"completions": tracker.Table(columns=columns, data=cells)})


def _show(step: int, columns: list[str], cells: list[list[Any]]) -> None:
    table = Table(title=f"Completions at step {step}", show_lines=True)
    for column in columns:
        table.add_column(Text(inert(column)), overflow="fold")
    for row in cells:
        texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        table.add_row(*(Text(inert(text, keep="\n\t")) for text in texts))
    if cells:
        with suppress(OSError):  # the output may be a file on a full disk
            Console().print(table)
