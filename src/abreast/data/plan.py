"""The plan of a step: which rows form a micro-batch, which rank computes it, and which prefixes are computed once.

1. `make_units` groups the rows of a global batch into units. It does not know the number of ranks, so a unit is
   computed the same way wherever it lands.
2. `split_units` makes more of them, if there are fewer units than ranks.
3. `assign_to_ranks` balances the units over the ranks.
4. `build_prefix_tree` finds the prefixes that one rank's units share, such as a system prompt.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from abreast.data.images import cut_before
from abreast.data.sample import Row, Sample, common_length, count_targets, count_tokens

MIN_SHARED_PREFIX = 8  # tokens. A shorter prefix is not worth sharing.
_MIN_CLUSTER_PREFIX = 64  # tokens. A shorter prefix is not worth micro-batches of its own.


@dataclass(frozen=True)
class Limit:
    """The most rows and tokens that a micro-batch may hold. A single row always fits."""

    rows: float = math.inf
    tokens: float = math.inf


@dataclass(frozen=True)
class Unit:
    """Micro-batches that one rank computes together.

    Attributes:
        micro_batches: For each micro-batch, the indices of its rows in the global batch.
        prefix_length: The length of a prefix that all the rows share, and that is computed once for the unit.
        cost: The number of tokens to compute.
    """

    micro_batches: tuple[tuple[int, ...], ...]
    prefix_length: int
    cost: int

    @property
    def indices(self) -> list[int]:
        return [index for micro_batch in self.micro_batches for index in micro_batch]


@dataclass(frozen=True)
class PrefixNode:
    """A shared prefix, from the first token on. Each of the `branches` is a longer one, or the index of a sequence."""

    tokens: np.ndarray
    branches: list["PrefixNode | int"]


@dataclass
class _Group:
    """The indices of rows that go into one micro-batch, and the number of tokens that they cost there."""

    indices: list[int] = field(default_factory=list)
    tokens: int = 0


def make_units(rows: list[Row], limit: Limit, *, share: bool = True, only: Iterable[int] | None = None) -> list[Unit]:
    """Group the rows that have targets into units of about equal cost.

    With `share`, rows that have the same prompt stay together. `only` restricts the plan to the rows at these indices.
    """
    by_prompt: dict[bytes | int, list[int]] = {}
    for index in range(len(rows)) if only is None else only:
        if count_targets([rows[index]]):
            prompt = shared_prefix([rows[index]]).tobytes() if share else b""
            by_prompt.setdefault(prompt or index, []).append(index)  # a row without a prompt stands alone

    # Rows of one prompt that need several micro-batches are a unit. All others are merged into micro-batches.
    units, small_groups = [], []
    for indices in by_prompt.values():
        prefix_length = len(shared_prefix([rows[indices[0]]])) if share else 0
        suffixes = [_Group([i], count_tokens([rows[i]]) - prefix_length * len(rows[i])) for i in indices]
        cost = prefix_length + sum(suffix.tokens for suffix in suffixes)
        if len(indices) == 1 or (len(indices) <= limit.rows and cost <= limit.tokens):
            small_groups.append(_Group(indices, cost))
        else:
            micro_batches = tuple(tuple(batch.indices) for batch in _merge_groups(suffixes, limit))
            units.append(Unit(micro_batches, prefix_length, cost))

    clusters = _cluster_by_prefix(small_groups, rows, limit) if share else [small_groups]
    for cluster in clusters:
        units += [Unit((tuple(batch.indices),), 0, batch.tokens) for batch in _merge_groups(cluster, limit)]
    return units


def split_units(units: list[Unit], rows: list[Row], limit: Limit, ranks: int, *, share: bool = True) -> list[Unit]:
    """Halve the costliest units until no rank is left idle. This changes rounding and dropout, nothing else."""
    heap = [(-unit.cost, unit.indices, unit) for unit in units]
    heapq.heapify(heap)
    single_rows: list[Unit] = []
    while heap and len(heap) + len(single_rows) < ranks:
        _, indices, unit = heapq.heappop(heap)
        if len(indices) == 1:
            single_rows.append(unit)
            continue
        middle = len(indices) // 2
        for half in (indices[:middle], indices[middle:]):
            for part in make_units(rows, limit, share=share, only=half):
                heapq.heappush(heap, (-part.cost, part.indices, part))
    return single_rows + [unit for _, _, unit in heap]


def assign_to_ranks(units: list[Unit], ranks: int) -> list[list[int]]:
    """Return the indices of each rank's units. The costliest unit goes first, to the rank with the least load."""
    assignment: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(units)), key=lambda index: -units[index].cost):
        load, rank = loads[0]
        assignment[rank].append(index)
        heapq.heapreplace(loads, (load + units[index].cost, rank))
    return assignment


