"""Heartbeats through the process group's store, and telling a dead rank from one whose heartbeats have only stopped."""

import os
import signal
import threading
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from torch.distributed import PrefixStore, Store, TCPStore

from abreast.guard import config
from abreast.guard.records import Fault, ProcessId, Status, Statuses, from_json, to_json
from abreast.guard.state import Clock, RankState


def unwrap_store(store: Store) -> Store:
    return store._underlying_non_prefix_store if isinstance(store, PrefixStore) else store  # type: ignore[attr-defined]


def clone_store(store: Store) -> Store:
    """A connection that no other thread can hold up, and that does not keep the store's server alive."""
    return store.clone() if isinstance(unwrap_store(store), TCPStore) else store  # type: ignore[attr-defined]


def agree_on_run_id(store: Store, rank: int) -> str:
    """A new prefix for keys, the same on all ranks. A store outlives `destroy_process_group` and torchrun restarts."""
    node, attempt = os.environ.get("GROUP_RANK", "0"), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    run_id = store.compare_set("abreast.guard", "", uuid.uuid4().hex).decode()
    while True:
        # Each node counts its own restarts, so a count can be compared only with the same node's.
        same_attempt = store.compare_set(f"{run_id}/attempt/{node}", "", attempt).decode() == attempt
        if same_attempt and store.add(f"{run_id}/rank/{rank}", 1) == 1:
            return uuid.UUID(run_id).hex  # validated, since it goes into file names
        run_id = store.compare_set("abreast.guard", run_id, uuid.uuid4().hex).decode()


class HeartbeatClient:
    """A watchdog's connection to the store: the ranks' statuses, the first fault, and a few counters."""

    def __init__(self, store: Store, rank: int, clock: Clock) -> None:
        self.store = store
        self.heartbeats = 0  # posted so far
        self.latest: Statuses = {}  # of every rank that was ever read
        self.fault: Fault | None = None  # the first that any rank announced
        self.reported = False
        self._rank = rank
        self._clock = clock
        self._heard_at: dict[int, float] = {}  # when each rank's heartbeat last changed
        self._created_keys: set[str] = set()
        self._lease = ""
        self._lease_changed_at = 0.0

    def post(self, status: Status) -> None:
        status = replace(status, heartbeat=self.heartbeats + 1, process=_current_process())
        self.store.set(f"status/{self._rank}", to_json(status))
        self.heartbeats = self._record(status).heartbeat

    def read(self, ranks: Iterable[int]) -> Statuses:
        """The statuses of those of `ranks` that have posted one. The same request updates `fault` and `reported`."""
        ranks = list(ranks)
        keys = ["fault", "reported", "lease", *(f"status/{rank}" for rank in ranks)]
        fault, reported, lease, *values = self._multi_get(keys)
        self.fault = from_json(Fault, fault) if fault else None
        self.reported = bool(reported)
        if lease.decode() != self._lease:
            self._lease, self._lease_changed_at = lease.decode(), self._clock.now()
        posted = {rank: value for rank, value in zip(ranks, values, strict=True) if value}
        return {rank: self._record(from_json(Status, value)) for rank, value in posted.items()}

    def announce(self, fault: Fault) -> bool:
        """Post a fault unless one is there. True for one rank only, which then writes the report."""
        self.fault = from_json(Fault, self.store.compare_set("fault", "", to_json(fault)))
        return self.claim("reporter")

    def mark_reported(self) -> None:
        self.reported = True
        self.store.set("reported", "1")

    def claim(self, name: str) -> bool:
        """True for the first rank to claim this name."""
        return self.store.add(f"claim/{name}", 1) == 1

    def acquire_scan_lease(self) -> bool:
        """Whether this rank may now read every status. The last holder can renew before any other can take over."""
        is_holder = self._lease.startswith(f"{self._rank} ")
        duration = config.FULL_SCAN_INTERVAL * (1 if is_holder else 2)
        if self._lease and self._clock.now() - self._lease_changed_at < duration:
            return False
        lease = f"{self._rank} {uuid.uuid4().hex}"
        return self.store.compare_set("lease", self._lease, lease).decode() == lease

    def count(self, name: str, increment: int = 0) -> int:
        return self.store.add(f"count/{name}", increment)

    def _multi_get(self, keys: list[str]) -> list[bytes]:
        # Reading a key that does not exist would block.
        new_keys = [key for key in keys if key not in self._created_keys]
        if new_keys and not self.store.check(new_keys):
            for key in new_keys:
                self.store.compare_set(key, "", "")
        self._created_keys.update(new_keys)
        return self.store.multi_get(keys)

    def _record(self, status: Status) -> Status:
        """Age a status by the time since its heartbeat last changed, and keep it in `latest`."""
        now, previous = self._clock.now(), self.latest.get(status.rank)
        if previous is None or previous.heartbeat != status.heartbeat:
            self._heard_at[status.rank] = now
        silent = now - self._heard_at[status.rank]
        self.latest[status.rank] = replace(status, silent=silent, idle=status.idle + silent)
        return self.latest[status.rank]


