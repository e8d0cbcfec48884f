"""Triton kernels, each behind a plain twin that says what it computes and runs wherever it does not.

The kernel of the function `f` in `module.py` is launched by the function `f` in `module_triton.py`. Only that module
imports triton, which is optional, and it is loaded at the first call on a GPU.
"""

import functools
import importlib
import inspect
import subprocess
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from abreast.model.kernels.check import UNSUPPORTED_ERRORS, KernelCheck, raise_if_fault

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...] | None)

# Triton also runs a C compiler, and writes to a cache folder.
_BUILD_ERRORS = (*UNSUPPORTED_ERRORS, ImportError, OSError, subprocess.SubprocessError)


class TritonKernel(Generic[P, R]):
    """Called like `plain`, whose first argument is a tensor. It is not differentiated."""

    def __init__(self, plain: Callable[P, R], name: str, mutates: Sequence[str]) -> None:
        self.plain, self.mutates = plain, mutates
        self._checks: dict[Hashable, KernelCheck] = defaultdict(lambda: KernelCheck(name))
        self._failed = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0]
        assert isinstance(first, Tensor)
        if first.device.type != "cuda" or self._failed:
            return self.plain(*args, **kwargs)
        check = self._checks[tuple(map(_variant, (*args, *kwargs.values())))]
        try:
            # A comparison waits for the device, which a graph cannot capture.
            if check.passed is None and not torch.cuda.is_current_stream_capturing():
                self._failed = not self._compare(check, *args, **kwargs)
            if check.passed:
                return self.launch(*args, **kwargs)
        except Exception as error:  # also after the check, since other sizes may be compiled anew
            raise_if_fault(error)
            if not isinstance(error, _BUILD_ERRORS) and not type(error).__module__.startswith("triton"):
                raise
            self._failed = not check.fail(f"it raises {error!r:.300}")
        return self.plain(*args, **kwargs)

    def launch(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._launcher(*args, **kwargs)

    def results(self, path: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> list[Tensor]:
        """What `plain` or `launch` returns, and then what it makes of copies of the arguments that it mutates."""
        bound = inspect.signature(self.plain).bind(*args, **kwargs)
        copies = {name: _copy(bound.arguments[name]) for name in self.mutates if bound.arguments.get(name) is not None}
        bound.arguments.update(copies)
        returned = path(*bound.args, **bound.kwargs)
        return [tensor for tensor in _as_tuple(returned) + tuple(copies.values()) if tensor is not None]

    @functools.cached_property
    def _launcher(self) -> Callable[P, R]:
        return getattr(importlib.import_module(f"{self.plain.__module__}_triton"), self.plain.__name__)

    def _compare(self, check: KernelCheck, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        return check.run(
            lambda: self.results(self.launch, *args, **kwargs),
            lambda: self.results(self.plain, *args, **kwargs),
            coarsest_dtype((*args, *kwargs.values())),
        )


def triton_kernel(name: str, *, mutates: Sequence[str] = ()) -> Callable[[Callable[P, R]], TritonKernel[P, R]]:
    """Decorate a plain twin. `name` is for the warning, and `mutates` names the arguments that it updates in place."""
    return lambda plain: TritonKernel(plain, name, mutates)


def coarsest_dtype(args: Sequence[object]) -> torch.dtype:
    dtypes = [arg.dtype for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
    return max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps)


def _variant(arg: object) -> Hashable:
    """What of an argument selects other code, which needs a check of its own."""
    if isinstance(arg, Tensor):
        return arg.dtype
    return arg if isinstance(arg, bool | torch.dtype) else type(arg)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _as_tuple(returned: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor | None, ...]:
    return tuple(returned) if isinstance(returned, tuple) else (returned,)
