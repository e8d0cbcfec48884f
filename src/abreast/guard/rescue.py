"""Last work before the guard ends this process, such as saving a run's last complete step.

It runs in a thread of its own, since the main thread may be waiting for a rank that is gone.
"""

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress

from abreast.guard import config
from abreast.guard.report import print_stderr

_work: weakref.WeakMethod[Callable[[bool], None]] | None = None
_unchanging = threading.Lock()  # held by the main thread while the state is half changed, and by the rescue for good
_is_changing = False


def register(work: Callable[[bool], None] | None) -> None:
    """`work` is a method, which is told whether every rank is still there. None takes it back.

    It lapses with its object, so a script that catches an error and goes on is not held to it.
    """
    global _work
    settle()
    _work = weakref.WeakMethod(work) if work else None


def begin_change() -> None:
    """Until `settle`, the state is not fit to be saved. If a rescue is under way, this waits for the process's end."""
    global _is_changing
    if not _is_changing:
        _unchanging.acquire()
        _is_changing = True


def settle() -> None:
    global _is_changing
    if _is_changing:
        _is_changing = False
        _unchanging.release()


def run(*, all_ranks_alive: bool) -> None:
    """Do the work, if there is any, and return when it is done or out of time."""
    if (reference := _work) is None:
        return

    def attempt() -> None:
        gc.collect()
        if (work := reference()) and _unchanging.acquire(timeout=config.SETTLE_TIMEOUT):
            try:
                work(all_ranks_alive)
            except Exception as error:
                print_stderr(f"abreast: The last complete step could not be saved: {error}")

    with suppress(RuntimeError):  # no thread can start once the interpreter is ending
        thread = threading.Thread(target=attempt, name="abreast.guard rescue", daemon=True)
        thread.start()
        thread.join(config.RESCUE_TIMEOUT)
