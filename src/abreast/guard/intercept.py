"""Puts the guard in the path of every `c10d::` operator.

Python's `torch.distributed`, DDP's reducer and the functional collectives of FSDP2 and DTensor all go through the
dispatcher, and `BackendSelect` is the last key before the backend's own kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

from .member import Member
from .ops import OPS, Arguments, Op

_KEY = torch._C.DispatchKey.BackendSelect


def intercept(member: Callable[[], Member | None]) -> torch.library.Library:
    """Pass every call to the current member. The kernels stay for as long as the library returned is kept."""
    library = torch.library.Library("c10d", "IMPL")
    for name, op in OPS.items():
        kernel = _kernel(getattr(torch.ops.c10d, name).default, op, member)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


def _kernel(overload: Any, op: Op, member: Callable[[], Member | None]) -> Callable[..., Any]:
    defaults = {argument.name: argument.default_value for argument in overload._schema.arguments}

    def kernel(keyset: Any, *values: Any) -> Any:
        arguments: Arguments = {**defaults, **dict(zip(defaults, values, strict=False))}

        def launch() -> Any:
            return overload.redispatch(keyset.remove(_KEY), *arguments.values())

        current = member()
        return current.run(op, arguments, launch) if current else launch()

    # A collective at a graph break runs with torch.compile's frame hook on, which would try to compile the guard.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return kernel
