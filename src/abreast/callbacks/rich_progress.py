"""A fuller display than a trainer's own: every metric of a log entry, in tables."""

import weakref
from collections import defaultdict
from collections.abc import Mapping

from rich.columns import Columns
from rich.console import Console
from rich.panel import Panel
from rich.progress import Progress
from rich.table import Table
from rich.text import Text
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from abreast.callbacks.display import ENDLESS
from abreast.log import escape_controls


class RichProgressCallback(TrainerCallback):
    """Rank 0 prints a table for each group of metrics, such as `rewards/`. With `disable_tqdm`, it also shows a bar."""

    def __init__(self) -> None:
        self._bar: Progress | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if state.is_world_process_zero and args.disable_tqdm:  # or the trainer has a bar, and two would garble
            self._bar = Progress(console=Console(), refresh_per_second=2)
            total = None if state.max_steps == ENDLESS else state.max_steps
            self._task = self._bar.add_task("Training", total=total, completed=state.global_step)
            self._bar.start()
            self._stop = weakref.finalize(self, self._bar.stop)  # a failed run must give the cursor back too

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar:
            self._bar.update(self._task, completed=state.global_step)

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
        tables: dict[str, Table] = defaultdict(lambda: Table(box=None, show_header=False))
        for name, value in logs.items():
            group = name.partition("/")[0] if "/" in name else ""
            shown = f"{value:.4g}" if isinstance(value, float) else str(value)
            tables[group].add_row(Text(escape_controls(name)), Text(escape_controls(shown), justify="right"))
        console = self._bar.console if self._bar else Console()
        console.print(Panel(Columns(tables.values()), title=f"Step {state.global_step}"))

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._bar:
            self._stop()
            self._bar = None
