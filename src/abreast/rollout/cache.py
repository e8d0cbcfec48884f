"""Keys and values for decoding. A prompt's are stored once, and read once for all its completions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from abreast.model.attention import Rule
from abreast.model.products import in_float32
from abreast.model.tree import KeysAndValues

_GROWTH = 64  # tokens


class Shelf:
    """Each layer's keys and values as [slot, head, token, width]. It grows as it is used, and counts those `moves`."""

    def __init__(self) -> None:
        self.layers: dict[nn.Module, KeysAndValues] = {}
        self.moves = 0

    def view(self, layer: nn.Module, like: KeysAndValues, slots: int, tokens: int) -> KeysAndValues:
        """The first `slots` and `tokens` of a layer whose keys and values are `like` these."""
        held = self.layers.get(layer) or tuple(tensor[:0, :, :0] for tensor in like)
        if held[0].shape[0] < slots or held[0].shape[2] < tokens:
            held = self.layers[layer] = (_grown(held[0], slots, tokens), _grown(held[1], slots, tokens))
            self.moves += 1
        return held[0][:slots, :, :tokens], held[1][:slots, :, :tokens]

    def read(self, slot: int, tokens: int) -> dict[nn.Module, KeysAndValues]:
        part = slice(slot, slot + 1), slice(None), slice(tokens)
        return {layer: (keys[part], values[part]) for layer, (keys, values) in self.layers.items()}

    def copy(self, sources: list[int], targets: list[int]) -> None:
        tensors = [tensor for pair in self.layers.values() for tensor in pair]
        if tensors:
            source, target = torch.tensor([sources, targets]).to(tensors[0].device, non_blocking=True)
            for tensor in tensors:
                tensor.index_copy_(0, target, tensor.index_select(0, source))


def _grown(old: torch.Tensor, slots: int, tokens: int) -> torch.Tensor:
    length = old.shape[2] if tokens <= old.shape[2] else max(tokens + _GROWTH, old.shape[2] * 3 // 2)
    count = old.shape[0] if slots <= old.shape[0] else max(slots, old.shape[0] * 5 // 4)
    # Zeros, because a masked NaN would still spoil the weighted sum.
    new = old.new_zeros(count, old.shape[1], length, old.shape[3])
    new[: old.shape[0], :, : old.shape[2]] = old
    return new


class Shape(NamedTuple):
    """All that a decoding step's kernels depend on. Rows sit in a grid of [group, seat], so that one product reads a
    prompt for all of its rows."""

    rows: int
    groups: int
    seats: int
    prompt_tokens: int
    own_tokens: int


class DecodeView:
    """One new token for each row. Row `i` owns slot `i` of `own`, and reads its group's slot of `prompts`.

    For each row: its place in the grid, the tokens of its prompt that are `stored`, and its `age` in tokens.
    """

    def __init__(
        self, prompts: Shelf, own: Shelf, shape: Shape, places: torch.Tensor, stored: torch.Tensor, ages: torch.Tensor
    ) -> None:
        self._prompts, self._own, self._shape, self._places, self._ages = prompts, own, shape, places, ages
        self._numbers = torch.arange(shape.rows, device=places.device)
        # The least row that claims a seat has it: those that only fill the shape come last.
        self._occupants = places.new_full([shape.groups * shape.seats], shape.rows - 1)
        self._occupants.scatter_reduce_(0, places, self._numbers, "amin")
        # How far back each stored token lies. Slots that hold nothing for a row get a negative distance.
        in_prompt = stored[:, None] - torch.arange(shape.prompt_tokens, device=places.device)
        in_own = ages[:, None] - torch.arange(shape.own_tokens, device=places.device)
        distances = torch.cat([torch.where(in_prompt > 0, in_prompt + ages[:, None], -1), in_own], 1)
        self._distances = distances[:, None, None]
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule
    ) -> torch.Tensor:
        shape, heads = self._shape, query.shape[1]
        own_keys, own_values = self._own.view(layer, (key, value), shape.rows, shape.own_tokens)
        own_keys[self._numbers, :, self._ages] = key[0].transpose(0, 1)
        own_values[self._numbers, :, self._ages] = value[0].transpose(0, 1)
        prompt_keys, prompt_values = self._prompts.view(layer, (key, value), shape.groups, shape.prompt_tokens)

        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # [row, key head, its query heads, width]
        products = torch.cat([self._per_group(in_float32, query, prompt_keys.mT), in_float32(query, own_keys.mT)], -1)
        weights = rule.weigh(products.view(shape.rows, heads, 1, -1), self._mask(rule.window))
        on_prompt, on_own = weights.to(value.dtype).view(products.shape).tensor_split([shape.prompt_tokens], -1)
        mixed = self._per_group(torch.matmul, on_prompt, prompt_values) + on_own @ own_values
        return mixed.reshape(1, shape.rows, heads, -1)

    def _mask(self, window: int | None) -> torch.Tensor:
        if window not in self._masks:
            seen = (self._distances >= 0) & (self._distances < (window or np.iinfo(np.int64).max))
            self._masks[window] = torch.where(seen, 0.0, -torch.inf)
        return self._masks[window]

    def _per_group(
        self, multiply: Callable[..., torch.Tensor], rows: torch.Tensor, prompts: torch.Tensor
    ) -> torch.Tensor:
        """Multiply each row by its prompt's matrix."""
        groups, seats = self._shape.groups, self._shape.seats
        seated = rows.index_select(0, self._occupants).unflatten(0, (groups, seats)).transpose(1, 2).flatten(2, 3)
        product = multiply(seated, prompts).unflatten(2, (seats, -1))
        return product.transpose(1, 2).flatten(0, 1).index_select(0, self._places)
