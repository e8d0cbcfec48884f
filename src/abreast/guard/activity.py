"""What this process says of itself: that it advances, what it is in the middle of, and whose collectives it makes."""

import threading

from .timing import Clock


class _PerThread(threading.local):
    exchange = ""
    assembled = False  # whether this exchange has already waited for every rank


class Activity:
    def __init__(self) -> None:
        self.clock = Clock()
        self.progress = 0  # only its changes matter, so an increment lost between threads is harmless
        self.watches: list[str] = []
        self.thread = _PerThread()
        self._seen = (self.progress, self.clock.now())

    def idle(self) -> float:
        """Seconds since progress was last seen to change. The watching threads pay for the clock, not the work."""
        now, (progress, since) = self.clock.now(), self._seen
        if progress == self.progress:
            return now - since
        self._seen = (self.progress, now)
        return 0.0
