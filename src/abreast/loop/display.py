"""What rank 0 shows of a run: a line for each log entry, above a progress bar where there is a terminal."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from transformers import TrainerCallback

from abreast.log import inert
from abreast.loop.schedule import ENDLESS

_HEADLINES = ("reward", "env/reward_mean", "loss")
# These reach `log_history`, `metrics.jsonl` and the trackers, but would drown a line.
_DETAILS = (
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
    """`latest` gives the figures of the last step, so that the bar need not wait for a log entry."""

    def __init__(self, latest: Callable[[], Mapping[str, Any]]) -> None:
        self._latest = latest
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self._began = time.monotonic(), 0
        self.shows_bar = self._console.is_terminal or self._console.is_jupyter

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._began = time.monotonic(), state.global_step
        if state.is_world_process_zero and self.shows_bar and not args.disable_tqdm:
            columns = BarColumn(20), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2)
            total = None if state.max_steps == ENDLESS else state.max_steps
            self._task = self._bar.add_task(_place(state), total=total, completed=state.global_step)
            self._bar.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar:
            self._bar.update(self._task, completed=state.global_step, description=self._status(state, self._latest()))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero:
            shown = _headline(logs)
            rest = [name for name in logs if name not in shown and not any(detail in name for detail in _DETAILS)]
            line = "  ".join([self._status(state, logs), *(_pair(name, logs) for name in rest)])
            with suppress(OSError):  # the output may be a file on a full disk
                self._console.print(inert(line))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _status(self, state: Any, figures: Mapping[str, Any]) -> str:
        parts = [_place(state), *(_pair(name, figures) for name in _headline(figures))]
        if speed := figures.get("tokens_per_second"):
            parts += [f"{speed:,.{1 if speed < 10 else 0}f} tokens/s", *self._time_left(state)]
        return "  ".join(parts)

    def _time_left(self, state: Any) -> list[str]:
        """At the pace so far, which takes in evaluating and saving."""
        since, first_step = self._began
        if not first_step < state.global_step < state.max_steps < ENDLESS:
            return []
        pace = (time.monotonic() - since) / (state.global_step - first_step)
        minutes, seconds = divmod(round(pace * (state.max_steps - state.global_step)), 60)
        return [f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]


def _place(state: Any) -> str:
    return f"step {state.global_step}" + (f"/{state.max_steps}" if 0 < state.max_steps < ENDLESS else "")


def _headline(figures: Mapping[str, Any]) -> list[str]:
    return [name for name in _HEADLINES if name in figures][:1]


def _pair(name: str, figures: Mapping[str, Any]) -> str:
    value = figures[name]
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
