"""A rank's passes through the model. A start that its micro-batches share is computed once, and so is its gradient."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map

from abreast import guard
from abreast.data import stems
from abreast.data.plan import Unit
from abreast.data.sample import Row
from abreast.metrics import Metric
from abreast.model.network import Network
from abreast.model.tree import Prefix

# What a pass costs beyond its tokens, in tokens. Units get a trunk only where it saves more.
PASS_COST = {"cpu": 96, "other": 2048}


@dataclass(frozen=True)
class Passes:
    """`visit(unit, rows, scores)` reads a micro-batch, and returns its loss where there is one to learn from.

    `backward(tensors, gradients, last)` runs each backward pass, and `around(unit)` is entered for each unit.
    """

    network: Network
    rows: list[Row]
    units: list[Unit]
    visit: Callable[[int | None, tuple[int, ...], Any], torch.Tensor | None]
    backward: Callable[[list[torch.Tensor], list[torch.Tensor] | None, bool], None] = lambda *_: None
    around: Callable[[int], AbstractContextManager[Any]] = nullcontext

    def run(self, hand: list[int], *, apart: bool) -> None:
        """With `apart`, units share nothing, so that each is computed alike whichever others its rank has."""
        branches: list[stems.Trunk | int] = [*hand]
        if self.network.shares_prefixes and not apart:
            cost = PASS_COST.get(self.network.device.type, PASS_COST["other"])
            branches = stems.nest({number: self._stem(self.units[number]) for number in hand}, cost)
        self._branches(branches, None, last=True)

    def batch(self, unit: int | None, numbers: tuple[int, ...], prefix: Prefix | None, *, last: bool) -> None:
        """One micro-batch. One of no `unit` is a filler: it is computed like any other, and counts for nothing."""
        sequences = [sequence for number in numbers for sequence in self.rows[number]]
        loss = self.visit(unit, numbers, self.network.score(sequences, prefix))
        if loss is not None:
            self.backward([loss * 0 if unit is None else loss], None, last)
        guard.advance()

    def _branches(self, branches: list[stems.Trunk | int], prefix: Prefix | None, *, last: bool) -> None:
        for branch, final in _marking_last(branches, last):
            if isinstance(branch, int):
                with self.around(branch):
                    self._unit(branch, prefix, last=final)
            else:
                trunk = self.network.prefix(branch.tokens, prefix, scored=self.network.lends_outputs)
                self._branches(branch.branches, trunk, last=False)
                self.backward(*trunk.reached(), final)

    def _unit(self, number: int, prefix: Prefix | None, *, last: bool) -> None:
        unit = self.units[number]
        own = self._own_prefix(unit, prefix) if unit.prefix and self.network.shares_prefixes else None
        for batch, final in _marking_last(list(unit.batches), last and not own):
            self.batch(number, batch, own or prefix, last=final)
        if own:
            self.backward(*own.reached(), last)

    def _own_prefix(self, unit: Unit, after: Prefix | None) -> Prefix | None:
        stem = self._stem(unit)
        # A prefix without outputs skips most of the last block, which is worth more than a few tokens.
        scored = len(stem) >= unit.prefix + stems.LEAST_SHARED
        tokens = stem if scored else stem[: unit.prefix]
        return (
            self.network.prefix(tokens, after, scored=scored) if len(tokens) > (after.length if after else 0) else None
        )

    def _stem(self, unit: Unit) -> np.ndarray:
        return stems.stem((self.rows[number] for number in unit.rows), scored=self.network.lends_outputs)


def on_host(results: Any) -> Any:
    """Nested results with arrays for tensors, and statistics in plain numbers.

    This waits for the device, so call it after the last micro-batch and not between two.
    """

    def read(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.cpu().numpy()
        return leaf.on_host() if isinstance(leaf, Metric) else leaf

    return tree_map(read, results)


def _marking_last(items: list[Any], last: bool) -> Iterator[tuple[Any, bool]]:
    return ((item, last and place == len(items)) for place, item in enumerate(items, 1))
