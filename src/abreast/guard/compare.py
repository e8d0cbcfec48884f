"""Compares this rank's calls with other ranks', in two ways.

Before launch, by fingerprint: the first rank to reach a call posts its fingerprint, and each later rank compares its
own with that. No rank waits for another, and one that differs never launches, so ranks in conflict exchange no data.

After launch, by digest: the watchdog compares a running digest of all calls with its two neighbours' in each
communicator. If all neighbours match, all ranks do, and the store's load does not depend on the number of calls.
"""

import fcntl
import os
import struct
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from torch.distributed import Store

from abreast.guard import config, diagnosis
from abreast.guard.records import Call, CommStatus, Fault, Fingerprint, Status
from abreast.guard.state import CallLog

SLOTS = 1024  # fingerprints kept for each communicator, as a ring buffer
SHM_DIR = Path("/dev/shm")
_SLOT = struct.Struct("4Q")  # a call's sequence number and fingerprint

GetOrSet = Callable[[str, int, Fingerprint], Fingerprint]


class StoreFingerprints:
    """The first rank's fingerprint of each call, in the store. One request a call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._last_values: dict[str, str] = {}

    def get_or_set(self, comm: str, seq: int, ours: Fingerprint) -> Fingerprint:
        """The fingerprint of the first rank to reach this call."""
        key = f"call/{comm}/{seq % SLOTS}"
        our_value = " ".join(map(str, (seq, *ours)))
        value = self._last_values.get(key, "")
        while not value or int(value.partition(" ")[0]) < seq:
            value = self._last_values[key] = self._store.compare_set(key, value, our_value).decode()
        slot_seq, *first = map(int, value.split())
        # A later call in the slot means that some rank is far ahead. The digests still cover this one.
        return Fingerprint(*first) if slot_seq == seq else ours


class SharedFingerprints:
    """A cache of `StoreFingerprints` in shared memory, since a request to the store costs as much as a collective.

    The first rank of a machine to reach a call uses `ask_store`, and leaves the answer for the others. Each rank also
    sets its own byte at the start of the file. If all those are set, the job is on one machine, and none need ask.
    """

    def __init__(self, run_id: str, rank: int, world_size: int) -> None:
        self._world_size = world_size
        self._fd: int | None = None
        self._all_local = False
        with suppress(OSError):  # with no such folder, or no room in it, every call goes to the store
            self._fd = os.open(_shm_path(run_id), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            weakref.finalize(self, os.close, self._fd).atexit = False
            os.pwrite(self._fd, b"\1", rank)
        if self._all_ranks_are_local():
            unlink_shared_file(run_id)

    def get_or_set(self, comm: str, seq: int, ours: Fingerprint, ask_store: GetOrSet) -> Fingerprint:
        """The fingerprint of the first rank to reach this call."""
        if self._fd is None:
            return ask_store(comm, seq, ours)
        try:
            return self._get_or_set_slot(self._fd, comm, seq, ours, ask_store)
        except OSError:
            return ask_store(comm, seq, ours)

    def _get_or_set_slot(self, fd: int, comm: str, seq: int, ours: Fingerprint, ask_store: GetOrSet) -> Fingerprint:
        # The file is sparse, so each communicator can have the region that its name's hash points to.
        offset = self._world_size + (zlib.crc32(comm.encode()) * SLOTS + seq % SLOTS) * _SLOT.size
        # The last rank to arrive, which the others wait for, takes no lock.
        if os.pread(fd, _SLOT.size, offset) == _SLOT.pack(seq, *ours):
            return ours
        fcntl.lockf(fd, fcntl.LOCK_EX, 1, offset)
        try:
            slot_seq, *posted = _SLOT.unpack(os.pread(fd, _SLOT.size, offset).ljust(_SLOT.size, b"\0"))
            if slot_seq >= seq:
                return Fingerprint(*posted) if slot_seq == seq else ours
            first = ours if self._all_ranks_are_local() else ask_store(comm, seq, ours)
            os.pwrite(fd, _SLOT.pack(seq, *first), offset)
            return first
        finally:
            fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)

    def _all_ranks_are_local(self) -> bool:
        if not self._all_local and self._fd is not None:
            self._all_local = os.pread(self._fd, self._world_size, 0).count(1) == self._world_size
        return self._all_local


def unlink_shared_file(run_id: str) -> None:
    """Ranks that have the file open keep it. On several machines it is unlinked only when the run ends."""
    with suppress(OSError):
        _shm_path(run_id).unlink()


def _shm_path(run_id: str) -> Path:
    return SHM_DIR / f"abreast-guard-{run_id}"


class DigestComparator:
    """When digests differ, a rank posts its calls since they last matched, and its peer finds the first bad one."""

    def __init__(self, rank: int, on_different_lines: Callable[[Call, Call], None]) -> None:
        self._rank = rank
        self._on_different_lines = on_different_lines
        # Both by communicator and neighbour.
        self._last_matched: dict[tuple[str, int], int] = {}
        self.diverged_since: dict[tuple[str, int], float] = {}

    def compare(self, log: CallLog, peer: Status, now: float, *, strict: bool) -> Fault | None:
        theirs = peer.comms.get(log.comm)
        if log.p2p or theirs is None:
            return None
        # A rank that has exited cannot post more calls, but has posted its last few.
        timeout = 2 * config.HEARTBEAT_INTERVAL if peer.exit else config.STALL_THRESHOLD
        overdue = now - self.diverged_since.get((log.comm, peer.rank), now) > timeout
        if (theirs.diverged or overdue) and (fault := self._compare_calls(log, peer.rank, theirs, strict)):
            return fault
        if overdue:
            log.compare_strictly = False
        if self._compare_digests(log, peer.rank, theirs, now) or not overdue:
            return None
        return diagnosis.hash_mismatch_fault(log.comm, 0, sorted([self._rank, peer.rank]))

    def _compare_calls(self, log: CallLog, peer: int, theirs: CommStatus, strict: bool) -> Fault | None:
        for seq in sorted(map(int, theirs.calls)):
            their_call, entry = theirs.calls[str(seq)], log.get(seq)
            if entry is None or entry.call.fingerprint == their_call.fingerprint:
                continue
            difference = entry.call.first_difference(their_call)
            if difference and (strict or difference != "line"):
                return diagnosis.mismatch_fault(log.comm, seq, difference, sorted([self._rank, peer]))
            if difference:
                self._on_different_lines(entry.call, their_call)
            log.compare_strictly = False
        return None

    def _compare_digests(self, log: CallLog, peer: int, theirs: CommStatus, now: float) -> bool:
        """Update `log.diverged` and `diverged_since`. False if the digests differ."""
        key = (log.comm, peer)
        ours = log.get(theirs.seq)
        if ours is None:  # the peer is ahead, and does the comparing
            return True
        log.compare_strictly &= theirs.strict_digest is not None
        if ours.digest == theirs.digest and (not log.compare_strictly or ours.strict_digest == theirs.strict_digest):
            self._last_matched[key] = theirs.seq
            if self.diverged_since.pop(key, None) is not None:
                log.diverged = range(0)
            return True
        self.diverged_since.setdefault(key, now)
        start = min(self._last_matched.get(key, 0), log.diverged.start if log.diverged else theirs.seq)
        log.diverged = range(start, max(theirs.seq + 1, log.diverged.stop))
        return False
