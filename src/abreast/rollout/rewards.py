"""Calling a trainer's reward functions, and validating what they return and log."""

import concurrent.futures
import copy
import inspect
import math
import numbers
import reprlib
import sys
from collections import Counter
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from transformers import TrainerState

from abreast import timing, user_code
from abreast.errors import InputError
from abreast.rollout.user_calls import UserFunction, Watch, is_async, run_in_background, select_arguments

# Each list has an entry for each completion.
Columns = dict[str, list[object]]

_MAX_NESTING = 32  # of a value given to `log_extra`


@dataclass
class RewardResult:
    """`rewards` is [completion, function], with NaN where a function returned None. The rest is what they logged."""

    rewards: np.ndarray
    metrics: list[tuple[str, float, int]] = field(default_factory=list)  # name, value, completions in the call
    extra: Columns = field(default_factory=dict)


class RewardManager:
    """A trainer's reward functions, each under a name of its own."""

    def __init__(self, functions: list[UserFunction], watch: Watch) -> None:
        self.functions = functions
        self.watch = watch
        self.names: list[str] = []
        counts = Counter[str]()
        for name in map(user_code.name_of, functions):
            counts[name] += 1
            self.names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")


class RewardBatch:
    """Scores completions that arrive group by group. `rows` has the data set's row number for each completion.

    With `overlap`, an async function starts on each group as it arrives. Any other function is called once, at the
    end and on this thread, since it may rely on signals, or need the cores or the device that generation is using.
    Leaving the context cancels the calls that are still running.
    """

    def __init__(self, manager: RewardManager, rows: list[int], trainer_state: TrainerState, *, overlap: bool) -> None:
        self._manager = manager
        self._rows = rows
        self._trainer_state = trainer_state
        self._overlapped = [index for index, function in enumerate(manager.functions) if overlap and is_async(function)]
        self._groups: dict[int, Columns] = {}  # by the index of the first completion
        self._calls: dict[tuple[int, int], _RewardCall] = {}  # by the indices of the function and the first completion

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self._calls.values():
            if call.future:
                call.future.cancel()

    def submit(self, start: int, columns: Columns) -> None:
        """Add the functions' arguments for the completions from index `start` on."""
        self._groups[start] = columns
        for index in self._overlapped:
            self._start_call(index, start, columns)

    def result(self) -> RewardResult:
        """Call the remaining functions, and wait for all. Every group must have been submitted."""
        groups = [self._groups[start] for start in sorted(self._groups)]
        columns = {name: [value for group in groups for value in group[name]] for name in groups[0]}
        for index in range(len(self._manager.functions)):
            if index not in self._overlapped:
                self._start_call(index, 0, columns)
        with timing.phase("reward"):
            self._wait()
            return self._merge_calls()

    def _start_call(self, index: int, start: int, columns: Columns) -> None:
        name, function = self._manager.names[index], self._manager.functions[index]
        rows = self._rows[start : start + len(columns["completions"])]
        with timing.phase("reward"), self._manager.watch(f"reward function {name}"):
            self._calls[index, start] = _RewardCall(name, function, columns, rows, self._trainer_state)

    def _wait(self) -> None:
        """Raises the first error at once, without waiting for the other calls."""
        running = {call.future: call.name for call in self._calls.values() if call.future}
        while running:
            with self._manager.watch(f"reward function {', '.join(dict.fromkeys(running.values()))}"):
                for future in concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED).done:
                    future.result()
                    del running[future]

    def _merge_calls(self) -> RewardResult:
        result = RewardResult(np.empty((len(self._rows), len(self._manager.functions))))
        owners: dict[str, str] = {}  # the function that logs each extra column
        for (index, start), call in sorted(self._calls.items()):
            span = slice(start, start + len(call.rows))
            result.rewards[span, index] = call.rewards()
            result.metrics += [(name, value, len(call.rows)) for name, value in call.metrics]
            for column, values in call.extra.items():
                if owners.setdefault(column, call.name) != call.name:
                    raise InputError(f"log_extra({column!r}, ...) is called by both {owners[column]} and {call.name}.")
                result.extra.setdefault(column, [None] * len(self._rows))[span] = values
        return result


