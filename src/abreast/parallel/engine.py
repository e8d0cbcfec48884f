"""The interface of an engine, and what all engines share: dividing a batch among the ranks and collecting results."""

import dataclasses
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from abreast import guard
from abreast.configs.base import Config
from abreast.data.keys import fork_rng, key
from abreast.data.plan import Limit
from abreast.data.sample import Row
from abreast.errors import InputError
from abreast.log import logger
from abreast.metrics import Metric, Metrics, combine
from abreast.model import loading
from abreast.model.network import Network, Outputs, Policy, Reference
from abreast.model.saving import save_model
from abreast.model.streaming import Fetch
from abreast.parallel.gradients import GradientSum
from abreast.parallel.optimizer import LossScale, OptimizerWrapper
from abreast.parallel.passes import Passes, Plan, UnitContext, make_plan, run_unshared
from abreast.parallel.tensors import is_sharded
from abreast.ranks import world
from abreast.ranks.collectives import broadcast, gather_objects
from abreast.ranks.sync import require_same, run_on_all_ranks, run_on_rank_zero
from abreast.timing import phase

T = TypeVar("T")
N = TypeVar("N", bound=Network)

DEEPSPEED_ENGINE = "_abreast_deepspeed"  # the attribute of a weight that DeepSpeed has put its hooks on