def build_prefix_tree(
    sequences: dict[int, np.ndarray], min_saving: int, parent_length: int = 0, depth: int = 0
) -> list[PrefixNode | int]:
    """Arrange the indices of token sequences under their shared prefixes, and return the roots.

    A prefix gets a node only if computing it once saves at least `min_saving` tokens. In the recursion, all sequences
    share `depth` tokens, of which the parent node computes `parent_length`.
    """
    roots: list[PrefixNode | int] = []
    for indices in _group_by_next_tokens(sequences, depth, MIN_SHARED_PREFIX):
        if len(indices) == 1:
            roots += indices
            continue
        members = {index: sequences[index] for index in indices}
        length = common_length(*members.values())
        saving = (length - parent_length) * (len(members) - 1)
        if saving >= min_saving:
            branches = build_prefix_tree(members, min_saving, length, length)
            roots.append(PrefixNode(sequences[indices[0]][:length], branches))
        else:
            roots += build_prefix_tree(members, min_saving, parent_length, length)
    return roots


def shared_prefix(rows: Iterable[Row], *, scored: bool = False) -> np.ndarray:
    """Return the tokens that all samples with targets start with.

    The prefix ends before any sample's first loss position, so no output of it is needed. With `scored` it may hold
    loss positions, and ends before any sample's last. It never ends inside an image.
    """
    samples = [sample for row in rows for sample in row if len(sample.loss_positions)]
    ends = (cut_before(sample.tokens, sample.loss_positions[-1 if scored else 0]) for sample in samples)
    prefixes = [sample.tokens[:end] for sample, end in zip(samples, ends, strict=True)]
    return prefixes[0] if len(prefixes) == 1 else prefixes[0][: common_length(*prefixes)]


def input_length(sample: Sample) -> int:
    """Return how many of a sample's tokens a causal model must read: those up to the last loss position."""
    return int(sample.loss_positions[-1]) + 1 if len(sample.loss_positions) else 0


def _group_by_next_tokens(sequences: dict[int, np.ndarray], depth: int, width: int) -> list[list[int]]:
    """Group the sequences' indices by their `width` tokens after `depth`. One that ends sooner stands alone."""
    groups: dict[bytes | int, list[int]] = {}
    for index, tokens in sequences.items():
        next_tokens = tokens[depth : depth + width]
        groups.setdefault(next_tokens.tobytes() if len(next_tokens) == width else index, []).append(index)
    return list(groups.values())


def _cluster_by_prefix(groups: list[_Group], rows: list[Row], limit: Limit) -> list[list[_Group]]:
    """Set apart groups that share a long prefix and fill several micro-batches, so that those can share it too."""
    if len(groups) < 3:
        return [groups]
    sequences = {index: rows[group.indices[0]][0].tokens for index, group in enumerate(groups)}
    clusters, rest = [], []
    for indices in _group_by_next_tokens(sequences, common_length(*sequences.values()), _MIN_CLUSTER_PREFIX):
        cluster = [groups[index] for index in indices]
        if len(cluster) > 1 and _min_micro_batches(cluster, limit) > 1:
            clusters += _cluster_by_prefix(cluster, rows, limit)
        else:
            rest += cluster
    return [*clusters, rest]


def _min_micro_batches(groups: list[_Group], limit: Limit) -> int:
    rows = sum(len(group.indices) for group in groups)
    tokens = sum(group.tokens for group in groups)
    return math.ceil(max(rows / limit.rows, tokens / limit.tokens))


def _merge_groups(groups: list[_Group], limit: Limit) -> list[_Group]:
    """Merge groups into few micro-batches of about equal tokens: the largest first, into the lightest."""
    batches = [_Group() for _ in range(_min_micro_batches(groups, limit))]
    with_room = [(0, index) for index in range(len(batches))]  # a heap, by tokens
    for group in sorted(groups, key=lambda group: (-len(group.indices), -group.tokens)):
        if with_room and _fits(batches[with_room[0][1]], group, limit):
            _, index = heapq.heappop(with_room)
        else:
            index = len(batches)
            batches.append(_Group())
        batch = batches[index]
        batch.indices += group.indices
        batch.tokens += group.tokens
        if len(batch.indices) < limit.rows:
            heapq.heappush(with_room, (batch.tokens, index))
    return [batch for batch in batches if batch.indices]


def _fits(batch: _Group, group: _Group, limit: Limit) -> bool:
    return len(batch.indices) + len(group.indices) <= limit.rows and batch.tokens + group.tokens <= limit.tokens
