"""The KV cache, and decode attention over it. A prompt is stored once, and read once for all its completions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from abreast.model.attention import AttentionParams
from abreast.model.kernels.attention import KeysAndValues
from abreast.model.kernels.linear import matmul_float32
from abreast.model.packing import Prefix

_MIN_GROWTH = 64  # tokens


def bytes_per_token(config: PreTrainedConfig, dtype: torch.dtype) -> int:
    """What a token's keys and values take at most, over all layers."""
    config = config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    widths = [getattr(config, name, None) for name in ("head_dim", "qk_head_dim", "global_head_dim")]
    head_dim = max(filter(None, widths), default=config.hidden_size // config.num_attention_heads)
    return 2 * config.num_hidden_layers * heads * head_dim * dtype.itemsize


class KVCache:
    """Each layer's keys and values, [slot, head, token, head_dim]. A layer's tensors grow on demand."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, KeysAndValues] = {}
        self.reallocations = 0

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
    tokens = old_tokens if tokens <= old_tokens else max(tokens + _MIN_GROWTH, old_tokens * 3 // 2)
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
    """Attention for one new token a row. Row `i` has slot `i` of `completions`, and its group's slot of `prompts`.

    The rows are laid out in a grid of [group, member], so that one matrix product reads a prompt for all its rows.
    Three tensors of shape [row] describe them: `cells` is the flat index in that grid, `prompt_lengths` the number of
    tokens in the prompt's slot, and `offsets` the index of the new token in the row's own slot.
    """

    def __init__(
        self,
        prompts: KVCache,
        completions: KVCache,
        shape: DecodeShape,
        cells: Tensor,
        prompt_lengths: Tensor,
        offsets: Tensor,
    ) -> None:
        self._prompts = prompts
        self._completions = completions
        self._shape = shape
        self._cells = cells
        self._offsets = offsets
        self._rows = torch.arange(shape.rows, device=cells.device)
        # Padding rows claim cell 0 too. They come last, so the lowest row wins.
        self._row_of_cell = cells.new_full([shape.groups * shape.group_size], shape.rows - 1)
        self._row_of_cell.scatter_reduce_(0, cells, self._rows, "amin")
        # How far each cached token lies behind the new one. It is negative where the cache holds nothing for the row.
        in_prompt = prompt_lengths[:, None] - torch.arange(shape.prompt_tokens, device=cells.device)
        in_completion = offsets[:, None] - torch.arange(shape.completion_tokens, device=cells.device)
        distances = torch.cat([torch.where(in_prompt > 0, in_prompt + offsets[:, None], -1), in_completion], 1)
        self._distances = distances[:, None, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionParams) -> Tensor:
        """Cache the new keys and values, and attend. From [1, head, row, head_dim] to [1, row, head, head_dim]."""
        shape, heads = self._shape, query.shape[1]
        keys, values = self._completions.reserve(layer, (key, value), shape.rows, shape.completion_tokens)
        keys[self._rows, :, self._offsets] = key[0].transpose(0, 1)
        values[self._rows, :, self._offsets] = value[0].transpose(0, 1)
        prompt_keys, prompt_values = self._prompts.reserve(layer, (key, value), shape.groups, shape.prompt_tokens)

        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # [row, key head, its query heads, head_dim]
        scores = torch.cat([self._by_group(matmul_float32, query, prompt_keys.mT), matmul_float32(query, keys.mT)], -1)
        weights = rule.softmax(scores.view(shape.rows, heads, 1, -1), self._mask(rule.window))
        weights = weights.to(value.dtype).view(scores.shape)
        on_prompt, on_completion = weights.tensor_split([shape.prompt_tokens], -1)
        output = self._by_group(torch.matmul, on_prompt, prompt_values) + on_completion @ values
        return output.reshape(1, shape.rows, heads, -1)

    def _mask(self, window: int | None) -> Tensor:
        if window not in self._masks:
            visible = (self._distances >= 0) & (self._distances < (window or np.iinfo(np.int64).max))
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)
        return self._masks[window]

    def _by_group(self, matmul: Callable[[Tensor, Tensor], Tensor], rows: Tensor, prompts: Tensor) -> Tensor:
        """Multiply each of `rows` [row, head, m, k] by its group's matrix in `prompts` [group, head, k, n]."""
        groups, group_size = self._shape.groups, self._shape.group_size
        grid = rows.index_select(0, self._row_of_cell).unflatten(0, (groups, group_size))
        product = matmul(grid.transpose(1, 2).flatten(2, 3), prompts).unflatten(2, (group_size, -1))
        return product.transpose(1, 2).flatten(0, 1).index_select(0, self._cells)
