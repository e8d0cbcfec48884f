"""Which process this is, and how many there are."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    """The number of processes."""
    return dist.get_world_size() if dist.is_initialized() else 1


def share(total: int) -> slice:
    """This rank's part of `total` things. Parts are even and in rank order, and the last ranks get less."""
    return slice(-(-total * rank() // size()), -(-total * (rank() + 1) // size()))


def wire() -> torch.device:
    """The device that the process group sends from."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def join_on_cpu(timeout: float) -> None:
    """Join a launcher's processes over gloo. Left to accelerate, a CPU group would ignore the timeout."""
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ:
        # A rank may advance for longer than `timeout` while others wait: the guard judges that, not gloo.
        patience = timeout if os.environ.get("ABREAST_GUARD") == "0" else max(timeout, 7 * 24 * 3600)
        dist.init_process_group("gloo", timeout=timedelta(seconds=patience))
