"""Small pure functions that `torch.compile` turns into one or two kernels on a GPU. Elsewhere they run as written."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")


def compile_kernel(function: Callable[P, R]) -> Callable[P, R]:
    return torch.compile(function, dynamic=True, fullgraph=True)


def fused(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function of tensors and constants. Its first argument is a tensor, and it is not differentiated."""
    compiled = functools.cache(lambda: compile_kernel(function))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        first = args[0]
        assert isinstance(first, Tensor)
        return compiled()(*args, **kwargs) if first.device.type == "cuda" else function(*args, **kwargs)

    return call
