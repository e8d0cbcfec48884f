"""Finds the processes of other ranks on this machine, where /proc allows it."""

import os
import signal
from contextlib import suppress
from functools import cache
from pathlib import Path

from .records import Process


def this_process() -> Process | None:
    pid = os.getpid()
    return Process(machine(), pid, started) if machine() and (started := _started(pid)) else None


def is_local(process: Process | None) -> bool:
    return process is not None and process.machine == machine()


def is_alive(process: Process) -> bool:
    return _started(process.pid) == process.started


def kill(process: Process) -> None:
    if is_local(process) and is_alive(process):
        with suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)


@cache
def machine() -> str:
    """Equal for processes that see each other's pids and have no link between them that could be cut."""
    try:
        spaces = [str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "net")]
        return " ".join([Path("/proc/sys/kernel/random/boot_id").read_text().strip(), str(os.getuid()), *spaces])
    except OSError:
        return ""


def _started(pid: int) -> str | None:
    """When a live process began, which tells it from a later one with its pid."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in b"ZX" else rest[18].decode()
