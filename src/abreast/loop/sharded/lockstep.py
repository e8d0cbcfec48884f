"""Where a pass itself communicates, every rank must make as many as the busiest."""

import dataclasses
from dataclasses import dataclass

from abreast.data import plan
from abreast.data.sample import Row, count_tokens
from abreast.loop.engine import Engine, N
from abreast.loop.passes import Passes
from abreast.loop.step import Step
from abreast.metrics import Metrics
from abreast.ranks import world
from abreast.ranks.together import together


@dataclass(frozen=True)
class LockstepEngine(Engine[N]):
    """A round is one micro-batch on each rank. A rank that has none left runs a filler, whose loss counts for nothing.

    The filler is the batch's shortest row, so that it takes the same path through the code as any other. No prefix
    outlasts a micro-batch: its backward pass would be one that other ranks do not make.
    """

    def learn(self, step: Step, number: int) -> Metrics:
        self._heed_signals()
        return super().learn(step, number)

    def _heed_signals(self) -> None:
        """Before the passes. A rank that stopped inside one would leave the others waiting in it."""
        together("begin the passes", lambda: None)

    def _run(self, passes: Passes, hands: list[list[int]]) -> None:
        rounds = max(sum(len(passes.units[unit].batches) for unit in hand) for hand in hands)
        for unit in hands[world.rank()]:
            with passes.around(unit):
                for batch in passes.units[unit].batches:
                    passes.batch(unit, batch, None, last=not (rounds := rounds - 1))
        if rounds:
            scored = (number for unit in passes.units for number in unit.rows)
            filler = min(scored, key=lambda number: count_tokens([passes.rows[number]]))
            for left in reversed(range(rounds)):
                passes.batch(None, (filler,), None, last=not left)

    def _plan(self, rows: list[Row], settled: frozenset[int] = frozenset()) -> tuple[list[plan.Unit], list[list[int]]]:
        units, hands = super()._plan(rows, settled)
        if self._keeps_units:
            return units, hands
        # A round lasts as long as its longest micro-batch, so those of a kind go together.
        singles = [
            dataclasses.replace(unit, batches=(batch,), cost=count_tokens(rows[number] for number in batch))
            for unit in units
            for batch in unit.batches
        ]
        singles.sort(key=lambda unit: -unit.cost)
        return singles, [list(range(rank, len(singles), world.size())) for rank in range(world.size())]
