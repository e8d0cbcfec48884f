"""Small pure functions that `torch.compile` turns into a kernel or two on a GPU. Elsewhere they run as written.

Such a function takes tensors and constants, a tensor first. Each row of its matrices is computed by itself.
"""

import functools
from collections.abc import Callable
from typing import Generic, Protocol, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from abreast.model.kernels import AutogradContext
from abreast.model.kernels.check import KernelCheck
from abreast.model.kernels.twins import Kernel, P, R

# The check at first use takes only so many rows: the twin's temporaries might not fit beside a long row's activations.
_CHECKED_ROWS = 67


def compile_kernel(function: Callable[P, R], *, fixed_widths: bool) -> Callable[P, R]:
    # Without `deterministic`, a timing would choose the order of a sum, and ranks would round differently.
    # torch fails to split a sum over a single row of unknown width.
    compiled = torch.compile(
        function,
        dynamic=not fixed_widths,
        fullgraph=True,
        options={"deterministic": True, "split_reductions": fixed_widths},
    )
    return torch._dynamo.config.patch(recompile_limit=256, specialize_float=True)(compiled)


class CompiledKernel(Kernel[P, R]):
    """With `fixed_widths`, it is compiled for any number of rows, but anew for each other size. That runs faster."""

    def __init__(self, plain: Callable[P, R], name: str, *, fixed_widths: bool = False) -> None:
        super().__init__(plain, name.strip("_"))
        self._fixed_widths = fixed_widths

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        # The order of a kernel's sums follows the sizes that it was compiled for, which differ between ranks.
        if torch.are_deterministic_algorithms_enabled():
            return self.plain(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def launch(self, *args: P.args, **kwargs: P.kwargs) -> R:
        assert not kwargs
        with torch.no_grad(), torch._C.DisableTorchFunction():  # or the compiler would trace into any mode
            return self._compiled(*(_with_dynamic_rows(arg) if isinstance(arg, Tensor) else arg for arg in args))

    @functools.cached_property
    def _compiled(self) -> Callable[..., R]:
        return compile_kernel(self.plain, fixed_widths=self._fixed_widths)

    def _compare(self, check: KernelCheck, /, *args: P.args, **kwargs: P.kwargs) -> bool:
        self.launch(*args, **kwargs)  # the compiler tunes for the sizes that it sees first
        rows = tree_map_only(Tensor, lambda tensor: tensor[:_CHECKED_ROWS] if tensor.ndim > 1 else tensor, args)
        return super()._compare(check, *rows, **kwargs)


def _with_dynamic_rows(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.ndim > 1:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def fused(function: Callable[P, R]) -> CompiledKernel[P, R]:
    return CompiledKernel(function, function.__name__)


class DifferentiableKernel(Generic[P, R]):
    """As `fused`, with a second kernel for the gradient. That computes the function again, so only inputs are saved.

    One kernel serves with and without gradients, so a policy, its reference and a recomputed block round alike.
    """

    def __init__(self, plain: Callable[P, R]) -> None:
        function = cast("Callable[..., R]", plain)

        def gradients(grad_output: Tensor, needed: tuple[bool, ...], *rest: object) -> tuple[Tensor, ...]:
            """`rest` are the function's arguments, and then the gradients of any further outputs."""
            args, others = rest[: len(needed)], rest[len(needed) :]

            def of_needed(*differentiated: Tensor) -> R:
                given = iter(differentiated)
                return function(*(next(given) if need else arg for arg, need in zip(args, needed, strict=True)))

            pullback = torch.func.vjp(of_needed, *(arg for arg, need in zip(args, needed, strict=True) if need))[1]
            return pullback((grad_output, *others) if others else grad_output)

        self.plain = plain
        self.forward = CompiledKernel(plain, plain.__name__, fixed_widths=True)
        self.backward = CompiledKernel(gradients, f"{plain.__name__}_backward", fixed_widths=True)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if cast(Tensor, args[0]).is_cuda:
            return _Differentiable.apply(self.forward, self.backward, *args, **kwargs)
        return self.plain(*args, **kwargs)


class _DifferentiableContext(AutogradContext, Protocol):
    kernel: Callable[..., tuple[Tensor, ...]]
    constants: list[object]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _DifferentiableContext,
        forward: Callable[..., R],
        backward: Callable[..., tuple[Tensor, ...]],
        *args: object,
    ) -> R:
        ctx.kernel, ctx.constants = backward, [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))
        return forward(*args)

    @staticmethod
    def backward(ctx: _DifferentiableContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        needed, pairs = ctx.needs_input_grad[2:], zip(ctx.saved_tensors, ctx.constants, strict=True)
        args = (constant if tensor is None else tensor.detach() for tensor, constant in pairs)
        gradients = iter(ctx.kernel(grad_outputs[0], needed, *args, *grad_outputs[1:]))
        return None, None, *(next(gradients) if need else None for need in needed)
