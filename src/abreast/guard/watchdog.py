"""The watchdog thread of a rank: it runs a health check on every heartbeat, and aborts the job on a fault."""

import atexit
import math
import os
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from torch.distributed import DistError, TCPStore

from abreast.guard import config, diagnosis, heartbeat, report, rescue
from abreast.guard.compare import DigestComparator, unlink_shared_file
from abreast.guard.exits import exit_now
from abreast.guard.heartbeat import HeartbeatClient, LivenessProbe
from abreast.guard.records import Call, Exit, Fault, Status, Statuses, parse_ranks
from abreast.guard.state import CallLog, RankState


class Watchdog(threading.Thread):
    """Runs from `init_process_group` until this rank may exit. Its public methods are for other threads."""

    def __init__(self, state: RankState, client: HeartbeatClient, run_id: str) -> None:
        super().__init__(name="abreast.guard watchdog", daemon=True)
        self.client = client
        self.offline = False  # the store has gone with a rank 0 that exited in good order
        self._state = state
        self._run_id = run_id
        self._clock = state.activity.clock
        self._wakeup = threading.Event()
        self._probe = LivenessProbe(state, client)
        self._health_check = HealthCheck(state, client, self._probe)
        self._fault_handler = FaultHandler(state, client, self._probe, run_id)
        self._is_tcp_store = isinstance(heartbeat.unwrap_store(client.store), TCPStore)
        self._rank_0_hosts_store = self._is_tcp_store and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        self._joined_at = self._clock.now()
        self._exiting_since: float | None = None
        client.count("joined", 1)
        client.post(state.status())

    def leave(self, exit: Exit, timeout: float | None = None) -> None:
        """Return when this rank may exit. If there is a fault, the process ends instead."""
        self._state.exit = self._state.exit or exit
        self._wakeup.set()
        if threading.current_thread() is not self._fault_handler.atexit_thread:  # the watchdog waits for that one
            self.join(timeout)

    def wait_for_fault(self, timeout: float) -> None:
        """Block the calling thread while the watchdog looks for a fault, and for good if it finds one."""
        self._wakeup.set()
        self.join(timeout)
        if self._fault_handler.aborting:
            self.join()

    def store_timeout(self) -> float:
        """The seconds that the store may take to answer. One in a stopped process on this host has the deadline."""
        if self.offline or not (self.is_alive() and self._is_tcp_store) or self._fault_handler.has_reported:
            return math.inf
        return max(self._state.deadline(), config.STORE_TIMEOUT) if self._store_is_local() else config.STORE_TIMEOUT

    def _store_is_local(self) -> bool:
        rank_0 = self.client.latest.get(0)
        return self._rank_0_hosts_store and rank_0 is not None and heartbeat.is_local(rank_0)

    def abort_for_lost_store(self) -> NoReturn:
        if self._state.rank and self._store_is_local():
            self.client.latest[0] = replace(self.client.latest[0], lost=True, silent=config.STORE_TIMEOUT)
            self._fault_handler.abort_without_store(diagnosis.lost_fault([0]))
        host = getattr(heartbeat.unwrap_store(self.client.store), "host", "a file server")
        self._fault_handler.abort_without_store(diagnosis.store_fault(host))

    def run(self) -> None:
        try:
            self._run_online()
        except DistError:
            self._on_store_error()
        unlink_shared_file(self._run_id)
        if self.offline:
            self._run_offline()

    def _run_online(self) -> None:
        state, latest = self._state, self.client.latest
        while True:
            if self._rank_0_hosts_store and 0 in latest and heartbeat.is_dead(latest[0]):
                raise DistError  # a request would only have torch print a page of native stack
            exit = state.exit  # read first, so that this heartbeat carries it
            if fault := self._health_check.run():
                self._fault_handler.abort(fault)
            if exit and self._may_exit(exit):
                break
            self.offline = state.rank != 0 and 0 in latest and latest[0].closing
            if self.offline:
                break
            self._sleep(config.exit_poll_interval(state.world_size) if exit else config.HEARTBEAT_INTERVAL)
        self._probe.stop()
        self.client.count("left", 1)

    def _may_exit(self, exit: Exit) -> bool:
        """A rank stays briefly, or until its neighbours exit too. The store's host stays until all disconnect."""
        if exit.how == "raised" or (exit.error and exit.error.transport):
            return False  # it ends in a report
        if self._exiting_since is None:
            self._exiting_since = self._clock.now()
        lingered = self._clock.now() - self._exiting_since > config.EXIT_LINGER
        if not self._rank_0_hosts_store or self._state.rank != 0:
            return lingered or self._health_check.neighbours_have_exited()
        if lingered and exit.how == "terminated":
            return True
        self._state.closing = lingered
        return self.client.count("left") + 1 >= (self.client.count("joined") if lingered else self._state.world_size)

    def _on_store_error(self) -> None:
        """Go offline if the store's end is no fault, and abort if it is."""
        blank = Status(rank=0, deadline=0)
        rank_0 = self.client.latest.get(0) if self._state.rank else blank
        rank_0_is_unguarded = rank_0 is None and self._clock.now() - self._joined_at > config.EXIT_LINGER
        exit = self._state.exit
        finished = exit is not None and not exit.error and exit.how != "terminated"
        if rank_0_is_unguarded or finished or (rank_0 and rank_0.exit):
            self.offline = True
        elif self._rank_0_hosts_store and self._state.rank:
            self.client.latest[0] = replace(rank_0 or blank, lost=True)
            self._fault_handler.abort_without_store(diagnosis.lost_fault([0]))
        else:
            self.abort_for_lost_store()

    def _run_offline(self) -> None:
        """Without the store, the only fault that can be seen is a call that needs rank 0, which has exited."""
        while 0 in self.client.latest:
            ours = self._state.status()
            statuses = {0: self.client.latest[0], ours.rank: ours}
            if fault := diagnosis.diagnose(statuses, strict=self._state.settings.strict):
                self._fault_handler.abort_without_store(fault)
            if ours.exit:
                return
            self._sleep(config.HEARTBEAT_INTERVAL)

    def _sleep(self, seconds: float) -> None:
        self._wakeup.wait(seconds)
        self._wakeup.clear()


