"""Which rank computes which micro-batches, and one rank's forward and backward passes over its own.

A unit is a group of micro-batches that one rank computes: see `abreast.data.plan`.
"""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from abreast import guard
from abreast.data.plan import (
    MIN_SHARED_PREFIX,
    Limit,
    PrefixNode,
    Unit,
    assign_to_ranks,
    build_prefix_tree,
    make_units,
    shared_prefix,
    split_units,
)
from abreast.data.sample import Row, count_tokens
from abreast.errors import InputError
from abreast.model.network import Network, Outputs
from abreast.model.packing import Prefix
from abreast.parallel.gradients import GradientSum
from abreast.ranks import world

T = TypeVar("T")
UnitContext = Callable[[int], AbstractContextManager[object]]

# A pass's overhead, in tokens. A prefix that units share gets a pass of its own only if that saves more.
PASS_COST = {"cpu": 96, "other": 2048}


@dataclass(frozen=True)
class Plan:
    """Every rank computes the same plan for itself."""

    rows: list[Row]
    units: list[Unit]
    assignment: list[list[int]]  # the indices of each rank's units
    fixed_units: bool  # whether a unit is computed the same way on any number of ranks: whole, and sharing nothing

    @functools.cached_property
    def most_tokens(self) -> int:
        """Of any micro-batch."""
        batches = (batch for unit in self.units for batch in unit.micro_batches)
        return max((count_tokens(self.rows[index] for index in batch) for batch in batches), default=0)

    def digest(self) -> int:
        """A checksum of the rows' tokens, and of which rank computes which."""
        digest = zlib.crc32(repr(([unit.micro_batches for unit in self.units], self.assignment)).encode())
        for row in self.rows:
            for sample in row:
                digest = zlib.crc32(sample.tokens.astype(np.int32, copy=False).tobytes(), digest)
        return digest


def make_plan(
    rows: list[Row],
    limit: Limit,
    ranks: int,
    *,
    share_prefixes: bool,
    fixed_units: bool,
    lockstep: bool = False,
    skip: frozenset[int] = frozenset(),
    cut_at: int | None = None,
) -> Plan:
    """Cut the rows that are not in `skip` into micro-batches within `limit`, and assign them to the ranks.

    Micro-batches of over `cut_at` tokens are then cut within their units, so that all others keep their dropout.
    """
    included = (index for index in range(len(rows)) if index not in skip)
    units = make_units(rows, limit, share=share_prefixes, only=included)
    if len(units) < ranks and not fixed_units:
        units = split_units(units, rows, limit, ranks, share=share_prefixes)
    if cut_at is not None:
        units = [dataclasses.replace(unit, micro_batches=tuple(_cut(unit, rows, cut_at))) for unit in units]
    if fixed_units or not lockstep:
        return Plan(rows, units, assign_to_ranks(units, ranks), fixed_units)
    # In lockstep the ranks wait for the longest micro-batch, so those of similar length run at the same time.
    units = [
        dataclasses.replace(unit, micro_batches=(batch,), cost=count_tokens(rows[index] for index in batch))
        for unit in units
        for batch in unit.micro_batches
    ]
    units.sort(key=lambda unit: -unit.cost)
    return Plan(rows, units, [list(range(rank, len(units), ranks)) for rank in range(ranks)], fixed_units)


def _cut(unit: Unit, rows: list[Row], max_tokens: int) -> Iterator[tuple[int, ...]]:
    for batch in unit.micro_batches:
        start = tokens = 0
        for position, index in enumerate(batch):
            tokens += count_tokens([rows[index]])
            if tokens > max_tokens and position > start:
                yield batch[start:position]
                start, tokens = position, count_tokens([rows[index]])
        yield batch[start:]


def run_unshared(
    assignment: list[list[int]],
    compute: Callable[[int], tuple[Tensor, T]],
    lockstep: bool,
    gradients: GradientSum | None = None,
    unit_context: UnitContext = nullcontext,
) -> dict[int, list[T]]:
    """As `Passes.run`, where each unit is one micro-batch, and `compute` makes its forward pass."""
    own, busiest = assignment[world.rank()], max(assignment, key=len)
    dummies = busiest[-1:] * (len(busiest) - len(own)) if lockstep else []
    results = {}
    for position, unit in enumerate([*own, *dummies]):
        is_dummy = position >= len(own)
        with unit_context(unit):
            loss, result = compute(unit)
            if gradients:
                gradients.backward([loss * 0 if is_dummy else loss], None, last=position == len(own + dummies) - 1)
        if not is_dummy:
            results[unit] = [result]
        guard.advance()
    return results


