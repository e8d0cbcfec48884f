"""Conversions between full tensors and the DTensors that FSDP2 shards. Each passes a plain tensor through."""

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from abreast import guard


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard, which shares the tensor's memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.detach().to_local()  # type: ignore[attr-defined]  # `detach` is annotated to return a plain tensor


def local_rows(weight: Tensor) -> slice:
    """The rows of the full weight that this rank holds. FSDP2 cuts as `chunk` does, so the last ranks may have none."""
    if not isinstance(weight, DTensor):
        return slice(0, len(weight))
    mesh = weight.device_mesh  # its last dimension shards, and any before that replicates
    shards, index = mesh.size(mesh.ndim - 1), mesh.get_local_rank(mesh.ndim - 1)
    rows = -(-len(weight) // shards)
    return slice(min(index * rows, len(weight)), min((index + 1) * rows, len(weight)))


def full_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Gather a sharded tensor on the device, in `dtype` if one is given. All ranks must call it."""
    if not isinstance(tensor, DTensor):
        return tensor
    shard = tensor.detach().to(tensor.device_mesh.device_type, dtype)  # it may have been offloaded to the host
    with guard.exchange("gather a weight"):
        return shard.full_tensor()  # type: ignore[attr-defined]


def shard_like(weight: Tensor, value: Tensor) -> Tensor:
    """Shard a full `value` of the weight's shape as `weight` is. It reads only this rank's shard, and never waits."""
    if not isinstance(weight, DTensor) or value.shape != weight.shape:
        return value
    # Not `DTensor.from_local`, which would move an offloaded weight's shard to the device.
    sharded = torch.empty_like(weight, dtype=value.dtype)
    local_tensor(sharded).copy_(value[local_rows(weight)])
    return sharded
