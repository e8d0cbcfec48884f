"""Calling reward functions, and checking what they return."""

import asyncio
import copy
import functools
import inspect
import math
import numbers
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from abreast.errors import InputError

Watch = Callable[[str], AbstractContextManager[Any]]


@dataclass
class Verdict:
    """Rewards as [completion, function], with NaN for "no opinion", and what the functions logged."""

    rewards: np.ndarray
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extra: dict[str, list[Any]] = field(default_factory=dict)

    def log_metric(self, name: str, value: float) -> None:
        try:
            self.metrics.append((name, float(value)))
        except (TypeError, ValueError):
            raise InputError(f"log_metric({name!r}, ...) got {value!r}. Pass one number.") from None

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extra.setdefault(column, []).extend(values)


class Judges:
    """A trainer's reward functions. `watch` marks the time spent in each."""

    def __init__(self, functions: list[Callable[..., Any]], watch: Watch) -> None:
        self._functions, self._watch = functions, watch
        plain = [_name(function) for function in functions]
        self.names = [
            f"{name}_{plain[:number].count(name) + 1}" if name in plain[:number] else name
            for number, name in enumerate(plain)
        ]

    def judge(self, columns: dict[str, list[Any]], rows: list[int], trainer_state: Any) -> Verdict:
        """Score completions. `columns` has a list for each argument, and `rows` their rows of the data set."""
        verdict = Verdict(np.empty((len(rows), len(self._functions))))
        tools = {"trainer_state": trainer_state, "log_metric": verdict.log_metric, "log_extra": verdict.log_extra}
        results = []
        for name, function in zip(self.names, self._functions, strict=True):
            # Copies, so that a function that edits its arguments changes nothing for the next, or for the data set.
            own = {key: copy.deepcopy(columns[key]) for key in ("prompts", "completions", "completion_ids")}
            with self._watch(f"reward function {name}"):
                results.append(function(**_accepted(name, function, {**columns, **own, **tools})))
        if waiting := [number for number, result in enumerate(results) if inspect.isawaitable(result)]:
            with self._watch(f"reward function {', '.join(self.names[number] for number in waiting)}"):
                future = asyncio.run_coroutine_threadsafe(_all([results[n] for n in waiting]), _event_loop())
                for number, result in zip(waiting, future.result(), strict=True):
                    results[number] = result
        for number, result in enumerate(results):
            verdict.rewards[:, number] = _checked(self.names[number], result, rows)
        for column, values in verdict.extra.items():
            if len(values) != len(rows):
                raise InputError(f"log_extra({column!r}, ...) got {len(values)} values for {len(rows)} completions.")
        return verdict


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process: clients bind themselves to theirs, and a notebook's is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="abreast-rewards", daemon=True).start()
    return loop


async def _all(awaitables: list[Awaitable[Any]]) -> list[Any]:
    return await asyncio.gather(*awaitables)


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _accepted(name: str, function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(function, follow_wrapped=False)
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        accepted = {key: value for key, value in arguments.items() if key in signature.parameters}
    else:
        accepted = arguments
    try:
        signature.bind(**accepted)
    except TypeError as error:
        raise InputError(
            f"The reward function {name} cannot be called: {error}. It can ask for {', '.join(arguments)}."
        ) from None
    return accepted


def _checked(name: str, result: Any, rows: list[int]) -> list[float]:
    need = "Return a list with a number for each completion, or None where the function has no opinion."
    given = f"the {len(rows)} completions of row {', '.join(map(str, list(dict.fromkeys(rows))[:8]))}"
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set):
        raise InputError(f"The reward function {name} returned a {type(result).__name__} for {given}. {need}")
    values = list(values)
    if len(values) != len(rows):
        raise InputError(f"The reward function {name} returned {len(values)} rewards for {given}. {need}")
    rewards = []
    for row, value in zip(rows, values, strict=True):
        value = value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value
        if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise InputError(f"The reward function {name} returned {value!r:.60} for a completion of row {row}. {need}")
        rewards.append(math.nan if value is None else float(value))
    return rewards
