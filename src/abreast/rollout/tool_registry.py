"""The tools and environments that a trainer was given, and prompts that offer them."""

import asyncio
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from transformers.utils import chat_template_utils

from abreast import user_code
from abreast.data.fields import Messages, parse_messages
from abreast.data.prompts import PromptPreprocessor
from abreast.errors import InputError
from abreast.rollout.tool_parser import ToolSchema
from abreast.rollout.user_calls import UserFunction, is_async


class Environment(Protocol):
    """A user's object with state. Its public methods are tools, except `reset` and the optional `get_reward`."""

    @property
    def reset(self) -> UserFunction: ...


EnvironmentFactory = Callable[[], Environment]


class Toolset:
    """What one kind of row may call: `functions`, and the methods of an environment from `factory`."""

    def __init__(self, functions: list[UserFunction], factory: EnvironmentFactory | None) -> None:
        self._functions = functions
        self._factory = factory
        self._idle: list[Environment] = []
        example = None
        if factory:
            example = self.acquire()
            if not callable(getattr(example, "reset", None)):
                raise InputError(
                    f"environment_factory made a {type(example).__name__}, which has no reset method. Add one."
                )
            self.release(example)
        self.environment_class = type(example)
        # From the class, so that no property is evaluated.
        methods = [name for name, _ in inspect.getmembers(self.environment_class, inspect.isfunction)]
        self._methods = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        self.tools = self._callables(example)
        self.schemas = [_get_schema(tool) for tool in self.tools]
        self.names: list[str] = [schema["function"]["name"] for schema in self.schemas]
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            raise InputError(
                f"Two tools are named {repeated[0]!r}, so the model could not tell them apart. Rename one."
            )

    def acquire(self) -> Environment:
        """An environment that no other completion is using."""
        assert self._factory
        return self._idle.pop() if self._idle else user_code.call("environment_factory", self._factory)

    def release(self, environment: Environment) -> None:
        self._idle.append(environment)

    def bind(self, environment: Environment | None) -> dict[str, UserFunction]:
        """The tools by name, with the methods bound to `environment`."""
        return dict(zip(self.names, self._callables(environment), strict=True))

    def _callables(self, environment: Environment | None) -> list[UserFunction]:
        return [*self._functions, *(getattr(environment, name) for name in self._methods)]


def _get_schema(tool: UserFunction) -> ToolSchema:
    if not (callable(tool) and hasattr(tool, "__name__")):
        raise InputError(f"tools holds a {type(tool).__name__}. Pass functions or methods.")
    try:
        return chat_template_utils.get_json_schema(tool)
    except (chat_template_utils.DocstringParsingException, chat_template_utils.TypeHintParsingException) as error:
        raise InputError(
            f"The tool {tool.__name__} cannot be described to the model: {error}. Give it type hints, and a docstring "
            "with an 'Args:' section."
        ) from None


class ToolRegistry:
    """A `Toolset` for each kind of environment. With a mapping of factories, a row's `environment` picks one."""

    def __init__(
        self,
        tools: list[UserFunction] | UserFunction | None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None,
    ) -> None:
        if not isinstance(tools, list | tuple):
            tools = [] if tools is None else [tools]
        factories: dict[object, EnvironmentFactory] = {}
        if isinstance(environment_factory, Mapping):
            factories.update(environment_factory.items())
        elif environment_factory is not None:
            factories[None] = environment_factory
        for factory in factories.values():
            if not callable(factory):
                raise InputError(
                    f"environment_factory holds a {type(factory).__name__} object. Pass a class or a function."
                )
        self.has_environments = bool(factories)
        self.routes_by_row = self.has_environments and isinstance(environment_factory, Mapping)
        self._toolsets = {name: Toolset(list(tools), factories.get(name)) for name in factories or [None]}

    @property
    def tools(self) -> list[UserFunction]:
        """An environment's methods are those of its first instance."""
        return list(dict.fromkeys(tool for toolset in self._toolsets.values() for tool in toolset.tools))

    @property
    def tool_names(self) -> list[str]:
        return [name for toolset in self._toolsets.values() for name in toolset.names]

    def toolset(self, row: Mapping[str, object]) -> Toolset:
        name = row.get("environment") if self.routes_by_row else None
        if not isinstance(name, str | int | None) or name not in self._toolsets:
            raise InputError(f"field 'environment' is {name!r}. Use one of {', '.join(map(repr, self._toolsets))}.")
        return self._toolsets[name]

    def reward_functions(self) -> list[UserFunction]:
        """A reward function for each class of environment that has `get_reward`."""
        classes = dict.fromkeys(toolset.environment_class for toolset in self._toolsets.values())
        return [_as_reward_function(cls) for cls in classes if hasattr(cls, "get_reward")]


def _as_reward_function(cls: Any) -> UserFunction:
    def reward(environments: list[Any]) -> list[Any]:
        return [environment.get_reward() if type(environment) is cls else None for environment in environments]

    async def async_reward(environments: list[object]) -> list[object]:
        return await asyncio.gather(*(asyncio.sleep(0) if call is None else call for call in reward(environments)))

    function = async_reward if is_async(cls.get_reward) else reward
    function.__name__ = cls.__name__
    return function


@dataclass(frozen=True)
class ToolPromptPreprocessor(PromptPreprocessor):
    """Encodes each prompt with the schemas of its row's tools."""

    registry: ToolRegistry

    def encode(self, row: dict[str, Any]) -> np.ndarray:
        prompt = self.build_prompt(row)
        return super().encode({**row, "prompt": prompt, "tools": self.registry.toolset(row).schemas})

    def build_prompt(self, row: dict[str, Any], observation: str = "") -> Messages:
        """The row's prompt, followed by what `reset` returned. With an environment, a row needs no prompt."""
        prompt: Any = row.get("prompt")  # unchecked until it is encoded
        if isinstance(prompt, str):
            raise InputError("field 'prompt' is plain text, but tools need a conversation. Give a list of messages.")
        if prompt is None and self.registry.has_environments:
            prompt = [{"role": "user", "content": ""}]
        if not observation:
            return prompt
        *earlier, last = parse_messages("prompt", prompt)
        added = observation if isinstance(last["content"], str) else [{"type": "text", "text": observation}]
        return [*earlier, {**last, "content": last["content"] + added}]


class BlankRows:
    """The endless data set of a run whose environment makes up the tasks."""

    def __iter__(self) -> Iterator[dict[str, object]]:
        return itertools.repeat({})
