"""Summing gradients over units and ranks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from abreast.loop import graph
from abreast.model.embedding import gradient_of
from abreast.ranks import interrupts, world
from abreast.ranks.collectives import any_rank, sum_in_place
from abreast.ranks.overlap import Sums

# Under full determinism a gradient is a whole number of 2^-44ths, about 6e-14.
FRACTION_BITS = 44
_PIECE = 2**18  # elements converted at a time, so that the temporaries stay in cache


class GradientSum(ABC):
    """One step's gradient, from this rank's backward passes to the sum over all ranks.

    Losses are multiplied by `scale`, and the sum is divided by it.
    """

    def __init__(self, weights: list[torch.nn.Parameter], bucket_bytes: int, scale: float) -> None:
        self._weights, self._bucket_bytes, self._scale = weights, bucket_bytes, scale
        for weight in weights:
            weight.grad = None

    def gathering(self) -> AbstractContextManager[None]:
        """Around this rank's passes, which a signal may cut short."""
        return interrupts.allowed()

    def backward(self, tensors: list[torch.Tensor], gradients: list[torch.Tensor] | None, last: bool) -> None:
        """From a loss, or from a prefix's tensors and the `gradients` that have come back to them."""
        if gradients is None and self._scale != 1:
            tensors = [loss * self._scale for loss in tensors]
        torch.autograd.backward(tensors, gradients)

    def end_unit(self) -> None:  # noqa: B027
        """Called after each unit's backward passes."""

    @abstractmethod
    def reduce(self) -> None:
        """Leave the whole sum in `grad`. A weight that no rank reached keeps None, so optimizers pass it by."""

    def _on_any_rank(self, reached: Iterable[bool]) -> list[bool]:
        return any_rank(list(reached), label="share the weights reached")

    def _unscale(self, gradients: list[torch.Tensor]) -> None:
        if gradients and self._scale != 1:
            torch._foreach_div_(gradients, self._scale)


class FloatSum(GradientSum):
    """Autograd adds up this rank's units. Buckets are summed over the ranks as the last backward pass finishes them.

    Every rank sends every bucket, in one order, whatever it has computed. So an idle rank, a weight that one rank
    never uses and a pass that is cut short all leave the ranks in step.
    """

    def __init__(self, weights: list[torch.nn.Parameter], bucket_bytes: int, scale: float) -> None:
        super().__init__(weights, bucket_bytes, scale)
        self._unsent = _buckets(weights, bucket_bytes) if world.size() > 1 else []
        self._sums, self._blank = Sums("reduce gradients"), set[torch.Tensor]()
        self._interruptible = ExitStack()

    @contextmanager
    def gathering(self) -> Iterator[None]:
        with ExitStack() as at_end:
            at_end.callback(self._send_ready, coming=())
            with self._interruptible:
                self._interruptible.enter_context(interrupts.allowed())
                yield

    def backward(self, tensors: list[torch.Tensor], gradients: list[torch.Tensor] | None, last: bool) -> None:
        if not (last and self._unsent):
            return super().backward(tensors, gradients, last)
        self._interruptible.close()  # a signal must not come between taking a bucket and sending it
        coming = graph.accumulators(tensors)

        def arrive(weight: torch.Tensor, *_: Any) -> None:
            del coming[weight]
            self._send_ready(coming)

        with ExitStack() as hooks:
            for weight, node in coming.items():
                hooks.enter_context(node.register_hook(functools.partial(arrive, weight)))
            return super().backward(tensors, gradients, last)

    def reduce(self) -> None:
        self._sums.finish()
        reached = self._on_any_rank(weight.grad is not None and weight not in self._blank for weight in self._weights)
        for weight, anywhere in zip(self._weights, reached, strict=True):
            weight.grad = gradient_of(weight) if anywhere else None
        self._unscale([weight.grad for weight in self._weights if weight.grad is not None])

    def _send_ready(self, coming: Container[torch.Tensor]) -> None:
        while self._unsent and not any(weight in coming for weight in self._unsent[-1]):
            self._send(self._unsent.pop())

    def _send(self, bucket: list[torch.nn.Parameter]) -> None:
        self._blank.update(weight for weight in bucket if weight.grad is None)
        pieces = [gradient_of(weight).reshape(-1) for weight in bucket]
        flat = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
        for weight, piece in zip(bucket, flat.split([len(piece) for piece in pieces]), strict=True):
            weight.grad = piece.view(weight.shape)
        self._sums.start(flat)


def _buckets(weights: list[torch.nn.Parameter], limit: int) -> list[list[torch.nn.Parameter]]:
    buckets: list[list[torch.nn.Parameter]] = []
    room = 0
    for weight in weights:
        if not buckets or weight.nbytes > room or weight.dtype != buckets[-1][0].dtype:
            buckets.append([])
            room = limit
        buckets[-1].append(weight)
        room -= weight.nbytes
    return buckets


class FixedPointSum(GradientSum):
    """Each unit's gradient is rounded to integers. Their sum is exact, and so the same in any order."""

    def __init__(self, weights: list[torch.nn.Parameter], bucket_bytes: int, scale: float, units: int) -> None:
        super().__init__(weights, bucket_bytes, scale)
        self._sums: dict[int, torch.Tensor] = {}
        self._largest = 2.0 ** (62 - FRACTION_BITS) * scale / max(units, 1)
        self._overflows = torch.zeros((), dtype=torch.int64, device=weights[0].device)

    def end_unit(self) -> None:
        for number, weight in enumerate(self._weights):
            if weight.grad is None:
                continue
            gradient, total = weight.grad.reshape(-1), self._sum(number).view(-1)
            piece = _PIECE if gradient.is_cpu else len(gradient)
            for part, into in zip(gradient.split(piece), total.split(piece), strict=True):
                self._overflows += ~(part.abs().amax() < self._largest)  # also true of NaN
                into += part.mul_(2.0**FRACTION_BITS / self._scale).round_().long()
            weight.grad = None

    def reduce(self) -> None:
        reached = self._on_any_rank(number in self._sums for number in range(len(self._weights)))
        numbers = [number for number, anywhere in enumerate(reached) if anywhere]
        totals = [self._overflows, *map(self._sum, numbers)]
        sum_in_place(totals, label="reduce gradients", bucket_bytes=self._bucket_bytes)
        del totals
        # A sum that left the range is no number, and is treated like any other gradient that is none.
        scale = torch.nan if self._overflows else 2.0**-FRACTION_BITS
        for number in numbers:
            self._weights[number].grad = self._sums.pop(number).to(self._weights[number].dtype).mul_(scale)

    def _sum(self, number: int) -> torch.Tensor:
        if number not in self._sums:
            weight = self._weights[number]
            self._sums[number] = torch.zeros(weight.shape, dtype=torch.int64, device=weight.device)
        return self._sums[number]
