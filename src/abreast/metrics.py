"""Statistics that carry their own merge: `a + b` is the statistic of both sets of data.

Their fields may be tensors on any device, which are read only when the statistic leaves its rank.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch

from abreast.errors import InputError

Number = Any  # a Python number, or a tensor with one element
_PLAIN = frozenset({int, float, bool, type(None)})


@dataclass(frozen=True)
class Metric:
    def __add__(self, other: Self) -> Self:
        raise NotImplementedError

    @property
    def value(self) -> Any:
        """The figure to report, or None where the data give none."""
        raise NotImplementedError

    def on_host(self) -> Self:
        """The same statistic in plain numbers."""
        numbers = vars(self).values()
        if _PLAIN.issuperset(map(type, numbers)):
            return self
        return type(self)(*(number.item() if hasattr(number, "item") else number for number in numbers))


@dataclass(frozen=True)
class Sum(Metric):
    """A total."""

    total: Number

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total)

    @property
    def value(self) -> float:
        return self.total


@dataclass(frozen=True)
class Mean(Metric):
    """`total / count`."""

    total: Number
    count: Number = 1

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        return cls(values.detach().sum(dtype=torch.promote_types(values.dtype, torch.float32)), values.numel())

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total, self.count + other.count)

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass(frozen=True)
class _Extreme(Metric):
    extreme: Number | None

    _pick: ClassVar[Any]
    _choose: ClassVar[Any]

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        return cls(cls._pick(values.detach()) if values.numel() else None)

    def __add__(self, other: Self) -> Self:
        both = [float(side.extreme) for side in (self, other) if side.extreme is not None]
        return type(self)(math.nan if any(map(math.isnan, both)) else self._choose(both, default=None))

    @property
    def value(self) -> float | None:
        return self.extreme


class Min(_Extreme):
    """The least value."""

    _pick, _choose = staticmethod(torch.amin), staticmethod(min)


class Max(_Extreme):
    """The greatest value."""

    _pick, _choose = staticmethod(torch.amax), staticmethod(max)


@dataclass(frozen=True)
class Moments(Metric):
    """A mean and a spread. Its `value` is the sample standard deviation."""

    count: Number
    mean: Number
    squares: Number  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        if not values.numel():
            return cls(0, 0.0, 0.0)
        values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        return cls(values.numel(), values.mean(), (values - values.mean()).square().sum())

    def __add__(self, other: Self) -> Self:
        if not other.count:
            return self
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.count * other.count / count
        return type(self)(count, self.mean + gap * other.count / count, squares)

    @property
    def value(self) -> float | None:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else None


@dataclass(frozen=True, eq=False)
class Values(Metric):
    """Every value, in order."""

    values: torch.Tensor

    def __add__(self, other: Self) -> Self:
        return type(self)(torch.cat([self.value, other.value]))

    @property
    def value(self) -> torch.Tensor:
        return self.values.flatten()

    def on_host(self) -> Self:
        # A copy, because pickling a view would send all that it is a view of.
        return type(self)(self.value.detach().to("cpu", copy=True))


Metrics = dict[str, Metric]


def combine(parts: Iterable[Mapping[str, Metric]]) -> Metrics:
    """Merge, in order, statistics that are all on this rank. Parts may hold different names."""
    merged: Metrics = {}
    for part in parts:
        for name, statistic in part.items():
            if name in merged and type(merged[name]) is not type(statistic):
                kinds = f"a {type(merged[name]).__name__} and a {type(statistic).__name__}"
                raise InputError(f"The statistic {name!r} is both {kinds}. Give each a name of its own.")
            merged[name] = merged[name] + statistic.on_host() if name in merged else statistic.on_host()
    return merged


def report(statistics: Mapping[str, Metric]) -> dict[str, Any]:
    """The figures, leaving out those that the data do not give."""
    return {name: value for name, statistic in statistics.items() if (value := statistic.value) is not None}


def pack(statistics: Mapping[str, Metric]) -> dict[str, list[Any]]:
    """Plain data, for a checkpoint."""
    return {name: [type(statistic).__name__, *vars(statistic).values()] for name, statistic in statistics.items()}


def unpack(packed: Mapping[str, list[Any]]) -> Metrics:
    kinds = {kind.__name__: kind for kind in (Sum, Mean, Min, Max, Moments, Values)}
    return {name: kinds[kind](*numbers) for name, (kind, *numbers) in packed.items()}
