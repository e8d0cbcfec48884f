"""Work that goes on while this thread generates."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeVar

from abreast import user_code

T = TypeVar("T")

# Names what this thread is about to run or wait for, so that a fault report can.
Watch = Callable[[str], AbstractContextManager[Any]]


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def start(who: str, awaitable: Awaitable[T]) -> Future[T]:
    """Run what a user's async function has returned. `who` names the function, should it exit."""
    return asyncio.run_coroutine_threadsafe(user_code.awaited(who, awaitable), _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process: clients bind themselves to theirs, and a notebook's is busy."""
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # A task that raises one of these stops the loop. The task keeps it too, for whoever awaits it.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="abreast-async", daemon=True).start()
    return loop
