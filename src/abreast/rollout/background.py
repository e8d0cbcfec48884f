"""Work that goes on while this thread generates."""

import asyncio
import functools
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from abreast import threads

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


class Pool:
    """Runs jobs in the order given, `most` at a time. Unlike an executor's, a stuck one cannot prevent an exit."""

    def __init__(self, most: int) -> None:
        self._spare, self._lock = most, threading.Lock()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if self._spare:
                self._spare -= 1
                threads.spawn("pool", self._work)
        return future

    def close(self) -> None:
        """Drop the jobs that have not started."""
        with self._lock:
            self._jobs.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._spare += 1
                    return
                job, future = self._jobs.popleft()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process: clients bind themselves to theirs, and a notebook's is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="abreast-async", daemon=True).start()
    return loop
