"""Weights that FSDP2 spreads over the ranks, and the ways to and from whole ones."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from abreast import guard
from abreast.errors import InputError
from abreast.ranks import world
from abreast.ranks.collectives import copy_from, gather_objects


def holders(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Before sharding: the first rank that has each tensor's values, and not only its shape on the meta device."""
    held = gather_objects({name for name, tensor in tensors.items() if not tensor.is_meta}, label="find the weights")
    found = {name: rank for rank, names in reversed(list(enumerate(held))) for name in names}
    if missing := [name for name in tensors if name not in found]:
        raise InputError(f"No rank has the values of {missing[0]}, which is on the meta device. Pass the model's name.")
    return found


def from_holder(tensor: torch.Tensor, holder: int, device: torch.device) -> torch.Tensor:
    """All ranks call it, and get the `holder`'s values on their device."""
    placed = torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.detach().to(device)
    copy_from(holder, [placed], label="copy a weight")
    return placed


def shard(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    device: torch.device,
    *,
    reshard: bool,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Spread the weights a block at a time, each from its holder. They are gathered in `dtype`, to compute in."""
    mesh = init_device_mesh(device.type, (world.size(),))
    holder = holders(dict(_tensors(model)))
    prefixes = {module: name for name, module in model.named_modules()}
    # Autocast alone would keep its copy of every block until the forward pass ends. Gradients are summed in float32.
    narrow = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    precision = MixedPrecisionPolicy() if dtype == torch.float32 else narrow
    for module in (*blocks, model):
        _place(model, dict(_tensors(module, prefixes[module])), holder, device)
        # What lies outside the blocks stays gathered after a forward pass, because the head runs after it.
        sharded: Any = fully_shard(
            module, mesh=mesh, reshard_after_forward=reshard and module is not model, mp_policy=precision
        )
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _tensors(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    yield from module.named_parameters(prefix, remove_duplicate=False)
    yield from module.named_buffers(prefix, remove_duplicate=False)


def _place(model: nn.Module, tensors: dict[str, torch.Tensor], holder: dict[str, int], device: torch.device) -> None:
    """New tensors, since another model may hold the old ones. Those that are tied stay tied."""
    placed: dict[torch.Tensor, torch.Tensor] = {}
    for name, old in tensors.items():
        if not isinstance(old, DTensor):
            if old not in placed:
                new = from_holder(old, holder[name], device)
                placed[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, placed[old])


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
    """Rank 0 gets the tensor in host memory, and the others an empty one."""
    return tensor.cpu() if world.rank() == 0 else torch.empty_like(tensor, device="meta")


def like(weight: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """This rank's part of a whole `value`, spread as the `weight` is. Only that part is read, and no rank waits."""
    if not isinstance(weight, DTensor) or value.shape != weight.shape:
        return value
    parts = value.chunk(world.size())  # as FSDP2 cuts it, so the last ranks may have nothing
    part = parts[world.rank()] if world.rank() < len(parts) else value[:0]
    return DTensor.from_local(
        part.to(weight.device), weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
    )
