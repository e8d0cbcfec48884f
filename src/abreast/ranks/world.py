"""The process group: joining it, this process's rank, and the number of processes."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from abreast.errors import InputError

Group = dist.ProcessGroup

_group: Group | None = None
_POLL_INTERVAL = 0.02


def rank() -> int:
    """This process's rank, from 0."""
    return dist.get_rank(_group) if dist.is_initialized() else 0


def size() -> int:
    """The number of processes."""
    return dist.get_world_size(_group) if dist.is_initialized() else 1


def job_size() -> int:
    """The number of processes, also inside `narrowed`."""
    return dist.get_world_size() if dist.is_initialized() else 1


def group() -> Group | None:
    """The process group to pass to a collective. None is the whole job's."""
    return _group


def split(parts: Sequence[Sequence[int]], timeout: float) -> Group:
    """Make a process group of each of these lists of ranks, and return this rank's. All ranks must call it."""
    return dist.new_subgroups_by_enumeration([list(part) for part in parts], timedelta(seconds=timeout))[0]


@contextmanager
def narrowed(part: Group) -> Iterator[None]:
    """Inside, ranks, sizes and abreast's collectives are those of this group."""
    global _group
    previous, _group = _group, part
    try:
        yield
    finally:
        _group = previous


def share(total: int) -> slice:
    """This rank's slice of `total` items. Slices are in rank order, and their lengths differ by at most one."""
    return slice(-(-total * rank() // size()), -(-total * (rank() + 1) // size()))


def communication_device() -> torch.device:
    """The device that the process group sends from."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def backend_for(device: torch.device | None) -> str:
    return dist.get_default_backend_for_device(device or "cpu")


def join(backend: str, timeout: float) -> None:
    """Join a launcher's processes, which must all come within `timeout` seconds.

    Left to accelerate, a CPU group would ignore the timeout, and a restarted job could dial its last attempt's ports.
    """
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        return
    launcher_store, process_rank, world_size = next(rendezvous("env://", timeout=timedelta(seconds=timeout)))
    store = _meet(launcher_store, process_rank, world_size, timeout)
    # A rank may advance for longer than `timeout` while others wait: the guard judges that, not gloo.
    # NCCL keeps its own timeout, which alone can end a hang inside a device.
    guarded = backend == "gloo" and os.environ.get("ABREAST_GUARD") != "0"
    group_timeout = timedelta(seconds=max(timeout, 7 * 24 * 3600) if guarded else timeout)
    dist.init_process_group(backend, timeout=group_timeout, world_size=world_size, rank=process_rank, store=store)


def _meet(launcher_store: dist.Store, process_rank: int, world_size: int, timeout: float) -> dist.Store:
    """Wait for all processes, and return a part of the store that is new to them.

    torchrun's store outlives an attempt, and torch would read the addresses left in it. Hosts count their restarts
    differently, so rank 0 names each meeting, and the others join whichever it has named and not yet closed.
    """
    if process_rank == 0:
        launcher_store.set("abreast/meeting", uuid.uuid4().hex)
    deadline, joined, present = time.monotonic() + timeout, "", 1
    while time.monotonic() < deadline:
        name = launcher_store.compare_set("abreast/meeting", "", "").decode()
        store = dist.PrefixStore(f"abreast/{name}", launcher_store)
        is_closed = store.check(["everyone"])
        if name and name == joined and is_closed:
            return store
        if name and not is_closed:
            present, joined = store.add("present", int(name != joined)), name
            if process_rank == 0 and present == world_size:
                store.set("everyone", "")
                return store
        time.sleep(_POLL_INTERVAL * max(1, world_size // 64))
    raise InputError(
        f"Only {present} of {world_size} processes made a config within ddp_timeout={timeout} seconds. "
        "Every rank must make one."
    )
