"""A GPU's kernels, each behind a plain twin that says what it computes and runs wherever it does not.

A kernel is compared with its twin at first use. If it differs or cannot be built, a warning says so.
"""

import dataclasses
import functools
import importlib
import subprocess
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from abreast.model.kernels.check import UNSUPPORTED_ERRORS, KernelCheck, is_compiler_error, raise_if_fault

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...] | None)

# Triton also runs a C compiler, and writes to a cache folder.
_BUILD_ERRORS = (*UNSUPPORTED_ERRORS, ImportError, OSError, subprocess.SubprocessError)


class Kernel(ABC, Generic[P, R]):
    """Called like `plain`, whose first argument is a tensor. It is not differentiated."""

    def __init__(self, plain: Callable[P, R], name: str) -> None:
        self.plain, self.name = plain, name
        self.failed = False
        self._checks: dict[Hashable, KernelCheck] = defaultdict(lambda: KernelCheck(f"The kernel {name}"))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0]
        assert isinstance(first, Tensor)
        if first.device.type != "cuda" or self.failed or not first.numel():
            return self.plain(*args, **kwargs)
        check = self._checks[tuple(map(_variant, (*args, *kwargs.values())))]
        try:
            # A comparison waits for the device, which a graph cannot capture.
            if check.passed is None and not torch.cuda.is_current_stream_capturing():
                self.failed = not self._compare(check, *args, **kwargs)
            if check.passed:
                return self.launch(*args, **kwargs)
        except Exception as error:  # also after the check, since other sizes may be compiled anew
            raise_if_fault(error)
            if not isinstance(error, _BUILD_ERRORS) and not is_compiler_error(error):
                raise
            self.failed = not check.fail(f"it raises {error!r:.300}")
        return self.plain(*args, **kwargs)

    @abstractmethod
    def launch(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def results(self, path: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[Tensor]:
        """What is compared, of `plain` or of `launch`."""
        returned = path(*args, **kwargs)
        tensors = returned if isinstance(returned, tuple) else (returned,)
        return [tensor for tensor in tensors if isinstance(tensor, Tensor)]

    def _compare(self, check: KernelCheck, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        return check.run(
            lambda: self.results(self.launch, *args, **kwargs),
            lambda: self.results(self.plain, *args, **kwargs),
            coarsest_dtype((*args, *kwargs.values())),
        )


class TritonKernel(Kernel[P, R]):
    """The kernel of the function `f` in `module.py` is launched by the function `f` in `module_triton.py`.

    Only that module imports triton, which is optional, and it is loaded at the first call on a GPU.
    """

    def __init__(self, plain: Callable[P, R]) -> None:
        super().__init__(plain, plain.__name__)

    def launch(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._launcher(*args, **kwargs)

    @functools.cached_property
    def _launcher(self) -> Callable[P, R]:
        return getattr(importlib.import_module(f"{self.plain.__module__}_triton"), self.plain.__name__)


def coarsest_dtype(args: Sequence[object]) -> torch.dtype:
    """Among the arguments that are tensors or dtypes."""
    given = (arg.dtype if isinstance(arg, Tensor) else arg for arg in args)
    dtypes = [dtype for dtype in given if isinstance(dtype, torch.dtype) and dtype.is_floating_point]
    return max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def _variant(arg: object) -> Hashable:
    """What of an argument selects other code, which needs a check of its own."""
    if isinstance(arg, Tensor):
        return arg.dtype, arg.shape[2:]  # the width of a head
    if dataclasses.is_dataclass(arg):
        return tuple(map(_variant, vars(arg).values()))
    return arg if isinstance(arg, bool | torch.dtype) else type(arg).__name__
