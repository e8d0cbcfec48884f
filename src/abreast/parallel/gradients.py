"""The interface through which an engine sums one step's gradient over micro-batches and ranks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import Node

from abreast.ranks.collectives import any_rank


class GradientSum(ABC):
    """Runs this rank's backward passes, and sums their gradients with the other ranks'. It lasts for one step.

    Losses are multiplied by `loss_scale`, and the sum is divided by it.
    """

    def __init__(self, weights: Sequence[Tensor], loss_scale: float) -> None:
        self._weights, self._loss_scale = weights, loss_scale
        for weight in weights:
            weight.grad = None

    def accumulating(self) -> AbstractContextManager[None]:
        """A context around all of this rank's passes."""
        return nullcontext()

    def backward(self, tensors: list[Tensor], grad_tensors: list[Tensor] | None, *, last: bool) -> None:
        """A backward pass from a loss, or from a shared prefix's tensors and the gradients that have reached them."""
        if grad_tensors is None and self._loss_scale != 1:
            tensors = [loss * self._loss_scale for loss in tensors]
        torch.autograd.backward(tensors, grad_tensors)

    def end_unit(self) -> None:  # noqa: B027
        """Called after each unit's backward passes."""

    @abstractmethod
    def reduce(self) -> None:
        """Leave the sum in `grad`. A weight that no rank used keeps None, so that optimizers skip it."""

    def discard(self) -> None:
        """In place of `reduce`, on all ranks, after one has failed. Nothing of the passes counts."""
        for weight in self._weights:
            weight.grad = None

    def _used_on_any_rank(self, used: Iterable[bool]) -> list[bool]:
        return any_rank(list(used), label="find unused weights")

    def _unscale(self, gradients: list[Tensor]) -> None:
        if gradients and self._loss_scale != 1:
            torch._foreach_div_(gradients, self._loss_scale)


def find_grad_accumulators(tensors: list[Tensor]) -> dict[Tensor, Node]:
    """The leaves that a backward pass from `tensors` will reach, each with the node that accumulates its gradient."""
    stack = [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
    seen = set(stack)
    while stack:
        for node, _ in stack.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    return {node.variable: node for node in seen if hasattr(node, "variable")}
