"""The training loop. Every rank runs the same sequence of exchanges, whatever its data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from abreast import timing
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop import tokens
from abreast.loop.callbacks import Callbacks
from abreast.loop.feed import Batch, Feed, Order
from abreast.loop.learner import Learner
from abreast.loop.schedule import ENDLESS, Schedule
from abreast.metrics import Metrics, Sum, combine, report


@dataclass
class Progress:
    """Where a run stands after its last complete step. Nothing in it depends on the rank."""

    epoch: int = 0
    batch: int = 0
    part: int = 0
    steps_in_epoch: int = 0
    mark: str = ""  # of the batch that the last step used
    unlogged: Metrics = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)
    overall: Metrics = field(default_factory=dict)


@dataclass
class Loop:
    args: Any
    feed: Feed
    order: Order
    schedule: Schedule
    learner: Learner
    callbacks: Callbacks
    log: Callable[[dict[str, Any]], None]
    evaluate: Callable[[], dict[str, float]]
    save: Callable[["Loop"], object]
    progress: Progress = field(default_factory=Progress)
    # Digests of the "first" and the "last" batch, where the data set is not held whole.
    tokens: dict[str, str] = field(default_factory=dict)

    def run(self) -> None:
        stopped = self.callbacks.control.should_training_stop  # `on_train_begin` clears it
        self.callbacks.fire("on_train_begin")
        self.callbacks.control.should_training_stop |= stopped
        if self.args.eval_on_start and not self.callbacks.state.global_step:
            self.evaluate()
        self.callbacks.agree()
        self._act_on_requests()
        while not self._stopping() and self.progress.epoch < self.schedule.epochs:
            self.callbacks.fire("on_epoch_begin")
            self.callbacks.agree()
            self._epoch()
            self.callbacks.fire("on_epoch_end")
            self._serve_requests()
        self.learner.finish(cut_short=self.callbacks.state.global_step < self.schedule.steps < ENDLESS)

    def _epoch(self) -> None:
        progress = self.progress
        while batch := self._batch():
            if batch.skipped:
                self._note(batch)
                progress.batch += 1
                continue
            for part in range(progress.part, self.learner.method.steps_in(len(batch.items))):
                if self._stopping() or self.callbacks.control.should_epoch_stop:
                    break
                self._step(batch, part)
                self._serve_requests()
            if self._stopping():
                return
            if self.callbacks.control.should_epoch_stop:
                break
        if not progress.steps_in_epoch and not self.callbacks.control.should_epoch_stop:
            logger.warning(f"train_dataset has no rows left for epoch {progress.epoch + 1}, so training ends.")
            self.callbacks.control.should_training_stop = True
        progress.epoch, progress.batch, progress.part, progress.steps_in_epoch = progress.epoch + 1, 0, 0, 0
        if self.schedule.steps_per_epoch is None:
            self.callbacks.state.epoch = float(progress.epoch)

    def _batch(self) -> Batch | None:
        with timing.phase("data"):
            return self.feed.batch(self.order, self.progress.epoch, self.progress.batch)

    def _note(self, batch: Batch) -> None:
        """Keep what a resume needs to know the batch again."""
        self.progress.mark = batch.mark
        if batch.mark:
            self.tokens["last"] = tokens.digest(batch.items)
            if (self.progress.epoch, self.progress.batch) == (0, 0):
                self.tokens["first"] = self.tokens["last"]

    def _step(self, batch: Batch, part: int) -> None:
        progress = self.progress
        statistics, progress.latest, rows, processed = self.learner.step(batch.items, part)
        self.callbacks.stopwatch.count(processed, statistics)
        self._note(batch)
        progress.unlogged = combine([progress.unlogged, statistics])
        losses = {"train_loss": statistics["loss"]} if "loss" in statistics else {}
        progress.overall = combine([progress.overall, losses, {"rows": Sum(rows)}])
        progress.part, progress.steps_in_epoch = part + 1, progress.steps_in_epoch + 1
        if progress.part == self.learner.method.steps_in(len(batch.items)):
            progress.batch, progress.part = progress.batch + 1, 0
        self.callbacks.state.epoch = progress.epoch + progress.steps_in_epoch / (
            self.schedule.steps_per_epoch or math.inf
        )
        self.callbacks.fire("on_step_end")

    def _serve_requests(self) -> None:
        self.callbacks.agree()
        self.callbacks.stopwatch.stop()
        self._act_on_requests()

    def _act_on_requests(self) -> None:
        """Log, evaluate and save, once each, as callbacks on any rank ask. Each may bring new requests."""
        actions = {"should_log": self._log, "should_evaluate": self._evaluate, "should_save": self._save}
        while request := next((name for name in actions if getattr(self.callbacks.control, name)), None):
            actions.pop(request)()
            setattr(self.callbacks.control, request, False)
            self.callbacks.agree()
        self.callbacks.stopwatch.start()

    def _log(self) -> None:
        figures, self.progress.unlogged = report(self.progress.unlogged), {}
        if figures:
            loss = {"loss": figures["loss"]} if "loss" in figures else {}
            seen, times = self.callbacks.state.num_input_tokens_seen, self.callbacks.stopwatch.read()
            self.log({**loss, **self.progress.latest, **figures, "num_tokens": seen, **times})

    def _evaluate(self) -> None:
        metrics, state, name = self.evaluate(), self.callbacks.state, self.args.metric_for_best_model
        if name is None:
            return
        name = name if name.startswith("eval_") else f"eval_{name}"
        if name not in metrics:
            raise InputError(f"metric_for_best_model is {name!r}, but evaluation gave only {', '.join(metrics)}.")
        self.learner.updater.observe(metrics[name])
        sign = 1 if self.args.greater_is_better else -1
        if sign * metrics[name] > (-math.inf if state.best_metric is None else sign * state.best_metric):
            state.best_metric, state.best_global_step = metrics[name], state.global_step
            self.callbacks.control.should_save |= self.args.save_strategy == "best"

    def _save(self) -> None:
        self.callbacks.control.should_save = False
        self.save(self)
        self.callbacks.fire("on_save")

    def _stopping(self) -> bool:
        return self.callbacks.control.should_training_stop or self.callbacks.state.global_step >= self.schedule.steps
