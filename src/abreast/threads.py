"""Background threads that can neither keep a process alive nor abort its exit."""

import atexit
import threading
import time
import weakref
from collections.abc import Callable

_PATIENCE = 2.0  # seconds, after which a thread counts as stuck
_started: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def spawn(name: str, work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name=f"abreast-{name}", daemon=True)
    thread.start()
    _started.add(thread)


@atexit.register
def _let_them_finish() -> None:
    """A daemon that comes back from torch or Arrow while Python shuts down aborts the process."""
    if threading.current_thread() is threading.main_thread():  # the guard's exit, on another, skips the shutdown
        until = time.monotonic() + _PATIENCE
        for thread in list(_started):
            thread.join(max(0.0, until - time.monotonic()))
