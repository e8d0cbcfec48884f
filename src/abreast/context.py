"""The context that algorithms run in. It turns each of their calls into local work and one exchange between ranks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from abreast import guard
from abreast.algorithms.interface import Item, Loss, MicroBatch, Result, Role, Rollouts, Update, concatenate
from abreast.callbacks.dispatcher import Callbacks
from abreast.collector import Collector
from abreast.configs.base import Config
from abreast.data.keys import fork_rng, key
from abreast.data.plan import Limit
from abreast.data.prompts import Prompt
from abreast.data.sample import Row, Sample, count_tokens
from abreast.errors import InputError
from abreast.metrics import Mean, Metrics, Sum, combine
from abreast.model import head
from abreast.model.neftune import embedding_noise
from abreast.model.network import Network, Outputs, Policy, Reference
from abreast.objectives.importance import gap_metrics
from abreast.parallel.engine import Engine
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks

T = TypeVar("T")
LossFunction = Callable[[MicroBatch, Outputs], Loss]
Compute = Callable[[MicroBatch, Outputs], tuple[Loss, Metrics]]  # a loss, and all that is logged of it


class LossTerm(Sum):
    """A micro-batch's part of a loss."""


@dataclass(frozen=True)
class DistributedContext:
    """Implements `Context`, whose docstrings say what each call does."""

    args: Config
    engine: Engine
    callbacks: Callbacks
    global_batch_size: int
    limit: Limit  # of a micro-batch without gradients
    router_coef: float
    reference: Reference | None = None
    precomputed_ref_log_probs: Mapping[bytes, np.ndarray] = field(default_factory=dict)  # by the sample's digest
    policy_is_untrained: bool = False
    collector: Collector | None = None
    # Applies the gradient, and returns the metrics to log. None in evaluation.
    optimizer_step: Callable[[Update, Metrics], Metrics] | None = None
    step_in_batch: int = 0
    upcoming: Callable[[], Iterator[list[Any]]] = lambda: iter(())

    @property
    def training(self) -> bool:
        return self.optimizer_step is not None

    @property
    def step(self) -> int:
        return self.callbacks.state.global_step

    def for_batch(self, batch: list[Item]) -> tuple[list[Item], Self]:
        """The items and the context that the algorithm is given for a step. A user's collator may change both."""
        return batch, self

    def update(self, update: Update) -> Result:
        rows = update.rows
        loss = self._with_router_loss(update) if self.router_coef else update.loss
        # The gap to the sampler is taken under the weights that sampled: the old log-probs, or else this pass's.
        samples = [sample for row in rows for sample in row]
        has_old = bool(samples) and all("old_log_probs" in sample.per_token for sample in samples)
        gap = _sampling_gap(samples, torch.from_numpy(concatenate(samples, "old_log_probs"))) if has_old else {}

        def compute(batch: MicroBatch, outputs: Outputs) -> tuple[Loss, Metrics]:
            with guard.watch("the loss function"):
                part = _require_loss(loss(batch, outputs))
            terms = {name: LossTerm(term.detach()) for name, term in {"loss": part.value, **part.terms}.items()}
            batch_gap = {} if has_old else _sampling_gap(batch.samples, outputs.log_probs)
            return part, {**terms, **part.metrics, **batch_gap, **self._routing_mismatch(outputs)}

        with self._embedding_noise(samples):
            merged = self._run_passes(update, compute)
        weight = 1 if self.training else update.denominator or len(rows)
        metrics = combine([_terms_as_means(merged, weight), update.metrics, gap])
        if self.optimizer_step:
            metrics = self.optimizer_step(update, metrics)
        tokens = count_tokens(rows)
        return Result(metrics, len(rows), tokens, tokens)

    def log_probs(self, rows: list[Row], model: Role = "policy") -> list[np.ndarray]:
        if model == "reference" and self.precomputed_ref_log_probs:
            with suppress(KeyError):
                return [self.precomputed_ref_log_probs[sample.digest()] for row in rows for sample in row]
            if self.reference is None and not self.policy_is_untrained:
                raise InputError(
                    "precompute_ref_log_probs has let the reference go, and these rows are new to it. Give them to the "
                    "trainer as eval_dataset, or pass a loaded ref_model, which is kept."
                )
            model = "reference" if self.reference else "policy"
        return self.forward(rows, lambda _, outputs: outputs.log_probs, model)

    def forward(
        self, rows: list[Row], read: Callable[[MicroBatch, Outputs], Tensor], model: Role = "policy"
    ) -> list[np.ndarray]:
        def split(indices: tuple[int, ...], outputs: Outputs) -> dict[int, list[Tensor]]:
            batch = self._micro_batch(rows, indices)
            pieces = iter(read(batch, outputs).split([len(sample.targets) for sample in batch.samples], -1))
            return {index: [next(pieces) for _ in rows[index]] for index in indices}

        if model not in ("policy", "reference"):
            raise InputError(f"model={model!r} is refused. Use 'policy' or 'reference'.")
        parts = self._run_forward(rows, split, model)
        by_row = {index: arrays for part in parts for index, arrays in part.items()}
        # A row without a trained token is in no micro-batch.
        empty = np.zeros(0, np.float32)
        return [np.asarray(array) for index, row in enumerate(rows) for array in by_row.get(index, [empty] * len(row))]

    def reference_kl(self, batch: MicroBatch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        policy, reference = self.engine.policy, self._reference_policy()
        assert isinstance(policy, Policy)
        with reference.running(learn=False):
            ref_outputs = reference.score(batch.samples)
            kl = head.kl_divergence(
                (policy.head, reference.head), (outputs.hidden, ref_outputs.hidden), reference.temperature
            )
        return ref_outputs.log_probs, kl

    def rollout(self, prompts: list[Prompt], attempt: int = 0) -> Rollouts:
        collector = self._require_collector()
        return collector.collect(prompts, self.callbacks.state, evaluation=not self.training, attempt=attempt)

    def log_rollouts(self, rollouts: Rollouts) -> None:
        self._require_collector().completion_log.record(rollouts, evaluation=not self.training)

    def log_advantages(self, advantages: Tensor) -> None:
        self._require_collector().completion_log.record_advantages(advantages)

    def run_once(self, name: str, function: Callable[[], T]) -> T:
        def work() -> list[T]:
            if world.rank():
                return []
            with fork_rng(key(self.args.seed, name, self.step), self.engine.device), guard.watch(name):
                return [function()]

        return run_on_all_ranks(f"share the result of {name}", work)[0][0]

    def _run_forward(self, rows: list[Row], read: Callable[[tuple[int, ...], Outputs], T], model: Role) -> list[T]:
        """`read` gets each micro-batch's row indices and outputs, on some rank. All get its results."""
        return self.engine.forward(f"run the {model}", rows, read, limit=self.limit, network=self._network(model))

    def _network(self, model: Role) -> Network:
        return self._reference_policy() if model == "reference" else self.engine.policy

    def _run_passes(self, update: Update, compute: Compute) -> Metrics:
        """Compute every micro-batch's loss on some rank, in training with its gradient, and merge their metrics."""

        def process(indices: tuple[int, ...], outputs: Outputs) -> tuple[Tensor, Metrics]:
            part, metrics = compute(self._micro_batch(update.rows, indices), outputs)
            return part.value, metrics

        if not self.training:
            return combine(
                self.engine.forward(
                    "evaluate the loss", update.rows, lambda *batch: process(*batch)[1], limit=self.limit
                )
            )
        skipped = self._rows_to_skip(update)
        skipped_metrics = self._measure_skipped(update, skipped)
        merged = self.engine.forward_backward(update.rows, process, step=self.step, skip=frozenset(skipped))
        return combine([merged, skipped_metrics])

    def _embedding_noise(self, samples: list[Sample]) -> AbstractContextManager[None]:
        if not (self.training and (alpha := self.args.neftune_noise_alpha) and samples):
            return nullcontext()
        mean_length = sum(map(len, samples)) / len(samples)
        return embedding_noise(self.engine.policy.model, alpha, mean_length, key(self.args.seed, "neftune", self.step))

    def _routing_mismatch(self, outputs: Outputs) -> Metrics:
        if outputs.rerouted is not None:
            return {"sampling/routing_mismatch": Mean.of(outputs.rerouted)}
        if self.engine.policy.sampler_routing:
            raise InputError(
                "routing_replay and log_routing_mismatch are refused with a hook that calls the model itself, "
                "and with samples that do not come from the trainer's own rollouts."
            )
        return {}

    def _micro_batch(self, rows: list[Row], indices: tuple[int, ...]) -> MicroBatch:
        return MicroBatch([rows[index] for index in indices], indices, self.engine.device)

    def _reference_policy(self) -> Policy:
        if self.reference is None:
            raise InputError("The algorithm asks for the reference model, but the trainer keeps none.")
        return self.reference.policy

    def _require_collector(self) -> Collector:
        if self.collector is None:
            raise InputError("The algorithm asks for rollouts, which only an OnlineTrainer makes.")
        return self.collector

    def _rows_to_skip(self, update: Update) -> list[int]:
        # Dropout is keyed by the plan, which would change, and the routers' loss counts every token.
        if self.engine.policy.dropout or self.router_coef:
            return []
        trained = {index for index, row in enumerate(update.rows) if any(len(sample.targets) for sample in row)}
        skipped = sorted(trained.intersection(update.zero_gradient))
        if skipped and len(skipped) == len(trained):
            # The optimizer still steps, and a pass over one row shows which weights it has a gradient for.
            skipped.remove(min(skipped, key=lambda index: count_tokens([update.rows[index]])))
        return skipped

    def _measure_skipped(self, update: Update, skipped: list[int]) -> Metrics:
        """The metrics of rows that the backward pass leaves out."""
        if not skipped:
            return {}
        batch = MicroBatch([update.rows[index] for index in skipped], tuple(skipped), torch.device("cpu"))
        if batch.has("entropy"):
            # The sampler's entropy is still the policy's, and the ratio is 1. So no pass is needed.
            entropy = batch.per_token("entropy")
            log_probs = batch.per_token("old_log_probs") if batch.has("old_log_probs") else torch.zeros_like(entropy)
            return dict(update.loss(batch, Outputs.of(log_probs, entropy)).metrics)

        def read(indices: tuple[int, ...], outputs: Outputs) -> Metrics:
            part = self._micro_batch(update.rows, tuple(skipped[index] for index in indices))
            return dict(update.loss(part, outputs).metrics)

        return combine(self.engine.forward("measure the zero-advantage rows", batch.rows, read, limit=self.limit))

    def _with_router_loss(self, update: Update) -> LossFunction:
        """Add the experts' load-balancing loss. It depends on how often the whole batch picks each expert."""

        def count_choices(_: tuple[int, ...], outputs: Outputs) -> tuple[Tensor, int]:
            assert outputs.routing
            return outputs.routing.choices, outputs.routing.decisions

        counts = self.engine.forward("count the routers' choices", update.rows, count_choices, limit=self.limit)
        choices = torch.as_tensor(sum(choices for choices, _ in counts))
        decisions = sum(decisions for _, decisions in counts)  # tokens times layers

        def loss(batch: MicroBatch, outputs: Outputs) -> Loss:
            assert outputs.routing
            part = _require_loss(update.loss(batch, outputs))
            frequencies = choices.to(batch.device, non_blocking=True) / decisions
            aux_loss = len(choices) * (frequencies * outputs.routing.probabilities / decisions).sum()
            return Loss(part.value + self.router_coef * aux_loss, part.metrics, {**part.terms, "aux_loss": aux_loss})

        return loss


def _require_loss(loss: object) -> Loss:
    if not (isinstance(loss, Loss) and isinstance(loss.value, Tensor) and loss.value.ndim == 0):
        raise InputError("An update's loss function must return a Loss whose value is a scalar tensor.")
    return loss


def _terms_as_means(metrics: Metrics, weight: float) -> Metrics:
    """Once its parts are added up, a loss becomes one entry of a mean over updates."""
    return {
        name: Mean(metric.total * weight, weight) if isinstance(metric, LossTerm) else metric
        for name, metric in metrics.items()
    }


def _sampling_gap(samples: list[Sample], log_probs: Tensor) -> Metrics:
    if not any("sampler_log_probs" in sample.per_token for sample in samples):
        return {}
    sampled = [
        sample.per_token.get("sampler_log_probs", np.full(len(sample.targets), np.nan, np.float32))
        for sample in samples
    ]
    return gap_metrics(log_probs, np.concatenate(sampled))
