"""FSDP2: each rank holds a part of every weight, of its gradient and of the optimizer's state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from abreast.loop import graph
from abreast.loop.engine import N, T
from abreast.loop.gradients import GradientSum
from abreast.loop.optimizer import Updater
from abreast.loop.sharded.lockstep import LockstepEngine
from abreast.model import blocks, shell
from abreast.model.embedding import gradient_of
from abreast.model.shell import Fetch, Shell
from abreast.ranks import shards
from abreast.ranks.collectives import sum_in_place
from abreast.ranks.together import on_first_asking


@dataclass(frozen=True)
class FsdpEngine(LockstepEngine[N]):
    """`before_update` is called on all ranks while the weights are still the last step's."""

    shell: Shell = field(kw_only=True)
    before_update: Callable[[], None] = field(kw_only=True)

    _interruptible = False

    def survey(self, *arguments: Any, **options: Any) -> list[Any]:
        self._heed_signals()
        return super().survey(*arguments, **options)

    @contextmanager
    def whole(self) -> Iterator[N]:
        """Ranks generate for different lengths of time, so each does from a copy of its own."""
        named, dtype = shell.tensors(self.policy.model), self.policy.dtype
        with self.shell.emptied_after():
            # As narrow as FSDP2 gathers them for training.
            self.shell.fill(lambda name: shards.whole(named[name], None if dtype == torch.float32 else dtype))
            yield self.shell.network(self.policy)

    def on_first(self, label: str, work: Callable[[N, Fetch], T], more: Mapping[str, torch.Tensor] = {}) -> T:
        named = {**shell.tensors(self.policy.model), **more}

        def streamed(fetch: Fetch) -> T:
            with self.shell.emptied_after():
                self.shell.stream(fetch)
                return work(self.shell.network(self.policy), fetch)

        return on_first_asking(label, lambda name: shards.whole(named[name]), streamed)

    def _gradient_sum(self, units: int) -> GradientSum:
        self.before_update()
        return _ScatteredSum(self.policy.model, self._scale)


class _ScatteredSum(GradientSum):
    """FSDP2 sums a block's gradients as the backward pass leaves it, and sends only those that exist.

    So a weight that this rank's micro-batch does not reach is given zeros, or the ranks would send different sizes.
    """

    def __init__(self, model: nn.Module, scale: float) -> None:
        self._names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        super().__init__(list(self._names), 0, scale)
        self._model, self._reached = model, set[str]()
        self._gathered: dict[torch.Tensor, str] = {}
        self._outputs: list[torch.Tensor] = []

    @contextmanager
    def gathering(self) -> Iterator[None]:
        sharded = {self._model, *blocks.of(self._model)}
        with ExitStack() as hooks:
            for prefix, module in self._model.named_modules():
                if module in sharded:
                    hooks.enter_context(module.register_forward_pre_hook(lambda m, _, p=prefix: self._note(m, p)))
            # FSDP2 learns of a backward pass from a block's output or the model's, and the head passes by the latter.
            if not any(weight.requires_grad for block in blocks.of(self._model) for weight in block.parameters()):
                hooks.enter_context(
                    self._model.register_forward_hook(lambda *seen: self._outputs.append(seen[2].logits))
                )
            yield

    def backward(self, tensors: list[torch.Tensor], gradients: list[torch.Tensor] | None, last: bool) -> None:
        coming = graph.accumulators(tensors)
        for weight, name in self._gathered.items():
            if weight in coming:
                self._reached.add(name)
            else:
                gradient_of(weight)
        outputs, self._outputs = self._outputs, []
        super().backward([*tensors, *(0 * output.sum() for output in outputs)], gradients, last)

    def reduce(self) -> None:
        reached = self._on_any_rank(name in self._reached for name in self._names.values())
        for weight, anywhere in zip(self._weights, reached, strict=True):
            weight.grad = weight.grad if anywhere else None
        self._unscale([shards.local(weight.grad) for weight in self._weights if weight.grad is not None])

    def _note(self, module: nn.Module, prefix: str) -> None:
        """While a module runs, its weights are other tensors than the shards: the ones that autograd sees."""
        for name, weight in module.named_parameters(prefix):
            if weight.requires_grad and not shards.is_sharded(weight):
                self._gathered[weight] = name


class FsdpUpdater(Updater):
    def _gradients(self) -> list[torch.Tensor]:
        return [shards.local(gradient) for gradient in super()._gradients()]

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        square = super()._norm(gradients).double().square()
        sum_in_place([square], label="share the gradient's norm")
        return square.sqrt().float()

    def _fitted(self, weight: torch.Tensor, value: Any) -> Any:
        return super()._fitted(weight, shards.like(weight, value) if isinstance(value, torch.Tensor) else value)
