"""The two signals that the guard takes, each only if the program has left it at its default."""

import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

from . import output
from .timing import Clock


class Termination:
    """Puts off SIGTERM's default until `leave` returns: a launcher sends it the moment that a peer dies.

    A Python handler cannot run while the main thread waits in C++, so the sentry hears of the signal too.
    """

    def __init__(self, leave: Callable[[], None]) -> None:
        self._leave = leave

    def take(self, wakeup_fd: int) -> None:
        if not _is_free(signal.SIGTERM):
            return
        if (previous := signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)) not in (-1, wakeup_fd):
            signal.set_wakeup_fd(previous)  # an event loop has it
        else:
            signal.signal(signal.SIGTERM, self._on_main_thread)

    def give_back(self, wakeup_fd: int) -> None:
        if self._is_ours():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (previous := signal.set_wakeup_fd(-1)) != wakeup_fd:
            signal.set_wakeup_fd(previous)

    def on_signals(self, numbers: bytes) -> None:
        if signal.SIGTERM in numbers and self._is_ours():
            self._leave()
            time.sleep(0.1)  # the main thread, if it can run, dies of the signal itself
            output.end(128 + signal.SIGTERM)

    def _on_main_thread(self, number: int, frame: FrameType | None) -> None:
        if self._is_ours():  # rather than called by a handler that has replaced it
            self._leave()
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)

    def _is_ours(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_main_thread


class Breather:
    """Lets the guard's threads run while watched code holds the GIL, as a runaway regex or a huge power does.

    Such loops still run signal handlers. The timer counts CPU time, so it never interrupts a sleep.
    """

    def __init__(self, clock: Callable[[], Clock]) -> None:
        self._clock = clock

    def start(self) -> None:
        if _is_free(signal.SIGVTALRM):
            signal.signal(signal.SIGVTALRM, self._breathe)
            signal.siginterrupt(signal.SIGVTALRM, False)
        self._set(1.0)

    def stop(self) -> None:
        self._set(0.0)

    def _set(self, seconds: float) -> None:
        if signal.getsignal(signal.SIGVTALRM) == self._breathe:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds)

    def _breathe(self, number: int, frame: FrameType | None) -> None:
        if self._clock().unread_for() > 0.6:
            time.sleep(0.3)


def reset_after_fork(reset: Callable[[], None]) -> None:
    """Call `reset` in each forked child, before SIGTERM or Ctrl-C can reach it.

    A signal that came sooner would go to the parent's handler, and Python would then drop it.
    """
    held = threading.local()

    def hold() -> None:
        held.numbers = {signal.SIGINT, signal.SIGTERM} - signal.pthread_sigmask(signal.SIG_BLOCK, ())
        signal.pthread_sigmask(signal.SIG_BLOCK, held.numbers)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, vars(held).pop("numbers", ()))

    os.register_at_fork(after_in_child=reset)
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release)


def _is_free(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread()
