"""`rollout_processes`: the job's last ranks sample and score, and the others train.

Rank 0 sends them prompts and weights, and each sends its share of every batch back.
"""

import functools
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from transformers import TrainerState

from abreast.collector import Collector
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.ranks import interrupts, world
from abreast.ranks.channel import Channel
from abreast.ranks.sync import run_on_rank_zero
from abreast.trainers.rollout_queues import Job, Queue, Share, Worker


class _Awaited(NamedTuple):
    """Rank 0 waits for this step's batch. Generators then wait for their own work, so a stall is seen as theirs."""

    step: int


class _End(NamedTuple):
    error: BaseException | None


class _Reply(NamedTuple):
    outcome: Share | InputError
    signal: interrupts.Interrupted | None  # that this generator has got


@dataclass
class Split:
    """The two sides of the job, and the channels between them."""

    generates: bool  # whether this rank does
    group: world.Group  # of this rank's side
    orders: Channel[Job | _Awaited | _End]
    replies: list[Channel[_Reply]]  # one for each generator
    unanswered: list[int] = field(default_factory=list)  # on rank 0, the steps whose replies are due

    @classmethod
    def create(cls, rollout_processes: int, timeout: float) -> "Split":
        """All ranks call it."""
        if rollout_processes >= world.size():
            raise InputError(
                f"rollout_processes={rollout_processes} leaves none of the job's {world.size()} to train. "
                "Launch more processes, or set it to 0 to generate in turn."
            )
        first = world.size() - rollout_processes
        generators = range(first, world.size())
        return cls(
            world.rank() in generators,
            world.split([range(first), generators], timeout),
            Channel(0, generators, "send prompts and weights to the generators", timeout),
            [Channel(rank, [0], "send rollouts to rank 0", timeout) for rank in generators],
        )

    def receive(self, step: int) -> list[_Reply]:
        self.unanswered.remove(step)
        self.orders.send(_Awaited(step))
        return [channel.receive() for channel in self.replies]

    def end(self, error: BaseException | None) -> None:
        """Let the generators return from `serve`, or raise `error`."""
        if world.rank() == 0:
            while self.unanswered:  # or a generator would be left sending
                self.receive(self.unanswered[0])
            self.orders.send(_End(error)).result()


class ProcessQueue(Queue):
    """The side that trains."""

    def __init__(self, collector: Collector, state: Callable[[], TrainerState], split: Split) -> None:
        super().__init__(collector, state)
        self._split = split
        self._signal: interrupts.Interrupted | None = None

    def submit(self, batches: dict[int, list[Prompt]]) -> None:
        if self._signal:
            raise self._signal
        super().submit(batches)

    def _start(self, job: Job) -> None:
        def send() -> None:
            try:
                self._split.orders.send(job, _trained_weights(self._collector))
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise InputError(f"With rollout_processes, a row's columns must be fit to pickle: {error}.") from None
            self._split.unanswered += job.batches

        run_on_rank_zero("hand prompts to the generators", send)

    def _finish(self, step: int, interruptible: bool) -> list[Share]:
        """No signal interrupts it: the checkpoint that a signal asks for needs this batch too."""
        shares = []
        for outcome, signal in run_on_rank_zero("share rollouts and rewards", lambda: self._split.receive(step)):
            if isinstance(outcome, InputError):
                raise outcome
            shares.append(outcome)
            self._signal = self._signal or signal
        return shares


def serve(split: Split, collector: Collector, *, overlap: bool) -> None:
    """The side that generates. A signal stops it only through the training ranks, once they have saved."""
    worker, replies = Worker(collector, overlap=overlap), split.replies[world.rank()]
    sent: dict[int, Future[None]] = {}

    def reply(share: Future[Share], signal: interrupts.Interrupted | None) -> _Reply:
        try:
            return _Reply(share.result(), signal)
        except InputError as error:
            return _Reply(error, None)

    def start(job: Job, step: int) -> Future[Share]:
        try:
            return worker.start(collector.policy, job, step)
        except InputError as error:
            failed: Future[Share] = Future()
            failed.set_exception(error)
            return failed

    with interrupts.defer():
        while not isinstance(order := split.orders.receive(), _End):
            if isinstance(order, _Awaited):
                sent.pop(order.step).result()
                continue
            split.orders.receive_into(_trained_weights(collector))
            for step in order.batches:
                sent[step] = replies.send_later(functools.partial(reply, start(order, step), _pending_signal()))
    if order.error:
        raise order.error


def _trained_weights(collector: Collector) -> list[Tensor]:
    return [weight for weight in collector.policy.model.parameters() if weight.requires_grad]


def _pending_signal() -> interrupts.Interrupted | None:
    try:
        with interrupts.allow():
            return None
    except interrupts.Interrupted as signal:
        return signal
