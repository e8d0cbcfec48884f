"""Conversions between full tensors and the DTensors that FSDP2 shards. Each passes a plain tensor through."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from abreast import guard
from abreast.ranks import world


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard, which shares the tensor's memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.detach().to_local()  # type: ignore[attr-defined]  # `detach` is annotated to return a plain tensor


def full_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Gather a sharded tensor, in `dtype` if one is given. All ranks must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    with guard.exchange("gather a weight"):
        return tensor.detach().to(dtype or tensor.dtype).full_tensor()  # type: ignore[attr-defined]


def shard_like(weight: Tensor, value: Tensor) -> Tensor:
    """Shard a full `value` of the weight's shape as `weight` is. It reads only this rank's shard, and never waits."""
    if not isinstance(weight, DTensor) or value.shape != weight.shape:
        return value
    shards = value.chunk(world.size())  # as FSDP2 cuts it, so the last ranks may have nothing
    shard = shards[world.rank()] if world.rank() < len(shards) else value[:0]
    return DTensor.from_local(
        shard.to(weight.device), weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
