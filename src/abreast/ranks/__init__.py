"""Collectives that accept uneven data, for trainers and for users' own loops.

Every rank must make the same calls in the same order. What each passes may differ in length, or be empty.
Without a process group, they act on the one process.
"""

from abreast.metrics import Max, Mean, Min, Moments, Sum, Values
from abreast.ranks.collectives import gather, gather_objects, merge, quantile, reduce
from abreast.ranks.world import rank, size

__all__ = [
    "Max",
    "Mean",
    "Min",
    "Moments",
    "Sum",
    "Values",
    "gather",
    "gather_objects",
    "merge",
    "quantile",
    "rank",
    "reduce",
    "size",
]
