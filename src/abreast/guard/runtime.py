"""The guard of one process, which outlives any process group."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch.distributed import DistError, ProcessGroup
from torch.library import Library

from . import groups, timing
from .activity import Activity
from .exits import Exits
from .intercept import intercept
from .member import Member
from .records import Ending
from .sentry import Sentry
from .settings import Settings
from .signals import Breather, Termination, reset_after_fork
from .watchdog import Watchdog


class Guard:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.activity = settings, Activity()
        self._member: Member | None = None
        self._sentry: Sentry | None = None
        self._kernels: Library | None = None
        self._inherited: list[Member | None] = []
        self._exits = Exits(self._leave, lambda: self.activity.watches)
        self._termination = Termination(self._terminate)
        self._breather = Breather(lambda: self.activity.clock)
        reset_after_fork(self._after_fork)
        groups.on_default_group(self._join, self._on_destroy)
        if (world := groups.default_group()) is not None:
            self._join(world)

    @contextmanager
    def exchange(self, label: str) -> Iterator[None]:
        thread = self.activity.thread
        outer = thread.exchange
        thread.exchange, thread.assembled = label, False
        try:
            yield
        finally:
            thread.exchange = outer

    @contextmanager
    def watch(self, label: str) -> Iterator[None]:
        activity = self.activity
        if not activity.watches:
            self._start_sentry()
            self._breather.start()
        activity.progress += 1
        activity.watches.append(label)
        try:
            yield
        finally:
            self._exits.forget_if_caught()
            activity.progress += 1
            activity.watches.pop()
            if not activity.watches:
                self._breather.stop()

    def _join(self, world: ProcessGroup) -> None:
        if groups.has_peers(world):
            self._kernels = self._kernels or intercept(lambda: self._member)
            self._exits.on_join()
            self._termination.take(self._start_sentry().wakeup_fd)
            with suppress(DistError):  # the store's host has already run the whole script
                self._member = Member(world, self.settings, self.activity)

    def _on_destroy(self) -> None:
        if self._member:
            self._leave(self._exits.at_destroy())

    def _leave(self, ending: Ending, timeout: float | None = None) -> None:
        if watchdog := self._watchdog():
            watchdog.leave(ending, timeout)
            self._member = None

    def _terminate(self) -> None:
        self._leave(Ending("terminated"), timing.LINGER + timing.REPORT)

    def _watchdog(self) -> Watchdog | None:
        member = self._member
        return member.watchdog if member else None

    def _start_sentry(self) -> Sentry:
        if self._sentry is None:
            self._sentry = Sentry(self.settings, self.activity, self._watchdog, self._termination.on_signals)
            self._sentry.start()
        return self._sentry

    def _after_fork(self) -> None:
        """A forked child, such as a data loader's worker, is not the rank, and has none of its threads."""
        self._inherited.append(self._member)  # closing its connections would disturb the parent's
        if self._sentry:
            self._termination.give_back(self._sentry.wakeup_fd)
        self._member, self._sentry, self.activity = None, None, Activity()
