"""Data parallelism: each rank holds the whole model, and computes the units that the plan deals it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from abreast import guard
from abreast.data import plan
from abreast.data.keys import key, seeded
from abreast.data.sequence import Row
from abreast.loop.gradients import FixedPointSum, FloatSum
from abreast.loop.step import Loss, Step
from abreast.model.network import Network
from abreast.ranks import world
from abreast.ranks.statistics import Mean, Statistics, Sum, combine
from abreast.ranks.together import together

T = TypeVar("T")
N = TypeVar("N", bound=Network, covariant=True)


@dataclass(frozen=True)
class Engine(Generic[N]):
    """With `exact`, results are the same bit for bit on any number of ranks."""

    policy: N
    limit: plan.Limit
    seed: int = 0
    exact: bool = False
    bucket_bytes: int = 2**25

    @contextmanager
    def whole(self) -> Iterator[N]:
        """The policy with all its weights on this rank, to be run without the others. All ranks enter together."""
        yield self.policy

    def survey(
        self, label: str, rows: list[Row], read: Callable[[tuple[int, ...], Any], T], policy: Network | None = None
    ) -> list[T]:
        """A pass without gradients. All ranks get what `read` makes of each micro-batch, in the plan's order."""
        network = policy or self.policy
        units, hand = self._plan(rows)

        def local() -> dict[int, list[T]]:
            with network.running(learn=False):
                return {number: [read(*scored) for scored in _score(network, rows, units[number])] for number in hand}

        return _in_order(together(label, local))

    def evaluate(self, step: Step) -> Statistics:
        def read(numbers: tuple[int, ...], scores: Any) -> Statistics:
            return combine([_figures(step.loss(numbers, scores))])

        return _totals(step, self.survey("merge statistics", step.rows, read), step.weight)

    def learn(self, step: Step, number: int) -> Statistics:
        """Leave the gradient of the step's loss in the weights' `grad`, the same on every rank."""
        units, hand = self._plan(step.rows, step.settled)
        weights = [weight for weight in self.policy.model.parameters() if weight.requires_grad]
        total = (
            FixedPointSum(weights, self.bucket_bytes, len(units))
            if self.exact
            else FloatSum(weights, self.bucket_bytes)
        )

        def local() -> tuple[dict[int, list[Statistics]], list[bool]]:
            figures: dict[int, list[Statistics]] = {unit: [] for unit in hand}
            with self.policy.running(learn=True):
                for unit in hand:
                    with seeded(key(self.seed, "dropout", number, unit), self.policy.device):
                        for scored in _score(self.policy, step.rows, units[unit]):
                            loss = step.loss(*scored)
                            loss.shares["loss"].backward()
                            figures[unit].append(_figures(loss))
                    total.end_unit()
            return {unit: [combine(parts)] for unit, parts in figures.items()}, total.reached()

        figures, reached = zip(*together("merge statistics", local), strict=True)
        total.reduce([bool(step.settled and not units) or any(ranks) for ranks in zip(*reached, strict=True)])
        return _totals(step, _in_order(list(figures)), 1)

    def _plan(self, rows: list[Row], settled: frozenset[int] = frozenset()) -> tuple[list[plan.Unit], list[int]]:
        """The units, and the numbers of this rank's."""
        share = self.policy.shares_prefixes
        units = plan.cut(rows, self.limit, share=share, only=(n for n in range(len(rows)) if n not in settled))
        if len(units) < world.size() and not (self.exact or self.policy.dropout):
            units = plan.spread(units, rows, self.limit, world.size(), share=share)
        return units, plan.deal(units, world.size())[world.rank()]


def _score(policy: Network, rows: list[Row], unit: plan.Unit) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Score a unit's micro-batches. Whatever gradients the caller sends back then go on through the prefix."""
    prefix = policy.prefix(rows[unit.rows[0]][0].tokens[: unit.prefix]) if unit.prefix and policy.flat else None
    for numbers in unit.batches:
        yield numbers, policy.score([sequence for number in numbers for sequence in rows[number]], prefix)
        guard.advance()
    if prefix and torch.is_grad_enabled():
        prefix.backward()


class _Share(Sum):
    """Part of a figure of the whole step."""


def _figures(loss: Loss) -> Statistics:
    return {**{name: _Share(share.detach()) for name, share in loss.shares.items()}, **loss.statistics}


def _totals(step: Step, figures: list[Statistics], weight: float) -> Statistics:
    """Once its shares are added up, a figure becomes one term of a mean over steps."""
    merged = combine(figures)
    means = {name: Mean(part.total * weight, weight) for name, part in merged.items() if isinstance(part, _Share)}
    return combine([{**merged, **means}, step.statistics])


def _in_order(ranks: list[dict[int, list[T]]]) -> list[T]:
    """Floating-point sums depend on their order, so results are taken unit by unit, not rank by rank."""
    units = {number: results for held in ranks for number, results in held.items()}
    return [result for number in sorted(units) for result in units[number]]