@dataclass
class Passes(Generic[T]):
    """This rank's part of a plan. With `gradients`, each forward pass is followed by a backward pass.

    `process` gets a micro-batch's row indices and outputs, and returns its loss, if it has one, and a result.
    Each unit is computed inside `unit_context(unit)`. In the methods, `last` marks this rank's last backward pass.
    """

    network: Network
    plan: Plan
    process: Callable[[tuple[int, ...], Outputs], tuple[Tensor | None, T]]
    gradients: GradientSum | None = None
    unit_context: UnitContext = nullcontext

    _results: dict[int, list[T]] = field(init=False, default_factory=dict)
    _error: InputError | None = field(init=False, default=None)
    _current: tuple[int, ...] = field(init=False, default=())  # the micro-batch under way

    def run(self, *, lockstep: bool) -> dict[int, list[T]]:
        """Return the results of each of this rank's units.

        An `InputError` from `process` is raised only after the last pass, because other ranks may wait in every pass.
        """
        units = self.plan.assignment[world.rank()]
        self._results = {unit: [] for unit in units}
        rows = (self.plan.rows[index] for unit in units for index in self.plan.units[unit].indices)
        self.network.read_ahead(sample.tokens for row in rows for sample in row)
        if lockstep:
            self._run_in_lockstep(units)
        else:
            self._run_tree(self._build_prefix_tree(units), None, last=True)
        if self._error:
            raise self._error
        return self._results

    def rows(self) -> list[Row]:
        """Those of the micro-batch under way. Between two, as in a shared prefix, those of this rank's largest."""
        plan = self.plan
        own = (batch for unit in plan.assignment[world.rank()] for batch in plan.units[unit].micro_batches)
        batches = [self._current] if self._current else own
        return max(([plan.rows[index] for index in batch] for batch in batches), key=count_tokens, default=[])

    def run_micro_batch(self, unit: int | None, indices: tuple[int, ...], prefix: Prefix | None, *, last: bool) -> None:
        """A micro-batch without a `unit` is a dummy: it is computed like any other, and counts for nothing."""
        self._current = indices
        samples = [sample for index in indices for sample in self.plan.rows[index]]
        loss = self._compute_loss(unit, indices, self.network.score(samples, prefix))
        if self.gradients and loss is not None:
            self.gradients.backward([loss * 0 if unit is None else loss], None, last=last)
        self._current = ()
        guard.advance()

    def _compute_loss(self, unit: int | None, indices: tuple[int, ...], outputs: Outputs) -> Tensor | None:
        if self._error is None:
            try:
                loss, result = self.process(indices, outputs)
            except InputError as error:
                self._error = error
            else:
                if unit is not None:
                    self._results[unit].append(result)
                return loss
        # After an error: a zero whose backward pass still goes through the whole model.
        return 0 * (outputs.log_probs.sum() + outputs.values.sum())

    def _run_in_lockstep(self, units: list[int]) -> None:
        """Make as many passes as the busiest rank, by adding dummy micro-batches.

        No prefix is shared between micro-batches: its backward pass would be one that other ranks do not make.
        """
        plan = self.plan
        remaining = max(sum(len(plan.units[unit].micro_batches) for unit in assigned) for assigned in plan.assignment)
        for unit in units:
            with self.unit_context(unit):
                for batch in plan.units[unit].micro_batches:
                    remaining -= 1
                    self.run_micro_batch(unit, batch, None, last=remaining == 0)
        if remaining:
            # A real row, so that a dummy takes the same path through the code as any other micro-batch.
            indices = (index for unit in plan.units for index in unit.indices)
            shortest = min(indices, key=lambda index: count_tokens([plan.rows[index]]))
            for dummy in range(1, remaining + 1):
                self.run_micro_batch(None, (shortest,), None, last=dummy == remaining)

    def _build_prefix_tree(self, units: list[int]) -> list[PrefixNode | int]:
        if self.plan.fixed_units or not self.network.shares_prefixes:
            return list(units)
        pass_cost = PASS_COST.get(self.network.device.type, PASS_COST["other"])
        return build_prefix_tree({unit: self._common_tokens(self.plan.units[unit]) for unit in units}, pass_cost)

    def _run_tree(self, nodes: list[PrefixNode | int], parent: Prefix | None, *, last: bool) -> None:
        """A node is a unit, or a prefix that the nodes below it share. It is computed once, and so is its gradient."""
        for position, node in enumerate(nodes, 1):
            is_last = last and position == len(nodes)
            if isinstance(node, int):
                with self.unit_context(node):
                    self._run_unit(node, parent, last=is_last)
            else:
                prefix = self._compute_prefix(node.tokens, parent, scored=self.network.scores_prefixes)
                self._run_tree(node.branches, prefix, last=False)
                self._backward_prefix(prefix, last=is_last)

    def _run_unit(self, unit: int, parent: Prefix | None, *, last: bool) -> None:
        batches = self.plan.units[unit].micro_batches
        prefix = self._compute_unit_prefix(self.plan.units[unit], parent)
        for position, batch in enumerate(batches, 1):
            self.run_micro_batch(unit, batch, prefix or parent, last=last and not prefix and position == len(batches))
        if prefix:
            self._backward_prefix(prefix, last=last)

    def _compute_unit_prefix(self, unit: Unit, parent: Prefix | None) -> Prefix | None:
        """The prefix that the unit's micro-batches share, if it is longer than `parent`."""
        if not (unit.prefix_length and self.network.shares_prefixes):
            return None
        tokens = self._common_tokens(unit)
        # A prefix without outputs skips most of the last block, which is worth more than a few tokens.
        with_outputs = len(tokens) >= unit.prefix_length + MIN_SHARED_PREFIX
        if not with_outputs:
            tokens = tokens[: unit.prefix_length]
        if len(tokens) <= (parent.length if parent else 0):
            return None
        return self._compute_prefix(tokens, parent, scored=with_outputs)

    def _compute_prefix(self, tokens: np.ndarray, parent: Prefix | None, *, scored: bool) -> Prefix:
        return self.network.prefix(tokens, parent, scored=scored, room_for=self.plan.most_tokens)

    def _backward_prefix(self, prefix: Prefix, *, last: bool) -> None:
        if self.gradients:
            self.gradients.backward(*prefix.gradients(), last=last)

    def _common_tokens(self, unit: Unit) -> np.ndarray:
        return shared_prefix((self.plan.rows[index] for index in unit.indices), scored=self.network.scores_prefixes)
