"""A GPU path proves itself on the user's device: at first use it is held against the plain path."""

import re
from collections.abc import Callable, Sequence

import torch

from abreast.log import logger

Results = Callable[[], Sequence[torch.Tensor]]

# What code raises when it does not support a call. torch's RuntimeError may also be a fault: see `raise_if_fault`.
REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# Allocators, drivers and transports report many of their faults as a bare RuntimeError.
_FAULT = re.compile(
    r"out of memory|(can't|cannot|could not|failed to) allocate|bad_alloc|(CUDA|HIP|cuDNN|NCCL)( \w+)? error"
    r"|CU(BLAS|DNN)_STATUS|gloo",
    re.IGNORECASE,
)


def raise_if_fault(error: BaseException, unless: str | None = None) -> None:
    """Raise the error, or one behind it, if memory ran out or a device or an exchange failed.

    Another path would hide such a fault. An error whose message has `unless` in it is none.
    """
    if behind := error.__cause__ or error.__context__:
        raise_if_fault(behind, unless)
    # torch has subclasses for running out of memory, and for the errors of devices and of process groups.
    special = type(error) is not RuntimeError and type(error).__module__.startswith("torch")
    fault = isinstance(error, RuntimeError) and (special or _FAULT.search(str(error)))
    if isinstance(error, MemoryError) or (fault and not (unless and unless in str(error))):
        raise error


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
        except REFUSALS as error:
            raise_if_fault(error)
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
