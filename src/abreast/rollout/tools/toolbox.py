"""The tools and environments that a trainer was given."""

import asyncio
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from transformers.utils import chat_template_utils

from abreast import user_code
from abreast.errors import InputError
from abreast.rollout import background

Tool = Callable[..., Any]


class Kit:
    """What one kind of row may call: the free `tools`, and the public methods of an environment from `factory`."""

    def __init__(self, tools: list[Tool], factory: Callable[[], Any] | None = None) -> None:
        self._tools = tools
        self._factory: Any = factory
        self._idle = [self._make()] if factory else []
        sample = self._idle[0] if factory else None
        self.kind = type(sample)
        if factory and not callable(getattr(sample, "reset", None)):
            raise InputError(f"environment_factory made a {self.kind.__name__}, which has no reset method. Add one.")
        # From the class, so that no property is evaluated.
        methods = [name for name, _ in inspect.getmembers(self.kind, inspect.isfunction)]
        self._methods = [name for name in methods if name not in ("reset", "get_reward") and not name.startswith("_")]
        self.schemas = [_schema(tool) for tool in self._callables(sample)]
        self._names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"Two tools are named {twice[0]!r}, so the model could not tell them apart. Rename one.")

    def borrow(self) -> Any:
        """An environment that no other completion is using."""
        return self._idle.pop() if self._idle else self._make()

    def give_back(self, environment: Any) -> None:
        self._idle.append(environment)

    def tools(self, environment: Any) -> dict[str, Tool]:
        return dict(zip(self._names, self._callables(environment), strict=True))

    def _make(self) -> Any:
        return user_code.call("environment_factory", self._factory)

    def _callables(self, environment: Any) -> list[Tool]:
        return [*self._tools, *(getattr(environment, name) for name in self._methods)]


class Toolbox:
    """With a mapping of factories, a row's `environment` names its own."""

    def __init__(self, tools: Any, factories: Any) -> None:
        tools = [] if tools is None else list(tools) if isinstance(tools, list | tuple) else [tools]
        self.has_environments = factories not in (None, {})
        self.routes = self.has_environments and isinstance(factories, Mapping)
        named = dict(factories) if self.routes else {None: factories if self.has_environments else None}
        if odd := [made for made in named.values() if self.has_environments and not callable(made)]:
            raise InputError(f"environment_factory holds a {type(odd[0]).__name__} object. Pass a class or a function.")
        self.kits = {name: Kit(tools, factory) for name, factory in named.items()}

    def kit(self, row: Mapping[str, Any]) -> Kit:
        name = row.get("environment") if self.routes else None
        if not isinstance(name, str | int | None) or name not in self.kits:
            raise InputError(f"field 'environment' is {name!r}. Use one of {', '.join(map(repr, self.kits))}.")
        return self.kits[name]

    def rewards(self) -> list[Callable[..., Any]]:
        """A reward function for each class of environment that scores its own completions."""
        kinds = dict.fromkeys(kit.kind for kit in self.kits.values())
        return [_reward(kind) for kind in kinds if hasattr(kind, "get_reward")]


def _reward(kind: Any) -> Callable[..., Any]:
    def plain(environments: list[Any]) -> list[Any]:
        return [environment.get_reward() if type(environment) is kind else None for environment in environments]

    async def awaited(environments: list[Any]) -> list[Any]:
        return await asyncio.gather(*(asyncio.sleep(0) if score is None else score for score in plain(environments)))

    function = awaited if background.is_async(kind.get_reward) else plain
    function.__name__ = kind.__name__
    return function


def _schema(tool: Tool) -> dict[str, Any]:
    if not (callable(tool) and hasattr(tool, "__name__")):
        raise InputError(f"tools holds a {type(tool).__name__}. Pass functions or methods.")
    try:
        return chat_template_utils.get_json_schema(tool)
    except (chat_template_utils.DocstringParsingException, chat_template_utils.TypeHintParsingException) as error:
        raise InputError(
            f"The tool {tool.__name__} cannot be described to the model: {error}. Give it type hints, and a docstring "
            "with an 'Args:' section."
        ) from None
