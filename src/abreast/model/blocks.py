"""Wrapping a model's repeated blocks, for activation checkpointing and compiling.

transformers' own checkpointing needs training mode, which would turn dropout on with it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

Forward = Callable[..., Any]


def of(model: nn.Module) -> list[nn.Module]:
    named = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    marked: list[nn.Module] = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return marked or [module for module in model.modules() if type(module).__name__ in named]


def recomputed(forward: Forward) -> Forward:
    """Keep only the inputs, and compute the rest again in the backward pass."""
    return functools.partial(checkpoint, forward, use_reentrant=False)


@contextmanager
def wrapped(blocks: list[nn.Module], wrap: Callable[[Forward], Forward]) -> Iterator[None]:
    own = [vars(block).get("forward") for block in blocks]
    for block in blocks:
        block.forward = wrap(block.forward)
    try:
        yield
    finally:
        for block, forward in zip(blocks, own, strict=True):
            del block.forward
            if forward is not None:
                block.forward = forward
