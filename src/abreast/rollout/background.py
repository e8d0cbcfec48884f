"""Work that goes on while this thread generates."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")

# Names what this thread is about to run or wait for, so that a fault report can.
Watch = Callable[[str], AbstractContextManager[Any]]


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def start(awaitable: Awaitable[T]) -> Future[T]:
    async def run() -> T:
        try:
            return await awaitable
        except SystemExit as error:  # which would end the loop, and leave everything on it waiting
            raise RuntimeError(f"An async function called exit({error.code!r}).") from error

    return asyncio.run_coroutine_threadsafe(run(), _event_loop())


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process: clients bind themselves to theirs, and a notebook's is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="abreast-async", daemon=True).start()
    return loop
