"""What rank 0 prints: a line for each log entry, above a progress bar where there is a terminal."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from abreast.log import escape_controls

ENDLESS = sys.maxsize  # the steps or epochs of a run whose end is unknown

# The first of these that an entry has leads its line.
_HEADLINE_METRICS = ("reward", "env/reward_mean", "loss")
# A metric with one of these in its name is logged but not printed, to keep the line readable.
_HIDDEN_METRICS = (
    "clip_ratio",
    "/std",
    "/min_",
    "/max_",
    "terminated",
    "frac_reward",
    "_per_second",
    "step_time",
    "total_flos",
    "ppo/",
    "tokens/",
    "time/",
    "logits/",
)


class Display(TrainerCallback):
    """`latest` returns the last step's metrics, so that the bar need not wait for a log entry."""

    def __init__(self, latest: Callable[[], Mapping[str, object]]) -> None:
        self._latest = latest
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._start_time, self._start_step = time.monotonic(), 0
        self.shows_bar = self._console.is_terminal or self._console.is_jupyter

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._start_time, self._start_step = time.monotonic(), state.global_step
        if state.is_world_process_zero and self.shows_bar and not args.disable_tqdm:
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
            total = None if state.max_steps == ENDLESS else state.max_steps
            self._task = self._bar.add_task(_format_step(state), total=total, completed=state.global_step)
            self._bar.start()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar:
            self._bar.update(self._task, completed=state.global_step, description=self._status(state, self._latest()))

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: Mapping[str, object] = {},
        **_: object,
    ) -> None:
        if not state.is_world_process_zero:
            return
        parts, headline = [self._status(state, logs)], _headline(logs)
        for name, value in logs.items():
            if name != headline and not any(hidden in name for hidden in _HIDDEN_METRICS):
                parts.append(_format_metric(name, value))
        with suppress(OSError):  # the output may be a file on a full disk
            self._console.print(escape_controls("  ".join(parts)))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _status(self, state: TrainerState, metrics: Mapping[str, object]) -> str:
        """As in `step 20/300  reward 0.4375  1,204 tokens/s  0:41:10 left`."""
        parts = [_format_step(state)]
        if headline := _headline(metrics):
            parts.append(_format_metric(headline, metrics[headline]))
        speed = metrics.get("tokens_per_second")
        if speed and isinstance(speed, int | float):
            parts.append(f"{speed:,.1f} tokens/s" if speed < 10 else f"{speed:,.0f} tokens/s")
            if self._start_step < state.global_step < state.max_steps < ENDLESS:
                parts.append(f"{self._time_left(state)} left")
        return "  ".join(parts)

    def _time_left(self, state: TrainerState) -> str:
        """At the pace so far, which includes evaluating and saving."""
        seconds_per_step = (time.monotonic() - self._start_time) / (state.global_step - self._start_step)
        minutes, seconds = divmod(round(seconds_per_step * (state.max_steps - state.global_step)), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _headline(metrics: Mapping[str, object]) -> str | None:
    return next((name for name in _HEADLINE_METRICS if name in metrics), None)


def _format_step(state: TrainerState) -> str:
    total = f"/{state.max_steps}" if 0 < state.max_steps < ENDLESS else ""
    return f"step {state.global_step}{total}"


def _format_metric(name: str, value: object) -> str:
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
