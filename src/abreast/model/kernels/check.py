"""The check at first use: a fast path must give the plain path's results on the user's own device."""

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from abreast.log import logger

# What code raises when it does not support a call. A RuntimeError may also be a fault: see `raise_if_fault`.
UNSUPPORTED_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# Allocators, drivers and transports report many of their faults as a bare RuntimeError.
_FAULT_MESSAGE = re.compile(
    r"out of memory|(can't|cannot|could not|failed to) allocate|bad_alloc|(CUDA|HIP|cuDNN|NCCL)( \w+)? error"
    r"|CU(BLAS|DNN)_STATUS|gloo",
    re.IGNORECASE,
)


def raise_if_fault(error: BaseException, unless: str | None = None) -> None:
    """Raise the error, or its cause, if memory ran out or a device or a collective failed.

    Falling back to another path would hide such a fault. An error whose message contains `unless` is not one.
    """
    if cause := error.__cause__ or error.__context__:
        raise_if_fault(cause, unless)
    if isinstance(error, MemoryError):
        raise error
    if not isinstance(error, RuntimeError) or (unless and unless in str(error)):
        return
    # torch has subclasses for running out of memory, and for the errors of devices and of process groups.
    is_torchs = type(error).__module__.startswith("torch") and not is_compiler_error(error)
    if is_torchs or _FAULT_MESSAGE.search(str(error)):
        raise error


def is_compiler_error(error: BaseException) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "triton"))


class KernelCheck:
    """Whether a fast path gave the plain path's results. `passed` is None until it has been tried."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.passed: bool | None = None

    def run(
        self, fast: Callable[[], Sequence[Tensor]], plain: Callable[[], Sequence[Tensor]], dtype: torch.dtype
    ) -> bool:
        """Compare the two paths' results, to a few roundings of `dtype`, in which both compute."""
        expected = plain()
        try:
            difference = max(_relative_error(*pair) for pair in zip(fast(), expected, strict=True))
        except UNSUPPORTED_ERRORS as error:
            raise_if_fault(error)
            return self.fail(f"it raises {error!r}")
        if difference > max(1e-3, 8 * torch.finfo(dtype).eps):
            return self.fail(f"its results differ from the plain path's by {difference:.1e}")
        self.passed = True
        return True

    def fail(self, reason: str) -> bool:
        logger.warning(f"{self._name} is off on this device, since {reason}. The plain path takes its place.")
        self.passed = False
        return False


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    """NaN counts as infinity."""
    error = (actual.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-30)
    return error.nan_to_num(torch.inf).item()
