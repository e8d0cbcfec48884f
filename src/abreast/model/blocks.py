"""Giving a model's modules another forward for a while: to checkpoint, compile or fuse its repeated blocks.

transformers' own checkpointing needs training mode, which would turn dropout on with it.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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


def untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its class's forward and nothing else, so that a shortcut may pass it by."""
    hooks = (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks)
    # transformers leaves hooks of its own, which only collect outputs.
    homes = (getattr(hook, "__module__", "") for kind in hooks for hook in kind.values())
    return "forward" not in vars(module) and all(home.startswith("transformers.") for home in homes)


def wrapped(blocks: list[nn.Module], wrap: Callable[[Forward], Forward]) -> AbstractContextManager[None]:
    return replaced({block: wrap(block.forward) for block in blocks})


@contextmanager
def replaced(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, previous in own.items():
            del vars(module)["forward"]
            if previous is not None:
                vars(module)["forward"] = previous
