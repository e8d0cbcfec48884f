"""The base of the trainers whose completions may call tools and environments."""

import math
from collections.abc import Mapping

from abreast import guard
from abreast.configs import options
from abreast.configs.grpo import ToolConfig
from abreast.data.prompts import PromptPreprocessor
from abreast.errors import InputError
from abreast.log import logger
from abreast.ranks.sync import require_same
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.sources import Source
from abreast.rollout.tool_loop import ToolSource
from abreast.rollout.tool_parser import ToolParser
from abreast.rollout.tool_registry import BlankRows, EnvironmentFactory, ToolPromptPreprocessor, ToolRegistry
from abreast.rollout.user_calls import UserFunction
from abreast.trainers.attributes import Fixed
from abreast.trainers.online import OnlineTrainer


class ToolTrainer(OnlineTrainer):
    """A subclass sets `_tool_functions` and `_environment_factory` before it calls `__init__`."""

    args: ToolConfig
    _tool_functions: list[UserFunction] | None
    _environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None

    tools = Fixed(lambda self: tuple(self._tools.tools if self._tools else ()), "Pass them to the constructor.")

    def _configure(self) -> None:
        args, has_tools = self.args, self._tool_functions or self._environment_factory
        self._tools = tools = ToolRegistry(self._tool_functions, self._environment_factory) if has_tools else None
        self._tool_names = tools.tool_names if tools else []
        super()._configure()
        require_same("compare the tools", {"tools": self._tool_names}, "Give every rank the same ones.")
        if not tools:
            self._log_no_effect("the trainer has no tools", "max_tool_calling_iterations", "max_concurrent_tools")
            return
        self._tool_parser = ToolParser(
            self.processing_class, self._sampling_params().stop_tokens, args.mapping("chat_template_kwargs")
        )
        if self.train_dataset is None and tools.has_environments and not tools.routes_by_row:
            if args.max_steps <= 0:
                raise InputError("Without train_dataset, the environment's tasks never run out. Set max_steps.")
            self.train_dataset = BlankRows()

    def _log_no_effect(self, reason: str, *fields: str) -> None:
        for name in options.non_default(self.args, *fields):
            logger.info(f"{name} has no effect: {reason}.")

    def _load_reward_functions(self) -> list[UserFunction]:
        return [*super()._load_reward_functions(), *(self._tools.reward_functions() if self._tools else ())]

    def _create_preprocessor(self, *, evaluation: bool) -> PromptPreprocessor:
        plain = super()._create_preprocessor(evaluation=evaluation)
        return ToolPromptPreprocessor(**vars(plain), registry=self._tools) if self._tools else plain

    def _create_source(self, params: SamplingParams) -> Source:
        if not self._tools:
            return super()._create_source(params)
        args, preprocessor = self.args, ToolTrainer._create_preprocessor(self, evaluation=False)
        assert isinstance(preprocessor, ToolPromptPreprocessor)
        rounds = math.inf if args.max_tool_calling_iterations is None else args.max_tool_calling_iterations
        # One at a time, tools draw from the global generators in a fixed order.
        concurrent_calls = 1 if args.full_determinism else args.max_concurrent_tools
        return ToolSource(
            self._create_generator(params), preprocessor, self._tool_parser, rounds, concurrent_calls, guard.watch
        )

    def _identity(self) -> dict[str, object]:
        return {**super()._identity(), "tools": self._tool_names}