class Engine(ABC):
    """Holds a model on the ranks, and runs batches through it.

    Call `load_options`, `probe` and `prepare` in that order, and then any of the rest. All ranks must make the same
    calls, except of `local_copy` and `save_model`. An engine that shards the weights must override the methods for
    pausing and for using the full model, whose defaults assume that every rank holds it.
    """

    policy: Network  # set by `prepare`

    # If a pass has collectives of its own, the ranks must run in lockstep, and no signal may interrupt one.
    _forward_communicates: ClassVar[bool] = False
    _backward_communicates: ClassVar[bool] = False

    def __init__(self, args: Config) -> None:
        self.args = args
        self.device = torch.device("cpu") if args.use_cpu else torch.empty(0, device=args.device).device
        self.loss_scale = LossScale() if args.fp16 else None

    # Setting up

    def load_options(self, source: object) -> dict[str, object]:
        """Further arguments for `from_pretrained`. `source` is a model's name, or a model."""
        if isinstance(source, nn.Module):
            if any(map(is_sharded, source.parameters())):
                raise InputError("The model is sharded already, by another trainer. Save it, and pass that folder.")
            release_deepspeed(source.parameters())
        return {}

    @abstractmethod
    def probe(self, model: PreTrainedModel, probe: Callable[[PreTrainedModel, torch.dtype], N]) -> N:
        """Let `probe` find out how to run the model. Every rank gets a network with the same fast paths."""

    @abstractmethod
    def prepare(self, policy: N, reference: Reference | None, optimizer: Optimizer | None) -> N:
        """Distribute the models, and set and return `self.policy`. `optimizer` is the user's own, if there is one."""

    def prepare_frozen(self, network: Network) -> None:  # noqa: B027
        """Distribute a further model that `probe` has placed, and that runs beside the policy without learning."""

    @abstractmethod
    def wrap_optimizer(self, optimizer: Optimizer, scheduler: LRScheduler) -> OptimizerWrapper: ...

    # Training and pausing

    @abstractmethod
    def begin_training(self) -> None:
        """Call it before each run of the loop, and before a checkpoint's weights are loaded."""

    def training(self) -> AbstractContextManager[None]:
        """A context to run the loop in."""
        return nullcontext()

    def pause(self, *, everywhere: bool = False) -> None:  # noqa: B027
        """Until the next update, let rank 0 `save_model` alone. With `everywhere`, let any rank use `local_copy`."""

    # Using the full model

    def local_copy(self, policy: N) -> N:
        """The policy, to run without the other ranks after `pause(everywhere=True)`."""
        return policy

    def unsharded(self, policy: N) -> AbstractContextManager[N]:
        """A context that all ranks enter together, and in which each can run `self.policy` without the others."""
        return nullcontext(policy)

    def on_rank_zero(self, label: str, work: Callable[[Network, Fetch], T], tensors: Mapping[str, Tensor] = {}) -> T:
        """Run `work` on rank 0, and give every rank its result.

        `work` gets a policy that it can run or save, and a function that returns any of `tensors` unsharded.
        """
        return run_on_rank_zero(label, lambda: work(self.policy, tensors.__getitem__))

    def save_model(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, folder: Path) -> None:
        """No rank waits for another, so a script may call it on all ranks or on rank 0 alone."""
        if world.rank() == 0:
            save_model(model, tokenizer, folder, guard.advance)

    # Running a batch

    def forward(
        self,
        label: str,
        rows: list[Row],
        read: Callable[[tuple[int, ...], Outputs], T],
        *,
        limit: Limit,
        network: Network | None = None,
    ) -> list[T]:
        """Run the rows through `network`, by default the policy, without gradients.

        `read` gets a micro-batch's row indices and outputs. Every rank gets all its results, in the plan's order, with
        NumPy arrays in place of tensors. They are converted after the last micro-batch, so none waits for the device.
        """
        plan = self._plan(rows, limit)
        passes = Passes(network or self.policy, plan, lambda indices, outputs: (None, read(indices, outputs)))
        return self._infer(
            label, passes.network, lambda: passes.run(lockstep=self._forward_communicates), plan.digest()
        )

    def forward_backward(
        self,
        rows: list[Row],
        loss: Callable[[tuple[int, ...], Outputs], tuple[Tensor, Metrics]],
        *,
        step: int,
        skip: frozenset[int] = frozenset(),
    ) -> Metrics:
        """Compute the gradient of the sum of all micro-batches' losses, and return their merged metrics.

        `loss` gets a micro-batch's row indices and outputs. `step` seeds dropout, and rows in `skip` are left out.
        """
        plan = self._plan(rows, self.args.limit(), skip)

        def run(gradients: GradientSum, unit_context: UnitContext) -> dict[int, list[Metrics]]:
            passes = Passes(self.policy, plan, loss, gradients, unit_context)
            return {unit: [combine(parts)] for unit, parts in passes.run(lockstep=self._backward_communicates).items()}

        return combine(self._learn(self.policy, run, step, len(plan.units), plan.digest()))

    def run_whole(
        self,
        network: Network,
        assignment: list[list[int]],
        compute: Callable[[int], tuple[Tensor, T]],
        step: int | None,
    ) -> list[T]:
        """For micro-batches that the caller has cut and assigned, and on which it calls the model itself.

        `compute` gets a micro-batch's number, and returns its loss and a result. Every rank gets all results, in the
        order of the numbers. With a `step`, the gradient of the losses' sum is computed too.
        """
        digest = zlib.crc32(repr(assignment).encode())
        if step is not None:

            def run(gradients: GradientSum, unit_context: UnitContext) -> dict[int, list[T]]:
                results = run_unshared(assignment, compute, self._backward_communicates, gradients, unit_context)
                return tree_map(_to_host, results)

            return self._learn(network, run, step, sum(map(len, assignment)), digest)

        def compute_on_host(number: int) -> tuple[Tensor, T]:
            """At once, since whole logits would fill the device."""
            loss, result = compute(number)
            return loss, tree_map(_to_host, result)

        lockstep = self._forward_communicates
        return self._infer("evaluate", network, lambda: run_unshared(assignment, compute_on_host, lockstep), digest)

    def _infer(self, label: str, network: Network, passes: Callable[[], dict[int, list[T]]], digest: int) -> list[T]:
        lockstep = self._forward_communicates
        if lockstep:
            _stop_if_signalled()

        def run() -> dict[int, list[T]]:
            with network.running(learn=False):
                results = passes()
            return tree_map(_to_host, results)

        with phase("survey"):
            return _in_plan_order(run_on_all_ranks(label, run, interruptible=not lockstep, plan=digest))

    def _learn(
        self,
        network: Network,
        passes: Callable[[GradientSum, UnitContext], dict[int, list[T]]],
        step: int,
        num_units: int,
        digest: int,
    ) -> list[T]:
        if self._backward_communicates:
            _stop_if_signalled()
        gradients = self._start_gradient_sum(self.loss_scale.value if self.loss_scale else 1.0, num_units)

        @contextmanager
        def unit_context(unit: int) -> Iterator[None]:
            with fork_rng(key(self.args.seed, "dropout", step, unit), network.device):
                yield
            gradients.end_unit()

        def run() -> dict[int, list[T]]:
            with network.running(learn=True), gradients.accumulating():
                return passes(gradients, unit_context)

        with phase("learn"):
            results = run_on_all_ranks("merge metrics", run, interruptible=False, plan=digest)
        with phase("reduce"):
            gradients.reduce()
        return _in_plan_order(results)

    @abstractmethod
    def _start_gradient_sum(self, loss_scale: float, num_units: int) -> GradientSum: ...

    def _plan(self, rows: list[Row], limit: Limit, skip: frozenset[int] = frozenset()) -> Plan:
        return make_plan(
            rows,
            limit,
            world.size(),
            skip=skip,
            share_prefixes=self.policy.shares_prefixes,
            fixed_units=self.args.full_determinism or self.policy.dropout,
            lockstep=self._backward_communicates,
        )


