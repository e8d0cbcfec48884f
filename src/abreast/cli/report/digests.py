"""A log of any length, boiled down to what a page can show."""

import itertools
import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")

POINTS = 240  # of a curve


class Curve:
    def __init__(self) -> None:
        self.steps, self.values = array("d"), array("d")

    def add(self, step: int, value: float | None) -> None:
        self.steps.append(step)
        self.values.append(math.nan if value is None else value)

    def summary(self) -> dict[str, object]:
        """A point is [step, mean, least, greatest], so a spike survives. `gaps` are steps that gave no number."""
        total = len(self.steps)
        edges = sorted({total * number // POINTS for number in range(POINTS + 1)})
        points, gaps = [], []
        for start, stop in itertools.pairwise(edges):
            finite = list(filter(math.isfinite, self.values[start:stop]))
            step = int(self.steps[(start + stop) // 2])
            if finite:
                mean = math.fsum(value / len(finite) for value in finite)
                points.append([step, *map(_short, [mean, min(finite), max(finite)] if len(finite) > 1 else finite)])
            if len(finite) < stop - start:
                gaps.append(next(int(self.steps[n]) for n in range(start, stop) if not math.isfinite(self.values[n])))
        return {
            "points": points,
            "gaps": gaps,
            "last": _short(last) if math.isfinite(last := self.values[-1]) else None,
        }


@dataclass
class Stint:
    """Steps that were made on one number of ranks, and each rank's seconds in each phase."""

    ranks: int
    first: int
    last: int = 0
    steps: int = 0
    seconds: dict[str, list[float]] = field(default_factory=dict)

    def add(self, step: int, steps: int, seconds: dict[str, list[float]]) -> None:
        self.last, self.steps = step, self.steps + steps
        for phase, means in seconds.items():
            totals = self.seconds.get(phase, [0.0] * self.ranks)
            self.seconds[phase] = [total + mean * steps for total, mean in zip(totals, means, strict=True)]

    def summary(self) -> dict[str, object]:
        means = {phase: [_short(total / self.steps) for total in totals] for phase, totals in self.seconds.items()}
        return {"ranks": self.ranks, "first": self.first, "last": self.last, "seconds": means}


class Spread(Generic[T]):
    """At most `most` of any number of things: evenly spaced, with the first and the last."""

    def __init__(self, most: int, things: Iterable[T] = ()) -> None:
        self._most, self._stride, self._seen = most, 1, 0
        self._kept: list[T] = []
        self._last: list[T] = []
        for thing in things:
            self.add(thing)

    def add(self, thing: T) -> None:
        self._last = [thing]
        if self._seen % self._stride == 0:
            self._kept.append(thing)
            if len(self._kept) == self._most:
                self._kept, self._stride = self._kept[::2], self._stride * 2
        self._seen += 1

    def kept(self) -> list[T]:
        return self._kept + [thing for thing in self._last if thing is not self._kept[-1]]


def _short(value: float) -> float:
    return float(f"{value:.6g}")
