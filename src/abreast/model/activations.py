"""The memory that a forward and backward pass take beside the weights and their gradients, from the model's sizes."""

import functools
from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel

from abreast.model.introspection import find_blocks, layer_size, state_shape
from abreast.model.kernels.scan import CHUNK
from abreast.model.kernels.tiles import NUM_TILES


@dataclass(frozen=True)
class Activations:
    """Sizes are in bytes, for one block and, but for `block_weights`, one token.

    Attributes:
        block_input: All that a recomputed block keeps for the backward pass.
        block: What any other block keeps.
        block_weights: The copies of its weights in autocast's dtype, which it keeps too.
        backward: What a block's backward pass needs on top of that.
        kv: Its keys and values.
    """

    num_blocks: int
    block_input: int
    block: int
    block_weights: int
    backward: int
    kv: int

    @classmethod
    def of(cls, model: PreTrainedModel, dtype: torch.dtype, *, fused: bool, tiled: bool) -> Self:
        """`dtype` is that of autocast. With `tiled`, the MLP is. The weights may be on the meta device."""
        config, size = model.config.get_text_config(), dtype.itemsize
        setting = functools.partial(layer_size, config)
        hidden, heads = setting("hidden_size"), setting("num_attention_heads") or 1
        head_dim = setting("head_dim") or hidden // heads
        query, kv = heads * head_dim, 2 * (setting("num_key_value_heads") or heads) * head_dim
        experts = setting("num_experts_per_tok")
        mlp = (setting("intermediate_size") or 4 * hidden) * (experts or 1)
        mlp //= NUM_TILES if tiled and fused and not experts else 1
        residual = hidden * next(model.get_input_embeddings().parameters()).element_size()
        # Two norms' outputs and the attention's. Queries and keys before and after rotation. The gate and its factors.
        recurrent = _recurrent_bytes(*state_shape(config), size)
        block = residual + (3 * hidden + 3 * mlp) * size + max((3 * query + 3 * kv // 2) * size, recurrent)
        backward = 2 * residual + max((hidden + 2 * mlp) * size, 5 * query * size, recurrent // 4)
        weights = [weight for first in find_blocks(model)[:1] for weight in first.parameters()]
        copies = sum(weight.numel() * size for weight in weights if weight.element_size() > size)
        return cls(
            setting("num_hidden_layers") or len(find_blocks(model)),
            residual,
            block * (1 if fused else 2),
            copies,
            backward,
            kv * size,
        )

    def held(self, tokens: int, *, kept: int, offloaded: bool) -> int:
        """When the forward pass ends, if `kept` blocks are not recomputed."""
        inputs = 0 if offloaded else self.num_blocks - kept
        return tokens * (inputs * self.block_input + kept * self.block) + kept * self.block_weights

    def peak(self, tokens: int, *, kept: int, offloaded: bool) -> int:
        """In the backward pass of the last block."""
        return self.held(tokens, kept=max(kept, 1), offloaded=offloaded) + tokens * self.backward


def _recurrent_bytes(heads: int, key_dim: int, value_dim: int, size: int) -> int:
    """What a recurrent layer keeps of a token: around its convolution, and in float32 for `kernels.scan`'s chunks."""
    in_chunks = 12 * key_dim + 3 * value_dim + 8 * CHUNK + key_dim * value_dim // CHUNK
    return heads * ((4 * key_dim + 5 * value_dim) * size + in_chunks * torch.float32.itemsize)
