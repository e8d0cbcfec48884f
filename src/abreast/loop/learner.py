"""One step: from a batch to new weights."""

import math
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from abreast.log import logger
from abreast.loop.callbacks import Callbacks
from abreast.loop.engine import Engine
from abreast.loop.optimizer import Updater
from abreast.loop.step import Method, Step
from abreast.ranks.statistics import Mean, Statistics, Sum
from abreast.timing import phase


class Learned(NamedTuple):
    """`latest` holds figures that are logged as they last stood, not merged over steps."""

    statistics: Statistics
    latest: dict[str, float]
    rows: int


@dataclass(frozen=True)
class Learner:
    args: Any
    method: Method
    engine: Engine
    updater: Updater
    callbacks: Callbacks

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
        self.updater.advance_schedule()
        state.global_step += 1
        state.num_input_tokens_seen += step.tokens
        every = self.args.torch_empty_cache_steps
        if every and state.global_step % every == 0 and self.engine.policy.device.type != "cpu":
            torch.accelerator.empty_cache()
        return Learned({**statistics, "step_time": Mean(time.perf_counter() - started)}, latest, len(step.rows))

    def _update(self, step: Step, statistics: Statistics) -> tuple[Statistics, dict[str, float]]:
        """Apply the gradient, unless there is none, it is not finite, or the method objects."""
        number, norm = self.callbacks.state.global_step + 1, self.updater.clip()
        latest = {"learning_rate": self.updater.learning_rate}
        if norm is None:
            logger.warning(f"Step {number} has no token to learn on any rank, and changes nothing.")
        elif fault := step.objection(statistics) if math.isfinite(norm) else "a gradient that is not finite":
            scaled = self.engine.loss_scale and self.engine.loss_scale.value > 1 and not math.isfinite(norm)
            remedy = " The loss scale is halved, as is usual now and then in fp16." if scaled else ""
            logger.warning(f"Step {number} has {fault}, so its update is skipped.{remedy}")
            if self.args.logging_nan_inf_filter:
                statistics = {name: part for name, part in statistics.items() if _is_finite(part.value)}
            statistics = {**statistics, "skipped_steps": Sum(1)}
        else:
            latest["grad_norm"] = norm
            self.callbacks.fire("on_pre_optimizer_step")
            self.updater.apply()
            self.callbacks.fire("on_optimizer_step")
        if norm is not None and self.engine.loss_scale:
            latest["loss_scale"] = self.engine.loss_scale.value
            self.engine.loss_scale.observe(overflowed=not math.isfinite(norm))
        self.updater.clear()
        return statistics, latest


def _is_finite(value: Any) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
