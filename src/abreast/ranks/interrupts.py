"""Defers SIGTERM and Ctrl-C to a point where all ranks can stop together."""

import multiprocessing
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import NoReturn

from abreast import user_code
from abreast.guard import rescue
from abreast.guard.exits import exit_now, reset_after_fork
from abreast.guard.stacks import reading_other_threads

GRACE = 2.0  # seconds for user code to clean up after a signal, and again for its threads at exit
_POLL_INTERVAL = 0.05


class Interrupted(BaseException):
    """A signal asked the run to stop. Not an `Exception`, so that a reward function's retry loop lets it pass."""

    @property
    def signal(self) -> signal.Signals:
        return signal.Signals(self.args[0])


@dataclass
class _State:
    signum: int | None = None  # the first signal received
    allowed: bool = False  # inside `allow`
    raised: bool = False  # and `Interrupted` has been raised there
    done: threading.Event = field(default_factory=threading.Event)  # set when `defer` ends


_state = _State()


@contextmanager
def defer() -> Iterator[None]:
    """Turn SIGINT and SIGTERM into `Interrupted`, which is raised only inside `allow`."""
    signums = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    _state.done = threading.Event()
    previous_handlers = {signum: signal.signal(signum, _handle_signal) for signum in signums}
    try:
        yield
    finally:
        _state.done.set()
        for signum, handler in previous_handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
        if _state.signum is not None:
            _abandon_workers_at_exit(128 + _state.signum)
        _state.signum = None


@contextmanager
def allow() -> Iterator[None]:
    """Let `Interrupted` be raised inside. For work that changes nothing lasting, and so can be dropped at any point."""
    rescue.settle()  # where a signal may stop the run, its state is fit to be saved
    _state.allowed, _state.raised = True, False
    try:
        if _state.signum is not None:
            _raise_interrupted()
        yield
    except Exception as error:
        if not _state.raised:
            raise
        raise Interrupted(_state.signum) from error  # user code has turned it into an error of its own
    finally:
        _state.allowed = False
    if _state.raised:  # user code has swallowed it, so its results cannot be trusted
        raise Interrupted(_state.signum)


def _raise_interrupted() -> NoReturn:
    _state.raised = True
    raise Interrupted(_state.signum)


def _handle_signal(signum: int, frame: FrameType | None) -> None:
    # The default action needs no Python, so a second Ctrl-C also ends a process that is blocked in C++.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if _state.signum is None:
        _state.signum = signum
        threading.Thread(target=_repeat_signal, args=(_state.done,), name="abreast-interrupt", daemon=True).start()
    if _state.allowed and (not _state.raised or user_code.is_running(frame)):
        _raise_interrupted()


def _repeat_signal(done: threading.Event) -> None:
    """Interrupt user code until it returns. It may block while it unwinds, as `with ThreadPoolExecutor()` does."""
    done.wait(GRACE)
    while not done.wait(_POLL_INTERVAL):
        with reading_other_threads():
            in_user_code = user_code.is_running(sys._current_frames().get(_main_thread_id()))
        if _state.allowed and in_user_code:
            signal.pthread_kill(_main_thread_id(), signal.SIGTERM)


def _abandon_workers_at_exit(exit_code: int) -> None:
    """Keep the threads and child processes that a stopped run leaves behind from holding up Python's exit."""
    leftover_threads = _non_daemon_threads()
    children = multiprocessing.active_children()
    exiting = threading.Event()

    def force_exit() -> None:
        exiting.wait()
        time.sleep(GRACE)
        for child in children:
            child.kill()
        while _non_daemon_threads() - leftover_threads:  # the script has started those since, and they may finish
            time.sleep(_POLL_INTERVAL)
        if _non_daemon_threads() and multiprocessing.parent_process():  # it has only `os._exit` left to call
            exit_now(exit_code)
        elif _non_daemon_threads():
            signal.pthread_kill(_main_thread_id(), signal.SIGTERM)

    def on_exit() -> None:
        signal.signal(signal.SIGTERM, _stop_joining_threads)
        exiting.set()

    if leftover_threads or children:
        threading.Thread(target=force_exit, name="abreast-exit", daemon=True).start()
        # Unlike `atexit`'s handlers, these run before Python waits for its threads.
        threading._register_atexit(on_exit)  # type: ignore[attr-defined]


def _stop_joining_threads(signum: int, frame: FrameType | None) -> None:
    """An exception ends Python's wait for its threads. The exit then goes on, with the script's own exit code."""
    sys.unraisablehook = lambda _: None
    raise Interrupted(signum)


def _main_thread_id() -> int:
    return threading.main_thread().ident or 0


def _non_daemon_threads() -> set[threading.Thread]:
    return {thread for thread in threading.enumerate() if not thread.daemon} - {threading.main_thread()}


def _reset_in_child() -> None:
    """A reward function may fork, and must be able to end its child with `terminate`."""
    _state.signum, _state.allowed, _state.raised = None, False, False
    if signal.getsignal(signal.SIGTERM) is _handle_signal:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


reset_after_fork(_reset_in_child)
