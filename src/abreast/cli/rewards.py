"""`--reward`: a name in `abreast.rewards`, `file.py:function` or `module.function`, with any arguments of a factory."""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from abreast import rewards, user_code
from abreast.cli.mistakes import summary
from abreast.errors import InputError, suggest

_FORM = re.compile(r"(?:(?P<home>.+?)[:.])??(?P<name>\w+)(?P<call>\(.*\))?", re.DOTALL)
_READY = (None, "abreast.rewards", "trl.rewards")
# What TRL's command means by this factory's bare name.
_USUAL_ARGUMENTS = {"get_soft_overlong_punishment": "(1280, 256)"}


def is_ready_made(spec: str) -> bool:
    form = _FORM.fullmatch(spec.strip())
    return not form or spec.endswith(".py") or form["home"] in _READY


def load(spec: str) -> Any:
    form = _FORM.fullmatch(spec.strip())
    if not form or spec.endswith(".py"):
        raise InputError(f"--reward {spec} names no function. Write NAME, file.py:function or module.function.")
    home, name, call = form.groups()
    with _located(f"--reward {spec}"):
        module = rewards if home in _READY else user_code.call("importing it", _module, home)
        function = _member(module, name, home or "abreast.rewards")
        if module is rewards and name.startswith("get_"):
            call = call or _USUAL_ARGUMENTS.get(name, "()")
        function = _made(function, name, call) if call else function
    return function if module is rewards or hasattr(function, "config") else _watched(function)  # a model has one


def parameters(function: Any) -> list[str]:
    """The names that a reward asks for, some of which are columns."""
    found = inspect.signature(function).parameters.values()
    return [one.name for one in found if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)]


def _module(home: str) -> ModuleType:
    if home.endswith(".py"):
        return _file(Path(home).expanduser().resolve(), home)
    _let_import_from(Path.cwd())
    return importlib.import_module(home)


@functools.cache
def _file(path: Path, spelled: str) -> ModuleType:
    """Run once, however many of its functions are asked for. It may import the files beside it."""
    if not path.is_file():
        raise InputError(f"there is no file {spelled}.{suggest(path.name, (f.name for f in path.parent.glob('*.py')))}")
    _let_import_from(path.parent)
    name = path.stem if path.stem not in sys.modules else f"_reward_{path.stem}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _let_import_from(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _member(module: ModuleType, name: str, home: str) -> Any:
    if callable(function := getattr(module, name, None)):
        return function
    own = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
    known = getattr(module, "__all__", own)
    hint = suggest(name, known, f"It has {', '.join(known) or 'none'}.")
    raise InputError(f"{home} has no function {name}.{hint}")


def _made(factory: Any, name: str, call: str) -> Any:
    """The arguments are literals, and are never run."""
    try:
        tree: Any = ast.parse(f"f{call}", mode="eval").body
        positional = [ast.literal_eval(argument) for argument in tree.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in tree.keywords}
        inspect.signature(factory).bind(*positional, **named)
    except (SyntaxError, ValueError, TypeError, AttributeError):
        taken = ", ".join(parameters(factory))
        raise InputError(f"write '{name}({taken})', with numbers or quoted text for its arguments.") from None
    if not callable(made := user_code.call(name, factory, *positional, **named)):
        raise InputError(f"it gives a {type(made).__name__}, where a function is needed.")
    return made


def _watched(function: Any) -> Any:
    """What a user's function raises becomes an `InputError`, which all ranks hear of and say once."""
    inner = function
    while isinstance(inner, functools.partial):
        inner = inner.func
    name, body = (inner.__name__, inner) if hasattr(inner, "__code__") else (type(inner).__name__, inner.__call__)
    file = body.__code__.co_filename if hasattr(body, "__code__") else ""
    where = functools.partial(_located, f"The reward function {name}", file)

    async def awaited(result: Awaitable[Any]) -> Any:
        with where():
            return await result

    async def call_later(**arguments: Any) -> Any:
        with where():
            return await function(**arguments)

    def call(**arguments: Any) -> Any:
        with where():
            result = function(**arguments)
        return awaited(result) if inspect.isawaitable(result) else result

    watched: Any = call_later if inspect.iscoroutinefunction(body) else call
    watched.__name__, watched.__signature__ = name, inspect.signature(function)
    return watched


@contextmanager
def _located(what: str, file: str = "") -> Iterator[None]:
    """Name the error, and the line of the user's own code that led to it. Any error still ends the run."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{what}: {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        file = file or next((frame.filename for frame in frames if frame.name == "<module>"), "")
        lines = [f" at {Path(file).name}, line {frame.lineno}" for frame in frames if frame.filename == file]
        raise InputError(f"{what} raised {type(error).__name__}{''.join(lines[-1:])}: {summary(error)}") from error
