"""The starts that rows have in common, as a tree: a system prompt, then worked examples, then a group's question."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from abreast.data.sample import Row, Sample, common_length

# Texts are told apart by this many tokens at a time. A shorter common start is not worth a fork.
LEAST_SHARED = 8


@dataclass(frozen=True)
class Trunk:
    """Tokens that several stems start with. Each of the `branches` is a longer trunk, or the number of a stem."""

    tokens: np.ndarray
    branches: list["Trunk | int"]


def reach(sequence: Sample) -> int:
    """How many of its tokens a model must read: those up to the last place."""
    return int(sequence.loss_positions[-1]) + 1 if len(sequence.loss_positions) else 0


def stem(rows: Iterable[Row], *, scored: bool = False) -> np.ndarray:
    """The start that all the rows' sequences share. It stops short of their first place; if `scored`, of their last."""
    sequences = [sequence for row in rows for sequence in row if len(sequence.loss_positions)]
    starts = [sequence.tokens[: sequence.loss_positions[-1 if scored else 0]] for sequence in sequences]
    return starts[0] if len(starts) == 1 else starts[0][: common_length(*starts)]


def forks(texts: dict[int, np.ndarray], depth: int, width: int = LEAST_SHARED) -> list[list[int]]:
    """The texts' numbers, grouped by their `width` tokens after `depth`. One that ends sooner stands alone."""
    groups: dict[bytes | int, list[int]] = {}
    for number, text in texts.items():
        groups.setdefault(text[depth : depth + width].tobytes() if len(text) >= depth + width else number, []).append(
            number
        )
    return list(groups.values())


def nest(stems: dict[int, np.ndarray], least_saved: int, computed: int = 0, depth: int = 0) -> list[Trunk | int]:
    """Put stems under trunks, wherever computing one once saves `least_saved` tokens beyond those `computed`."""
    nested: list[Trunk | int] = []
    for numbers in forks(stems, depth):
        if len(numbers) == 1:
            nested += numbers
            continue
        members = {number: stems[number] for number in numbers}
        length = common_length(*members.values())
        if (length - computed) * (len(members) - 1) >= least_saved:
            nested.append(Trunk(stems[numbers[0]][:length], nest(members, least_saved, length, length)))
        else:
            nested += nest(members, least_saved, computed, length)
    return nested
