"""What an algorithm is, and all that it can ask for.

Every rank runs the algorithm on the same global batch, and every call to the context gives every rank the same
answer. So an algorithm is written as if for one process. Only a loss sees part of the batch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from abreast.data.prompts import Prompt
from abreast.data.sample import Row, Sample
from abreast.metrics import Metric, Metrics
from abreast.model.network import Outputs
from abreast.rollout.sources import Completion

Item = TypeVar("Item")
Item_contra = TypeVar("Item_contra", contravariant=True)
T = TypeVar("T")
Role = Literal["policy", "reference"]


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass. The trained tokens of their samples lie end to end, as in `Outputs`."""

    rows: list[Row]
    indices: tuple[int, ...]  # of these rows, among all that were passed to the context
    device: torch.device

    @cached_property
    def samples(self) -> list[Sample]:
        return [sample for row in self.rows for sample in row]

    @cached_property
    def lengths(self) -> Tensor:
        """[sample]: the number of trained tokens."""
        return self._to_device(np.array([len(sample.targets) for sample in self.samples]))

    @cached_property
    def sequence_index(self) -> Tensor:
        """[token]: which sample each belongs to."""
        lengths = [len(sample.targets) for sample in self.samples]
        return self._to_device(np.repeat(np.arange(len(lengths)), lengths))

    def has(self, name: str) -> bool:
        """Whether every sample has per-token values of this name."""
        return all(name in sample.per_token for sample in self.samples)

    def per_token(self, name: str) -> Tensor:
        """[token]: the values that `Sample.with_values` attached under this name."""
        return self._to_device(concatenate(self.samples, name))

    def per_row(self, values: Tensor) -> Tensor:
        """This micro-batch's part of `values`, which has an entry for every row that was passed to the context."""
        return values[list(self.indices)].to(self.device, non_blocking=True)

    def sequence_sum(self, values: Tensor) -> Tensor:
        """[token] to [sample]."""
        return values.new_zeros(len(self.samples)).index_add(0, self.sequence_index, values)

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)


@dataclass(frozen=True)
class Loss:
    """A micro-batch's part of an update's loss.

    Parts are added up. So divide by counts of the whole update, never by the micro-batch's: the sum is then the same
    however the rows are cut and whichever rank computes them.
    """

    value: Tensor  # a scalar
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    terms: Mapping[str, Tensor] = field(default_factory=dict)  # scalars that are added up like the loss, and logged


@dataclass(frozen=True)
class Update:
    """One optimizer step. The samples of a row stay in one micro-batch, as a pair's two sides must."""

    rows: list[Row]
    loss: Callable[[MicroBatch, Outputs], Loss]
    metrics: Mapping[str, Metric] = field(default_factory=dict)  # of the whole update, logged with it
    # What `loss` divides by, and so this update's weight in the mean loss of an evaluation. By default, the rows.
    denominator: float | None = None
    # Indices of rows whose loss is known to be 0 and to have no gradient. The backward pass may leave them out. If
    # they have the sampler's "entropy", no pass is made: `loss` gives their metrics from that, and a ratio of 1.
    zero_gradient: Collection[int] = ()
    # Given the merged metrics, a reason not to apply the gradient, or None.
    veto: Callable[[Metrics], str | None] | None = None


@dataclass(frozen=True)
class Result:
    """What a step did."""

    metrics: Metrics
    rows: int
    tokens: int  # towards tokens_per_second
    new_tokens: int  # towards num_tokens, where a token that is trained on twice counts once
    extra_batches: int = 0  # of `context.upcoming()`, which this step has used up, so that the run passes over them


