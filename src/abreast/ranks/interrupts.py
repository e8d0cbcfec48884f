"""SIGTERM and Ctrl-C, held back until a point where all ranks can stop together."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class Interrupted(BaseException):
    """A signal asked the run to stop. Not an `Exception`, so that a reward function's retry loop lets it pass."""

    @property
    def signal(self) -> signal.Signals:
        return signal.Signals(self.args[0])


@dataclass
class _State:
    received: int | None = None
    allowed: bool = False


_state = _State()


def _receive(number: int, frame: object) -> None:
    # The default action needs no Python, so a second Ctrl-C also ends a process that is blocked in C++.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    _state.received = number
    if _state.allowed:
        _state.allowed = False
        raise Interrupted(number)


def _forget_in_child() -> None:
    """A reward function may fork, and must be able to end its child with `terminate`."""
    _state.received, _state.allowed = None, False
    if signal.getsignal(signal.SIGTERM) is _receive:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_forget_in_child)


@contextmanager
def listening() -> Iterator[None]:
    """Turn the signals into `Interrupted`, which is raised only inside `allowed`."""
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, _receive) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _state.received = None


@contextmanager
def allowed() -> Iterator[None]:
    """Work that changes nothing lasting, and so may be dropped at any moment."""
    _state.allowed = True
    try:
        if _state.received is not None:
            raise Interrupted(_state.received)
        yield
    finally:
        _state.allowed = False
