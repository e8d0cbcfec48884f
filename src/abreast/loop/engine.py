"""Data parallelism: each rank holds the whole model, and computes the units that the plan deals it."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch

from abreast.data import plan
from abreast.data.keys import key, seeded
from abreast.data.sample import Row
from abreast.loop.gradients import FixedPointSum, FloatSum, GradientSum
from abreast.loop.passes import Passes, on_host
from abreast.loop.scaling import LossScale
from abreast.loop.step import Loss, Step
from abreast.metrics import Mean, Metrics, Sum, combine
from abreast.model.network import Network
from abreast.model.shell import Fetch
from abreast.ranks import world
from abreast.ranks.together import on_first, together
from abreast.timing import phase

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
    loss_scale: LossScale | None = None

    _interruptible: ClassVar[bool] = True  # whether a signal may cut a survey short

    @contextmanager
    def whole(self) -> Iterator[N]:
        """The policy with all its weights on this rank, to be run without the others. All ranks enter together."""
        yield self.policy

    def on_first(self, label: str, work: Callable[[N, Fetch], T], more: Mapping[str, torch.Tensor] = {}) -> T:
        """Run `work` on rank 0, with a policy that it can run or save, and a way to get each of `more` whole.

        All ranks call it. Under FSDP2 the policy is streamed, and the other ranks send their shards as it needs them.
        """
        return on_first(label, lambda: work(self.policy, more.__getitem__))

    def survey(
        self, label: str, rows: list[Row], read: Callable[[tuple[int, ...], Any], T], policy: Network | None = None
    ) -> list[T]:
        """A pass without gradients. All ranks get what `read` makes of each micro-batch, in the plan's order.

        Tensors among that come as arrays, so that no micro-batch waits for the device.
        """
        network = policy or self.policy
        units, hands = self._plan(rows)

        def local() -> dict[int, list[T]]:
            found: dict[int | None, list[T]] = defaultdict(list)
            with network.running(learn=False):
                self._run(Passes(network, rows, units, lambda unit, *scored: found[unit].append(read(*scored))), hands)
            return {unit: on_host(found[unit]) for unit in hands[world.rank()]}

        with phase("survey"):
            digest = _digest(rows, units, hands)
            return _in_order(together(label, local, interruptible=self._interruptible, plan=digest))

    def evaluate(self, step: Step) -> Metrics:
        def read(numbers: tuple[int, ...], scores: Any) -> Metrics:
            return _figures(step.loss(numbers, scores))

        return _totals(step, self.survey("merge statistics", step.rows, read), step.weight)

    def learn(self, step: Step, number: int) -> Metrics:
        """Leave the gradient of the step's loss in the weights' `grad`, the same on every rank."""
        units, hands = self._plan(step.rows, step.settled)
        total = self._gradient_sum(len(units))
        figures: dict[int | None, list[Metrics]] = defaultdict(list)

        def visit(unit: int | None, numbers: tuple[int, ...], scores: Any) -> torch.Tensor:
            loss = step.loss(numbers, scores)
            figures[unit].append(_figures(loss))
            return loss.shares["loss"]

        @contextmanager
        def around(unit: int) -> Iterator[None]:
            with seeded(key(self.seed, "dropout", number, unit), self.policy.device):
                yield
            total.end_unit()

        def local() -> dict[int, list[Metrics]]:
            with self.policy.running(learn=True), total.gathering():
                self._run(Passes(self.policy, step.rows, units, visit, total.backward, around), hands)
            return {unit: [combine(figures[unit])] for unit in hands[world.rank()]}

        with phase("learn"):
            ranks = together("merge statistics", local, interruptible=False, plan=_digest(step.rows, units, hands))
        with phase("reduce"):
            total.reduce()
        return _totals(step, _in_order(ranks), 1)

    def _gradient_sum(self, units: int) -> GradientSum:
        weights = [weight for weight in self.policy.model.parameters() if weight.requires_grad]
        if self.exact:
            return FixedPointSum(weights, self.bucket_bytes, self._scale, units)
        return FloatSum(weights, self.bucket_bytes, self._scale)

    @property
    def _scale(self) -> float:
        return self.loss_scale.value if self.loss_scale else 1.0

    def _run(self, passes: Passes, hands: list[list[int]]) -> None:
        passes.run(hands[world.rank()], apart=self._keeps_units)

    def _plan(self, rows: list[Row], settled: frozenset[int] = frozenset()) -> tuple[list[plan.Unit], list[list[int]]]:
        """The units, and the numbers of each rank's."""
        share = self.policy.shares_prefixes
        units = plan.cut(rows, self.limit, share=share, only=(n for n in range(len(rows)) if n not in settled))
        if len(units) < world.size() and not self._keeps_units:
            units = plan.spread(units, rows, self.limit, world.size(), share=share)
        return units, plan.deal(units, world.size())

    @property
    def _keeps_units(self) -> bool:
        """Whether a unit must be computed alike on any number of ranks: never split, and sharing nothing."""
        return self.exact or self.policy.dropout


class _Share(Sum):
    """Part of a figure of the whole step."""


def _digest(rows: list[Row], units: list[plan.Unit], hands: list[list[int]]) -> int:
    """Of the rows' tokens, and of which rank computes which."""
    digest = zlib.crc32(repr(([unit.batches for unit in units], hands)).encode())
    for row in rows:
        for sequence in row:
            digest = zlib.crc32(sequence.tokens.astype(np.int32, copy=False).tobytes(), digest)
    return digest


def _figures(loss: Loss) -> Metrics:
    return {**{name: _Share(share.detach()) for name, share in loss.shares.items()}, **loss.statistics}


def _totals(step: Step, figures: list[Metrics], weight: float) -> Metrics:
    """Once its shares are added up, a figure becomes one term of a mean over steps."""
    merged = combine(figures)
    means = {name: Mean(part.total * weight, weight) for name, part in merged.items() if isinstance(part, _Share)}
    return combine([{**merged, **means}, step.statistics])


def _in_order(ranks: list[dict[int, list[T]]]) -> list[T]:
    """Floating-point sums depend on their order, so results are taken unit by unit, not rank by rank."""
    units = {number: results for held in ranks for number, results in held.items()}
    return [result for number in sorted(units) for result in units[number]]
