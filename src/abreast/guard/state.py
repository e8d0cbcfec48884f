"""This rank's state: written by the threads that do its work, and read without locks by the guard's threads."""

import socket
import threading
import time
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from abreast.guard import config
from abreast.guard.records import Call, CommStatus, Exit, Fault, Status, format_ranks
from abreast.guard.stacks import capture_stacks

_HISTORY = 8192  # calls that a log keeps: more than a host runs ahead of its device
_TAIL = 16  # calls in the status of a rank that exits or has seen a fault
_DIGEST_MODULUS = 2**61 - 1
_STACKS_AFTER = 2.0  # seconds without a collective, before the status carries stacks


class Clock:
    """Seconds, leaving out those for which the process was suspended, as by Ctrl-Z or a scheduler.

    It must be read at least once a second. A longer gap counts only as far as the process used the CPU meanwhile.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._now, self._wall, self._cpu = 0.0, time.monotonic(), time.process_time()

    def since_last_read(self) -> float:
        return time.monotonic() - self._wall

    def now(self) -> float:
        with self._lock:
            wall, cpu = time.monotonic(), time.process_time()
            self._now += min(wall - self._wall, 1.0 + cpu - self._cpu)
            self._wall, self._cpu = wall, cpu
            return self._now


class _CurrentExchange(threading.local):
    label = ""
    synced = False  # it has already waited for every rank


class Activity:
    """What `guard.advance`, `guard.watch` and `guard.exchange` record. It outlives any process group."""

    def __init__(self) -> None:
        self.clock = Clock()
        self.progress = 0  # only its changes matter, so an increment lost between threads is harmless
        self.watches: list[str] = []
        self.exchange = _CurrentExchange()
        self._last_change = (self.progress, self.clock.now())

    def idle(self) -> float:
        """Seconds since `progress` was seen to change. Only readers use the clock, so that progress costs nothing."""
        now = self.clock.now()
        progress, since = self._last_change
        if progress == self.progress:
            return now - since
        self._last_change = (self.progress, now)
        return 0.0


class Entry(NamedTuple):
    seq: int
    call: Call
    digest: int  # of the signatures of all calls up to this one
    strict_digest: int  # of their even shapes and call sites, which may differ without harm


class CallLog:
    """This rank's calls in one communicator. Entries are immutable, since the watchdog reads them as they are added."""

    def __init__(self, comm: str, group: str, ranks: Iterable[int], *, on_host: bool, timeout: float, p2p: bool):
        self.comm = comm
        self.group = group
        self.ranks = sorted(ranks)
        self.on_host = on_host  # a blocking call blocks the calling thread, as on gloo, rather than a device's stream
        self.timeout = timeout  # torch's own
        self.p2p = p2p
        self.last = Entry(0, Call(""), 0, 0)
        self.blocked = False  # the last call keeps this rank from making others until it is done
        self.in_collective = False  # a thread is waiting in the last call
        self.timeout_lifted = False  # torch's timeout does not apply to the last call
        self.multithreaded = False  # a background thread has made calls here
        self.compare_strictly = True  # `strict_digest` is still worth comparing
        self.diverged = range(0)  # the calls since a neighbour's digest last matched
        self._ranks_text = format_ranks(self.ranks)
        self._history: dict[int, Entry] = {}
        self._last_change = (0, 0.0)  # a sequence number, and when the watchdog first saw it

    def append(self, call: Call, *, blocking: bool, background: bool = False) -> int:
        """Record a call, and return its sequence number."""
        self.blocked = self.timeout_lifted = False
        self.multithreaded |= background
        seq, _, digest, strict_digest = self.last
        signature, even_shape, call_site = call.fingerprint
        seq += 1
        digest = (digest * 31 + signature) % _DIGEST_MODULUS
        strict_digest = (strict_digest * 31 + even_shape + call_site) % _DIGEST_MODULUS
        self._history[seq] = self.last = Entry(seq, call, digest, strict_digest)
        self._history.pop(seq - _HISTORY, None)
        self.blocked = blocking
        return seq

    def get(self, seq: int) -> Entry | None:
        return self._history.get(seq)

    def neighbours(self, rank: int) -> set[int]:
        """The ranks before and after `rank`, with the communicator's ranks taken as a ring."""
        index = bisect_left(self.ranks, rank)
        return {self.ranks[index - 1], self.ranks[(index + 1) % len(self.ranks)]} - {rank}

    def status(self, now: float, deadline: float, *, with_tail: bool, fault_seq: int = 0) -> CommStatus:
        """`with_tail` adds the last few calls, and `fault_seq` that call and the one before."""
        seq, last_call, digest, strict_digest = self.last
        if seq != self._last_change[0]:
            self._last_change = (seq, now)
        tail = range(seq - _TAIL, seq) if with_tail else ()
        entries = map(self.get, [*self.diverged, *tail, fault_seq - 1, fault_seq])
        calls = {str(entry.seq): entry.call for entry in entries if entry}
        return CommStatus(
            group=self.group,
            ranks=self._ranks_text,
            deadline=deadline,
            seq=seq,
            age=now - self._last_change[1],
            digest=digest,
            strict_digest=strict_digest if self.compare_strictly else None,
            blocked=self.blocked and not self.multithreaded,
            p2p=self.p2p,
            diverged=bool(self.diverged),
            calls=calls | {str(seq): last_call},
        )


