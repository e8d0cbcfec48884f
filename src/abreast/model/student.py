"""A policy that runs its teachers beside it, micro-batch by micro-batch, so that their outputs are never stored."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from abreast.data.sample import Sample
from abreast.model.divergence import divergence
from abreast.model.head import Head
from abreast.model.kernels.decoding import DecodingWeights
from abreast.model.network import Outputs, Policy
from abreast.model.packing import Prefix

TEACHER = "teacher"  # the per-token values that hold the index of a sample's teacher


class _SkippedHead(Head):
    def score(self, hidden: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return (hidden.new_empty(0),) * 5


@dataclass(frozen=True)
class _Backbone(Policy):
    """Its outputs have the hidden states, and no scores."""

    @property
    def _sized_head(self) -> Head:
        return _SkippedHead(self.head.linear, small_tiles=True)


@dataclass(frozen=True)
class Student(Policy):
    """For samples that name a `TEACHER`, `Outputs.values` is each token's divergence from it, for this `beta`.

    No other output of those is differentiable.
    """

    teachers: tuple[Policy, ...] = ()
    beta: float = 1.0
    # For each of its own prefixes, a function from a teacher's index to that teacher's.
    _twins: WeakKeyDictionary[Prefix, Callable[[int], Prefix | None]] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def of(cls, policy: Policy, teachers: list[Policy], beta: float) -> Self:
        return cls(**_fields(policy), teachers=tuple(_Backbone(**_fields(one)) for one in teachers), beta=beta)

    @contextmanager
    def running(self, *, learn: bool, decode: DecodingWeights | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            for teacher in self.teachers if decode is None else ():
                stack.enter_context(teacher.running(learn=False))
            stack.enter_context(super().running(learn=learn, decode=decode))
            yield

    def prefix(self, tokens: np.ndarray, after: Prefix | None = None, **options: Any) -> Prefix:
        prefix, earlier = super().prefix(tokens, after, **options), after and self._twins.get(after)

        @functools.cache
        def twin(index: int) -> Prefix | None:
            teacher = self.teachers[index]
            if not teacher.shares_prefixes or (options.get("scored") and not teacher.scores_prefixes):
                return None
            return teacher.prefix(tokens, earlier(index) if earlier else None, **options)

        self._twins[prefix] = twin
        return prefix

    def score(self, samples: list[Sample], prefix: Prefix | None = None) -> Outputs:
        if TEACHER not in samples[0].per_token:
            return super().score(samples, prefix)
        taught = self._run_teachers(samples, prefix)  # first, while the student holds no activations
        outputs = self._backbone.score(samples, prefix)
        targets = self._to_device(np.concatenate([sample.targets for sample in samples]))
        chosen = np.concatenate([sample.per_token[TEACHER] for sample in samples])
        parts = []
        for index, teacher_hidden in taught.items():
            own = self._to_device(np.flatnonzero(chosen == index))
            heads, hidden = (self.head, self.teachers[index].head), (outputs.hidden[own], teacher_hidden)
            parts.append(
                divergence(heads, hidden, targets[own], self.beta, self.temperature, in_place=not self.sharded)
            )
        order = self._to_device(chosen.argsort(kind="stable").argsort())
        values, log_probs, entropy = (torch.cat(part)[order] for part in zip(*parts, strict=True))
        return outputs._replace(log_probs=log_probs, entropy=entropy, values=values)

    @torch.no_grad()
    def _run_teachers(self, samples: list[Sample], prefix: Prefix | None) -> dict[int, Tensor]:
        """By its index, each teacher's hidden states [token, hidden] for its own samples."""
        hidden = {}
        for index, teacher in enumerate(self.teachers):
            if own := [sample for sample in samples if index in sample.per_token[TEACHER][:1]]:
                hidden[index] = teacher.score(own, prefix and self._twins[prefix](index)).hidden
            elif self.sharded:  # other ranks may need this rank's shards
                teacher.score([Sample.of([0, 0], [False, True])])
        return hidden

    @functools.cached_property
    def _backbone(self) -> Policy:
        return _Backbone(**_fields(self))


def _fields(policy: Policy) -> dict[str, Any]:
    return {one.name: getattr(policy, one.name) for one in dataclasses.fields(Policy)}
