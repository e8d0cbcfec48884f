"""How much memory a device has for this process: a GPU's own, or a share of the host's within any cgroup's limit."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

# Of a GPU, this share is left for the gaps between the allocator's blocks, and for libraries' workspaces.
GPU_HEADROOM = 0.1
# Of the host's available memory, this share is left to other programs: running out there ends one without an error.
HOST_HEADROOM = 0.5

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
# By the controllers that a line of the latter names: the files of the limit and the usage, and the key of the file
# cache that the kernel would drop first. Version 2 names no controller.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def total_memory(device: torch.device) -> int | None:
    """The bytes that this process could have if nothing else ran. None for a kind of device that does not say."""
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))
    if device.type == "cpu":
        return min([psutil.virtual_memory().total, *(group.limit for group in _limited_cgroups())]) // _local_ranks()
    return None


def spare_memory_gauge(device: torch.device) -> Callable[[], int]:
    """A function that says how many more bytes may be allocated now, less the headroom. It never waits for a GPU."""
    if device.type != "cuda":
        return _spare_host_memory if device.type == "cpu" else lambda: 0
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    usable = int(min(free + torch.cuda.memory_reserved(device), allowed) - GPU_HEADROOM * allowed)
    return lambda: usable - torch.cuda.memory_allocated(device)


def _spare_host_memory() -> int:
    available = min([psutil.virtual_memory().available, *(group.available() for group in _limited_cgroups())])
    return int(available * (1 - HOST_HEADROOM)) // _local_ranks()


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE") or 1)


class _Cgroup(NamedTuple):
    limit: int
    usage_file: Path
    cache_key: str

    def available(self) -> int:
        used = 0
        with suppress(OSError, ValueError):  # a sandbox may show a limit and no more
            used = int(self.usage_file.read_text())
            stats = dict(line.split() for line in self.usage_file.with_name("memory.stat").read_text().splitlines())
            used -= int(stats.get(self.cache_key, 0))
        return self.limit - used


@functools.cache
def _limited_cgroups() -> list[_Cgroup]:
    """Those of this process's cgroups and their ancestors that have less memory than the host."""
    groups = []
    for folder, (limit_name, usage_name, cache_key) in _cgroup_folders():
        with suppress(OSError, ValueError):  # a container sees only its own folder, and no limit reads "max"
            groups.append(_Cgroup(int((folder / limit_name).read_text()), folder / usage_name, cache_key))
    return [group for group in groups if group.limit < psutil.virtual_memory().total]


def _cgroup_folders() -> Iterator[tuple[Path, tuple[str, str, str]]]:
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if files := _CGROUP_FILES.get(controllers):
            path = Path(name.lstrip("/"))
            yield from ((_CGROUP_ROOT / controllers / folder, files) for folder in (path, *path.parents))
