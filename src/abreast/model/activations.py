"""The memory that a forward and backward pass take beside the weights and their gradients, from the model's sizes."""

from dataclasses import dataclass
from typing import Self

import torch
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Activations:
    """Sizes are in bytes for one token and one block.

    Attributes:
        block_input: All that a recomputed block keeps for the backward pass.
        block: What any other block keeps.
        backward: What a block's backward pass needs on top of that.
        kv: Its keys and values.
    """

    num_blocks: int
    block_input: int
    block: int
    backward: int
    kv: int

    @classmethod
    def of(cls, model: PreTrainedModel, dtype: torch.dtype, *, fused: bool) -> Self:
        """`dtype` is that of autocast. The weights may be on the meta device."""
        config = model.config.get_text_config()
        hidden, heads = getattr(config, "hidden_size", 0), getattr(config, "num_attention_heads", 1)
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        query, kv = heads * head_dim, 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_dim
        mlp = getattr(config, "intermediate_size", None) or 4 * hidden
        mlp *= getattr(config, "num_experts_per_tok", None) or 1
        residual = hidden * model.get_input_embeddings().weight.element_size()
        block = 2 * residual + (2 * hidden + 2 * query + kv + 4 * mlp) * dtype.itemsize
        backward = 2 * residual + 3 * mlp * dtype.itemsize
        return cls(config.num_hidden_layers, residual, block * (1 if fused else 2), backward, kv * dtype.itemsize)

    def least(self, tokens: int, *, offloaded: bool) -> int:
        """The peak when every block is recomputed."""
        return tokens * ((1 if offloaded else self.num_blocks) * self.block_input + self.block + self.backward)
