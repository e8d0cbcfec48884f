"""What rank 0 shows of a run: a line for each log entry, above a progress bar where there is a terminal."""

from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from transformers import TrainerCallback

from abreast.loop.schedule import ENDLESS

_HEADLINES = ("reward", "env/reward_mean", "loss")
# These reach `log_history` and the trackers, but would drown a line.
_DETAILS = (
    "clip_ratio",
    "/std",
    "/min_",
    "/max_",
    "terminated",
    "frac_reward",
    "_per_second",
    "total_flos",
    "ppo/",
    "tokens/",
    "time/",
    "logits/",
)


class Display(TrainerCallback):
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None
        self.shows_bar = self._console.is_terminal or self._console.is_jupyter

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero and self.shows_bar and not args.disable_tqdm:
            columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=self._console, refresh_per_second=2, speed_estimate_period=3600)
            total = None if state.max_steps == ENDLESS else state.max_steps
            self._task = self._bar.add_task("", total=total, completed=state.global_step)
            self._bar.start()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar:
            self._bar.update(self._task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        first = [name for name in _HEADLINES if name in logs]
        rest = [name for name in logs if name not in first and not any(detail in name for detail in _DETAILS)]
        self._console.print("  ".join([f"step {state.global_step}", *(_pair(name, logs) for name in first + rest)]))
        if self._bar and first:
            self._bar.update(self._task, description=_pair(first[0], logs))

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def _pair(name: str, logs: dict[str, Any]) -> str:
    value = logs[name]
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
