"""The interface of an engine, and what all engines share: dividing a batch among the ranks and collecting results."""

import dataclasses
import functools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import ClassVar, NamedTuple, TypeVar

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
from abreast.model.oom import Fit, OutOfMemoryAlone, free_memory, is_out_of_memory
from abreast.model.saving import save_model
from abreast.model.streaming import Fetch
from abreast.parallel.gradients import GradientSum
from abreast.parallel.memory import LimitName, Recovery, Recut, Shortage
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


class _Work(NamedTuple):
    """Passes, and what is needed if a rank runs out of memory in them."""

    network: Network
    digest: int  # of their plan
    limit: LimitName  # the one that would make their micro-batches smaller
    current_rows: Callable[[], list[Row]]  # of the micro-batch under way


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
        self.recovery = Recovery(args)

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

    def rescue(
        self,
        step: int,
        tensors: Callable[[], Mapping[str, Tensor]],
        work: Callable[[Network, Fetch], None],
        all_alive: bool,
    ) -> None:
        """As `on_rank_zero`, for a side thread after a fault, when the process group is of no more use.

        Every rank that is left calls it. Where each holds everything, each runs `work`.
        """
        work(self.policy, tensors().__getitem__)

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
        while True:
            plan = self._plan(rows, limit, self.recovery.fit.limits.get("tokens without gradients"))
            passes = Passes(self.recovery.apply(network or self.policy), plan, lambda *batch: (None, read(*batch)))
            run = functools.partial(passes.run, lockstep=self._forward_communicates)
            with suppress(Recut):
                return self._infer(
                    label, _Work(passes.network, plan.digest(), "tokens without gradients", passes.rows), run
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

        def attempt(plan: Plan) -> list[Metrics]:
            passes = Passes(self.policy, plan, loss)

            def run(gradients: GradientSum, unit_context: UnitContext) -> dict[int, list[Metrics]]:
                passes.gradients, passes.unit_context = gradients, unit_context
                results = passes.run(lockstep=self._backward_communicates)
                return {unit: [combine(parts)] for unit, parts in results.items()}

            metrics = self._learn(_Work(self.policy, plan.digest(), "tokens", passes.rows), run, step, len(plan.units))
            self.recovery.most_tokens = max(self.recovery.most_tokens, plan.most_tokens)
            return metrics

        while True:
            with suppress(Recut):
                return combine(
                    attempt(self._plan(rows, self.args.limit(), self.recovery.fit.limits.get("tokens"), skip))
                )

    def run_whole(
        self,
        network: Network,
        assignment: list[list[int]],
        compute: Callable[[int], tuple[Tensor, T]],
        step: int | None,
        rows_of: Callable[[int], list[Row]] = lambda _: [],
    ) -> list[T]:
        """For micro-batches that the caller has cut and assigned, and on which it calls the model itself.

        `compute` gets a micro-batch's number, and returns its loss and a result. Every rank gets all results, in the
        order of the numbers. With a `step`, the gradient of the losses' sum is computed too. If a rank runs out of
        memory, it raises `Recut`.
        """
        started: list[int] = []
        work = _Work(network, zlib.crc32(repr(assignment).encode()), "rows with hooks", lambda: rows_of(started[-1]))

        def compute_one(number: int) -> tuple[Tensor, T]:
            started.append(number)
            loss, result = compute(number)
            # Predictions leave at once, since whole logits would fill the device.
            return loss, tree_map(_to_host, result) if step is None else result

        def run(gradients: GradientSum, unit_context: UnitContext) -> dict[int, list[T]]:
            results = run_unshared(assignment, compute_one, self._backward_communicates, gradients, unit_context)
            return tree_map(_to_host, results)

        if step is not None:
            return self._learn(work, run, step, sum(map(len, assignment)))
        return self._infer("evaluate", work, lambda: run_unshared(assignment, compute_one, self._forward_communicates))

    def restore_fit(self, fit: Fit) -> None:
        """Go on with the remedies that a run had found."""
        self.recovery.restore(fit)
        self.policy = self.recovery.apply(self.policy)

    def _infer(self, label: str, work: _Work, passes: Callable[[], dict[int, list[T]]]) -> list[T]:
        lockstep = self._forward_communicates
        if lockstep:
            _stop_if_signalled()

        def run() -> dict[int, list[T]] | Shortage:
            with work.network.running(learn=False):
                return self._watch_memory(work, lambda: tree_map(_to_host, passes()), lockstep)

        with phase("survey"):
            outcomes = self._exchange(label, run, work, interruptible=not lockstep)
        return self._results(work, outcomes, learning=False)

    def _learn(
        self, work: _Work, passes: Callable[[GradientSum, UnitContext], dict[int, list[T]]], step: int, num_units: int
    ) -> list[T]:
        lockstep = self._backward_communicates
        if lockstep:
            _stop_if_signalled()
        gradients = self._start_gradient_sum(self.loss_scale.value if self.loss_scale else 1.0, num_units)

        @contextmanager
        def unit_context(unit: int) -> Iterator[None]:
            with fork_rng(key(self.args.seed, "dropout", step, unit), work.network.device):
                yield
            gradients.end_unit()

        def run() -> dict[int, list[T]] | Shortage:
            with work.network.running(learn=True), gradients.accumulating():
                return self._watch_memory(work, lambda: passes(gradients, unit_context), lockstep)

        with phase("learn"):
            outcomes = self._exchange("merge metrics", run, work, interruptible=False)
        with phase("reduce"):
            if any(isinstance(outcome, Shortage) for outcome in outcomes):
                gradients.discard()
            else:
                gradients.reduce()
        return self._results(work, outcomes, learning=True)

    def _watch_memory(self, work: _Work, passes: Callable[[], T], lockstep: bool) -> T | Shortage:
        try:
            return passes()
        except RuntimeError as error:
            if lockstep or not is_out_of_memory(error):
                raise
        free_memory()
        return Shortage.of(world.rank(), work.current_rows())

    def _exchange(self, label: str, run: Callable[[], T], work: _Work, *, interruptible: bool) -> list[T]:
        """Every rank's outcome. What each has learned of its memory since the last exchange comes along."""
        try:
            reports = run_on_all_ranks(
                label, lambda: (run(), self.recovery.report()), interruptible=interruptible, plan=work.digest
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            shortage = Shortage.of(world.rank(), work.current_rows())
            reason = "A sharded pass cannot be taken back" if self.policy.sharded else "Its gradient does not fit"
            raise OutOfMemoryAlone(*self.recovery.error(shortage, reason).args) from error
        self.recovery.merge([report for _, report in reports])
        return [outcome for outcome, _ in reports]

    def _results(self, work: _Work, outcomes: list[dict[int, list[T]] | Shortage], *, learning: bool) -> list[T]:
        """The results in the plan's order. If a rank ran out of memory, it takes a remedy and raises `Recut`."""
        if shortages := [outcome for outcome in outcomes if isinstance(outcome, Shortage)]:
            smallest = min(shortages, key=lambda shortage: shortage.num_tokens)
            self.recovery.remedy(work.network, smallest, work.limit, learning=learning)
            self.policy = self.recovery.apply(self.policy)
            raise Recut
        self.recovery.succeeded()
        return _in_plan_order([outcome for outcome in outcomes if not isinstance(outcome, Shortage)])

    @abstractmethod
    def _start_gradient_sum(self, loss_scale: float, num_units: int) -> GradientSum: ...

    def _plan(self, rows: list[Row], limit: Limit, cut_at: int | None, skip: frozenset[int] = frozenset()) -> Plan:
        return make_plan(
            rows,
            limit,
            world.size(),
            skip=skip,
            cut_at=cut_at,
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
