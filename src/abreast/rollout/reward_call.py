"""One call of a reward function: what it is given, and a check of what it returns and logs."""

import copy
import inspect
import math
import numbers
import reprlib
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from abreast import user_code
from abreast.errors import InputError
from abreast.rollout import background

Columns = dict[str, list[Any]]

_LOGGED_NESTING = 32


class RewardCall:
    """`rows` are the completions' rows of the data set. An async function is only started."""

    def __init__(
        self, name: str, function: Callable[..., Any], columns: Columns, rows: list[int], trainer_state: Any
    ) -> None:
        self.name, self.rows = name, rows
        self.metrics: list[tuple[str, float]] = []
        self.extra: Columns = {}
        who = f"The reward function {name}"
        tools = {"trainer_state": trainer_state, "log_metric": self._log_metric, "log_extra": self._log_extra}
        taken = accepted(who, function, {**columns, **tools})
        # Copies, so that a function that edits its arguments changes nothing for the next, or for the data set.
        arguments = {key: value if key in tools else _copied(value) for key, value in taken.items()}
        self._result = user_code.call(who, lambda: _exhausted(function(**arguments)))
        self.future: Future[Any] | None = None
        if inspect.isawaitable(self._result):
            self.future = background.start(who, _exhausted_later(self._result))

    def rewards(self) -> list[float]:
        """With NaN for "no opinion"."""
        rewards = _checked(self.name, self.future.result() if self.future else self._result, self.rows)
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
            raise InputError(f"log_metric({name!r}, ...) got {_brief(value)}. Pass one number.") from None

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        _require_name("log_extra", column)
        if (listed := _listed(values)) is None:
            raise InputError(
                f"log_extra({column!r}, ...) got {_brief(values)}. Pass a list with a value for each completion."
            )
        self.extra.setdefault(column, []).extend(_loggable(column, value, _LOGGED_NESTING) for value in listed)


def accepted(who: str, function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of the `arguments` that a user's function takes."""
    signature = inspect.signature(function, follow_wrapped=False)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    taken = {key: value for key, value in arguments.items() if takes_all or key in signature.parameters}
    try:
        signature.bind(**taken)
    except TypeError as error:
        raise InputError(
            f"{who} cannot be called: {error}. It can ask for {', '.join(arguments) or 'nothing'}."
        ) from None
    return taken


def _copied(value: Any) -> Any:
    """A copy of containers and arrays, in which no two completions share one.

    Other objects stay themselves: they may be environments, or hold a connection or a process.
    """
    if isinstance(value, str | int | float | None):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        return value.clone()
    return copy.deepcopy(value) if isinstance(value, list | dict | set | bytearray | np.ndarray) else value


def _exhausted(result: Any) -> Any:
    """A generator runs the user's code only when it is read."""
    return list(result) if isinstance(result, Iterator) and not inspect.isawaitable(result) else result


async def _exhausted_later(result: Awaitable[Any]) -> Any:
    return _exhausted(await result)


def _listed(given: Any) -> list[Any] | None:
    """None unless it holds values in an order."""
    values = given.tolist() if hasattr(given, "tolist") else given
    return None if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set) else list(values)


def _checked(name: str, result: Any, rows: list[int]) -> list[float]:
    need = "Return a list with a number for each completion, or None where the function has no opinion."
    given = f"the {len(rows)} completions of row {', '.join(map(str, list(dict.fromkeys(rows))[:8]))}"
    if (values := _listed(result)) is None:
        raise InputError(f"The reward function {name} returned a {type(result).__name__} for {given}. {need}")
    if len(values) != len(rows):
        raise InputError(f"The reward function {name} returned {len(values)} rewards for {given}. {need}")
    rewards = []
    for row, value in zip(rows, values, strict=True):
        value = value.item() if hasattr(value, "shape") and math.prod(value.shape) == 1 else value
        if value is not None and not (isinstance(value, numbers.Real) and _fits_a_float(value)):
            raise InputError(
                f"The reward function {name} returned {_brief(value)} for a completion of row {row}. {need}"
            )
        rewards.append(math.nan if value is None else float(value))
    return rewards


def _require_name(function: str, name: Any) -> None:
    if not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise InputError(f"{function} got {_brief(name)} for a name. Pass printable text first, and then the value.")


def _loggable(column: str, value: Any, levels: int) -> Any:
    """A value that JSON holds, and so can go to the other ranks and into the log. Any other object gives its text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple) and not levels:
        raise InputError(
            f"log_extra({column!r}, ...) got a value that holds itself, or has over {_LOGGED_NESTING} levels."
        )
    if isinstance(value, Mapping):
        return {_text(key): _loggable(column, item, levels - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_loggable(column, item, levels - 1) for item in value]
    if isinstance(value, int) and not _fits_a_float(value):
        return _brief(value)
    return value if value is None or type(value) in (bool, int, float) else _text(value)


def _text(value: Any) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _fits_a_float(number: Any) -> bool:
    return bool(abs(number) <= sys.float_info.max)


def _brief(value: Any) -> str:
    if isinstance(value, int) and not _fits_a_float(value):  # Python refuses to print thousands of digits
        return f"a number of {value.bit_length():,} bits"
    return " ".join(reprlib.repr(value).split())
