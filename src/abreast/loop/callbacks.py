"""transformers' callbacks, with their requests shared between ranks."""

from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler, ExportableState

from abreast import guard
from abreast.log import logger
from abreast.loop.stopwatch import Stopwatch
from abreast.ranks.collectives import any_rank

_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class Annotator(TrainerCallback):
    """A callback with more to say of a log entry than `log_history` and the trackers should carry."""

    def notes(self) -> dict[str, Any]:
        """Fields for the entry's line in `metrics.jsonl`."""
        raise NotImplementedError


class Callbacks:
    """Holds the `state` and `control` that callbacks see, and the run's stopwatch."""

    def __init__(self, handler: CallbackHandler, args: Any) -> None:
        self.handler, self._args = handler, args
        self.control = TrainerControl()
        self.reset()

    def reset(self) -> None:
        self.stopwatch, first = Stopwatch(), self._args.process_index == 0
        self.state = TrainerState(
            is_world_process_zero=first, is_local_process_zero=self._args.local_process_index == 0
        )

    def fire(self, event: str, **details: Any) -> None:
        try:
            with guard.watch(f"callback {event}"):
                self.control = getattr(self.handler, event)(self._args, self.state, self.control, **details)
        except SystemExit:
            # The script means it, so it stands. If other ranks go on, the guard ends them and names this one.
            logger.warning(
                f"A callback called exit() in {event}, after step {self.state.global_step}, so nothing more is saved. "
                "To end training and go on with the script, set control.should_training_stop = True."
            )
            raise

    def agree(self) -> None:
        """A request that a callback made on any rank now stands on all."""
        asked = any_rank([bool(getattr(self.control, name)) for name in _REQUESTS], label="share control flags")
        vars(self.control).update(zip(_REQUESTS, asked, strict=True))

    def notes(self) -> dict[str, Any]:
        notes = [one.notes() for one in self.handler.callbacks if isinstance(one, Annotator)]
        return {name: note for part in (self.stopwatch.notes(), *notes) for name, note in part.items()}

    def export(self) -> dict[str, list[dict[str, Any]]]:
        return {name: [callback.state() for callback in callbacks] for name, callbacks in self._stateful().items()}

    def restore(self, states: dict[str, list[dict[str, Any]]]) -> None:
        """Restore in place, so that the objects the user holds stay the ones that are called."""
        for name, callbacks in self._stateful().items():
            for callback, state in zip(callbacks, states.get(name, []), strict=False):
                vars(callback).update(state["attributes"])

    def _stateful(self) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for callback in self.handler.callbacks:
            if isinstance(callback, ExportableState):
                found.setdefault(type(callback).__name__, []).append(callback)
        return found