@dataclass(frozen=True)
class Rollouts:
    """Sampled and scored completions, group after group. A group is the completions of one prompt."""

    prompts: list[Prompt]
    # Each is a prompt and one completion, with "sampler_log_probs" and "entropy" where the sampler gave them.
    samples: list[Sample]
    total_rewards: Tensor  # [group, completion], the weighted sum. NaN where no function gave a reward.
    rewards: Tensor  # [group, completion, function]
    reward_weights: Tensor  # [function]
    reward_names: list[str]
    metrics: Metrics  # of rewards, lengths and tools
    completions: list[Completion]
    replies: list[object]  # the completions as the reward functions saw them: text or messages
    extra: dict[str, list[object]]  # the columns that reward functions logged

    @property
    def num_tokens(self) -> int:
        return sum(len(completion.prompt) + int(completion.generated.sum()) for completion in self.completions)


class Context(Protocol):
    """An algorithm's only way to the models and to the other ranks. All ranks must make the same calls."""

    @property
    def training(self) -> bool:
        """False in evaluation, where `update` computes the loss and changes nothing."""

    @property
    def step(self) -> int:
        """How many steps the run has completed."""

    @property
    def step_in_batch(self) -> int:
        """How many of those were on this batch."""

    @property
    def global_batch_size(self) -> int:
        """The rows of a step. A resumed run keeps its own."""

    def upcoming(self) -> Iterator[list[Any]]:
        """The batches that follow this one, through the run's last epoch. Evaluation has none."""

    def update(self, update: Update) -> Result:
        """Compute the loss and its gradient over all ranks, and step the optimizer."""

    def log_probs(self, rows: list[Row], model: Role = "policy") -> list[np.ndarray]:
        """For each sample of each row, the log-probs of its trained tokens."""

    def forward(
        self, rows: list[Row], read: Callable[[MicroBatch, Outputs], Tensor], model: Role = "policy"
    ) -> list[np.ndarray]:
        """A pass without gradients. `read` returns a [..., token] tensor, and each sample gets its part of that."""

    def reference_kl(self, batch: MicroBatch, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """For use in `forward`'s `read`: the reference's log-probs, and the exact KL to it. Both are [token]."""

    def rollout(self, prompts: list[Prompt], attempt: int = 0) -> Rollouts:
        """Sample `num_generations` completions of each prompt, and score them. Each `attempt` has its own noise."""

    def log_rollouts(self, rollouts: Rollouts) -> None:
        """Show these in the log of completions, in place of the last that were sampled."""

    def log_advantages(self, advantages: Tensor) -> None:
        """Show these, [group, completion], beside the last rollouts in the log of completions."""

    def run_once(self, name: str, function: Callable[[], T]) -> T:
        """Run `function` on one rank, with the global generators seeded by `name` and the step. All get its result."""


class Algorithm(ABC, Generic[Item_contra]):
    """A training method: what to do with a batch of items, such as pairs or prompts.

    `state` is a dataclass of what one step leaves for the next, or None. Checkpoints store it, and evaluation works
    on a copy. A signal may stop the run inside a call to the context, and a resume then makes the step again. So
    change the state after `update`, or in a way that bears repeating.
    """

    state: object = None

    def steps_per_batch(self, num_items: int, global_batch_size: int) -> int:
        """How often `step` is called on a batch of this many items."""
        return 1

    @abstractmethod
    def step(self, batch: list[Item_contra], context: Context) -> Result:
        """Make one step of the run, which is usually one call of `context.update`."""

    def before_checkpoint(self, context: Context) -> None:
        """Bring work that goes on in the background into `state`. All ranks call it, and no signal interrupts it."""


def as_rows(samples: list[Sample]) -> list[Row]:
    return [(sample,) for sample in samples]


def concatenate(samples: list[Sample], name: str) -> np.ndarray:
    """The samples' per-token values of this name, end to end."""
    return np.concatenate([sample.per_token[name] for sample in samples])


def with_values(rows: list[Row], name: str, values: list[np.ndarray]) -> list[Row]:
    """The rows with per-token `values`, one array for each sample, attached under `name`."""
    arrays = iter(values)
    return [tuple(sample.with_values(**{name: next(arrays)}) for sample in row) for row in rows]
