"""The guard of one process. It outlives any process group, and enforces the deadline even when there is none."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from torch.distributed import DistError, ProcessGroup
from torch.distributed import distributed_c10d as c10d
from torch.library import Library

from abreast.guard import config, diagnosis, report, rescue
from abreast.guard.exits import ExitHooks, SigtermHandler, can_take_signal, exit_now, reset_after_fork
from abreast.guard.intercept import Interceptor, has_peers, register_kernels
from abreast.guard.records import Exit
from abreast.guard.state import Activity, RankState
from abreast.guard.watchdog import Watchdog

_MONITOR_INTERVAL = 0.25


class Guard:
    def __init__(self, settings: config.Settings) -> None:
        self.activity = Activity()
        self._settings = settings
        self._interceptor: Interceptor | None = None
        self._inherited_interceptors: list[Interceptor | None] = []
        self._monitor: Monitor | None = None
        self._kernels: Library | None = None
        self._exit_hooks = ExitHooks(self._leave, lambda: self.activity.watches)
        self._sigterm = SigtermHandler(self._on_sigterm)
        reset_after_fork(self._after_fork)
        self._hook_default_group()

    @contextmanager
    def exchange(self, label: str) -> Iterator[None]:
        exchange = self.activity.exchange
        outer_label = exchange.label
        exchange.label, exchange.synced = label, False
        try:
            yield
        finally:
            exchange.label = outer_label

    @contextmanager
    def watch(self, label: str) -> Iterator[None]:
        activity = self.activity
        if not activity.watches:
            self._start_monitor()
            self._start_gil_timer()
        activity.progress += 1
        activity.watches.append(label)
        try:
            yield
        finally:
            self._exit_hooks.forget_caught_exit()
            activity.progress += 1
            activity.watches.remove(label)  # another thread may have added its own since
            if not activity.watches:
                self._set_gil_timer(0.0)

    def _hook_default_group(self) -> None:
        """Follow the default group as it comes and goes, however the script imported `init_process_group`."""
        original = c10d._update_default_pg

        def update_default_pg(pg: ProcessGroup | None) -> None:
            if pg is None:
                self._on_destroy_process_group()
            original(pg)
            if pg is not None:
                self._on_init_process_group(pg)

        c10d._update_default_pg = update_default_pg
        if (world := c10d._world.default_pg) is not None:
            self._on_init_process_group(world)

    def _on_init_process_group(self, world: ProcessGroup) -> None:
        if has_peers(world):
            self._kernels = self._kernels or register_kernels(lambda: self._interceptor)
            self._exit_hooks.on_init_process_group()
            self._sigterm.install(self._start_monitor().wakeup_fd)
            with suppress(DistError):  # the store's host has already run the whole script
                self._interceptor = Interceptor(world, self._settings, self.activity)

    def _on_destroy_process_group(self) -> None:
        if self._interceptor:
            self._leave(self._exit_hooks.exit_from_destroy())

    def _on_sigterm(self) -> None:
        self._leave(Exit("terminated"), config.EXIT_LINGER + config.REPORT_TIMEOUT)

    def _leave(self, exit: Exit, timeout: float | None = None) -> None:
        if watchdog := self._get_watchdog():
            watchdog.leave(exit, timeout)
            self._interceptor = None

    def _get_watchdog(self) -> Watchdog | None:
        interceptor = self._interceptor  # read once, since another thread may clear it
        return interceptor.watchdog if interceptor else None

    def _start_monitor(self) -> "Monitor":
        if self._monitor is None:
            self._monitor = Monitor(self._settings, self.activity, self._get_watchdog, self._sigterm)
            self._monitor.start()
        return self._monitor

    def _start_gil_timer(self) -> None:
        """Let the guard's threads run while watched code holds the GIL, as a runaway regex or a huge power does.

        Such loops still run signal handlers. The timer counts CPU time, so it never interrupts a sleep.
        """
        if can_take_signal(signal.SIGVTALRM):
            signal.signal(signal.SIGVTALRM, self._yield_gil)
            signal.siginterrupt(signal.SIGVTALRM, False)
        self._set_gil_timer(1.0)

    def _set_gil_timer(self, interval: float) -> None:
        if signal.getsignal(signal.SIGVTALRM) == self._yield_gil:
            signal.setitimer(signal.ITIMER_VIRTUAL, interval, interval)

    def _yield_gil(self, signum: int, frame: FrameType | None) -> None:
        if self.activity.clock.since_last_read() > 0.6:  # the guard's threads have been starved
            time.sleep(0.3)

    def _after_fork(self) -> None:
        """A forked child, such as a data loader's worker, is not the rank, and has none of its threads."""
        self._inherited_interceptors.append(self._interceptor)  # closing its connections would disturb the parent's
        if self._monitor:
            self._sigterm.uninstall(self._monitor.wakeup_fd)
        self._interceptor, self._monitor, self.activity = None, None, Activity()
        rescue.register(None)


class Monitor(threading.Thread):
    """A thread that never touches the store, for what must happen even when the watchdog is stuck or there is none."""

    def __init__(
        self,
        settings: config.Settings,
        activity: Activity,
        get_watchdog: Callable[[], Watchdog | None],
        sigterm: SigtermHandler,
    ) -> None:
        super().__init__(name="abreast.guard monitor", daemon=True)
        self._get_watchdog = get_watchdog
        self._sigterm = sigterm
        self._state = RankState(int(os.environ.get("RANK") or 0), 1, config.DEFAULT_DEADLINE, settings, activity)
        self._signals_fd, self.wakeup_fd = os.pipe()
        os.set_blocking(self.wakeup_fd, False)
        self._last_heartbeat = 0
        self._checks_without_heartbeat = 0
        self._progress_at_notice = -1

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._signals_fd, select.POLLIN)
        next_check = 0.0
        while True:
            if poller.poll(_MONITOR_INTERVAL * 1000):
                self._sigterm.on_wakeup(os.read(self._signals_fd, 256))
            now = self._state.activity.clock.now()
            if now < next_check:
                continue
            next_check = now + _MONITOR_INTERVAL * 0.9
            if watchdog := self._get_watchdog():
                self._check_watchdog(watchdog)
            else:
                self._check_single_process()

    def _check_watchdog(self, watchdog: Watchdog) -> None:
        """Over a cut link, a request to the store blocks for good, and the watchdog with it."""
        # This counts checks and not seconds, since a held GIL stops both threads alike.
        if watchdog.client.heartbeats == self._last_heartbeat:
            self._checks_without_heartbeat += 1
        else:
            self._checks_without_heartbeat = 0
        self._last_heartbeat = watchdog.client.heartbeats
        if self._checks_without_heartbeat * _MONITOR_INTERVAL > watchdog.store_timeout():
            watchdog.abort_for_lost_store()

    def _check_single_process(self) -> None:
        """Enforce the deadline of `guard.watch` in a process that has no peers."""
        state, activity = self._state, self._state.activity
        if activity.idle() < min(config.SLOW_NOTICE_AFTER, state.deadline()) or not activity.watches:
            return
        statuses = {state.rank: state.status()}
        if fault := diagnosis.diagnose(statuses, strict=False):
            report.publish_report(report.build_report(fault, statuses, 1), state.settings.output_dir)
            rescue.run(all_ranks_alive=True)
            exit_now()
        if self._progress_at_notice != activity.progress and (slow := diagnosis.find_slow(statuses)):
            self._progress_at_notice = activity.progress
            report.print_stderr(report.format_slow_notice(slow, statuses, 1))
