"""How a training script reads its dataclasses from the command line and from a YAML file."""

import argparse
import dataclasses
import functools
import logging
import os
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml
from rich.logging import RichHandler
from transformers import HfArgumentParser

from abreast.errors import InputError, suggest
from abreast.log import logger


class TrlParser(HfArgumentParser):
    """`HfArgumentParser`, with `--config FILE` for a YAML file of defaults and of environment variables."""

    def __init__(self, dataclass_types: type | Iterable[type] | None = None, **kwargs: Any) -> None:
        groups: list[Any] = [dataclass_types] if isinstance(dataclass_types, type) else list(dataclass_types or ())
        for group in groups:
            if any(field.name == "config" for field in dataclasses.fields(group)):
                raise InputError(f"{group.__name__} has a field named 'config', which is --config's. Rename it.")
        super().__init__(groups, **kwargs)
        hints = {name: hint for group in groups for name, hint in typing.get_type_hints(group).items()}
        for action in self._actions:
            if action.type in (int, float) and types.NoneType in typing.get_args(hints.get(action.dest)):
                action.type = _or_none(action.type)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
        separate_remaining_strings: bool = False,
    ) -> tuple[Any, ...]:
        """Return an instance of each dataclass. A flag overrides the same key in the file.

        Args:
            args: The words to parse. By default the command line's.
            return_remaining_strings: Also return a list of the unknown keys and flags, the file's first.
            fail_with_unknown_args: Whether an unknown key in the file is otherwise an error, or only a warning.
            separate_remaining_strings: Return the file's and the command line's as two lists.
        """
        finder = argparse.ArgumentParser(self.prog, add_help=False, allow_abbrev=False)
        finder.add_argument("--config", action="append", default=[])
        found, words = finder.parse_known_args(sys.argv[1:] if args is None else list(args))
        unknown = [word for path in found.config for word in self.set_defaults_with_config(**_read_config(path))]

        if not return_remaining_strings:
            known = [f"--{action.dest}" for action in _all_actions(self)]
            for flag in unknown[::2]:
                problem = f"{', '.join(found.config)}: {flag[2:]} is not a setting of this script"
                if fail_with_unknown_args:
                    raise InputError(f"{problem}.{suggest(flag, known, 'Remove it.')}")
                logger.warning(f"{problem}, and has no effect.{suggest(flag, known)}")
            return self.parse_args_into_dataclasses(words)
        *instances, remaining = self.parse_args_into_dataclasses(words, return_remaining_strings=True)
        return (*instances, unknown, remaining) if separate_remaining_strings else (*instances, unknown + remaining)

    def set_defaults_with_config(self, **kwargs: object) -> list[str]:
        """Give flags new defaults, in subparsers too. Return the keys that no flag has, as `["--key", "value"]`."""
        actions = [action for action in _all_actions(self) if action.dest in kwargs]
        for action in actions:
            action.default, action.required = kwargs[action.dest], False
        known = {action.dest for action in actions}
        return [word for name, value in kwargs.items() if name not in known for word in (f"--{name}", str(value))]


def init_zero_verbose() -> None:
    """Show other libraries' errors only, through rich, and hide Python's warnings."""
    logging.basicConfig(level=logging.ERROR, format="%(message)s", handlers=[RichHandler()])
    logging.captureWarnings(True)


def _read_config(path: str) -> dict[str, object]:
    """Return a YAML file's settings, and set the variables under its `env`."""
    with open(path, encoding="utf-8") as file:  # noqa: PTH123
        settings = yaml.safe_load(file)
    if not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. Write one on each line, as in `learning_rate: 2e-5`.")
    variables = settings.get("env", {})
    if not isinstance(variables, dict):
        raise InputError(f"{path}: env holds {variables!r:.60}. Give it a mapping, as in `env: {{NAME: value}}`.")
    os.environ.update({str(name): str(value) for name, value in variables.items()})
    return {str(name): value for name, value in settings.items() if name != "env"}


def _all_actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _all_actions(subparser)
        else:
            yield action


def _or_none(convert: Callable[[str], object]) -> Callable[[str], object]:
    """So that `--max_length none` works. It keeps the name of `convert`, which argparse shows in its errors."""
    return functools.wraps(convert, updated=())(
        lambda text: None if text.lower() in ("none", "null") else convert(text)
    )
