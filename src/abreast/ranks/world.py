"""The process group: joining it, this process's rank, and the number of processes."""

import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from abreast.errors import InputError

Group = dist.ProcessGroup

_joins = itertools.count()
_group: Group | None = None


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
    # torchrun's store outlives an attempt, and torch would read the addresses left in it.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    store = dist.PrefixStore(f"abreast/{attempt}/{next(_joins)}", launcher_store)
    if store.add("present", 1) == world_size:
        store.set("everyone", "")
    try:
        store.wait(["everyone"], timedelta(seconds=timeout))
    except dist.DistStoreError:
        raise InputError(
            f"Only {store.add('present', 0)} of {world_size} processes made a config within "
            f"ddp_timeout={timeout} seconds. Every rank must make one."
        ) from None
    # A rank may advance for longer than `timeout` while others wait: the guard judges that, not gloo.
    # NCCL keeps its own timeout, which alone can end a hang inside a device.
    guarded = backend == "gloo" and os.environ.get("ABREAST_GUARD") != "0"
    group_timeout = timedelta(seconds=max(timeout, 7 * 24 * 3600) if guarded else timeout)
    dist.init_process_group(backend, timeout=group_timeout, world_size=world_size, rank=process_rank, store=store)
