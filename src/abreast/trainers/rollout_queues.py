"""Where asynchronous GRPO's batches are sampled and scored: in turn with training, or on a vLLM server."""

import dataclasses
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import TrainerState

from abreast import threads, timing
from abreast.algorithms.async_grpo import ScoredBatch
from abreast.collector import Chunk, Collector
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.metrics import Mean, combine
from abreast.model.network import Policy
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks


class Job(NamedTuple):
    """The prompts that one version of the weights samples, by their step. Reward functions get `state`."""

    batches: dict[int, list[Prompt]]
    state: TrainerState


class Share(NamedTuple):
    """One rank's part of a batch, and the share of time for which its sampler was idle since the last."""

    chunks: list[Chunk]
    idle: Mean


class Worker:
    """Samples on the calling thread. With `overlap`, it scores on another, one batch after the other."""

    def __init__(self, collector: Collector, *, overlap: bool) -> None:
        self._collector, self._scorer = collector, threads.Pool(1) if overlap else None
        self._idle_since = time.perf_counter()

    def start(self, policy: Policy, job: Job, step: int, *, alone: bool = False) -> Future[Share]:
        """Sample this rank's share of a batch, or all of it if `alone`, and start scoring it."""
        started, prompts = time.perf_counter(), job.batches[step]
        score = self._collector.sample(policy, prompts, step, job.state, score_later=bool(self._scorer), alone=alone)
        idle = Mean(started - self._idle_since, time.perf_counter() - self._idle_since)
        self._idle_since = time.perf_counter()

        def score_on_thread() -> Share:
            device = self._collector.engine.device
            with torch.accelerator.device_index(device.index):  # a new thread would use the host's first GPU
                return Share(score(), idle)

        if self._scorer:
            return self._scorer.submit(score_on_thread)
        done: Future[Share] = Future()
        done.set_result(Share(score(), idle))
        return done

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()


class Queue(ABC):
    """Implements `RolloutQueue`, for one call of `train`."""

    def __init__(self, collector: Collector, state: Callable[[], TrainerState]) -> None:
        self._collector, self._state = collector, state
        # With the rewards' weights as they were at first, since a checkpoint may have a batch received earlier.
        self._submitted: dict[int, tuple[list[Prompt], Tensor]] = {}
        self._last_received = time.perf_counter()

    def __contains__(self, step: int) -> bool:
        return step in self._submitted

    def submit(self, batches: dict[int, list[Prompt]]) -> None:
        if batches:
            state = self._state()  # copied, so that a slow reward function does not see it move on
            with timing.phase("generate"):
                self._start(Job(batches, dataclasses.replace(state, log_history=state.log_history[-1:])))
            weights = self._collector.reward_weights.clone()
            self._submitted |= {step: (prompts, weights) for step, prompts in batches.items()}

    def receive(self, step: int, *, interruptible: bool) -> ScoredBatch:
        started = time.perf_counter()
        try:
            with timing.phase("wait"):
                shares = self._finish(step, interruptible)
        except InputError:
            del self._submitted[step]  # so that a last checkpoint does not wait for it again
            raise
        now = time.perf_counter()
        prompts, weights = self._submitted.pop(step)
        rollouts = self._collector.assemble(prompts, [one for share in shares for one in share.chunks], weights)
        batch = ScoredBatch.of(rollouts)
        batch.log = self._collector.completion_log.to_json(rollouts, batch.advantages)
        batch.metrics |= combine({"idle_time/generator": share.idle} for share in shares)
        batch.metrics["idle_time/trainer"] = Mean(now - started, now - self._last_received)
        self._last_received = now
        return batch

    def log(self, batch: ScoredBatch) -> None:
        self._collector.completion_log.record_json(batch.log)

    def close(self) -> None:  # noqa: B027
        """Give up the batches that have not started."""

    @abstractmethod
    def _start(self, job: Job) -> None: ...

    @abstractmethod
    def _finish(self, step: int, interruptible: bool) -> list[Share]:
        """The batch's shares in order, on every rank."""


class InTurnQueue(Queue):
    """The ranks that train also sample, at once. So no old weights are kept, and only the rewards come later."""

    def __init__(self, collector: Collector, state: Callable[[], TrainerState], *, overlap: bool) -> None:
        super().__init__(collector, state)
        self._worker = Worker(collector, overlap=overlap)
        self._shares: dict[int, Future[Share]] = {}

    def close(self) -> None:
        self._worker.close()

    def _start(self, job: Job) -> None:
        with self._collector.generating(job.state.global_step) as policy:
            run_on_all_ranks(
                "sample rollouts",
                lambda: self._shares.update({step: self._worker.start(policy, job, step) for step in job.batches}),
            )

    def _finish(self, step: int, interruptible: bool) -> list[Share]:
        shares = run_on_all_ranks("share rollouts and rewards", self._shares[step].result, interruptible=interruptible)
        del self._shares[step]
        return shares


class ServerQueue(Queue):
    """A thread of rank 0 swaps the server's weights and asks for completions, in the order of the steps."""

    def __init__(self, collector: Collector, state: Callable[[], TrainerState]) -> None:
        super().__init__(collector, state)
        self._worker, self._thread = Worker(collector, overlap=True), threads.Pool(1)
        self._shares: dict[int, Future[Future[Share]]] = {}

    def close(self) -> None:
        self._thread.close()
        self._worker.close()

    def _start(self, job: Job) -> None:
        assert self._collector.weight_sync
        swap = self._collector.weight_sync.snapshot(job.state.global_step)
        if world.rank() == 0:
            swapped = self._thread.submit(swap)
            for step in job.batches:
                self._shares[step] = self._thread.submit(functools.partial(self._sample, swapped, job, step))

    def _sample(self, swapped: Future[None], job: Job, step: int) -> Future[Share]:
        swapped.result()  # raises if the server has not taken the weights
        return self._worker.start(self._collector.policy, job, step, alone=True)

    def _finish(self, step: int, interruptible: bool) -> list[Share]:
        def wait() -> list[Share]:
            return [] if world.rank() else [self._shares[step].result().result()]

        shares = run_on_all_ranks("share rollouts and rewards", wait, interruptible=interruptible)[0]
        self._shares.pop(step, None)
        return shares
