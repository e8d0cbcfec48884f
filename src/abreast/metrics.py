"""Metrics that can be merged: `a + b` is the metric of both sets of data.

Their fields may be tensors on any device. Those are read only when the metric is merged or leaves its rank.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from abreast.errors import InputError

Number = float | Tensor  # a tensor has one element
_PYTHON_SCALARS = frozenset({int, float, bool, type(None)})


@dataclass(frozen=True)
class Metric:
    def __add__(self, other: Self) -> Self:
        raise NotImplementedError

    @property
    def value(self) -> Any:
        """The value to report, whose type depends on the subclass. None if there are too few data."""
        raise NotImplementedError

    def on_host(self) -> Self:
        """The same metric in Python numbers."""
        fields = vars(self).values()
        if _PYTHON_SCALARS.issuperset(map(type, fields)):
            return self
        return type(self)(*(field.item() if hasattr(field, "item") else field for field in fields))


@dataclass(frozen=True)
class Sum(Metric):
    """A total."""

    total: Number

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total)

    @property
    def value(self) -> Number:
        return self.total


@dataclass(frozen=True)
class Mean(Metric):
    """`total / count`."""

    total: Number
    count: Number = 1

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(values.detach().sum(dtype=torch.promote_types(values.dtype, torch.float32)), values.numel())

    def __add__(self, other: Self) -> Self:
        return type(self)(self.total + other.total, self.count + other.count)

    @property
    def value(self) -> Number | None:
        return self.total / self.count if self.count else None


@dataclass(frozen=True)
class _Extreme(Metric):
    extreme: Number | None

    @property
    def value(self) -> Number | None:
        return self.extreme

    def _candidates(self, other: Self) -> list[float]:
        """Both extremes, or only NaN if either is one. Python's `min` and `max` would drop it or not by its place."""
        extremes = [float(metric.extreme) for metric in (self, other) if metric.extreme is not None]
        return [math.nan] if any(map(math.isnan, extremes)) else extremes


class Min(_Extreme):
    """The least value."""

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(values.detach().amin() if values.numel() else None)

    def __add__(self, other: Self) -> Self:
        return type(self)(min(self._candidates(other), default=None))


class Max(_Extreme):
    """The greatest value."""

    @classmethod
    def of(cls, values: Tensor) -> Self:
        return cls(values.detach().amax() if values.numel() else None)

    def __add__(self, other: Self) -> Self:
        return type(self)(max(self._candidates(other), default=None))


@dataclass(frozen=True)
class Moments(Metric):
    """A mean and a variance. Its `value` is the sample standard deviation."""

    count: Number
    mean: Number
    squares: Number  # the sum of squared distances from the mean

    @classmethod
    def of(cls, values: Tensor) -> Self:
        if not values.numel():
            return cls(0, 0.0, 0.0)
        values = values.detach().to(torch.promote_types(values.dtype, torch.float32))
        return cls(values.numel(), values.mean(), (values - values.mean()).square().sum())

    def __add__(self, other: Self) -> Self:
        if not other.count:
            return self
        count, delta = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + delta * delta * self.count * other.count / count
        return type(self)(count, self.mean + delta * other.count / count, squares)

    @property
    def value(self) -> float | None:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else None


@dataclass(frozen=True, eq=False)
class Values(Metric):
    """Every value, in order."""

    values: Tensor

    def __add__(self, other: Self) -> Self:
        return type(self)(torch.cat([self.value, other.value]))

    @property
    def value(self) -> Tensor:
        return self.values.flatten()

    def on_host(self) -> Self:
        # A copy, because pickling a view would send its whole storage.
        return type(self)(self.value.detach().to("cpu", copy=True))


Metrics = dict[str, Metric]


def combine(parts: Iterable[Mapping[str, Metric]]) -> Metrics:
    """Merge metrics by name, in order, without communicating. The parts may hold different names."""
    merged: Metrics = {}
    for part in parts:
        for name, metric in part.items():
            if name not in merged:
                merged[name] = metric.on_host()
            elif type(merged[name]) is type(metric):
                merged[name] += metric.on_host()
            else:
                kinds = f"a {type(merged[name]).__name__} and a {type(metric).__name__}"
                raise InputError(f"The statistic {name!r} is both {kinds}. Give each a name of its own.")
    return merged


def report(metrics: Mapping[str, Metric]) -> dict[str, Any]:
    """Each metric's value, leaving out those that have none."""
    return {name: value for name, metric in metrics.items() if (value := metric.value) is not None}


def pack(metrics: Mapping[str, Metric]) -> dict[str, list[object]]:
    """Each metric as `[class name, *fields]`, for a checkpoint."""
    return {name: [type(metric).__name__, *vars(metric).values()] for name, metric in metrics.items()}


def unpack(packed: Mapping[str, Sequence[Any]]) -> Metrics:
    """The inverse of `pack`."""
    classes = {cls.__name__: cls for cls in (Sum, Mean, Min, Max, Moments, Values)}
    return {name: classes[class_name](*fields) for name, (class_name, *fields) in packed.items()}


def exact_quantile(values: Tensor, q: float) -> Tensor | None:
    """`torch.quantile` with linear interpolation, but not limited to 16 million values. None if there are none."""
    if not 0 <= q <= 1:
        raise InputError(f"A quantile lies between 0 and 1, not at {q}.")
    if not values.numel():
        return None
    dtype = torch.promote_types(values.dtype, torch.float32)
    array = values.detach().flatten().to("cpu", dtype).numpy()
    position = q * (len(array) - 1)
    neighbors = [math.floor(position), math.ceil(position)]
    low, high = map(float, np.partition(array, neighbors)[neighbors])
    quantile = low if low == high else low + (high - low) * (position - neighbors[0])
    return torch.tensor(math.nan if np.isnan(array).any() else quantile, dtype=dtype, device=values.device)
