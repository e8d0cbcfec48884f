"""DeepSpeed's ZeRO 1 and 2: each rank holds a partition of the optimizer's state, and in stage 2 of the gradient.

The weights are replicated, so only the backward pass and the update communicate.
"""

from __future__ import annotations

import copy
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from abreast import guard
from abreast.configs import sharding
from abreast.model.network import Network, Reference
from abreast.model.streaming import Fetch
from abreast.parallel.engine import DEEPSPEED_ENGINE, N, release_deepspeed
from abreast.parallel.gradients import GradientSum, find_grad_accumulators
from abreast.parallel.optimizer import OptimizerState, OptimizerWrapper, require_elementwise
from abreast.parallel.replicated import ReplicatedEngine
from abreast.parallel.side_channel import SideChannel
from abreast.ranks import world
from abreast.ranks.collectives import all_reduce, any_rank

if TYPE_CHECKING:
    import deepspeed


class DeepSpeedEngine(ReplicatedEngine):
    _backward_communicates = True
    _optimizer: ZeroOptimizer | None = None  # DeepSpeed starts only once there is an optimizer

    def prepare(self, policy: N, reference: Reference | None, optimizer: Optimizer | None) -> N:
        return super().prepare(replace(policy, sharded=True), reference, optimizer)

    def wrap_optimizer(self, optimizer: Optimizer, scheduler: LRScheduler) -> OptimizerWrapper:
        require_elementwise(optimizer, "deepspeed")
        if self._optimizer and self._optimizer.optimizer is optimizer:
            engine, has_gradient = self._optimizer.engine, self._optimizer.has_gradient
        else:
            engine, has_gradient = _initialize_deepspeed(optimizer, sharding.zero_optimization(self.args)), False
        model, max_grad_norm = self.policy.model, self.args.max_grad_norm
        self._optimizer = ZeroOptimizer(model, optimizer, scheduler, max_grad_norm, engine, has_gradient)
        return self._optimizer

    def rescue(
        self,
        step: int,
        tensors: Callable[[], Mapping[str, Tensor]],
        work: Callable[[Network, Fetch], None],
        all_alive: bool,
    ) -> None:
        """The optimizer's state is partitioned, so it needs every rank."""
        if all_alive and self._optimizer:
            self._optimizer.sum_over_ranks = SideChannel(str(step)).sum
            gathered = tensors()
            if world.rank() == 0:
                work(self.policy, gathered.__getitem__)

    def _start_gradient_sum(self, loss_scale: float, num_units: int) -> GradientSum:
        assert self._optimizer, "wrap_optimizer must come first"
        self._optimizer.zero_grad()  # a step that failed may have left its gradient
        return ZeroGradientSum(self._optimizer, loss_scale)


class ZeroGradientSum(GradientSum):
    """DeepSpeed fills its buckets in the order that gradients arrive, and trusts that order to be every rank's."""

    def __init__(self, optimizer: ZeroOptimizer, loss_scale: float) -> None:
        super().__init__(list(optimizer.engine.module.parameters()), loss_scale)
        self._optimizer = optimizer

    def backward(self, tensors: list[Tensor], grad_tensors: list[Tensor] | None, *, last: bool) -> None:
        (loss,) = tensors
        accumulators = find_grad_accumulators(tensors)
        used = [weight in accumulators for weight in self._weights]
        unused = [not flag for flag in used]
        if sum(any_rank(used + unused, label="compare the weights used")) > len(self._weights):
            # Some weight is used on one rank and unused on another. Take the gradients without DeepSpeed seeing them,
            # and hand it a loss that gives every weight its gradient.
            gradients = torch.autograd.grad(loss * self._loss_scale, self._weights, materialize_grads=True)
            terms = [(weight * gradient).sum() for weight, gradient in zip(self._weights, gradients, strict=True)]
            loss = torch.stack(terms).sum() / self._loss_scale
        self._optimizer.backward(loss, self._loss_scale, last=last)

    def reduce(self) -> None:
        """The last backward pass has done it. The sum stays inside DeepSpeed, not in `grad`."""


class _Fragment(NamedTuple):
    """Where a weight overlaps this rank's flat partition of its group. Both slices may be empty."""

    weight: nn.Parameter
    partition: Tensor
    in_weight: slice
    in_partition: slice


