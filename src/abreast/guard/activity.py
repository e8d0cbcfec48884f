"""What this process says of itself: that it advances, what it is in the middle of, and whose collectives it makes."""

import threading


class _PerThread(threading.local):
    exchange = ""
    assembled = False  # whether this exchange has already waited for every rank


progress = 0  # only its changes matter, so an increment lost between threads is harmless
watches: list[str] = []
thread = _PerThread()


def advance() -> None:
    """Say that this rank's work is advancing, which resets the deadline for it and for the ranks that wait on it."""
    global progress
    progress += 1
