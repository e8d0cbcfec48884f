"""A trainer on DeepSpeed."""

import dataclasses
from typing import Any

from abreast.loop.engine import Engine
from abreast.loop.optimizer import Updater
from abreast.loop.sharded.zero import ZeroEngine, ZeroUpdater
from abreast.model.reference import Reference
from abreast.ranks.zero import Zero
from abreast.trainers.engines.replicas import N, Replicas, fields_of, require_elementwise
from abreast.trainers.sharding import deepspeed


class DeepSpeed(Replicas):
    _zero: Zero | None = None

    def settle(self, policy: N, reference: Reference | None, optimizer: Any) -> N:
        return dataclasses.replace(policy, sharded=True)

    def engine(self, policy: N, *, evaluation: bool = False) -> Engine[N]:
        return ZeroEngine(**fields_of(super().engine(policy, evaluation=evaluation)), zero=self._started)

    def updater(self, model: Any, optimizer: Any, scheduler: Any) -> Updater:
        require_elementwise(optimizer, "deepspeed")
        if self._zero is None or self._zero.optimizer is not optimizer:
            self._zero = Zero(optimizer, deepspeed.partitioning(self._args))
        return ZeroUpdater(model, scheduler, self._zero, self._args.max_grad_norm)

    def _started(self) -> Zero:
        assert self._zero
        return self._zero
