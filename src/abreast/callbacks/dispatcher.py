"""Fires transformers' callbacks, keeps their requests the same on all ranks, and times the steps for their logs."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypedDict, get_args

from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler, ExportableState
from transformers.trainer_utils import denumpify_detensorize

from abreast import guard, timing
from abreast.callbacks.completion_log import CompletionLog
from abreast.log import logger
from abreast.metrics import Metrics, report
from abreast.ranks.collectives import any_rank, gather_objects
from abreast.ranks.sync import require_same

_CONTROL_FLAGS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")
_PHASES: tuple[timing.Phase, ...] = get_args(timing.Phase)


class CallbackState(TypedDict):
    """What `ExportableState.state` returns, as far as a resume reads it."""

    attributes: dict[str, object]


class LiveSettings:
    """The settings that a callback may change while the run goes on. `read` gives them all, and `write` sets one."""

    def __init__(self, read: Callable[[], dict[str, object]], write: Callable[[str, object], None]) -> None:
        self._read, self._write = read, write
        self._initial = copy.deepcopy(read())

    def changed(self) -> dict[str, object]:
        return {name: value for name, value in self._read().items() if value != self._initial[name]}

    def restore(self, changed: Mapping[str, object]) -> None:
        for name, value in changed.items():
            self._write(name, value)


class Callbacks:
    """Holds the `state` and `control` that callbacks see, and the run's stopwatch."""

    def __init__(self, handler: CallbackHandler, args: TrainingArguments) -> None:
        self.handler, self._args = handler, args
        self.control = TrainerControl()
        self.settings = LiveSettings(dict, lambda *_: None)  # `train` puts its own here
        self.reset()

    def reset(self) -> None:
        """Start a new run."""
        self.control.should_training_stop = False  # the last run ended with it
        self.stopwatch = Stopwatch()
        self._bad_steps: list[dict[str, object]] = []  # since the last log entry
        self.state = TrainerState(
            is_world_process_zero=self._args.process_index == 0,
            is_local_process_zero=self._args.local_process_index == 0,
        )

    def fire(
        self,
        event: str,
        only: Callable[[TrainerCallback], bool] | None = None,
        state: TrainerState | None = None,
        **kwargs: object,
    ) -> None:
        """Call the method `event`, such as "on_step_end", of every callback on this rank, or `only` of some."""
        handler = self.handler
        if only:
            handler = copy.copy(handler)
            handler.callbacks = [*filter(only, handler.callbacks)]
        try:
            with guard.watch(f"callback {event}"):
                self.control = getattr(handler, event)(self._args, state or self.state, self.control, **kwargs)
        except SystemExit:
            # The exit is deliberate, so it goes ahead. If other ranks go on, the guard ends them and names this one.
            logger.warning(
                f"A callback called exit() in {event}, after step {self.state.global_step}, so nothing more is saved. "
                "To end training and go on with the script, set control.should_training_stop = True."
            )
            raise

    def must_wait_for_saves(self) -> bool:
        """Whether a callback on any rank needs `on_save` before the model moves on. All ranks must call it."""
        return any_rank([any(map(_acts_on_save, self.handler.callbacks))], label="ask for on_save")[0]

    def sync_control(self) -> None:
        """Set on every rank each control flag that is set on any, and compare the settings. All ranks must call it."""
        requests, changed = [bool(getattr(self.control, name)) for name in _CONTROL_FLAGS], self.settings.changed()
        *flags, any_changed = any_rank([*requests, bool(changed)], label="share control flags")
        for name, flag in zip(_CONTROL_FLAGS, flags, strict=True):
            setattr(self.control, name, flag)
        if any_changed:
            require_same("compare the settings", changed, "A callback must change a setting on every rank alike.")

    def fire_on_evaluate(self, metrics: dict[str, float], log: Callable[[dict[str, float]], None]) -> None:
        """A number that a callback on any rank puts in `metrics` is logged, and reaches every rank's early stopping."""

        def stops_early(callback: TrainerCallback) -> bool:
            return isinstance(callback, EarlyStoppingCallback)

        before = dict(metrics)
        self.fire("on_evaluate", only=lambda callback: not stops_early(callback), metrics=metrics)
        own = {name: value for name, value in metrics.items() if value is not before.get(name)}
        own = {name: value for name, value in denumpify_detensorize(own).items() if isinstance(value, int | float)}
        added: dict[str, float] = {}
        for rank_metrics in gather_objects(own, label="share the callbacks' metrics"):
            added = rank_metrics | added  # the lowest rank's value counts
        if added:
            metrics |= added
            log(added)
        self.fire("on_evaluate", only=stops_early, metrics=metrics)

    def note_bad_step(self, cause: str, rows: list[Mapping[str, object]]) -> None:
        self._bad_steps.append({"step": self.state.global_step + 1, "cause": cause, "rows": rows})

    def notes(self) -> dict[str, object]:
        """The last entry's fields for `metrics.jsonl` alone, being too large for `log_history` and the trackers."""
        notes, self._bad_steps, bad_steps = self.stopwatch.notes(), [], self._bad_steps
        if bad_steps:
            notes["_bad_steps"] = bad_steps
        for callback in self.handler.callbacks:
            if isinstance(callback, CompletionLog):
                notes |= callback.notes()
        return notes

    def state_dict(self) -> dict[str, list[Mapping[str, object]]]:
        """The states of the callbacks that have `ExportableState`, by class name."""
        return {name: [callback.state() for callback in callbacks] for name, callbacks in self._stateful().items()}

    def load_state_dict(self, states: Mapping[str, list[CallbackState]]) -> None:
        """Restore them in place, so that the objects the user holds stay the ones that are called."""
        for name, callbacks in self._stateful().items():
            for callback, state in zip(callbacks, states.get(name, []), strict=False):
                vars(callback).update(state["attributes"])

    def _stateful(self) -> dict[str, list[ExportableState]]:
        by_class: dict[str, list[ExportableState]] = defaultdict(list)
        for callback in self.handler.callbacks:
            if isinstance(callback, ExportableState):
                by_class[type(callback).__name__].append(callback)
        return by_class