class LivenessProbe:
    """Tells a dead rank from one that is silent because its main thread holds the GIL.

    A rank on this machine is looked up in /proc. One on another machine is pinged: it keeps a thread waiting on a queue
    in the store, and that wait is in C++, so it pops the ping without the GIL.
    """

    def __init__(self, state: RankState, client: HeartbeatClient) -> None:
        self._state = state
        self._client = client
        base = unwrap_store(client.store)
        self._store_has_queues = isinstance(base, TCPStore) and base.libuvBackend  # type: ignore[attr-defined]
        self._pinged_at: dict[str, float] = {}
        self._responder: threading.Thread | None = None
        self._stopping = False

    def mark_lost(self, statuses: Statuses, ranks: Iterable[int]) -> Statuses:
        """A copy of `statuses` with `lost` set for those of `ranks` that are dead or unreachable."""
        lost = [rank for rank in ranks if rank in statuses and self._is_lost(statuses[rank])]
        return with_lost(statuses, lost)

    def stop(self) -> None:
        """A thread still inside torch when the interpreter ends would abort the process."""
        if self._responder and not self._stopping:
            self._stopping = True
            while self._responder.is_alive():
                self._client.store.queue_push(_ping_queue(self._state.rank, self._state.pongs or 0), "stop")
                self._responder.join(config.HEARTBEAT_INTERVAL)

    def _is_lost(self, peer: Status) -> bool:
        if is_local(peer):
            # It may have posted its exit and ended since its status was read.
            return peer.exit is None and is_dead(peer) and self._client.read([peer.rank])[peer.rank].exit is None
        if self._responder is None and self._store_has_queues:
            store = clone_store(self._client.store)
            self._responder = threading.Thread(target=self._answer_pings, args=[store], daemon=True)
            self._responder.start()
        return peer.exit is None and peer.silent > config.PING_AFTER and self._ping_timed_out(peer)

    def _ping_timed_out(self, peer: Status) -> bool:
        if peer.pongs is None:
            return peer.silent > config.STORE_TIMEOUT
        queue, clock = _ping_queue(peer.rank, peer.pongs), self._state.activity.clock
        if queue not in self._pinged_at:
            self._pinged_at[queue] = clock.now()
            if self._client.claim(queue):
                self._client.store.queue_push(queue, "ping")
        return clock.now() - self._pinged_at[queue] > config.PING_TIMEOUT and self._client.store.queue_len(queue) > 0

    def _answer_pings(self, store: Store) -> None:
        state = self._state
        store.set_timeout(config.NO_TIMEOUT)
        with suppress(RuntimeError):  # the watchdog deals with a lost store
            while not self._stopping:
                state.pongs = 0 if state.pongs is None else state.pongs + 1
                store.queue_pop(_ping_queue(state.rank, state.pongs))


def _ping_queue(rank: int, pongs: int) -> str:
    return f"ping/{rank}/{pongs}"


def with_lost(statuses: Statuses, ranks: Iterable[int]) -> Statuses:
    return statuses | {rank: replace(statuses[rank], lost=True) for rank in ranks}


def is_local(peer: Status) -> bool:
    return peer.process is not None and peer.process.machine == machine_id()


def is_dead(peer: Status) -> bool:
    """Whether the rank is on this machine and its process has ended."""
    return peer.process is not None and is_local(peer) and _start_time(peer.process.pid) != peer.process.started


def kill_if_local(peer: Status) -> None:
    if peer.process and is_local(peer) and not is_dead(peer):
        with suppress(OSError):
            os.kill(peer.process.pid, signal.SIGKILL)


@cache
def machine_id() -> str:
    """Equal for processes that see each other's pids and share a network stack. Empty without /proc."""
    try:
        namespaces = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "net")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), str(os.getuid()), *namespaces])
    except OSError:
        return ""


def _current_process() -> ProcessId | None:
    pid = os.getpid()
    return ProcessId(machine_id(), pid, started) if machine_id() and (started := _start_time(pid)) else None


def _start_time(pid: int) -> str | None:
    """None if the process has ended, even if it has not been reaped."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in b"ZX" else fields[18].decode()
