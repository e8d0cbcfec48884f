"""Hears of every way in which a Python process ends, short of being killed."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from . import frames, output
from .records import Ending


class Exits:
    """Calls `leave` with the ending. That returns if the process may end in its own way.

    `watches` gives the labels of the watched code that is running.
    """

    def __init__(self, leave: Callable[[Ending], None], watches: Callable[[], list[str]]) -> None:
        self._leave, self._watches = leave, watches
        self._asked: Ending | None = None  # by `sys.exit`: `atexit` handlers are not told the status
        self._excepthook, sys.excepthook = sys.excepthook, self._on_uncaught
        self._sys_exit, sys.exit = sys.exit, self._on_sys_exit
        self._os_exit, os._exit = os._exit, self._on_os_exit
        atexit.register(self._at_exit)

    def on_join(self) -> None:
        self._asked = None
        if multiprocessing.parent_process():  # its children skip `sys.excepthook`, and often `atexit`
            multiprocessing.util.Finalize(None, self._at_child_exit, exitpriority=-100)

    def forget_if_caught(self) -> None:
        """A `sys.exit` that was caught says nothing of how the process ends."""
        if not isinstance(sys.exception(), SystemExit):
            self._asked = None

    def at_destroy(self) -> Ending:
        """`destroy_process_group` is often in a `finally`, and then the exception on its way out is the news."""
        error, line = sys.exception(), frames.user_line()[0]
        if isinstance(error, SystemExit | KeyboardInterrupt):
            return self._ending(error)
        return Ending("destroyed", line=line, error=frames.capture(error) if error else None)

    def _on_uncaught(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not (hasattr(sys, "ps1") or sys.flags.inspect):  # a prompt outlives its exceptions
            self._leave(self._ending(error))
        self._excepthook(kind, error, trace)

    def _on_sys_exit(self, status: Any = None, /) -> NoReturn:
        if threading.current_thread() is threading.main_thread():
            handled = sys.exception() if status else None
            error = frames.capture(handled) if isinstance(handled, Exception) else None
            # `multiprocessing` calls it again on the way out, with less to say.
            if (line := frames.user_line()[0]) or error or not self._asked:
                self._asked = Ending("exited", _number(status), line, error)
        self._sys_exit(status)

    def _on_os_exit(self, status: int) -> NoReturn:
        if status == 0:  # any other is a crash, and must not be held up
            line = frames.user_line()[0]
            self._leave(Ending("exited", line=line))
            if watches := self._watches():
                output.say(f"abreast.guard: os._exit(0) at {line} cut {watches[-1]} short, so the status is 1.")
                status = 1
        self._os_exit(status)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)  # set if another excepthook has replaced ours
        ending = Ending("exited", 1, error=frames.capture(error)) if error else Ending("finished")
        self._leave(self._asked or ending)

    def _at_child_exit(self) -> None:
        error = sys.exception()
        self._leave(self._ending(error) if error else self._asked or Ending("finished"))

    def _ending(self, error: BaseException) -> Ending:
        if isinstance(error, SystemExit):
            return self._asked or Ending("exited", _number(error.code))
        captured = frames.capture(error)
        lines = [f"{frame.file}:{frame.line}" for frame in captured.frames if frame.user]
        if isinstance(error, KeyboardInterrupt):
            return Ending("interrupted", line=lines[-1] if lines else "")
        return Ending("raised", 1, lines[-1] if lines else "", captured)


def _number(status: object) -> int:
    return status if isinstance(status, int) else int(status is not None)
