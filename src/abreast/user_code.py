"""Calling a user's code, so that `sys.exit()` in it cannot end a run as a success."""

import functools
import os
import sysconfig
import traceback
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import FrameType
from typing import ParamSpec, TypeVar

from abreast.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def call(who: str, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function`. If it exits, raise an `InputError` that starts with `who`, such as "The reward function f"."""
    process = os.getpid()
    try:
        return function(*args, **kwargs)
    except SystemExit as request:
        if os.getpid() != process:  # a child that the function has forked
            raise
        raise _exit_error(who, request) from request


async def awaited(who: str, result: Awaitable[T]) -> T:
    """As `call`, for what an async function returns."""
    try:
        return await result
    except SystemExit as request:
        raise _exit_error(who, request) from request


def name_of(function: object) -> str:
    """What to call a user's function, partial or callable object in a message."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def is_running(frame: FrameType | None) -> bool:
    """Whether `frame` is inside `call`."""
    return frame is not None and any(outer.f_code is call.__code__ for outer, _ in traceback.walk_stack(frame))


def _exit_error(who: str, request: SystemExit) -> InputError:
    # Not Python's own files, nor abreast's, nor text that was given to `exec`.
    lines = [
        f" at {Path(frame.filename).name}, line {frame.lineno}"
        for frame in traceback.extract_tb(request.__traceback__)
        if not frame.filename.startswith(("<", f"{Path(__file__).parent}{os.sep}")) and not _is_stdlib(frame.filename)
    ]
    status = "" if request.code is None else f"{request.code!r:.100}"
    return InputError(
        f"{who} called exit({status}){''.join(lines[-1:])}. If it runs code that a model wrote, catch SystemExit there."
    )


def _is_stdlib(file: str) -> bool:
    return file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
