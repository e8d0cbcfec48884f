"""The plan of a step: a global batch cut into units, and the units dealt to ranks.

`cut` does not know the number of processes, so a unit is computed the same way wherever it lands.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from abreast.data import stems
from abreast.data.sample import Row, common_length, count_targets, count_tokens

_LONG_START = 64  # tokens


@dataclass(frozen=True)
class Limit:
    """The most that a micro-batch may hold. A single row always fits."""

    rows: float = math.inf
    tokens: float = math.inf


@dataclass(frozen=True)
class Unit:
    """Micro-batches of row numbers. All their rows start with the same `prefix` tokens, computed once."""

    batches: tuple[tuple[int, ...], ...]
    prefix: int
    cost: int

    @property
    def rows(self) -> list[int]:
        return [row for batch in self.batches for row in batch]


@dataclass
class _Bundle:
    rows: list[int] = field(default_factory=list)
    tokens: int = 0


def cut(rows: list[Row], limit: Limit, *, share: bool = True, only: Iterable[int] | None = None) -> list[Unit]:
    """Cut rows into units of about equal cost. With `share`, rows that have the same prompt stay together."""
    families: dict[bytes | int, list[int]] = {}
    for number in range(len(rows)) if only is None else only:
        if count_targets([rows[number]]):
            families.setdefault((share and stems.stem([rows[number]]).tobytes()) or number, []).append(number)

    units, small = [], []
    for family in families.values():
        stem_length = len(stems.stem([rows[family[0]]])) if share else 0
        members = [_Bundle([n], count_tokens([rows[n]]) - stem_length * len(rows[n])) for n in family]
        cost = stem_length + sum(member.tokens for member in members)
        if len(family) == 1 or (len(family) <= limit.rows and cost <= limit.tokens):
            small.append(_Bundle(family, cost))
        else:
            units.append(Unit(tuple(tuple(batch.rows) for batch in _balance(members, limit)), stem_length, cost))
    pools = _pools(small, rows, limit) if share else [small]
    return units + [Unit((tuple(batch.rows),), 0, batch.tokens) for pool in pools for batch in _balance(pool, limit)]


def spread(units: list[Unit], rows: list[Row], limit: Limit, ranks: int, *, share: bool = True) -> list[Unit]:
    """Halve the costliest units until no rank is left idle. This changes rounding and dropout, nothing else."""
    whole = [(-unit.cost, unit.rows, unit) for unit in units]
    heapq.heapify(whole)
    single: list[Unit] = []
    while whole and len(whole) + len(single) < ranks:
        _, numbers, unit = heapq.heappop(whole)
        if len(numbers) == 1:
            single.append(unit)
            continue
        for half in (numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]):
            for part in cut(rows, limit, share=share, only=half):
                heapq.heappush(whole, (-part.cost, part.rows, part))
    return single + [unit for _, _, unit in whole]


def deal(units: list[Unit], ranks: int) -> list[list[int]]:
    """The numbers of each rank's units: the costliest goes first, to the rank that has least."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for number in sorted(range(len(units)), key=lambda number: -units[number].cost):
        load, rank = loads[0]
        hands[rank].append(number)
        heapq.heapreplace(loads, (load + units[number].cost, rank))
    return hands


def _pools(bundles: list[_Bundle], rows: list[Row], limit: Limit) -> list[list[_Bundle]]:
    """Keep bundles with a long start of their own together, so that their micro-batches can share it."""
    if len(bundles) < 3:
        return [bundles]
    texts = {number: rows[bundle.rows[0]][0].tokens for number, bundle in enumerate(bundles)}
    pools, rest = [], []
    for numbers in stems.forks(texts, common_length(*texts.values()), _LONG_START):
        pool = [bundles[number] for number in numbers]
        if len(pool) > 1 and _batches_needed(pool, limit) > 1:
            pools += _pools(pool, rows, limit)
        else:
            rest += pool
    return [*pools, rest]


def _batches_needed(bundles: list[_Bundle], limit: Limit) -> int:
    rows, tokens = sum(len(bundle.rows) for bundle in bundles), sum(bundle.tokens for bundle in bundles)
    return math.ceil(max(rows / limit.rows, tokens / limit.tokens))


def _balance(bundles: list[_Bundle], limit: Limit) -> list[_Bundle]:
    """Merge bundles into few micro-batches of about equal tokens: the largest first, into the lightest."""
    batches = [_Bundle() for _ in range(_batches_needed(bundles, limit))]
    with_room = [(0, number) for number in range(len(batches))]
    for bundle in sorted(bundles, key=lambda bundle: (-len(bundle.rows), -bundle.tokens)):
        if with_room and _fits(batches[with_room[0][1]], bundle, limit):
            _, number = heapq.heappop(with_room)
        else:
            number = len(batches)
            batches.append(_Bundle())
        batches[number].rows += bundle.rows
        batches[number].tokens += bundle.tokens
        if len(batches[number].rows) < limit.rows:
            heapq.heappush(with_room, (batches[number].tokens, number))
    return [batch for batch in batches if batch.rows]


def _fits(batch: _Bundle, bundle: _Bundle, limit: Limit) -> bool:
    return len(batch.rows) + len(bundle.rows) <= limit.rows and batch.tokens + bundle.tokens <= limit.tokens