class _RewardCall:
    """One call of a reward function. A plain function runs at once, and an async one goes on in `future`."""

    def __init__(
        self, name: str, function: UserFunction, columns: Columns, rows: list[int], trainer_state: TrainerState
    ) -> None:
        self.name = name
        self.rows = rows
        self.metrics: list[tuple[str, float]] = []
        self.extra: Columns = {}
        self.future: Future[object] | None = None

        label = f"The reward function {name}"
        shared = {"trainer_state": trainer_state, "log_metric": self._log_metric, "log_extra": self._log_extra}
        selected = select_arguments(label, function, {**columns, **shared})
        # Copies, so that a function that edits its arguments changes nothing for the next, or for the data set.
        arguments = {key: value if key in shared else _copy_containers(value) for key, value in selected.items()}
        self._output = user_code.call(label, lambda: _consume(function(**arguments)))
        if inspect.isawaitable(self._output):
            self.future = run_in_background(label, _consume_async(self._output))

    def rewards(self) -> list[float]:
        """A reward for each completion, with NaN for None."""
        rewards = _validate_rewards(self.name, self.future.result() if self.future else self._output, self.rows)
        for column, values in self.extra.items():
            if len(values) != len(rewards):
                raise InputError(f"log_extra({column!r}, ...) got {len(values)} values for {len(rewards)} completions.")
        return rewards

    def _log_metric(self, name: str, value: float) -> None:
        _require_name("log_metric", name)
        if name.startswith("_"):
            raise InputError(f"log_metric({name!r}, ...) is refused: names that start with _ are the log's own.")
        try:
            self.metrics.append((name, float(value)))
        except (TypeError, ValueError, OverflowError, RuntimeError):  # the last is torch's
            raise InputError(f"log_metric({name!r}, ...) got {_short_repr(value)}. Pass one number.") from None

    def _log_extra(self, column: str, values: Iterable[object]) -> None:
        _require_name("log_extra", column)
        if (entries := _as_list(values)) is None:
            raise InputError(
                f"log_extra({column!r}, ...) got {_short_repr(values)}. Pass a list with a value for each completion."
            )
        self.extra.setdefault(column, []).extend(_to_json(column, entry) for entry in entries)


def _copy_containers(value: object) -> object:
    """Copy containers and arrays, so that no two completions share one.

    Other objects are not copied: they may be environments, or hold a connection or a process.
    """
    if isinstance(value, str | int | float | None):
        return value
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_copy_containers, value))
    if type(value) is dict:
        return {key: _copy_containers(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.deepcopy(value) if isinstance(value, list | dict | set | bytearray | np.ndarray) else value


def _consume(output: object) -> object:
    """Turn an iterator into a list, since a generator runs the user's code only when it is read."""
    return list(output) if isinstance(output, Iterator) and not inspect.isawaitable(output) else output


async def _consume_async(output: Awaitable[object]) -> object:
    return _consume(await output)


def _validate_rewards(name: str, output: object, rows: list[int]) -> list[float]:
    def error(returned: str) -> InputError:
        return InputError(
            f"The reward function {name} returned {returned}. "
            "Return a list with a number for each completion, or None where the function has no opinion."
        )

    first_rows = list(dict.fromkeys(rows))[:8]
    batch = f"the {len(rows)} completions of row {', '.join(map(str, first_rows))}"
    if (values := _as_list(output)) is None:
        raise error(f"a {type(output).__name__} for {batch}")
    if len(values) != len(rows):
        raise error(f"{len(values)} rewards for {batch}")

    rewards = []
    for row, value in zip(rows, values, strict=True):
        if hasattr(value, "shape") and hasattr(value, "item") and math.prod(value.shape) == 1:
            value = value.item()
        if value is None:
            rewards.append(math.nan)
        elif isinstance(value, numbers.Real) and _fits_float(value):
            rewards.append(float(value))
        else:
            raise error(f"{_short_repr(value)} for a completion of row {row}")
    return rewards


def _as_list(values: object) -> list[object] | None:
    """The entries of an array or another ordered iterable, or None for anything else."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set):
        return list(values)
    return None


def _require_name(function: str, name: object) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(
            f"{function} got {_short_repr(name)} for a name. Pass printable text first, and then the value."
        )


def _to_json(column: str, value: object, depth: int = 0) -> object:
    """A value that JSON can hold, so that it can go to the other ranks and into the log. Other objects become text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple) and depth == _MAX_NESTING:
        raise InputError(
            f"log_extra({column!r}, ...) got a value that holds itself, or has over {_MAX_NESTING} levels."
        )
    if isinstance(value, Mapping):
        return {_to_utf8(key): _to_json(column, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(column, item, depth + 1) for item in value]
    if isinstance(value, int) and not _fits_float(value):
        return _short_repr(value)
    return value if value is None or type(value) in (bool, int, float) else _to_utf8(value)


def _to_utf8(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _fits_float(number: Any) -> bool:
    """False for NaN and infinities too."""
    return bool(abs(number) <= sys.float_info.max)


def _short_repr(value: object) -> str:
    if isinstance(value, int) and not _fits_float(value):  # Python refuses to print thousands of digits
        return f"a number of {value.bit_length():,} bits"
    return " ".join(reprlib.repr(value).split())