class HealthCheck:
    """Posts this rank's heartbeat, reads its neighbours', and looks for a fault.

    In a healthy run its work depends neither on the number of ranks nor on the rate of collectives. Only when ranks
    stall does one of them at a time scan every status.
    """

    def __init__(self, state: RankState, client: HeartbeatClient, probe: LivenessProbe) -> None:
        self._state = state
        self._client = client
        self._probe = probe
        self._comparator = DigestComparator(state.rank, self._warn_of_different_lines)
        self._warnings: dict[str, str] = {}  # by a key that is the same on all ranks, so that only one prints each
        self._handled_warnings: set[str] = set()

    def run(self) -> Fault | None:
        ours, neighbours = self._state.status(), self._neighbours()
        self._client.post(ours)
        statuses = self._client.read(neighbours | {0})
        if fault := self._client.fault or self._state.fault:
            return fault
        statuses = self._probe.mark_lost(statuses, neighbours) | {ours.rank: ours}
        fault = self._compare_digests(statuses) or self._diagnose(ours, statuses)
        self._print_warnings()
        return fault

    def neighbours_have_exited(self) -> bool:
        peers = [self._client.latest.get(rank) for rank in self._neighbours()]
        return all(peer and peer.exit for peer in peers) and not self._comparator.diverged_since

    def _neighbours(self) -> set[int]:
        neighbours = self._state.world_neighbours()
        for log in list(self._state.logs.values()):
            if not log.p2p or self._may_be_waiting(log):
                neighbours |= log.neighbours(self._state.rank)
        return neighbours

    def _may_be_waiting(self, p2p_log: CallLog) -> bool:
        """A rank that has sent to every other in turn need not go on reading them all."""
        peers = [self._client.latest.get(rank) for rank in p2p_log.neighbours(self._state.rank)]
        return p2p_log.blocked and all(not peer or peer.seq(p2p_log.comm) < p2p_log.last.seq for peer in peers)

    def _compare_digests(self, statuses: Statuses) -> Fault | None:
        state = self._state
        now, strict = state.activity.clock.now(), state.settings.strict
        for log in list(state.logs.values()):
            for peer in (statuses[rank] for rank in log.neighbours(state.rank) if rank in statuses):
                if peer.prior_calls.get(log.group) != state.prior_calls.get(log.group):
                    self._warnings.setdefault("late", report.format_late_install_warning(log.group))
                if fault := self._comparator.compare(log, peer, now, strict=strict):
                    return fault
        return None

    def _diagnose(self, ours: Status, statuses: Statuses) -> Fault | None:
        fault = diagnosis.diagnose(statuses, strict=self._state.settings.strict)
        if fault and self._comparator.diverged_since and fault.kind not in ("raised", "lost"):
            return None  # the comparator is about to find the first call that differs, which says more
        if fault and fault.kind not in ("stuck", "cycle"):  # those depend on which other ranks the neighbours wait for
            return fault
        stalled = ours.idle >= min(config.STALL_THRESHOLD, config.SLOW_NOTICE_AFTER)
        long_wait = stalled and (ours.in_collective or ours.rank in diagnosis.build_wait_graph(statuses))
        long_watch = ours.idle >= config.SLOW_NOTICE_AFTER and ours.watches
        if (fault or long_wait or long_watch) and self._client.acquire_scan_lease():
            return self._scan_all_ranks(ours)
        return None

    def _scan_all_ranks(self, ours: Status) -> Fault | None:
        world_size = self._state.world_size
        statuses = self._client.read(range(world_size)) | {ours.rank: ours}
        if fault := diagnosis.diagnose(statuses, strict=self._state.settings.strict):
            return fault
        if slow := diagnosis.find_slow(statuses):
            straggler = statuses[slow.ranks[0]]
            stall_id = repr((slow.ranks, straggler.watches, [comm.seq for comm in straggler.comms.values()]))
            notice = report.format_slow_notice(slow, statuses, world_size)
            self._warnings.setdefault(f"slow/{zlib.crc32(stall_id.encode())}", notice)
        return None

    def _warn_of_different_lines(self, ours: Call, theirs: Call) -> None:
        if "lines" not in self._warnings:
            self._warnings["lines"] = report.format_lines_warning(ours, theirs)

    def _print_warnings(self) -> None:
        for key in self._warnings.keys() - self._handled_warnings:
            self._handled_warnings.add(key)
            if self._client.claim(key):
                report.print_stderr(self._warnings[key])


