"""Collectives for a rescue, while the ranks' main threads may be stuck in the process group's own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from abreast.guard import config
from abreast.model.streaming import Fetch
from abreast.parallel.tensors import local_rows, local_tensor
from abreast.ranks import world


@contextmanager
def side_stream(device: torch.device) -> Iterator[None]:
    """On a GPU, the main thread's stream may be held up by a collective that never ends."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


class SideChannel:
    """A gloo group of all ranks, made when it is needed. Raises unless all come at once, and with the same `name`."""

    def __init__(self, name: str) -> None:
        store = dist.PrefixStore(f"abreast/rescue/{name}", dist.distributed_c10d._get_default_store().clone())  # type: ignore[attr-defined]
        if store.add("present", 1) == world.size():
            store.set("everyone", "")
        try:
            store.wait(["everyone"], timedelta(seconds=config.SETTLE_TIMEOUT))
        except dist.DistStoreError:
            raise RuntimeError("it is sharded, and not every rank could give its part.") from None
        self._gloo = dist.ProcessGroupGloo(store, world.rank(), world.size(), timedelta(seconds=config.RESCUE_TIMEOUT))

    def sum(self, tensor: Tensor) -> Tensor:
        """Over the ranks, in host memory."""
        total = tensor.cpu()
        self._gloo.allreduce([total]).wait()  # type: ignore[attr-defined]
        return total

    def on_rank_zero(self, tensors: Mapping[str, Tensor], work: Callable[[Fetch], None]) -> None:
        """Run `work` on rank 0. The other ranks send their shards of each tensor that it fetches."""
        names = list(tensors)

        def request(number: int) -> int:
            return int(self.sum(torch.tensor([number])))

        if world.rank():
            while number := request(0):
                self._gather(tensors[names[number - 1]])
            return
        numbers = {name: number for number, name in enumerate(names, 1)}
        try:
            work(lambda name: self._gather(tensors[names[request(numbers[name]) - 1]]))
        finally:
            request(0)

    def _gather(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor
        full, mesh = torch.zeros(tensor.shape, dtype=tensor.dtype), tensor.device_mesh
        if mesh.ndim == 1 or mesh.get_local_rank(0) == 0:  # of a shard's replicas, the first
            full[local_rows(tensor)] = local_tensor(tensor)
        return self.sum(full)
