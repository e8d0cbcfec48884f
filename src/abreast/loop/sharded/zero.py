"""DeepSpeed's ZeRO: every rank holds the whole model, so only the backward pass and the update communicate."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from abreast.loop import graph
from abreast.loop.engine import Engine, N
from abreast.loop.gradients import GradientSum
from abreast.loop.optimizer import Updater
from abreast.loop.passes import Passes
from abreast.loop.sharded.lockstep import LockstepEngine
from abreast.ranks.collectives import any_rank
from abreast.ranks.zero import Zero


@dataclass(frozen=True)
class ZeroEngine(LockstepEngine[N]):
    """`zero` gives DeepSpeed, which starts only once there is an optimizer."""

    zero: Callable[[], Zero] = field(kw_only=True)

    def _run(self, passes: Passes, hands: list[list[int]]) -> None:
        if torch.is_grad_enabled():
            super()._run(passes, hands)
        else:
            Engine._run(self, passes, hands)

    def _gradient_sum(self, units: int) -> GradientSum:
        return _PartitionedSum(self.zero(), self._scale)


class _PartitionedSum(GradientSum):
    """DeepSpeed fills its buckets in the order that gradients arrive, and trusts that order to be every rank's."""

    def __init__(self, zero: Zero, scale: float) -> None:
        super().__init__(zero.weights, 0, scale)
        self._zero = zero

    def gathering(self) -> AbstractContextManager[None]:
        return nullcontext()  # no signal cuts it short

    def backward(self, tensors: list[torch.Tensor], gradients: list[torch.Tensor] | None, last: bool) -> None:
        (loss,), coming = tensors, graph.accumulators(tensors)
        mine = [weight in coming for weight in self._weights]
        anywhere = any_rank([*mine, *(not reached for reached in mine)], label="compare the weights reached")
        if sum(anywhere) > len(mine):  # some weight is both reached and missed
            # Take the gradients without DeepSpeed seeing them, and hand it all of them at once.
            found = torch.autograd.grad(loss * self._scale, self._weights, materialize_grads=True)
            pairs = zip(self._weights, found, strict=True)
            loss = torch.stack([(weight * gradient).sum() for weight, gradient in pairs]).sum() / self._scale
        self._zero.backward(loss, self._scale, last=last)

    def reduce(self) -> None:
        """The last backward pass has done it."""


class ZeroUpdater(Updater):
    def __init__(self, model: Any, scheduler: Any, zero: Zero, max_norm: float | None) -> None:
        super().__init__(model, zero.optimizer, scheduler, max_norm)
        self._zero = zero
        zero.take_up_weights()

    def clip(self) -> float | None:
        return self._zero.norm() if self._zero.has_gradient else None

    def apply(self) -> None:
        self._zero.step(max(self._max_norm or 0.0, 0.0))

    def clear(self) -> None:
        if self._zero.has_gradient:
            self._zero.step(discard=True)

    def state(self) -> dict[str, Any]:
        names = {weight: name for name, weight in self._model.named_parameters()}
        return {**super().state(), "weights": {names[weight]: state for weight, state in self._zero.state().items()}}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore({**state, "weights": {}})
        self._zero.restore({self._model.get_parameter(name): value for name, value in state["weights"].items()})
        self._zero.take_up_weights()
