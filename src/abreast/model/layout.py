"""Sequences laid end to end as a tree, so that a start they share is there only once."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from abreast.data.sample import common_length
from abreast.data.stems import LEAST_SHARED


class Segment(NamedTuple):
    """A run of tokens that attends to itself and to all of its `ancestors`."""

    position: int
    length: int
    ancestors: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """`paths[i][j]` is the place among `tokens` of token `j` of sequence `i`."""

    tokens: np.ndarray
    positions: np.ndarray
    segments: list[Segment]
    paths: list[np.ndarray]


def lay_out(sequences: list[np.ndarray], start: int = 0) -> Layout:
    """Lay out sequences whose first tokens stand at position `start`."""
    segments: list[Segment] = []
    pieces = []
    paths = [np.empty(len(sequence), np.int64) for sequence in sequences]
    used = 0
    pending: list[tuple[list[int], int, tuple[int, ...]]] = [(list(range(len(sequences))), 0, ())]
    while pending:
        members, depth, ancestors = pending.pop()
        branches: dict[bytes, list[int]] = {}
        for member in members:
            if len(sequences[member]) > depth:
                branches.setdefault(sequences[member][depth : depth + LEAST_SHARED].tobytes(), []).append(member)
        for branch in branches.values():
            length = common_length(*(sequences[member][depth:] for member in branch))
            for member in branch:
                paths[member][depth : depth + length] = np.arange(used, used + length)
            pending.append((branch, depth + length, (*ancestors, len(segments))))
            segments.append(Segment(start + depth, length, ancestors))
            pieces.append(sequences[branch[0]][depth : depth + length])
            used += length
    positions = [np.arange(segment.position, segment.position + segment.length) for segment in segments]
    return Layout(np.concatenate(pieces), np.concatenate(positions), segments, paths)
