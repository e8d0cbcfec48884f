"""Plain data parallelism: every rank holds the whole model, its gradient and the optimizer's state."""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel

from abreast.model.kernels.linear import ensure_grad
from abreast.model.network import Reference
from abreast.parallel.engine import Engine, N, agree_on_fast_paths, replicate
from abreast.parallel.gradients import GradientSum, find_grad_accumulators
from abreast.parallel.optimizer import OptimizerWrapper
from abreast.ranks import interrupts, world
from abreast.ranks.collectives import AsyncAllReduce, all_reduce, broadcast, flatten, split_into_buckets

# Under full determinism a gradient is a whole multiple of 2^-44, which is about 6e-14.
FRACTION_BITS = 44
_CHUNK_SIZE = 2**18  # elements converted at a time on a CPU, so that the temporaries stay in cache


class ReplicatedEngine(Engine):
    def probe(self, model: PreTrainedModel, probe: Callable[[PreTrainedModel, torch.dtype], N]) -> N:
        replicate(model, self.device)
        return agree_on_fast_paths(probe(model, self.args.compute_dtype))

    def prepare(self, policy: N, reference: Reference | None, optimizer: Optimizer | None) -> N:
        self.policy = policy
        return policy

    def wrap_optimizer(self, optimizer: Optimizer, scheduler: LRScheduler) -> OptimizerWrapper:
        return OptimizerWrapper(self.policy.model, optimizer, scheduler, self.args.max_grad_norm)

    def begin_training(self) -> None:
        # A script may have changed the weights since `probe`.
        broadcast(self._trainable_weights(), label="broadcast rank 0's weights")

    def _start_gradient_sum(self, loss_scale: float, num_units: int) -> GradientSum:
        bucket_bytes = (self.args.ddp_bucket_cap_mb or 32) * 2**20
        if self.args.full_determinism:
            return FixedPointSum(self._trainable_weights(), loss_scale, bucket_bytes, num_units)
        return FloatSum(self._trainable_weights(), loss_scale, bucket_bytes)

    def _trainable_weights(self) -> list[Tensor]:
        return [weight for weight in self.policy.model.parameters() if weight.requires_grad]


class FloatSum(GradientSum):
    """Autograd accumulates locally. Each bucket is all-reduced as soon as the last backward pass has finished it.

    Every rank sends every bucket, in one order, whatever it has computed. So an idle rank, a weight that one rank
    never uses and an interrupted pass all leave the ranks in step.
    """

    def __init__(self, weights: Sequence[Tensor], loss_scale: float, bucket_bytes: int) -> None:
        super().__init__(weights, loss_scale)
        self._unsent_buckets = split_into_buckets(weights, bucket_bytes) if world.size() > 1 else []
        self._all_reduce = AsyncAllReduce("reduce gradients")
        self._unused: set[Tensor] = set()  # the weights for which this rank sent zeros
        self._interruptible = ExitStack()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        try:
            with self._interruptible:
                self._interruptible.enter_context(interrupts.allow())
                yield
        finally:
            self._send_finished_buckets(pending=())

    def backward(self, tensors: list[Tensor], grad_tensors: list[Tensor] | None, *, last: bool) -> None:
        if not (last and self._unsent_buckets):
            super().backward(tensors, grad_tensors, last=last)
            return
        self._interruptible.close()  # a signal must not come between taking a bucket and sending it
        pending = find_grad_accumulators(tensors)

        def on_accumulated(weight: Tensor, *_: object) -> None:
            del pending[weight]
            self._send_finished_buckets(pending)

        with ExitStack() as hooks:
            for weight, node in pending.items():
                hooks.enter_context(node.register_hook(functools.partial(on_accumulated, weight)))
            super().backward(tensors, grad_tensors, last=last)

    def reduce(self) -> None:
        self._all_reduce.wait()
        used_here = (weight.grad is not None and weight not in self._unused for weight in self._weights)
        for weight, used in zip(self._weights, self._used_on_any_rank(used_here), strict=True):
            weight.grad = ensure_grad(weight) if used else None
        self._unscale([weight.grad for weight in self._weights if weight.grad is not None])

    def discard(self) -> None:
        self._all_reduce.wait()
        super().discard()

    def _send_finished_buckets(self, pending: Container[Tensor]) -> None:
        while self._unsent_buckets and not any(weight in pending for weight in self._unsent_buckets[-1]):
            bucket = self._unsent_buckets[-1]
            self._unused.update(weight for weight in bucket if weight.grad is None)
            flat, views = flatten([ensure_grad(weight) for weight in bucket])
            self._unsent_buckets.pop()  # only now, since `flatten` may run out of memory
            for weight, view in zip(bucket, views, strict=True):
                weight.grad = view
            self._all_reduce.start(flat)


class FixedPointSum(GradientSum):
    """For `full_determinism`: each unit's gradient is rounded to integers, whose sum is the same in any order."""

    def __init__(self, weights: Sequence[Tensor], loss_scale: float, bucket_bytes: int, num_units: int) -> None:
        super().__init__(weights, loss_scale)
        self._bucket_bytes = bucket_bytes
        self._totals: dict[Tensor, Tensor] = {}
        self._max_value = 2.0 ** (62 - FRACTION_BITS) * loss_scale / max(num_units, 1)
        self._overflows = torch.zeros((), dtype=torch.int64, device=weights[0].device)

    def accumulating(self) -> AbstractContextManager[None]:
        return interrupts.allow()

    def end_unit(self) -> None:
        for weight in self._weights:
            if weight.grad is None:
                continue
            gradient, total = weight.grad.reshape(-1), self._total(weight).view(-1)
            chunk_size = _CHUNK_SIZE if gradient.is_cpu else len(gradient)
            for chunk, total_chunk in zip(gradient.split(chunk_size), total.split(chunk_size), strict=True):
                self._overflows += ~(chunk.abs().amax() < self._max_value)  # also true of NaN
                total_chunk += chunk.mul_(2.0**FRACTION_BITS / self._loss_scale).round_().long()
            weight.grad = None

    def reduce(self) -> None:
        flags = self._used_on_any_rank(weight in self._totals for weight in self._weights)
        used = [weight for weight, flag in zip(self._weights, flags, strict=True) if flag]
        all_reduce(
            [self._overflows, *map(self._total, used)], label="reduce gradients", bucket_bytes=self._bucket_bytes
        )
        # A sum that left the range becomes NaN, and is then handled like any other gradient that is not finite.
        scale = torch.nan if self._overflows else 2.0**-FRACTION_BITS
        for weight in used:
            weight.grad = self._totals.pop(weight).to(weight.dtype).mul_(scale)

    def discard(self) -> None:
        self._totals.clear()
        super().discard()

    def _total(self, weight: Tensor) -> Tensor:
        if weight not in self._totals:
            self._totals[weight] = torch.zeros(weight.shape, dtype=torch.int64, device=weight.device)
        return self._totals[weight]
