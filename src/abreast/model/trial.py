"""A GPU path proves itself on the user's device: at first use it is held against the plain path."""

from collections.abc import Callable, Sequence

import torch

from abreast.log import logger

Results = Callable[[], Sequence[torch.Tensor]]


class Trial:
    """Remembers, for the whole process, whether a fast path gave the plain path's results."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.passed: bool | None = None

    def run(self, fast: Results, plain: Results, dtype: torch.dtype) -> bool:
        """`dtype` is the precision that both compute in."""
        expected = plain()
        try:
            gap = max(_gap(got, wanted) for got, wanted in zip(fast(), expected, strict=True))
        except Exception as error:
            return self.fail(f"it raises {error!r}")
        if not gap <= max(1e-3, 8 * torch.finfo(dtype).eps):
            return self.fail(f"its results differ from the plain path's by {gap:.1e}")
        self.passed = True
        return True

    def fail(self, reason: str) -> bool:
        logger.warning(f"{self._name} is off on this device, since {reason}. The plain path takes its place.")
        self.passed = False
        return False


def _gap(got: torch.Tensor, expected: torch.Tensor) -> float:
    """The distance between the two, as a share of the expected one's size."""
    distance = (got.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return distance.nan_to_num(torch.inf).item()
