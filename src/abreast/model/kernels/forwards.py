"""Which of a model's modules get a faster forward in a pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.model.dtypes import autocast_dtype
from abreast.model.kernels import Forwards
from abreast.model.kernels.decoding import DecodingWeights
from abreast.model.kernels.linear import embedding_forwards, onednn_forwards, plain_layers
from abreast.model.kernels.llama import fused_block_forwards


def fast_forwards(
    model: PreTrainedModel,
    *,
    dtype: torch.dtype,
    fused: bool,
    learn: bool,
    sharded: bool,
    decode: DecodingWeights | None,
    small_tiles: bool = False,
) -> Forwards:
    """The arguments are `Network`'s. Where two forwards replace the same module, the later one holds."""
    forwards: Forwards = {}
    if fused:
        forwards |= fused_block_forwards(model, dtype, None if sharded else decode)
    if next(model.parameters()).is_cpu and dtype == torch.float32:
        forwards |= onednn_forwards(model, in_place=not sharded)
    if decode and (dtype != torch.float32 or not sharded):
        for layer in plain_layers(model):
            fallback = forwards.get(layer, layer.forward)
            forwards[layer] = functools.partial(_decoding_forward, decode, layer, fallback)
    if learn and not sharded:
        forwards |= embedding_forwards(model)
    return forwards


def _decoding_forward(
    weights: DecodingWeights, layer: nn.Module, fallback: Callable[[Tensor], object], inputs: Tensor
) -> object:
    return (weights.product([layer], autocast_dtype(inputs)) or fallback)(inputs)
