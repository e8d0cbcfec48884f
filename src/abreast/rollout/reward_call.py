"""One call of a reward function: what it is given, and a check of what it returns."""

import copy
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from abreast.errors import InputError
from abreast.rollout import background

Columns = dict[str, list[Any]]


class RewardCall:
    """`rows` are the completions' rows of the data set. An async function is only started."""

    def __init__(
        self, name: str, function: Callable[..., Any], columns: Columns, rows: list[int], trainer_state: Any
    ) -> None:
        self.name, self.rows = name, rows
        self.metrics: list[tuple[str, float]] = []
        self.extra: Columns = {}
        # Copies, so that a function that edits its arguments changes nothing for the next, or for the data set.
        own = {key: copy.deepcopy(columns[key]) for key in ("prompts", "completions", "completion_ids")}
        tools = {"trainer_state": trainer_state, "log_metric": self._log_metric, "log_extra": self._log_extra}
        self._result = function(**accepted(f"The reward function {name}", function, {**columns, **own, **tools}))
        self.future: Future[Any] | None = background.start(self._result) if inspect.isawaitable(self._result) else None

    def rewards(self) -> list[float]:
        """With NaN for "no opinion"."""
        rewards = _checked(self.name, self.future.result() if self.future else self._result, self.rows)
        for column, values in self.extra.items():
            if len(values) != len(rewards):
                raise InputError(f"log_extra({column!r}, ...) got {len(values)} values for {len(rewards)} completions.")
        return rewards

    def _log_metric(self, name: str, value: float) -> None:
        try:
            self.metrics.append((name, float(value)))
        except (TypeError, ValueError):
            raise InputError(f"log_metric({name!r}, ...) got {value!r}. Pass one number.") from None

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extra.setdefault(column, []).extend(values)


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
