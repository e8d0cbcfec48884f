"""A trainer's reward functions, and when each is called."""

import concurrent.futures
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from abreast import timing
from abreast.errors import InputError
from abreast.rollout.background import Watch, is_async
from abreast.rollout.reward_call import Columns, RewardCall


@dataclass
class Verdict:
    """Rewards as [completion, function], with NaN for "no opinion", and what the functions logged."""

    rewards: np.ndarray
    metrics: list[tuple[str, float, int]] = field(default_factory=list)  # each with the completions of its call
    extra: Columns = field(default_factory=dict)


class Judges:
    """`watch` marks the time spent in each function."""

    def __init__(self, functions: list[Callable[..., Any]], watch: Watch) -> None:
        self.functions, self.watch = functions, watch
        plain = [_name(function) for function in functions]
        self.names = [
            f"{name}_{plain[:number].count(name) + 1}" if name in plain[:number] else name
            for number, name in enumerate(plain)
        ]

    def judge(self, columns: Columns, rows: list[int], trainer_state: Any) -> Verdict:
        """Score completions. `columns` has a list for each argument, and `rows` their rows of the data set."""
        with Hearing(self, rows, trainer_state, early=False) as hearing:
            hearing.submit(0, columns)
            return hearing.verdict()


class Hearing:
    """The scoring of completions that arrive group by group.

    With `early`, an async function starts on each group as it arrives. Any other is called once, at the end and on
    this thread, since it may rely on signals, or need the cores or the device that generation is using.
    """

    def __init__(self, judges: Judges, rows: list[int], trainer_state: Any, *, early: bool) -> None:
        self._judges, self._rows, self._state = judges, rows, trainer_state
        self._early = [number for number, function in enumerate(judges.functions) if early and is_async(function)]
        self._groups: dict[int, Columns] = {}
        self._calls: dict[tuple[int, int], RewardCall] = {}  # by function, and place of the first completion

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for call in self._calls.values():
            if call.future:
                call.future.cancel()

    def submit(self, start: int, columns: Columns) -> None:
        """The arguments for the completions from place `start` on."""
        self._groups[start] = columns
        for number in self._early:
            self._call(number, start, columns)

    def verdict(self) -> Verdict:
        groups = [self._groups[start] for start in sorted(self._groups)]
        columns = {name: [value for group in groups for value in group[name]] for name in groups[0]}
        for number in range(len(self._judges.functions)):
            if number not in self._early:
                self._call(number, 0, columns)
        with timing.phase("reward"):
            self._wait()
            return self._assemble()

    def _call(self, number: int, start: int, columns: Columns) -> None:
        name, function = self._judges.names[number], self._judges.functions[number]
        rows = self._rows[start : start + len(columns["completions"])]
        with timing.phase("reward"), self._judges.watch(f"reward function {name}"):
            self._calls[number, start] = RewardCall(name, function, columns, rows, self._state)

    def _wait(self) -> None:
        """One function's error is not kept waiting by another."""
        running = {call.future: call.name for call in self._calls.values() if call.future}
        while running:
            with self._judges.watch(f"reward function {', '.join(dict.fromkeys(running.values()))}"):
                for future in concurrent.futures.wait(running, return_when=concurrent.futures.FIRST_COMPLETED).done:
                    future.result()
                    del running[future]

    def _assemble(self) -> Verdict:
        verdict, authors = Verdict(np.empty((len(self._rows), len(self._judges.functions)))), dict[str, str]()
        for (number, start), call in sorted(self._calls.items()):
            span = slice(start, start + len(call.rows))
            verdict.rewards[span, number] = call.rewards()
            verdict.metrics += [(name, value, len(call.rows)) for name, value in call.metrics]
            for column, values in call.extra.items():
                if authors.setdefault(column, call.name) != call.name:
                    raise InputError(f"log_extra({column!r}, ...) is called by both {authors[column]} and {call.name}.")
                verdict.extra.setdefault(column, [None] * len(self._rows))[span] = values
        return verdict


def _name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)
