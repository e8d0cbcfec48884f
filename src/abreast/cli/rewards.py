"""Loading the reward functions of `--reward`.

A spec is a name in `abreast.rewards`, `file.py:function` or `module.function`, with arguments if it names a factory.
"""

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from abreast import rewards, user_code
from abreast.cli.errors import summarize_error
from abreast.errors import InputError, suggest

RewardFunction = Callable[..., object]

_SPEC = re.compile(r"(?:(?P<module>.+?)[:.])??(?P<name>\w+)(?P<arguments>\(.*\))?", re.DOTALL)
_BUILTIN_MODULES = (None, "abreast.rewards", "trl.rewards")
# What TRL's command passes when it is given this factory's bare name.
_DEFAULT_ARGUMENTS = {"get_soft_overlong_punishment": "(1280, 256)"}


def runs_user_code(spec: str) -> bool:
    """Whether loading `spec` would import the user's code."""
    match = _match_spec(spec)
    return match is not None and match["module"] not in _BUILTIN_MODULES


def load_reward(spec: str) -> RewardFunction:
    match = _match_spec(spec)
    if match is None:
        raise InputError(f"--reward {spec} names no function. Write NAME, file.py:function or module.function.")
    module_name, name, arguments = match.groups()
    is_builtin = module_name in _BUILTIN_MODULES
    with _locate_errors(f"--reward {spec}"):
        module = rewards if is_builtin else user_code.call("importing it", _import_module, module_name)
        function = _get_function(module, name, module_name or "abreast.rewards")
        if is_builtin and name.startswith("get_"):
            arguments = arguments or _DEFAULT_ARGUMENTS.get(name, "()")
        if arguments:
            function = _call_factory(function, name, arguments)
    is_model = hasattr(function, "config")
    return function if is_builtin or is_model else _wrap_errors(function)


def parameter_names(function: Callable[..., object]) -> list[str]:
    """Return the keywords that a function takes by name. For a reward, some of them are columns."""
    by_name = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [name for name, parameter in inspect.signature(function).parameters.items() if parameter.kind in by_name]


def _match_spec(spec: str) -> re.Match[str] | None:
    return None if spec.endswith(".py") else _SPEC.fullmatch(spec.strip())


def _import_module(name: str) -> ModuleType:
    if name.endswith(".py"):
        return _import_file(Path(name).expanduser().resolve(), name)
    _add_to_path(Path.cwd())
    return importlib.import_module(name)


@functools.cache
def _import_file(path: Path, spelling: str) -> ModuleType:
    """Run a file once, however many of its functions are asked for. It may import the files beside it."""
    if not path.is_file():
        hint = suggest(path.name, (sibling.name for sibling in path.parent.glob("*.py")))
        raise InputError(f"there is no file {spelling}.{hint}")
    _add_to_path(path.parent)
    name = path.stem if path.stem not in sys.modules else f"_reward_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _get_function(module: ModuleType, name: str, module_name: str) -> Callable[..., object]:
    if callable(function := getattr(module, name, None)):
        return function
    public = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
    names = getattr(module, "__all__", public)
    hint = suggest(name, names, f"It has {', '.join(names) or 'none'}.")
    raise InputError(f"{module_name} has no function {name}.{hint}")


def _call_factory(factory: Callable[..., object], name: str, arguments: str) -> RewardFunction:
    """`arguments` is text such as `(1, column="a")`. It may hold only literals, and is never executed."""
    try:
        call = ast.parse(f"f{arguments}", mode="eval").body
        if not isinstance(call, ast.Call) or not all(keyword.arg for keyword in call.keywords):  # as in **kwargs
            raise ValueError(arguments)
        args = [ast.literal_eval(node) for node in call.args]
        kwargs = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg}
        inspect.signature(factory).bind(*args, **kwargs)
    except (SyntaxError, ValueError, TypeError):
        parameters = ", ".join(parameter_names(factory))
        raise InputError(f"write '{name}({parameters})', with numbers or quoted text for its arguments.") from None
    function = user_code.call(name, factory, *args, **kwargs)
    if not callable(function):
        raise InputError(f"it gives a {type(function).__name__}, where a function is needed.")
    return function


def _wrap_errors(function: RewardFunction) -> RewardFunction:
    """Make a user's function raise only `InputError`, which all ranks hear of and one reports."""
    target = function
    while isinstance(target, functools.partial):
        target = target.func
    if hasattr(target, "__code__"):
        name, body = target.__name__, target
    else:  # an object with `__call__`
        name, body = type(target).__name__, type(target).__call__
    file = body.__code__.co_filename if hasattr(body, "__code__") else ""
    locate_errors = functools.partial(_locate_errors, f"The reward function {name}", file)

    async def await_result(result: Awaitable[object]) -> object:
        with locate_errors():
            return await result

    def call(**kwargs: object) -> object:
        with locate_errors():
            result = function(**kwargs)
        return await_result(result) if inspect.isawaitable(result) else result

    async def call_async(**kwargs: object) -> object:
        result = call(**kwargs)
        return await result if inspect.isawaitable(result) else result

    wrapper = call_async if inspect.iscoroutinefunction(body) else call
    wrapper.__name__ = name
    vars(wrapper)["__signature__"] = inspect.signature(function)
    return wrapper


@contextmanager
def _locate_errors(prefix: str, file: str = "") -> Iterator[None]:
    """Turn any error into an `InputError` that names the line of the user's `file` that led to it.

    Without a `file`, that is the first module that was being imported.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from error
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        file = file or next((frame.filename for frame in frames if frame.name == "<module>"), "")
        lines = [frame.lineno for frame in frames if frame.filename == file]
        where = f" at {Path(file).name}, line {lines[-1]}" if lines else ""
        raise InputError(f"{prefix} raised {type(error).__name__}{where}: {summarize_error(error)}") from error
