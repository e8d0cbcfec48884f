"""`log_completions`: the latest generation batch, on the terminal, in a file and in the trackers."""

import json
import math
import re
import sys
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text
from transformers import TrainerCallback

from abreast.trainers.online.rollouts import Rollouts

FORMAT = 1


class CompletionLog(TrainerCallback):
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._rows: dict[bool, list[dict[str, Any]]] = {False: [], True: []}

    def record(
        self, rollouts: Rollouts, names: list[str], advantages: torch.Tensor | None, *, evaluation: bool
    ) -> None:
        """`advantages` is None where they are per token."""
        if not self._wanted:
            return
        generations = rollouts.rewards.shape[1]
        rewards = rollouts.rewards.flatten(0, 1).tolist()
        flat = [None] * len(rewards) if advantages is None else advantages.flatten().tolist()
        self._rows[evaluation] = [
            {
                "row": rollouts.prompts[number // generations].record.number,
                "prompt": rollouts.prompts[number // generations].record.fields["prompt"],
                "completion": reply,
                "rewards": {name: None if math.isnan(r) else r for name, r in zip(names, rewards[number], strict=True)},
                "advantage": flat[number],
                "extra": {column: values[number] for column, values in rollouts.extra.items()},
            }
            for number, reply in enumerate(rollouts.replies)
        ]

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        evaluation = bool(self._rows[True])
        rows, self._rows[evaluation] = self._rows[evaluation], []
        if not rows or not state.is_world_process_zero:
            return
        path = Path(args.output_dir, "completions", f"{'eval_' * evaluation}completions_{state.global_step:05d}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        lines = (json.dumps({"format": FORMAT, "step": state.global_step, **row}, default=str) for row in rows)
        path.write_text("\n".join(lines) + "\n")

        if args.log_unique_prompts:
            rows = list({_text(row["prompt"]): row for row in reversed(rows)}.values())[::-1]
        columns = ["prompt", "completion", *rows[0]["rewards"], *rows[0]["extra"], "advantage"]
        cells = [
            [
                _text(row["prompt"]),
                _text(row["completion"]),
                *row["rewards"].values(),
                *row["extra"].values(),
                row["advantage"],
            ]
            for row in rows
        ]
        _show(state.global_step, columns, cells[: args.num_completions_to_print])
        for tracker in (
            sys.modules[name] for name in ("wandb", "trackio") if name in args.report_to and name in sys.modules
        ):
            tracker.log({"completions": tracker.Table(columns=columns, data=cells)})


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in content)


def _show(step: int, columns: list[str], cells: list[list[Any]]) -> None:
    table = Table(title=f"Completions at step {step}", show_lines=True)
    for column in columns:
        table.add_column(_inert(column), overflow="fold")
    for row in cells:
        table.add_row(*(_inert(f"{cell:.3g}" if isinstance(cell, float) else str(cell)) for cell in row))
    if cells:
        Console().print(table)


def _inert(text: str) -> Text:
    """A model's output must not be taken for markup, or for commands to the terminal."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text))
