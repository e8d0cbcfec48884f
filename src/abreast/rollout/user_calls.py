"""Calling a user's rewards, tools and environments, plain or async, with the arguments that they ask for."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

from abreast import user_code
from abreast.errors import InputError

T = TypeVar("T")

UserFunction = Callable[..., object]
# Labels what this thread is about to run or wait for, so that a fault report can name it.
Watch = Callable[[str], AbstractContextManager[object]]


def is_async(function: UserFunction) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def select_arguments(label: str, function: UserFunction, arguments: Mapping[str, object]) -> dict[str, object]:
    """Those of the `arguments` that `function` takes. If it needs another, the error starts with `label`."""
    signature = inspect.signature(function, follow_wrapped=False)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    selected = {name: value for name, value in arguments.items() if takes_all or name in signature.parameters}
    try:
        signature.bind(**selected)
    except TypeError as error:
        raise InputError(
            f"{label} cannot be called: {error}. It can ask for {', '.join(arguments) or 'nothing'}."
        ) from None
    return selected


def call_blocking(label: str, function: UserFunction, arguments: Mapping[str, object]) -> object:
    """Call a plain or async function, and wait for its result."""
    result = user_code.call(label, function, **arguments)
    return run_in_background(label, result).result() if inspect.isawaitable(result) else result


def run_in_background(label: str, awaitable: Awaitable[T]) -> Future[T]:
    """Run what an async function has returned. `label` names the function, should it call `sys.exit()`."""
    return asyncio.run_coroutine_threadsafe(user_code.awaited(label, awaitable), _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the process, on its own thread: clients bind themselves to a loop, and a notebook's is busy."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # A task that raises one of these stops the loop. The task also keeps it, for whoever awaits it.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="abreast-async", daemon=True).start()
    return loop