@dataclass(eq=False)
class ZeroOptimizer(OptimizerWrapper):
    """DeepSpeed takes apart a copy of `optimizer`, and steps that. The original keeps the rates, for the scheduler."""

    engine: deepspeed.DeepSpeedEngine
    has_gradient: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sum_over_ranks: Callable[[Tensor], Tensor] = _sum_over_ranks
        self._zero = self.engine.optimizer
        self._inner: Optimizer = self._zero.optimizer
        self._zero.refresh_fp32_params()  # it updates its own copy of the weights, which may have been set since

    def backward(self, loss: Tensor, loss_scale: float, *, last: bool) -> None:
        """Every rank's loss must reach the same weights, in the same order."""
        self.engine.set_gradient_accumulation_boundary(last)
        if loss_scale != 1:
            self._zero.override_loss_scale(loss_scale)
        # DeepSpeed averages over the ranks, and the losses are made to be summed.
        self.engine.backward(self.engine(loss * world.size()))
        self.has_gradient = last

    def clip_grad_norm(self) -> float | None:
        """Only the norm: DeepSpeed clips in `step`."""
        if not self.has_gradient:
            return None
        norm = float(self._zero.scaled_global_norm()) / self._zero.loss_scale
        return norm if norm >= 0 else torch.nan  # DeepSpeed gives one that is not finite as negative, or as infinity

    def step(self) -> None:
        self._step(max(self.max_grad_norm or 0.0, 0.0))

    def zero_grad(self) -> None:
        """DeepSpeed drops a gradient only in a step, so it is given one in which the optimizer does nothing."""
        if not self.has_gradient:
            return
        vars(self._inner)["step"] = lambda: None
        try:
            self._step(0.0)
        finally:
            del vars(self._inner)["step"]

    def state_dict(self) -> OptimizerState:
        """As the optimizer would hold it without DeepSpeed. All ranks call it, and only rank 0 gets the values."""
        names = {weight: name for name, weight in self.model.named_parameters()}
        states: dict[str, dict[str, object]] = {}
        for fragment in self._fragments():
            for key, value in self._inner.state.get(fragment.partition, {}).items():
                is_partitioned = isinstance(value, Tensor) and value.ndim > 0
                state = states.setdefault(names[fragment.weight], {})
                state[key] = (
                    _gather_state(fragment, value, self.sum_over_ranks) if is_partitioned else copy.deepcopy(value)
                )
        return {**super().state_dict(), "weights": states}

    def load_state_dict(self, state: OptimizerState) -> None:
        super().load_state_dict({**state, "weights": {}})
        saved = {self.model.get_parameter(name): values for name, values in state["weights"].items()}
        self._inner.state.clear()
        for weight, partition, in_weight, in_partition in self._fragments():
            for key, value in saved.get(weight, {}).items():
                partition_state = self._inner.state[partition]
                if key != "step" and isinstance(value, Tensor) and value.shape == weight.shape:
                    if key not in partition_state:
                        partition_state[key] = torch.zeros_like(partition)
                    partition_state[key][in_partition] = value.flatten()[in_weight]
                elif key not in partition_state:
                    if isinstance(value, Tensor) and self._inner.defaults.get("fused"):
                        value = value.to(partition.device)
                    partition_state[key] = copy.deepcopy(value)
        self._zero.refresh_fp32_params()

    def _step(self, max_grad_norm: float) -> None:
        for inner_group, group in zip(self._inner.param_groups, _trainable_groups(self.optimizer), strict=True):
            inner_group.update(group.settings)
        self._zero.clip_grad = max_grad_norm
        self.has_gradient = False
        self.engine.step()

    def _fragments(self) -> Iterator[_Fragment]:
        for inner_group, group in zip(self._inner.param_groups, _trainable_groups(self.optimizer), strict=True):
            for weight in group.weights:
                in_weight = in_partition = slice(0)
                if mapping := vars(weight)["_hp_mapping"]:
                    addresses = mapping.lp_fragment_address, mapping.hp_fragment_address
                    in_weight, in_partition = (slice(span.start, span.start + span.numel) for span in addresses)
                yield _Fragment(weight, inner_group["params"][0], in_weight, in_partition)


def _gather_state(fragment: _Fragment, partition_value: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    """One weight's part of a partitioned state tensor: in host memory on rank 0, and on the meta device elsewhere."""
    full = partition_value.new_zeros(fragment.weight.numel())
    full[fragment.in_weight] = partition_value[fragment.in_partition]
    return sum_over_ranks(full).view(fragment.weight.shape).to("cpu" if world.rank() == 0 else "meta")


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    all_reduce([tensor], label="gather the optimizer's state")
    return tensor


class _Group(NamedTuple):
    weights: list[nn.Parameter]
    settings: dict[str, object]


def _trainable_groups(optimizer: Optimizer) -> list[_Group]:
    """The parameter groups without their frozen weights. Not to be cached: `load_state_dict` replaces the groups."""
    groups = []
    for group in optimizer.param_groups:
        if weights := [weight for weight in group["params"] if weight.requires_grad]:
            groups.append(_Group(weights, {key: value for key, value in group.items() if key != "params"}))
    return groups


class _TrainableWeights(nn.Module):
    """All that DeepSpeed sees of the model. The loss passes through it, and the gradients arrive at its weights."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        return loss.clone()


def _initialize_deepspeed(optimizer: Optimizer, zero_optimization: dict[str, object]) -> deepspeed.DeepSpeedEngine:
    groups = _trainable_groups(optimizer)
    weights = [weight for group in groups for weight in group.weights]
    inner = copy.copy(optimizer)
    inner.state = defaultdict(dict)
    inner.param_groups = [{"params": group.weights, **group.settings} for group in groups]
    # Buckets are allocated whole, and by default would be larger than a small model.
    bucket_size = min(sum(weight.numel() for weight in weights), 2**26)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": bucket_size, **zero_optimization},
    }
    release_deepspeed(weights)
    with guard.watch("starting DeepSpeed"):
        if weights[0].is_cpu:
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        import deepspeed

        # On a CPU it would first compile, for a minute and under a lock file, a kernel that only inference uses.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.utils.logger.setLevel(max(logging.WARNING, deepspeed.utils.logger.level))
        engine, *_ = deepspeed.initialize(model=_TrainableWeights(weights), optimizer=inner, config=config)
    for weight in weights:
        vars(weight)[DEEPSPEED_ENGINE] = engine
    return engine