class FaultHandler:
    """Aborts the job: every rank posts its status, the first to announce the fault writes the report, and all exit."""

    def __init__(self, state: RankState, client: HeartbeatClient, probe: LivenessProbe, run_id: str) -> None:
        self.aborting = self.has_reported = False
        self.atexit_thread = threading.Thread(target=atexit._run_exitfuncs, daemon=True)
        self._state = state
        self._client = client
        self._probe = probe
        self._run_id = run_id
        self._poll_interval = max(0.05, config.exit_poll_interval(state.world_size))
        self._lock = threading.Lock()

    def abort(self, fault: Fault) -> NoReturn:
        self.aborting = True
        with suppress(DistError):
            is_reporter = self._client.announce(fault)
            fault = self._client.fault or fault
            if is_reporter:
                self._publish(fault, self._gather_statuses(fault))
                self._client.mark_reported()
            else:
                self._wait_for_report(fault)
            if self._client.reported:
                self._disconnect()
        if not self._client.reported:
            self.abort_without_store(fault)
        self._exit(fault)

    def abort_without_store(self, fault: Fault) -> NoReturn:
        """Report what this rank already knows. One rank of each machine does so."""
        self.aborting = True
        with self._lock:  # the watchdog and its monitor thread may both come here
            if self._is_first_on_this_machine():
                polled = self._state.world_neighbours() | {0}
                statuses = {rank: status for rank, status in self._client.latest.items() if rank in polled}
                if fault.kind == "store":  # where the others were last seen says nothing of where they are
                    statuses = {rank: status for rank, status in statuses.items() if status.exit}
                self._publish(fault, statuses | {self._state.rank: self._state.status(fault)}, partial=True)
            else:
                time.sleep(config.HEARTBEAT_INTERVAL)
            self._exit(fault)

    def _is_first_on_this_machine(self) -> bool:
        try:
            Path(tempfile.gettempdir(), f"abreast-guard-{self._run_id}").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _gather_statuses(self, fault: Fault) -> Statuses:
        world_size = self._state.world_size
        lost = fault.ranks if fault.kind == "lost" else []
        until = time.monotonic() + config.GATHER_TIMEOUT
        while True:
            self._client.post(self._state.status(fault))
            statuses = heartbeat.with_lost(self._client.read(range(world_size)), lost)
            if time.monotonic() > until or _all_statuses_are_final(fault, statuses, world_size):
                break
            time.sleep(self._poll_interval)
        local_ranks = [rank for rank, status in statuses.items() if heartbeat.is_local(status)]
        return self._probe.mark_lost(_mark_lost_machines(statuses), local_ranks)

    def _wait_for_report(self, fault: Fault) -> None:
        until = time.monotonic() + config.REPORT_TIMEOUT
        while not self._client.reported and time.monotonic() < until:
            self._client.post(self._state.status(fault))
            time.sleep(self._poll_interval)
            self._client.read(self._state.world_neighbours())

    def _publish(self, announced: Fault, statuses: Statuses, *, partial: bool = False) -> None:
        # All the statuses show more than the rank that announced the fault could see.
        fault = diagnosis.diagnose(statuses, strict=self._state.settings.strict) or announced
        # But of two different exceptions, the announced one came first.
        if fault.kind == announced.kind == "raised" and announced.ranks[0] not in fault.ranks:
            fault = announced
        record = report.build_report(fault, statuses, self._state.world_size, self._run_id)
        report.publish_report(record, self._state.settings.output_dir, partial=partial)

    def _disconnect(self) -> None:
        """The store may live in rank 0, so that rank goes last."""
        self._probe.stop()
        self._client.count("left", 1)
        if self._state.rank == 0:
            until = time.monotonic() + 2 * config.HEARTBEAT_INTERVAL
            while time.monotonic() < until and self._client.count("left") < self._state.world_size:
                time.sleep(self._poll_interval)

    def _exit(self, fault: Fault) -> NoReturn:
        self.has_reported = True  # heartbeats end here, though a rescue may take minutes
        unlink_shared_file(self._run_id)
        # A rank whose GIL is held cannot end itself, and there may be no launcher to do it.
        for rank, status in self._client.latest.items():
            if rank != self._state.rank and status.silent > config.GATHER_TIMEOUT and not status.exit:
                heartbeat.kill_if_local(status)
        rescue.run(all_ranks_alive=fault.kind not in ("lost", "store"))
        if self._state.exit and self._state.exit.how == "raised":
            # Python would have run the `atexit` handlers, and trackers and data loaders count on it.
            with suppress(RuntimeError):
                self.atexit_thread.start()
                self.atexit_thread.join(config.ATEXIT_TIMEOUT)
        if fault.kind == "raised" and self._state.rank not in fault.ranks:
            time.sleep(config.HEARTBEAT_INTERVAL)  # a launcher blames the rank that exits first
        exit_now()


def _mark_lost_machines(statuses: Statuses) -> Statuses:
    """Only a rank's neighbours see it die. If no other rank on its machine answers either, those are lost with it."""
    machines = {rank: status.process.machine for rank, status in statuses.items() if status.process}
    lost = {machine for rank, machine in machines.items() if statuses[rank].lost}
    lost -= {machine for rank, machine in machines.items() if statuses[rank].saw_fault or statuses[rank].exit}
    return heartbeat.with_lost(statuses, [rank for rank, machine in machines.items() if machine in lost])


def _all_statuses_are_final(fault: Fault, statuses: Statuses, world_size: int) -> bool:
    """Whether every rank is gone, or has seen the fault and is somewhere that it will not move on from."""
    waits = diagnosis.build_wait_graph(statuses)

    def is_final(status: Status) -> bool:
        if status.lost or status.exit:
            return True
        if not status.saw_fault:
            return False
        comm_status = status.comms.get(fault.comm)
        if fault.seq and comm_status and status.rank in parse_ranks(comm_status.ranks):
            return comm_status.seq >= fault.seq
        return status.rank in waits or status.in_collective or status.idle > config.GATHER_TIMEOUT

    return len(statuses) == world_size and all(map(is_final, statuses.values()))
