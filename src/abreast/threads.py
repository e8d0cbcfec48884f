"""Background threads that can neither keep a process alive nor abort its exit."""

import atexit
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_EXIT_TIMEOUT = 2.0  # seconds, after which a thread counts as stuck
_started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def spawn(name: str, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name=f"abreast-{name}", daemon=True)
    thread.start()
    _started.add(thread)


class Pool:
    """Runs jobs in order, `max_workers` at a time. Unlike an executor's, a stuck one cannot prevent an exit."""

    def __init__(self, max_workers: int) -> None:
        self._unstarted, self._lock = max_workers, threading.Lock()
        self._jobs: deque[tuple[Callable[[], Any], Future[Any]]] = deque()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._jobs.append((job, future))
            if self._unstarted:
                self._unstarted -= 1
                spawn("pool", self._work)
        return future

    def close(self) -> None:
        """Drop the jobs that have not started."""
        with self._lock:
            self._jobs.clear()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._unstarted += 1
                    return
                job, future = self._jobs.popleft()
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


@atexit.register
def _join_threads() -> None:
    """A daemon that comes back from torch or Arrow while Python shuts down aborts the process."""
    if threading.current_thread() is threading.main_thread():  # the guard's exit, on another, skips the shutdown
        deadline = time.monotonic() + _EXIT_TIMEOUT
        for thread in list(_started):
            thread.join(max(0.0, deadline - time.monotonic()))
