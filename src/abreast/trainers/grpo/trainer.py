"""GRPO on the one loop."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from abreast import guard
from abreast.data.prompts import Prompts
from abreast.errors import InputError
from abreast.log import logger
from abreast.ranks.together import require_same
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.sources import Source
from abreast.rollout.tools.agent import Agent
from abreast.rollout.tools.dialect import Dialect
from abreast.rollout.tools.tasks import BlankRows, Tasks
from abreast.rollout.tools.toolbox import Toolbox
from abreast.trainers import setup
from abreast.trainers.grpo.config import GRPOConfig
from abreast.trainers.grpo.method import GRPO
from abreast.trainers.online.trainer import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    """Samples a group of completions for each prompt, and moves the model towards the better ones.

    The arguments are those of TRL's `GRPOTrainer`. A data set may also be a list of dicts.
    """

    _config, _kind = GRPOConfig, GRPO

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: list[Callable[..., Any]] | None = None,
        rollout_func: Callable[[list[Any], "GRPOTrainer"], dict[str, Any]] | None = None,
        environment_factory: Callable[[], Any] | Mapping[str, Callable[[], Any]] | None = None,
    ) -> None:
        if rollout_func:
            setup.refuse_arguments(
                "rollout_func writes whole completions", tools=tools, environment_factory=environment_factory
            )
        super().__init__(model, args, processing_class, callbacks, optimizers, quantization_config)
        self.rollout_func = rollout_func
        self._toolbox = Toolbox(tools, environment_factory) if tools or environment_factory else None
        self._take_rewards(reward_funcs, reward_processing_classes, self._toolbox.rewards() if self._toolbox else ())
        self._take_tools()
        self._prepare(self._rows(train_dataset), eval_dataset, peft_config)

    def _take_tools(self) -> None:
        require_same("compare the tools", {"tools": self._tool_names()}, "Give every rank the same ones.")
        if self._toolbox:
            stops, options = self._sampling().stop_tokens, self.args.mapping("chat_template_kwargs")
            self._dialect = Dialect(self.processing_class, stops, options)
        else:
            for name in self.args.set_among("max_tool_calling_iterations", "max_concurrent_tools"):
                logger.info(f"{name} has no effect: the trainer has no tools.")

    def _tool_names(self) -> list[str]:
        kits = self._toolbox.kits.values() if self._toolbox else ()
        return [schema["function"]["name"] for kit in kits for schema in kit.schemas]

    def _rows(self, given: Any) -> Any:
        """A single environment needs no data set."""
        if given is not None or not self._toolbox or not self._toolbox.has_environments or self._toolbox.routes:
            return given
        if self.args.max_steps <= 0:
            raise InputError("Without train_dataset, the environment's tasks never run out. Set max_steps.")
        return BlankRows()

    def _facts(self) -> dict[str, Any]:
        return {**super()._facts(), "tools": self._tool_names()}

    def _recipe(self, *, evaluation: bool) -> Prompts:
        plain = super()._recipe(evaluation=evaluation)
        return Tasks(**vars(plain), toolbox=self._toolbox) if self._toolbox else plain

    def _source(self, sampling: SamplingParams) -> Source:
        if not self._toolbox:
            return super()._source(sampling)
        tasks = Tasks(**vars(super()._recipe(evaluation=False)), toolbox=self._toolbox)
        rounds = math.inf if self.args.max_tool_calling_iterations is None else self.args.max_tool_calling_iterations
        # One at a time, tools draw from the global generators in a fixed order.
        calls = 1 if self.args.full_determinism else self.args.max_concurrent_tools
        return Agent(self._writer(sampling), tasks, self._dialect, rounds, calls, guard.watch)
