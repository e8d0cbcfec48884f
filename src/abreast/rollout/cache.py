"""The KV cache and the rows' states, and a decoding step's views of them.

A prompt's keys and values are stored once, and read once for all its completions. Its states are copied to each.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from abreast.model.attention import AttentionParams
from abreast.model.introspection import layer_size, state_shape
from abreast.model.kernels.attention import KeysAndValues
from abreast.model.kernels.decode_attention import DecodeGrid, attend_to_caches
from abreast.model.kernels.scan import ScanInputs, scan_step
from abreast.model.packing import Prefix
from abreast.model.states import States, Windowed

_GROWTH = 64  # tokens


def bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """What a token's keys and values take at most, over all layers."""
    config = config.get_text_config()
    size = functools.partial(layer_size, config)
    heads = size("num_key_value_heads") or size("num_attention_heads")
    head_dim = size("head_dim", "qk_head_dim", "global_head_dim") or size("hidden_size") // size("num_attention_heads")
    layers = config.num_hidden_layers - _count_layers(config, "linear_attention", "conv", "mlp", "moe")
    return layers * heads * (2 * head_dim + size("indexer_head_dim")) * dtype.itemsize


def bytes_per_row(config: PreTrainedConfig) -> int:
    """What a sequence's recurrent states take, over all layers. Those of its convolutions are small beside them."""
    config = config.get_text_config()
    return _count_layers(config, "linear_attention", "hybrid") * math.prod(state_shape(config)) * torch.float32.itemsize


def _count_layers(config: PreTrainedConfig, *layer_types: str) -> int:
    return sum(layer_type in layer_types for layer_type in getattr(config, "layer_types", None) or ())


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
        _copy_slots([tensor for pair in self.layers.values() for tensor in pair], sources, targets)


class StateCache:
    """The states of each convolution and recurrent layer, [slot, ...]. A layer's tensor grows on demand."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, Tensor] = {}
        self.reallocations = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.layers.values())

    def reserve(self, layer: nn.Module, like: Tensor, slots: int) -> Tensor:
        """A view of a layer's first `slots`. A new layer takes its other sizes and dtype from `like`."""
        old = self.layers.get(layer, like[:0])
        if len(old) < slots:
            self.layers[layer] = old.new_zeros(max(slots, len(old) * 5 // 4), *old.shape[1:])
            self.layers[layer][: len(old)] = old
            self.reallocations += 1
        return self.layers[layer][:slots]

    def fork(self, first_slot: int, groups: list[tuple[States, int]]) -> None:
        """From `first_slot` on, give each group's states to so many slots. A group without any starts from zeros."""
        examples = self.layers | {layer: state for states, _ in groups for layer, state in states.items()}
        if not examples:
            return
        owners = torch.from_numpy(np.repeat(np.arange(len(groups)), [count for _, count in groups]))
        owners = owners.to(next(iter(examples.values())).device, non_blocking=True)
        for layer, like in examples.items():
            forked = torch.cat([states[layer] if states else torch.zeros_like(like[:1]) for states, _ in groups])
            self.reserve(layer, like, first_slot + len(owners))[first_slot:] = forked.index_select(0, owners)

    def read(self, slot: int) -> dict[nn.Module, Tensor]:
        """Copies of one slot's states."""
        return {layer: states[slot : slot + 1].clone() for layer, states in self.layers.items()}

    def copy_slots(self, sources: list[int], targets: list[int]) -> None:
        _copy_slots([*self.layers.values()], sources, targets)


def _copy_slots(tensors: list[Tensor], sources: list[int], targets: list[int]) -> None:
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


class DecodeStates:
    """A `StateView` for one new token a row. Row `i` has slot `i`, which advances only where `commits` [row] is 1."""

    def __init__(self, cache: StateCache, commits: Tensor) -> None:
        self._cache, self._commits = cache, commits

    def slide(self, layer: nn.Module, inputs: Tensor, reach: int, function: Windowed) -> Tensor:
        state = self._cache.reserve(layer, inputs.new_empty(0, reach, inputs.shape[1]), len(inputs))
        window = torch.cat([state, inputs.unsqueeze(1)], 1)
        torch.where(self._advances, window[:, 1:], window[:, :-1], out=state)
        return function(window).squeeze(1)

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        rows, heads, value_dim = inputs.value.shape
        like = inputs.value.new_empty(0, heads, inputs.key.shape[-1], value_dim, dtype=torch.float32)
        return scan_step(*inputs, self._cache.reserve(layer, like, rows), self._commits)

    @functools.cached_property
    def _advances(self) -> Tensor:
        return self._commits.bool()[:, None, None]


class DecodeView:
    """Attention for one new token a row. Row `i` has slot `i` of `completions`, and its group's slot of `prompts`."""

    def __init__(
        self, prompts: KVCache, completions: KVCache, states: DecodeStates, shape: DecodeShape, grid: DecodeGrid
    ) -> None:
        self.states = states
        self._prompts, self._completions, self._shape, self._grid = prompts, completions, shape, grid

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Cache the new keys and values, and attend. From [1, head, row, head_dim] to [1, row, head, head_dim]."""
        shape, grid = self._shape, self._grid
        completions = self._completions.reserve(layer, (key, value), shape.rows, shape.completion_tokens)
        for cache, new in zip(completions, (key, value), strict=True):
            cache[grid.rows, :, grid.offsets] = new[0].transpose(0, 1)
        prompts = self._prompts.reserve(layer, (key, value), shape.groups, shape.prompt_tokens)
        return attend_to_caches(query[0].transpose(0, 1), prompts, completions, grid, params)[None]
