"""`trainer.replay`: a step of an earlier run, computed again, with each row's loss and gradient norm."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_callback import DefaultFlowCallback

from abreast.algorithms.interface import Algorithm, Context, Item, MicroBatch, Result, Update
from abreast.callbacks.dispatcher import is_tracker
from abreast.callbacks.metrics_log import read_entries
from abreast.callbacks.spikes import RowLoss, rows_by_loss
from abreast.checkpoint import Checkpointer, directory
from abreast.checkpoint.checkpointer import read_run_record
from abreast.errors import InputError
from abreast.log import count, escape_controls, shorten
from abreast.metrics import Metrics
from abreast.model.network import Outputs
from abreast.train import Learner
from abreast.trainers import setup

if TYPE_CHECKING:
    from abreast.trainers.base import Trainer

_COMPARED = ("loss", "grad_norm", "reward")
# Another number of processes rounds differently, and the steps since the checkpoint add that up.
_TOLERANCE_IN_FLOAT32, _TOLERANCE_IN_16_BITS = 1e-3, 5e-2
_ROWS_PRINTED = 10


@dataclass(frozen=True)
class Replay:
    """Printing it gives the verdict, and the rows by loss and by gradient norm.

    Attributes:
        start: The checkpoint that it started from, or None for the start of the run.
        logged_step: The step of the log entry that covers `step`. None if the run ended before writing one.
        compared: Each metric of that entry, as it was logged and as it is now.
        rows: The step's rows that have a trained token, the highest mean loss a token first.
    """

    step: int
    start: Path | None
    logged_step: int | None
    compared: dict[str, tuple[float | None, float | None]]
    matches: bool
    rows: list[RowLoss]

    def __str__(self) -> str:
        lines = [f"Step {self.step}, computed again from {self.start or 'the start of the run'}."]
        if self.logged_step is None:
            lines.append("The log has no entry for it, so there is nothing to compare.")
        else:
            lines.append(
                f"It {'matches' if self.matches else 'does NOT match'} the log's entry at step {self.logged_step}:"
            )
            lines += [
                f"  {name}: {_number(old)} logged, {_number(new)} now" for name, (old, new) in self.compared.items()
            ]
        by_norm = sorted(self.rows, key=lambda row: -_nan_as_largest(row.grad_norm or 0.0))
        for title, rows in (("mean loss a token", self.rows), ("gradient norm", by_norm)):
            lines += ["", f"Its {count(len(rows), 'row')} by {title}:", "  loss/token   gradient   tokens  where"]
            for row in rows[:_ROWS_PRINTED]:
                lines.append(f"  {_number(row.loss):>10} {_number(row.grad_norm):>10} {row.tokens:>8,}  {row.place}")
                lines.append(f"      {shorten(row.text, 160)}")
            if len(rows) > _ROWS_PRINTED:
                lines.append(f"  and {len(rows) - _ROWS_PRINTED:,} more")
        return "\n".join(map(escape_controls, lines))


def replay_step(trainer: "Trainer[Item]", step: int) -> Replay:
    args, output_dir = trainer.args, Path(trainer.args.output_dir)
    record = read_run_record(output_dir)
    if not (isinstance(step, int) and step > 0):
        raise InputError(f"step={step!r} is refused. Steps count from 1.")
    checkpoints = directory.list_checkpoints(output_dir).items()
    resumable = [path for number, path in checkpoints if number < step and (path / directory.RUN_STATE).exists()]
    start = resumable[-1] if resumable else None
    entries = (entry for entry in read_entries(output_dir) if "learning_rate" in entry)
    logged = next((entry for entry in entries if cast(int, entry["step"]) >= step), None)
    last_step = cast(int, logged["step"]) if logged else step

    loop = trainer._assemble_loop(
        Checkpointer(args, trainer._engine, trainer.processing_class, start, record["identity"])
    )
    inspector = loop.learner.algorithm = _Inspector(loop.learner, step)
    replayed: dict[int, Mapping[str, float]] = {}
    loop.log = lambda entry: replayed.update({trainer.state.global_step: entry})
    loop.schedule = loop.schedule._replace(steps=min(loop.schedule.steps, last_step))

    # A script's own callbacks stay, since they may change the run. Nothing is tracked, shown or written.
    handler, callbacks = trainer.callback_handler, trainer.callback_handler.callbacks
    handler.callbacks = [*filter(_shapes_the_run, callbacks)]
    trainer._metrics_log.is_muted = True
    loop.skipped = {"should_save"} if loop.learner.optimizer.follows_metric else {"should_save", "should_evaluate"}
    try:
        with trainer._engine.training(), setup.deterministic_kernels(args.full_determinism):
            loop.run()
    finally:
        handler.callbacks = callbacks
    if trainer.state.global_step < step:
        raise InputError(f"There is no step {step}: the run ends with step {trainer.state.global_step}.")

    now = replayed.get(last_step, {})
    compared = {
        name: (cast(float | None, logged[name]), now.get(name)) for name in _COMPARED if logged and name in logged
    }
    tolerance = _TOLERANCE_IN_16_BITS if args.bf16 or args.fp16 else _TOLERANCE_IN_FLOAT32
    matches = bool(logged) and all(_is_close(old, new, tolerance) for old, new in compared.values())
    return Replay(step, start, last_step if logged else None, compared, matches, inspector.rows)


class _Inspector(Algorithm[Item]):
    """The learner's algorithm, which at one step takes its first update apart before making it."""

    def __init__(self, learner: Learner[Item], step: int) -> None:
        self._learner, self._algorithm, self._step = learner, learner.algorithm, step
        self.steps_per_batch = self._algorithm.steps_per_batch  # type: ignore[method-assign]
        self.rows: list[RowLoss] = []

    def step(self, batch: list[Item], context: Context) -> Result:
        inspector = self

        class Inspected:
            def __getattr__(self, name: str) -> Any:
                return getattr(context, name)

            def update(self, update: Update) -> Result:
                inspector.rows = inspector.rows or inspector._inspect(update, batch)
                return context.update(update)

        return self._algorithm.step(batch, cast(Context, Inspected()) if context.step + 1 == self._step else context)

    def _inspect(self, update: Update, batch: list[Item]) -> list[RowLoss]:
        learner, engine = self._learner, self._learner.engine

        def loss(indices: tuple[int, ...], outputs: Outputs) -> tuple[Tensor, Metrics]:
            return update.loss(MicroBatch([update.rows[i] for i in indices], indices, engine.device), outputs).value, {}

        rows = []
        for row in rows_by_loss(engine, learner.callbacks.handler.processing_class, update, batch):
            others = frozenset(itertools.chain(range(row.number), range(row.number + 1, len(update.rows))))
            engine.forward_backward(update.rows, loss, step=self._step - 1, skip=others)
            rows.append(row._replace(grad_norm=learner.optimizer.clip_grad_norm()))
            learner.optimizer.zero_grad()
        return rows


def _shapes_the_run(callback: TrainerCallback) -> bool:
    is_ours = type(callback).__module__.startswith("abreast.") and type(callback).__name__ != "SyncRefModelCallback"
    return isinstance(callback, DefaultFlowCallback) or not (is_ours or is_tracker(callback))


def _is_close(logged: float | None, now: float | None, tolerance: float) -> bool:
    if logged is None or now is None:  # the log holds null for what is not finite
        return logged is None and not (now is not None and math.isfinite(now))
    return math.isclose(logged, now, rel_tol=tolerance, abs_tol=tolerance / 100)


def _nan_as_largest(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _number(value: float | None) -> str:
    return "none" if value is None else f"{value:.6g}"
