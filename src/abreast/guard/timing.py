"""How long the guard waits for what, in seconds, and the clock that it goes by."""

import threading
import time

TICK = 0.5  # between a rank's status updates
NOTICE = 60.0  # of waiting, before the guard says for whom
DEADLINE = 1800.0  # when neither the user nor a process group gives one
STANDSTILL = 4.0  # of waiting, before the guard reads every rank's status and believes in a cycle
SILENCE = 2.5  # without a status from a rank on another host, before it is pinged
PONG = 3.0  # for the ping's answer
CAUSE = SILENCE + PONG + 2 * TICK  # for a lost rank to be found, before a broken connection is itself the fault
STORE = 15.0  # for a store on another host to answer
LINGER = 2.0  # that a leaving rank stays, in case another needs it
GATHER = 2.0  # for the ranks to tell their side of a fault
REPORT = GATHER + 3.0  # for the rank that raised the alarm to write the report
CLEANUP = 2.0  # for the `atexit` handlers of a rank that raised


def poll(world_size: int) -> float:
    """The time between looks at the store while ranks are leaving; longer for many ranks, which share one store."""
    return min(TICK, max(0.02, world_size / 2000))


class Clock:
    """Seconds, leaving out those for which the process was suspended, as by Ctrl-Z or a scheduler.

    It must be read at least once a second. A longer gap counts only as far as the process used the CPU meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._now, self._wall, self._cpu = 0.0, time.monotonic(), time.process_time()

    def unread_for(self) -> float:
        return time.monotonic() - self._wall

    def now(self) -> float:
        with self._lock:
            wall, cpu = time.monotonic(), time.process_time()
            self._now += min(wall - self._wall, 1.0 + cpu - self._cpu)
            self._wall, self._cpu = wall, cpu
            return self._now
