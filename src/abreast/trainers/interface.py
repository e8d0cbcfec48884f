"""The small methods of `transformers.Trainer` that scripts and callbacks rely on."""

from pathlib import Path
from typing import Any

import transformers
from transformers import trainer_pt_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback

from abreast.loop.callbacks import Callbacks
from abreast.loop.display import Display
from abreast.loop.journal import Journal


class Interface:
    def __init__(
        self, args: Any, model: Any, processing_class: Any, callbacks: list[Any] | None, optimizers: tuple[Any, Any]
    ) -> None:
        self.args, self.model, self.processing_class = args, model, processing_class
        self.optimizer, self.lr_scheduler = optimizers
        self._display, self._journal = Display(lambda: self._callbacks.stopwatch.latest), Journal(args)
        listeners = [DefaultFlowCallback, *get_reporting_integration_callbacks(args.report_to), *(callbacks or ())]
        self.callback_handler = CallbackHandler(
            [*listeners, self._journal, self._display], model, processing_class, *optimizers
        )
        self._callbacks = Callbacks(self.callback_handler, args)

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        """Add an entry to `state.log_history` and `metrics.jsonl`, and hand it to the callbacks."""
        logs["epoch"] = self.state.epoch or 0
        if self.args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        entry = {**logs, "step": self.state.global_step}
        self.state.log_history.append(entry)
        self._callbacks.fire("on_log", logs=logs)
        if self.is_world_process_zero():
            self._journal.write(entry, self._callbacks.notes())

    @property
    def state(self) -> transformers.TrainerState:
        return self._callbacks.state

    @property
    def control(self) -> transformers.TrainerControl:
        return self._callbacks.control

    def add_callback(self, callback: Any) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.state.is_world_process_zero

    def is_local_process_zero(self) -> bool:
        return self.state.is_local_process_zero

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        trainer_pt_utils.log_metrics(self, split, metrics)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        trainer_pt_utils.save_metrics(self, split, metrics, combined)

    def save_state(self) -> None:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        trainer_pt_utils.save_state(self)
