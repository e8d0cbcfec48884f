"""The gate in shared memory, since a request to the store costs as much as a collective, and all ranks share the store.

The first rank of a machine to reach a call asks the store, and leaves the answer here for the others. Once it sees
that every rank has opened this same file, it need not ask either.
"""

import fcntl
import os
import struct
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from . import gate
from .call import Fingerprint

FOLDER = Path("/dev/shm")
_SLOT = struct.Struct("4Q")  # a call's number and fingerprint

Ask = Callable[[str, int, Fingerprint], Fingerprint]


class NearGate:
    def __init__(self, run: str, rank: int, world_size: int) -> None:
        self._world_size = world_size
        self._fd: int | None = None
        self._has_all = False
        with suppress(OSError):  # with no such folder, or no room in it, the store does the work
            self._fd = os.open(_path(run), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            weakref.finalize(self, os.close, self._fd).atexit = False
            os.pwrite(self._fd, b"\1", rank)
        if self.has_all():
            remove(run)

    def has_all(self) -> bool:
        if not self._has_all and self._fd is not None:
            self._has_all = os.pread(self._fd, self._world_size, 0).count(1) == self._world_size
        return self._has_all

    def first(self, lane: str, number: int, own: Fingerprint, ask: Ask) -> Fingerprint:
        """As `Gate.first`, which `ask` calls."""
        if (fd := self._fd) is None:
            return ask(lane, number, own)
        # The file is sparse, so each lane can have the stretch that its name's hash points to.
        at = self._world_size + (zlib.crc32(lane.encode()) * gate.SLOTS + number % gate.SLOTS) * _SLOT.size
        try:
            posted, *theirs = _post(fd, at, number, own, lambda: own if self.has_all() else ask(lane, number, own))
        except OSError:
            return ask(lane, number, own)
        return Fingerprint(*theirs) if posted == number else own


def _post(fd: int, at: int, number: int, own: Fingerprint, find: Callable[[], Fingerprint]) -> tuple[int, ...]:
    """Write what `find` gives over an earlier call's slot. Returns what the slot then holds."""
    # The last rank to come, whom the others wait for, takes no lock.
    if os.pread(fd, _SLOT.size, at) == _SLOT.pack(number, *own):
        return number, *own
    fcntl.lockf(fd, fcntl.LOCK_EX, 1, at)
    try:
        found = _SLOT.unpack(os.pread(fd, _SLOT.size, at).ljust(_SLOT.size, b"\0"))
        if found[0] < number:
            found = number, *find()
            os.pwrite(fd, _SLOT.pack(*found), at)
        return found
    finally:
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, at)


def remove(run: str) -> None:
    """Those that have the file open keep it. On several machines it is never complete, and goes with the run."""
    with suppress(OSError):
        _path(run).unlink()


def _path(run: str) -> Path:
    return FOLDER / f"abreast-guard-{run}"
