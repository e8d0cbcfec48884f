"""What a training method gives the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from abreast.data.sample import Row
from abreast.metrics import Metrics


class Loss(NamedTuple):
    """A micro-batch's shares of the step's figures, of which `"loss"` is minimised, and its statistics."""

    shares: dict[str, torch.Tensor]
    statistics: Metrics


@dataclass(frozen=True)
class Step:
    """A global batch. Every rank holds the same one.

    `loss` gets the numbers of some rows, and their scores. It divides by counts of the whole batch, so that the sum
    over micro-batches is the same however they are cut. `weight` is that count, by which evaluation averages steps.
    """

    rows: list[Row]
    loss: Callable[[tuple[int, ...], Any], Loss]
    weight: float
    tokens: int
    statistics: Metrics = field(default_factory=dict)
    # Given the merged statistics: what is wrong with the step, if its update must be skipped.
    objection: Callable[[Metrics], str | None] = lambda _: None
    # Rows whose gradient is known to be zero. Learning leaves them out, so `statistics` must speak for them.
    settled: frozenset[int] = frozenset()
    # Where sampled tokens feed several steps, the first step has all their `tokens`. Each then gives its rows' here.
    reused_tokens: int | None = None

    @property
    def processed_tokens(self) -> int:
        """What counts towards `tokens_per_second`."""
        return self.tokens if self.reused_tokens is None else self.reused_tokens


class Method(ABC):
    """Turns batches of prepared rows into steps. All ranks call it alike, so it may use the engine's exchanges."""

    def steps_in(self, items: int) -> int:
        """How many steps a batch of this many items feeds."""
        return 1

    @abstractmethod
    def step(self, batch: list[Any], part: int) -> Step:
        """Step number `part` of those that `batch` feeds. It may be abandoned, and asked for again."""

    def evaluation(self, batch: list[Any]) -> Step:
        return self.step(batch, 0)

    def after(self, statistics: Metrics) -> Metrics | None:
        """Called after each update. Returns the statistics to log, or None to make another update in the same step."""
        return statistics

    def state(self) -> dict[str, Any]:
        """What a checkpoint must hold for the method to go on."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Take up what `state` returned."""