def replicate(model: PreTrainedModel, device: torch.device) -> None:
    """Move the model to `device`, and give it rank 0's weights."""
    loading.move_to_device(model, device)
    require_same_model(model)
    broadcast([*model.parameters(), *model.buffers()], label="broadcast rank 0's weights")


def require_same_model(model: nn.Module) -> None:
    shapes = {name: (list(weight.shape), weight.requires_grad) for name, weight in model.named_parameters()}
    require_same("compare the models", shapes, "Give every rank the same model.")


def release_deepspeed(parameters: Iterable[Tensor]) -> None:
    """Take an earlier trainer's DeepSpeed off the weights, or its hooks would go on communicating."""
    for engine in {vars(weight).pop(DEEPSPEED_ENGINE, None) for weight in parameters}:
        if engine is not None:
            engine.destroy()


def agree_on_fast_paths(network: N) -> N:
    """Keep only the fast paths that passed the probe on every rank's hardware. The plan depends on them."""
    enabled = {
        "packed tokens": network.packed,
        "fused blocks": network.fused,
        "the tiled head": isinstance(network, Policy) and network.head.linear is not None,
    }
    for rank, passed in enumerate(gather_objects(enabled, label="agree on the fast paths")):
        if failed := [path for path in enabled if enabled[path] and not passed[path]]:
            logger.warning(f"Rank {rank} cannot use {' or '.join(failed)}, so no rank does. See that rank's device.")
            enabled = enabled | dict.fromkeys(failed, False)
    network = dataclasses.replace(network, packed=enabled["packed tokens"], fused=enabled["fused blocks"])
    if isinstance(network, Policy) and not enabled["the tiled head"]:
        plain_head = dataclasses.replace(network.head, linear=None, scale=1.0, softcap=None)
        return dataclasses.replace(network, head=plain_head)
    return network


def _stop_if_signalled() -> None:
    """Before passes in lockstep: a rank that stopped inside one would leave the others waiting in it."""
    run_on_all_ranks("check for a stop signal", lambda: None)


def _to_host(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.detach().cpu().numpy()
    return leaf.on_host() if isinstance(leaf, Metric) else leaf


def _in_plan_order(results_by_rank: list[dict[int, list[T]]]) -> list[T]:
    """Floating-point sums depend on their order, so results are taken unit by unit, not rank by rank."""
    by_unit = {unit: results for rank_results in results_by_rank for unit, results in rank_results.items()}
    return [result for unit in sorted(by_unit) for result in by_unit[unit]]
