"""Hooks on every way in which a Python process ends, short of being killed, and the guard's own way to end one."""

import atexit
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from os import _exit  # the original: `ExitHooks` wraps the one in `os`
from types import FrameType, TracebackType
from typing import NoReturn

from abreast.guard.records import Exit
from abreast.guard.report import print_stderr
from abreast.guard.stacks import capture_error, find_user_line


class ExitHooks:
    """Calls `on_exit` as the process ends. That returns if the process may go on to end in its own way.

    `get_watches` gives the labels of the open `guard.watch` blocks.
    """

    def __init__(self, on_exit: Callable[[Exit], None], get_watches: Callable[[], list[str]]) -> None:
        self._on_exit = on_exit
        self._get_watches = get_watches
        self._requested: Exit | None = None  # by `sys.exit`, since `atexit` handlers are not told the exit code
        self._excepthook, sys.excepthook = sys.excepthook, self._on_uncaught
        self._sys_exit, sys.exit = sys.exit, self._on_sys_exit
        self._os_exit, os._exit = os._exit, self._on_os_exit
        atexit.register(self._at_exit)

    def on_init_process_group(self) -> None:
        self._requested = None
        if multiprocessing.parent_process():  # its children skip `sys.excepthook`, and often `atexit`
            multiprocessing.util.Finalize(None, self._at_child_exit, exitpriority=-100)

    def forget_caught_exit(self) -> None:
        """A `sys.exit` that was caught says nothing of how the process ends."""
        if not isinstance(sys.exception(), SystemExit):
            self._requested = None

    def exit_from_destroy(self) -> Exit:
        """`destroy_process_group` is often in a `finally`, and then the exception in flight is the cause."""
        error, line = sys.exception(), find_user_line()[0]
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return self._exit_from_error(error)
        return Exit("destroyed", line=line, error=capture_error(error) if error else None)

    def _exit_from_error(self, error: BaseException) -> Exit:
        if isinstance(error, SystemExit):
            return self._requested or Exit("exited", _exit_code(error.code))
        captured = capture_error(error)
        user_lines = [f"{frame.file}:{frame.line}" for frame in captured.frames if frame.user]
        line = user_lines[-1] if user_lines else ""
        if isinstance(error, KeyboardInterrupt):
            return Exit("interrupted", line=line)
        return Exit("raised", 1, line, captured)

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not (hasattr(sys, "ps1") or sys.flags.inspect):  # an interactive prompt outlives its exceptions
            self._on_exit(self._exit_from_error(error))
        self._excepthook(kind, error, trace)

    def _on_sys_exit(self, status: str | int | None = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            handled = sys.exception() if status else None
            error = capture_error(handled) if isinstance(handled, Exception) else None
            line = find_user_line()[0]
            # `multiprocessing` calls it again on the way out, with no line and no error.
            if line or error or not self._requested:
                self._requested = Exit("exited", _exit_code(status), line, error)
        self._sys_exit(status)

    def _on_os_exit(self, status: int) -> NoReturn:
        if status == 0:  # any other is a crash, and must not be held up
            line = find_user_line()[0]
            self._on_exit(Exit("exited", line=line))
            if watches := self._get_watches():
                print_stderr(f"abreast.guard: os._exit(0) at {line} cut {watches[-1]} short, so the status is 1.")
                status = 1
        self._os_exit(status)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # set if another excepthook has replaced ours
        exit = Exit("exited", 1, error=capture_error(error)) if error else Exit("finished")
        self._on_exit(self._requested or exit)

    def _at_child_exit(self) -> None:
        error = sys.exception()
        self._on_exit(self._exit_from_error(error) if error else self._requested or Exit("finished"))


def _exit_code(status: object) -> int:
    return status if isinstance(status, int) else int(status is not None)


class SigtermHandler:
    """Delays SIGTERM's default action until `on_sigterm` returns, since a launcher sends it the moment a peer dies.

    A Python handler cannot run while the main thread waits in C++, so another thread also reads the wakeup fd.
    """

    def __init__(self, on_sigterm: Callable[[], None]) -> None:
        self._on_sigterm = on_sigterm

    def install(self, wakeup_fd: int) -> None:
        if not can_take_signal(signal.SIGTERM):
            return
        previous_fd = signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
        if previous_fd in (-1, wakeup_fd):
            signal.signal(signal.SIGTERM, self._on_main_thread)
        else:
            signal.set_wakeup_fd(previous_fd)  # an event loop has it

    def uninstall(self, wakeup_fd: int) -> None:
        if self._is_installed():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (previous_fd := signal.set_wakeup_fd(-1)) != wakeup_fd:
            signal.set_wakeup_fd(previous_fd)

    def on_wakeup(self, signums: bytes) -> None:
        if signal.SIGTERM in signums and self._is_installed():
            self._on_sigterm()
            time.sleep(0.1)  # the main thread, if it can run, dies of the signal itself
            exit_now(128 + signal.SIGTERM)

    def _on_main_thread(self, signum: int, frame: FrameType | None) -> None:
        if self._is_installed():  # rather than called by a handler that has replaced it
            self._on_sigterm()
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)

    def _is_installed(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_main_thread


def can_take_signal(signum: int) -> bool:
    """The guard takes a signal only if the program has left it at its default."""
    return signal.getsignal(signum) == signal.SIG_DFL and threading.current_thread() is threading.main_thread()


def reset_after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in each forked child, before SIGTERM or Ctrl-C can reach it.

    A signal that came sooner would go to the parent's handler, and Python would then drop it.
    """
    blocked = threading.local()

    def block() -> None:
        blocked.signums = {signal.SIGINT, signal.SIGTERM} - signal.pthread_sigmask(signal.SIG_BLOCK, ())
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked.signums)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(blocked).pop("signums", ()))

    os.register_at_fork(after_in_child=reset)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=unblock)


def exit_now(code: int = 1) -> NoReturn:
    """Flush the output if that is quick, and end the process, whatever its main thread is doing."""
    with suppress(RuntimeError):  # no thread can start once the interpreter is ending
        flusher = threading.Thread(target=_flush_output, daemon=True)
        flusher.start()
        flusher.join(0.5)
    _exit(code)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
