"""Models that hold only some of their blocks' weights, so that under FSDP2 no process needs room for all of them.

A streamed model fetches a block's weights while that block is in use. A partially loaded one has read some blocks from
its checkpoint, and has the others on the meta device.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.errors import InputError
from abreast.model.introspection import find_blocks

Fetch = Callable[[str], Tensor]  # returns the full weight or buffer of that name

BLOCK_LOADER = "abreast_loader"  # the attribute of a streamed block that `loaded` calls
QUANTIZED_REFUSAL = "fsdp with a quantized model is refused. Use ZeRO stage 2, or load the model in bfloat16."


def is_streamed(model: nn.Module) -> bool:
    return any(hasattr(block, BLOCK_LOADER) for block in find_blocks(model))


def loaded(module: nn.Module) -> AbstractContextManager[None]:
    """A context in which a streamed block has its weights. For any other module it does nothing."""
    return getattr(module, BLOCK_LOADER, nullcontext)()


class PartialLoader:
    """Loads one rank's run of consecutive blocks, and everything outside the blocks.

    Every rank loads what lies outside, so that a new head or new embeddings draw the same random numbers on each.
    """

    def __init__(self, rank: int, world_size: int) -> None:
        self.model: PreTrainedModel | None = None
        self._rank, self._world_size = rank, world_size
        self._block_ranks: dict[str, int] = {}
        self._from_pretrained: Callable[..., PreTrainedModel]

    def load(self, from_pretrained: Callable[..., PreTrainedModel], options: Mapping[str, object]) -> PreTrainedModel:
        if options.get("quantization_config"):
            raise InputError(QUANTIZED_REFUSAL)
        self._from_pretrained = functools.partial(from_pretrained, **options)
        meta_model = self._from_pretrained(device_map="meta")
        sizes = {block: sum(weight.numel() for weight in block.parameters()) for block in find_blocks(meta_model)}
        offset, total = 0, sum(sizes.values())
        for name, module in meta_model.named_modules():
            if module in sizes:
                self._block_ranks[name] = (offset + sizes[module] // 2) * self._world_size // total
                offset += sizes[module]
        self.model = self._load_blocks_of(self._rank)
        return self.model

    def checkpoint_reader(self) -> Fetch:
        """A function that reads any block's weight from the checkpoint. It holds one rank's blocks at a time."""
        cache: dict[str, Tensor] = {}

        def read(name: str) -> Tensor:
            if name not in cache:
                cache.clear()
                rank = next(rank for block, rank in self._block_ranks.items() if name.startswith(f"{block}."))
                with torch.random.fork_rng([]):
                    cache.update(_take_weights(self._load_blocks_of(rank)))
            return cache.pop(name)

        return read

    def _load_blocks_of(self, rank: int) -> PreTrainedModel:
        devices = {block: "cpu" if owner == rank else "meta" for block, owner in self._block_ranks.items()}
        # Given two devices, transformers would add hooks that run the model across them, and drop the CPU's weights.
        with mock.patch("transformers.modeling_utils.accelerate_dispatch"):
            return self._from_pretrained(device_map={"": "cpu", **devices})


def _take_weights(model: nn.Module) -> dict[str, Tensor]:
    """Move the loaded weights out of the model, which may live on until Python collects its reference cycles."""
    weights = {name: weight.detach() for name, weight in model.named_parameters() if not weight.is_meta}
    for weight in model.parameters():
        weight.data = weight.new_empty(0)
    return weights