@dataclass
class RankState:
    """This process as a rank of one default process group. Fields that `Status` also has are explained there."""

    rank: int
    world_size: int
    world_timeout: float
    settings: config.Settings
    activity: Activity
    logs: dict[str, CallLog] = field(default_factory=dict)  # by communicator; readers copy it, since it may grow
    prior_calls: dict[str, int] = field(default_factory=dict)
    any_source: bool = False
    exit: Exit | None = None
    closing: bool = False
    pongs: int | None = None
    fault: Fault | None = None  # found by the check before a launch

    def deadline(self, log: CallLog | None = None) -> float:
        """The seconds without progress that end the run, in this communicator or outside any."""
        if log is None:
            return self.settings.timeout or self.world_timeout
        # A timeout longer than both the default group's and torch's default was set on purpose.
        if log.timeout > max(self.world_timeout, config.DEFAULT_DEADLINE):
            return log.timeout
        return self.settings.timeout or log.timeout

    def world_neighbours(self) -> set[int]:
        return {(self.rank - 1) % self.world_size, (self.rank + 1) % self.world_size}

    def status(self, fault: Fault | None = None) -> Status:
        """A snapshot for a heartbeat. With a `fault`, it has the calls and stacks that the report needs."""
        exit, idle = self.exit, self.activity.idle()
        final = bool(fault or exit)
        logs = [log for log in list(self.logs.values()) if log.last.seq]
        comms = {log.comm: self._comm_status(log, fault, with_tail=final) for log in logs}
        quiet = all(comm.age > min(_STACKS_AFTER, self.deadline() / 2) for comm in comms.values())
        return Status(
            rank=self.rank,
            deadline=self.deadline(),
            idle=idle,
            watches=list(self.activity.watches),
            stacks=capture_stacks() if final or quiet else [],
            comms=comms,
            prior_calls=self.prior_calls,
            in_collective=any(log.in_collective for log in logs),
            any_source=self.any_source,
            exit=exit,
            closing=self.closing,
            saw_fault=fault is not None,
            host=socket.gethostname(),
            pongs=self.pongs,
        )

    def _comm_status(self, log: CallLog, fault: Fault | None, *, with_tail: bool) -> CommStatus:
        deadline = self.deadline(log)
        if not log.timeout_lifted:  # NCCL aborts the process at its own timeout, so the report has to be out by then
            deadline = min(deadline, log.timeout - min(10.0, log.timeout / 4))
        fault_seq = fault.seq if fault and fault.comm == log.comm else 0
        return log.status(self.activity.clock.now(), deadline, with_tail=with_tail, fault_seq=fault_seq)
