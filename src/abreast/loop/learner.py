"""One step: from a batch to new weights."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from abreast.errors import InputError
from abreast.log import count, logger
from abreast.loop.callbacks import Callbacks
from abreast.loop.engine import Engine
from abreast.loop.optimizer import Updater
from abreast.loop.step import Method, Step
from abreast.metrics import Mean, Metrics, Sum
from abreast.model.weights import first_not_finite
from abreast.ranks import shards
from abreast.ranks.together import together
from abreast.timing import phase

PATIENCE = 10  # steps in a row that a gradient that is not finite may cost
_LOWER_THE_RATE = "Lower learning_rate, and check the optimizer's settings and the model that the run starts from."


class Learned(NamedTuple):
    """`latest` holds figures that are logged as they last stood, not merged over steps."""

    statistics: Metrics
    latest: dict[str, float]
    rows: int
    tokens: int  # that went through the model


@dataclass
class Health:
    """Whether the run learns. It is the same on every rank, and checkpoints keep it.

    An overflow that a smaller loss scale may mend is normal in fp16, and counts only in `overflows`.
    """

    updates: int = 0
    overflows: int = 0
    lost_steps: int = 0  # since the last update
    last_lost: int = 0  # its number. A PPO step tries many updates, and counts once.
    cause: str = ""  # of the first of those steps


@dataclass(frozen=True)
class Learner:
    args: Any
    method: Method
    engine: Engine
    updater: Updater
    callbacks: Callbacks
    health: Health = field(default_factory=Health)

    def step(self, batch: list[Any], part: int) -> Learned:
        """Signals interrupt only the work before an update, so the weights never hold half of one."""
        state, started, statistics = self.callbacks.state, time.perf_counter(), None
        self.callbacks.fire("on_step_begin")
        while statistics is None:
            step = self.method.step(batch, part)
            found = self.engine.learn(step, state.global_step)
            # As many as in transformers. A rank's real micro-batches are no guide, since ranks have different numbers.
            for _ in range(self.args.gradient_accumulation_steps - 1):
                self.callbacks.fire("on_substep_end")
            with phase("update"):
                found, latest = self._update(step, found)
            statistics = self.method.after(found)
        if self.health.lost_steps >= PATIENCE:
            raise InputError(
                f"The gradient has not been finite for {PATIENCE} steps in a row, up to step {state.global_step + 1}. "
                f"{self.health.cause}"
            )
        self.updater.advance_schedule()
        state.global_step += 1
        state.num_input_tokens_seen += step.tokens
        every = self.args.torch_empty_cache_steps
        if every and state.global_step % every == 0 and self.engine.policy.device.type != "cpu":
            torch.accelerator.empty_cache()
        statistics = {**statistics, "step_time": Mean(time.perf_counter() - started)}
        return Learned(statistics, latest, len(step.rows), step.processed_tokens)

    def finish(self, *, cut_short: bool) -> None:
        """Raise on every rank if the run has failed to learn. One that a callback has `cut_short` may yet go on."""
        health = self.health
        if name := _first_on_any_rank(_trained(self.engine.policy.model.named_parameters())):
            raise InputError(f"Training has left the weight {name} not finite. {_LOWER_THE_RATE}")
        if health.lost_steps and not health.updates:
            raise InputError(f"The run made no update, because its gradient was never finite. {health.cause}")
        if health.overflows and not health.updates and not cut_short:
            raise InputError(
                f"The run made no update: its gradient overflowed {count(health.overflows, 'time')} in fp16, and it "
                "ended while the loss scale was still falling. Train for more steps, or in bf16 or float32."
            )

    def _update(self, step: Step, statistics: Metrics) -> tuple[Metrics, dict[str, float]]:
        """Apply the gradient, unless there is none, it is not finite, or the method objects."""
        number, norm = self.callbacks.state.global_step + 1, self.updater.clip()
        latest = {"learning_rate": self.updater.learning_rate}
        if norm is None:
            logger.warning(f"Step {number} has no token to learn on any rank, and changes nothing.")
        elif fault := step.objection(statistics) if math.isfinite(norm) else "a gradient that is not finite":
            scaled = self.engine.loss_scale and self.engine.loss_scale.value > 1 and not math.isfinite(norm)
            remedy = " The loss scale is halved, as is usual now and then in fp16." if scaled else ""
            logger.warning(f"Step {number} has {fault}, so its update is skipped.{remedy}")
            if scaled:
                self.health.overflows += 1
            elif not math.isfinite(norm) and self.health.last_lost != number:
                self.health.cause = self.health.cause or f"At step {number}, {self._diagnosis(statistics)}"
                self.health.lost_steps, self.health.last_lost = self.health.lost_steps + 1, number
            if self.args.logging_nan_inf_filter:
                statistics = {name: part for name, part in statistics.items() if _is_finite(part.value)}
            statistics = {**statistics, "skipped_steps": Sum(1)}
        else:
            latest["grad_norm"] = norm
            self.callbacks.fire("on_pre_optimizer_step")
            self.updater.apply()
            self.health.updates, self.health.lost_steps, self.health.cause = self.health.updates + 1, 0, ""
            self.callbacks.fire("on_optimizer_step")
        if norm is not None and self.engine.loss_scale:
            latest["loss_scale"] = self.engine.loss_scale.value
            self.engine.loss_scale.observe(overflowed=not math.isfinite(norm))
        self.updater.clear()
        return statistics, latest

    def _diagnosis(self, statistics: Metrics) -> str:
        """Why the gradient that the weights still hold is not finite, and what to do. All ranks call it."""
        named = list(self.engine.policy.model.named_parameters())
        narrow = "Train in bf16 or float32, since fp16 may be too narrow for this model. " if self.args.fp16 else ""
        if name := _first_on_any_rank(_trained(named)):
            return f"the weight {name} was not finite itself. {_LOWER_THE_RATE}"
        if "loss" in statistics and not _is_finite(statistics["loss"].value):
            return f"the loss was {statistics['loss'].value}. {narrow}Check the rows and the model's frozen weights."
        # From the output backwards, as a fault spreads.
        name = _first_on_any_rank((name, weight.grad) for name, weight in reversed(named) if weight.grad is not None)
        where = f"the gradient of {name}" if name else "the gradient's norm"
        return (
            f"the loss was finite, but {where} was not. {narrow}"
            "torch.autograd.set_detect_anomaly(True) shows the operation that fails."
        )


def _trained(named: Iterable[tuple[str, torch.Tensor]]) -> Iterable[tuple[str, torch.Tensor]]:
    return ((name, weight) for name, weight in named if weight.requires_grad)


def _first_on_any_rank(named: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """The name of a tensor that is not finite in some rank's part of it."""
    parts = ((name, shards.local(tensor)) for name, tensor in named)
    found = together("check that tensors are finite", lambda: first_not_finite(parts), interruptible=False)
    return next(filter(None, found), None)


def _is_finite(value: Any) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
