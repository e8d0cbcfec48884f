"""The KV cache, and decode attention over it. A prompt is stored once, and read once for all its completions."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from abreast.model.attention import AttentionParams
from abreast.model.introspection import layer_size
from abreast.model.kernels.attention import KeysAndValues
from abreast.model.kernels.decode_attention import DecodeGrid, decode_attention
from abreast.model.packing import Prefix

_GROWTH = 64  # tokens


def bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """What a token's keys and values take at most, over all layers."""
    config = config.get_text_config()
    size = functools.partial(layer_size, config)
    heads = size("num_key_value_heads") or size("num_attention_heads")
    head_dim = size("head_dim", "qk_head_dim", "global_head_dim") or size("hidden_size") // size("num_attention_heads")
    return 2 * config.num_hidden_layers * heads * head_dim * dtype.itemsize


class KVCache:
    """Each layer's keys and values, [slot, head, token, head_dim]. A layer's tensors grow on demand."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, KeysAndValues] = {}
        self.reallocations = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self.layers.values() for tensor in pair)

    def reserve(self, layer: nn.Module, like: KeysAndValues, slots: int, tokens: int) -> KeysAndValues:
        """A view of a layer's first `slots` and `tokens`. A new layer takes its other sizes and dtype from `like`."""
        keys, values = self.layers.get(layer) or (tensor[:0, :, :0] for tensor in like)
        if keys.shape[0] < slots or keys.shape[2] < tokens:
            keys, values = self.layers[layer] = _grow(keys, slots, tokens), _grow(values, slots, tokens)
            self.reallocations += 1
        return keys[:slots, :, :tokens], values[:slots, :, :tokens]

    def write(self, prefixes: dict[int, Prefix]) -> None:
        """Store each prefix in its slot, all in one copy for each tensor."""
        if not prefixes:
            return
        lengths = [prefix.length for prefix in prefixes.values()]
        places = np.stack([np.repeat(list(prefixes), lengths), np.concatenate([*map(np.arange, lengths)])])
        layers = next(iter(prefixes.values())).layers
        slots, tokens = torch.from_numpy(places).to(next(iter(layers.values()))[0].device, non_blocking=True)
        for layer in layers:
            key, value = (torch.cat([prefix.layers[layer][part] for prefix in prefixes.values()], 2) for part in (0, 1))
            keys, values = self.reserve(layer, (key, value), max(prefixes) + 1, max(lengths))
            keys[slots, :, tokens], values[slots, :, tokens] = key[0].transpose(0, 1), value[0].transpose(0, 1)

    def read(self, slot: int, tokens: int) -> dict[nn.Module, KeysAndValues]:
        """Views of one slot's first `tokens`, [1, head, token, head_dim]."""
        index = slice(slot, slot + 1), slice(None), slice(tokens)
        return {layer: (keys[index], values[index]) for layer, (keys, values) in self.layers.items()}

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        tensors = [tensor for pair in self.layers.values() for tensor in pair]
        if tensors:
            source, target = torch.tensor([sources, targets]).to(tensors[0].device, non_blocking=True)
            for tensor in tensors:
                tensor.index_copy_(0, target, tensor.index_select(0, source))


def _grow(old: Tensor, slots: int, tokens: int) -> Tensor:
    old_slots, heads, old_tokens, head_dim = old.shape
    slots = old_slots if slots <= old_slots else max(slots, old_slots * 5 // 4)
    tokens = old_tokens if tokens <= old_tokens else max(-(-tokens // _GROWTH) * _GROWTH, old_tokens * 3 // 2)
    # Zeros, because a masked NaN would still spoil the weighted sum.
    new = old.new_zeros(slots, heads, tokens, head_dim)
    new[:old_slots, :, :old_tokens] = old
    return new


class DecodeShape(NamedTuple):
    """The sizes that a decode step's kernels depend on. A row is a sequence, and a group is the rows of one prompt."""

    rows: int
    groups: int
    group_size: int
    prompt_tokens: int
    completion_tokens: int


class DecodeView:
    """Attention for one new token a row. Row `i` has slot `i` of `completions`, and its group's slot of `prompts`."""

    def __init__(self, prompts: KVCache, completions: KVCache, shape: DecodeShape, grid: DecodeGrid) -> None:
        self._prompts, self._completions, self._shape, self._grid = prompts, completions, shape, grid

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Cache the new keys and values, and attend. From [1, head, row, head_dim] to [1, row, head, head_dim]."""
        shape, grid = self._shape, self._grid
        completions = self._completions.reserve(layer, (key, value), shape.rows, shape.completion_tokens)
        for cache, new in zip(completions, (key, value), strict=True):
            cache[grid.rows, :, grid.offsets] = new[0].transpose(0, 1)
        prompts = self._prompts.reserve(layer, (key, value), shape.groups, shape.prompt_tokens)
        return decode_attention(query[0].transpose(0, 1), prompts, completions, grid, params)[None]
