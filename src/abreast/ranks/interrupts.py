"""SIGTERM and Ctrl-C, held back until a point where all ranks can stop together."""

import multiprocessing
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from abreast import user_code
from abreast.guard import output, signals

GRACE = 2.0  # seconds for a user's code to clean up after a signal, and again for its threads at the exit
_TICK = 0.05


class Interrupted(BaseException):
    """A signal asked the run to stop. Not an `Exception`, so that a reward function's retry loop lets it pass."""

    @property
    def signal(self) -> signal.Signals:
        return signal.Signals(self.args[0])


@dataclass
class _State:
    received: int | None = None
    allowed: bool = False  # inside `allowed`
    raised: bool = False  # and `Interrupted` has been raised there
    over: threading.Event = field(default_factory=threading.Event)  # set when `listening` ends


_state = _State()


@contextmanager
def listening() -> Iterator[None]:
    """Turn the signals into `Interrupted`, which is raised only inside `allowed`."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    _state.over = threading.Event()
    before = {number: signal.signal(number, _receive) for number in numbers}
    try:
        yield
    finally:
        _state.over.set()
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if _state.received is not None:
            _abandon_at_exit(128 + _state.received)
        _state.received = None


@contextmanager
def allowed() -> Iterator[None]:
    """Work that changes nothing lasting, and so may be dropped at any moment."""
    _state.allowed, _state.raised = True, False
    try:
        if _state.received is not None:
            _interrupt()
        yield
    except Exception as error:
        if not _state.raised:
            raise
        raise Interrupted(_state.received) from error  # a user's code has made an error of its own of it
    finally:
        _state.allowed = False
    if _state.raised:  # a user's code has swallowed it, so its results cannot be trusted
        raise Interrupted(_state.received)


def _interrupt() -> None:
    _state.raised = True
    raise Interrupted(_state.received)


def _receive(number: int, frame: FrameType | None) -> None:
    # The default action needs no Python, so a second Ctrl-C also ends a process that is blocked in C++.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if _state.received is None:
        _state.received = number
        threading.Thread(target=_insist, args=(_state.over,), name="abreast-interrupt", daemon=True).start()
    if _state.allowed and (not _state.raised or user_code.is_running(frame)):
        _interrupt()


def _insist(over: threading.Event) -> None:
    """Interrupt a user's code until it gives way. It may wait while it unwinds, as `with ThreadPoolExecutor()` does."""
    over.wait(GRACE)
    while not over.wait(_TICK):
        if _state.allowed and user_code.is_running(sys._current_frames().get(_main_thread())):
            signal.pthread_kill(_main_thread(), signal.SIGTERM)


def _abandon_at_exit(status: int) -> None:
    """Keep the threads and child processes that a stopped run leaves behind from holding up Python's exit."""
    threads, children, exiting = _lasting_threads(), multiprocessing.active_children(), threading.Event()

    def end() -> None:
        exiting.wait()
        time.sleep(GRACE)
        for child in children:
            child.kill()
        while _lasting_threads() - threads:  # the script has started those since, and they may finish
            time.sleep(_TICK)
        if _lasting_threads() and multiprocessing.parent_process():  # it has only `os._exit` left to call
            output.end(status)
        elif _lasting_threads():
            signal.pthread_kill(_main_thread(), signal.SIGTERM)

    def begin() -> None:
        signal.signal(signal.SIGTERM, _stop_waiting)
        exiting.set()

    if threads or children:
        threading.Thread(target=end, name="abreast-exit", daemon=True).start()
        # Unlike `atexit`'s handlers, these run before Python waits for its threads.
        threading._register_atexit(begin)  # type: ignore[attr-defined]


def _stop_waiting(number: int, frame: FrameType | None) -> None:
    """An exception ends Python's wait for its threads. The exit then goes on, with the script's own status."""
    sys.unraisablehook = lambda _: None
    raise Interrupted(number)


def _main_thread() -> int:
    return threading.main_thread().ident or 0


def _lasting_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if not thread.daemon} - {threading.main_thread()}


def _forget_in_child() -> None:
    """A reward function may fork, and must be able to end its child with `terminate`."""
    _state.received, _state.allowed, _state.raised = None, False, False
    if signal.getsignal(signal.SIGTERM) is _receive:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


signals.reset_after_fork(_forget_in_child)
