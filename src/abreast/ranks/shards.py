"""Weights that FSDP2 spreads over the ranks, and the ways to and from whole ones."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

from abreast import guard
from abreast.ranks import world
from abreast.ranks.collectives import copy_from_first


def shard(model: nn.Module, blocks: Iterable[nn.Module], device: torch.device, *, reshard: bool) -> None:
    """Spread rank 0's weights a block at a time. On the other ranks the model may be empty, on the meta device."""
    mesh, placed = init_device_mesh(device.type, (world.size(),)), dict[torch.Tensor, torch.Tensor]()
    for module in (*blocks, model):
        _place(module, device, placed)
        # What lies outside the blocks stays gathered after a forward pass, because the head runs after it.
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=reshard and module is not model)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        placed.clear()


def _place(module: nn.Module, device: torch.device, placed: dict[torch.Tensor, torch.Tensor]) -> None:
    """New tensors, since another model may hold the old ones. Those that are tied stay tied."""
    for part in module.modules():
        for name, old in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
            if not isinstance(old, DTensor):
                if old not in placed:
                    new = old.detach().to(device) if not old.is_meta else torch.empty_like(old, device=device)
                    placed[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                setattr(part, name, placed[old])
    copy_from_first(placed.values(), label="copy rank 0's weights")


def is_sharded(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, which shares the tensor's memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def whole(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """If the tensor is sharded, all ranks must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    with guard.exchange("gather a weight"):
        return tensor.detach().to(dtype or tensor.dtype).full_tensor()  # type: ignore[attr-defined]


def on_host_of_first(tensor: torch.Tensor) -> torch.Tensor:
    """All ranks call it, and rank 0 gets the whole tensor in host memory. The others get an empty one."""
    gathered = whole(tensor)
    return gathered.cpu() if world.rank() == 0 else torch.empty_like(gathered, device="meta")


def gathered(state: Any) -> Any:
    """Nested state, with its sharded tensors whole on rank 0."""
    return tree_map_only(DTensor, on_host_of_first, state)


def like(weight: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A whole `value`, which every rank has, spread as the `weight` is. No rank waits for another."""
    if not isinstance(weight, DTensor) or value.shape != weight.shape:
        return value
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