def is_tracker(callback: TrainerCallback) -> bool:
    return type(callback).__module__.startswith("transformers.integrations")


def _acts_on_save(callback: TrainerCallback) -> bool:
    """A tracker only uploads the folder, which it can do some steps later."""
    listens = getattr(callback.on_save, "__func__", None) is not TrainerCallback.on_save
    return listens and not is_tracker(callback) and getattr(callback, "acts_on_save", True)


class Stopwatch:
    """Adds up the seconds that the steps since the last log entry spent in each phase."""

    def __init__(self) -> None:
        self.latest: dict[str, object] = {}  # the last step's metrics, for the progress bar
        self._seconds: dict[timing.Phase, float] = defaultdict(float)
        self._steps = self._tokens = 0
        self._seconds_by_rank: dict[timing.Phase, tuple[float, ...]] = {}

    def count(self, tokens: int, metrics: Metrics) -> None:
        """Count a step that has just ended, in which the model processed `tokens`."""
        self._steps += 1
        self._tokens += tokens
        self.stop()
        self.latest |= {**report(metrics), "tokens_per_second": self._tokens / sum(self._seconds.values())}

    def stop(self) -> None:
        """Count the time up to now as step time."""
        for phase, seconds in timing.take().items():
            self._seconds[phase] += seconds

    def start(self) -> None:
        """Discard the time since `stop`."""
        timing.take()

    def read(self) -> dict[str, float]:
        """The timings for a log entry, as means over ranks and steps. It resets the counts. All ranks must call it."""
        seconds, steps, tokens = self._seconds, self._steps, self._tokens
        self._seconds, self._steps, self._tokens = defaultdict(float), 0, 0
        if not steps:
            return {}
        by_rank = gather_objects([seconds[phase] / steps for phase in _PHASES], label="share the times")
        by_phase = zip(_PHASES, zip(*by_rank, strict=True), strict=True)
        self._seconds_by_rank = {phase: times for phase, times in by_phase if any(times)}
        means = {f"time/{phase}": sum(times) / len(times) for phase, times in self._seconds_by_rank.items()}
        step_time = sum(means.values())
        return {
            **means,
            "time/wait_share": means.get("time/wait", 0.0) / step_time,
            "tokens_per_second": tokens / steps / step_time,
        }

    def notes(self) -> dict[str, object]:
        """Each rank's seconds a step by phase, from the last `read`. A second call gives nothing."""
        by_phase, self._seconds_by_rank = self._seconds_by_rank, {}
        rounded = {phase: [round(seconds, 5) for seconds in times] for phase, times in by_phase.items()}
        return {"_seconds": rounded} if rounded else {}
