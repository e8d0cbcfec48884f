"""A thread that never touches the store, for what must happen even when the watchdog is stuck or there is none."""

import os
import select
import threading
from collections.abc import Callable

from . import diagnosis, output, report, text, timing
from .activity import Activity
from .rank import Rank
from .settings import Settings
from .watchdog import Watchdog

_TICK = 0.25


class Sentry(threading.Thread):
    def __init__(
        self,
        settings: Settings,
        activity: Activity,
        watchdog: Callable[[], Watchdog | None],
        on_signals: Callable[[bytes], None],
    ) -> None:
        super().__init__(name="abreast.guard sentry", daemon=True)
        self._activity, self._watchdog, self._on_signals = activity, watchdog, on_signals
        self._alone = Rank(int(os.environ.get("RANK") or 0), 1, timing.DEADLINE, settings, activity)
        self._signals, self.wakeup_fd = os.pipe()
        os.set_blocking(self.wakeup_fd, False)
        self._beat, self._missed, self._noticed = 0, 0, -1

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._signals, select.POLLIN)
        due = 0.0
        while True:
            if poller.poll(_TICK * 1000):
                self._on_signals(os.read(self._signals, 256))
            if (now := self._activity.clock.now()) >= due:
                due = now + _TICK * 0.9
                self._watch_store(watchdog) if (watchdog := self._watchdog()) else self._watch_alone()

    def _watch_store(self, watchdog: Watchdog) -> None:
        """Over a cut link, a request to the store blocks for good. Rounds are counted, as a held GIL stops them too."""
        self._missed = self._missed + 1 if watchdog.board.beat == self._beat and watchdog.needs_answers() else 0
        self._beat = watchdog.board.beat
        if self._missed * _TICK > timing.STORE:
            watchdog.report_lost_store()

    def _watch_alone(self) -> None:
        """The deadline of a process that has no peers."""
        rank = self._alone
        if self._activity.idle() < min(timing.NOTICE, rank.deadline()) or not self._activity.watches:
            return
        view = {rank.number: rank.status()}
        if fault := diagnosis.diagnose(view, strict=False):
            output.publish(report.build(fault, view, 1), rank.settings.output_dir)
            output.end()
        if self._noticed != self._activity.progress and (slow := diagnosis.slow(view)):
            self._noticed = self._activity.progress
            output.say(text.notice(slow.headline, report.rows(slow, view, 1)))
