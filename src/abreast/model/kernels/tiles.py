"""A token-wise function in tiles of tokens, so that its temporaries never exist for a whole long row."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn

from abreast.data.keys import fork_rng
from abreast.model.dtypes import autocast_dtype
from abreast.model.kernels import AutogradContext

# A row is cut into this many tiles, but none is shorter than it takes to keep a GPU's products busy.
NUM_TILES, MIN_TILE_TOKENS = 16, 256

TileFunction = Callable[[Tensor], Tensor]


def in_tiles(function: TileFunction, module: nn.Module, inputs: Tensor) -> Tensor:
    """`function`, which has `module`'s weights, from [..., token, hidden] to the same in autocast's dtype.

    Only the input is saved, and the backward pass computes each tile again.
    """
    if inputs.shape[-2] <= MIN_TILE_TOKENS:
        return function(inputs)
    dtype, seed = autocast_dtype(inputs), int(torch.randint(2**62, ()))

    def run(tile: Tensor, start: int) -> Tensor:
        autocast = torch.autocast(tile.device.type, dtype, dtype != torch.float32, cache_enabled=False)
        with fork_rng(seed + start, tile.device), autocast:  # so that dropout repeats
            return function(tile)

    output = _Tiled.apply(run, dtype, inputs, *(weight for weight in module.parameters() if weight.requires_grad))
    # Filled only now: activation checkpointing stops at the last saved tensor, and so skips this in its second run.
    with torch.no_grad():
        for tile in _tiles(inputs):
            output.detach()[..., tile, :] = run(inputs[..., tile, :], tile.start)
    return output


def _tiles(inputs: Tensor) -> Iterator[slice]:
    size = max(MIN_TILE_TOKENS, -(-inputs.shape[-2] // NUM_TILES))
    return (slice(start, start + size) for start in range(0, inputs.shape[-2], size))


class _TiledContext(AutogradContext, Protocol):
    run: Callable[[Tensor, int], Tensor]
    weights: tuple[Tensor, ...]


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _TiledContext, run: Callable[[Tensor, int], Tensor], dtype: torch.dtype, inputs: Tensor, *weights: Tensor
    ) -> Tensor:
        ctx.run, ctx.weights = run, weights
        ctx.save_for_backward(inputs)
        return torch.empty_like(inputs, dtype=dtype)

    @staticmethod
    def backward(ctx: _TiledContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        grad_input, totals = torch.empty_like(inputs), list[Tensor | None]([None] * len(ctx.weights))
        for tile in _tiles(inputs):
            leaf = inputs[..., tile, :].detach().requires_grad_()
            with torch.enable_grad():
                output = ctx.run(leaf, tile.start)
            # A gradient that was added in place comes back as None.
            grad_input[..., tile, :], *grads = torch.autograd.grad(
                output, [leaf, *ctx.weights], grad_outputs[0][..., tile, :].to(output.dtype), allow_unused=True
            )
            totals = [grad if total is None else total.add_(grad) for total, grad in zip(totals, grads, strict=True)]
        return None, None, grad_input, *totals
