"""Keys and values for decoding. A prompt's are stored once, and read once for all its completions."""

import numpy as np
import torch
from torch import nn

from abreast.model.attention import Rule
from abreast.model.tree import KeysAndValues

_GROWTH = 64  # tokens


class Shelf:
    """Each layer's keys and values as [slot, head, token, width]. It grows as it is used."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, KeysAndValues] = {}

    def view(self, layer: nn.Module, like: KeysAndValues, slots: int, tokens: int) -> KeysAndValues:
        """The first `slots` and `tokens` of a layer whose keys and values are `like` these."""
        held = self._layers.get(layer) or tuple(tensor[:0, :, :0] for tensor in like)
        if held[0].shape[0] < slots or held[0].shape[2] < tokens:
            held = self._layers[layer] = (_grown(held[0], slots, tokens), _grown(held[1], slots, tokens))
        return held[0][:slots, :, :tokens], held[1][:slots, :, :tokens]

    def move(self, sources: list[int], targets: list[int]) -> None:
        for pair in self._layers.values():
            for tensor in pair:
                tensor[targets] = tensor[sources]


def _grown(old: torch.Tensor, slots: int, tokens: int) -> torch.Tensor:
    length = old.shape[2] if tokens <= old.shape[2] else max(tokens + _GROWTH, old.shape[2] * 3 // 2)
    # Zeros, because a masked NaN would still spoil the weighted sum.
    new = old.new_zeros(max(slots, old.shape[0]), old.shape[1], length, old.shape[3])
    new[: old.shape[0], :, : old.shape[2]] = old
    return new


class DecodeView:
    """One new token for each row. Row `i` owns slot `i` of `rows`, and reads slot `groups[i]` of `prompts`."""

    def __init__(
        self,
        prompts: Shelf,
        rows: Shelf,
        prompt_lengths: np.ndarray,
        groups: np.ndarray,
        ages: np.ndarray,
        device: torch.device,
    ) -> None:
        self._prompts, self._rows = prompts, rows
        self._groups, self._prompt_tokens, self._own_tokens = len(prompt_lengths), prompt_lengths.max(), ages.max() + 1
        # Rows sit in a grid of [group, seat], so that one product reads a prompt for all of its rows.
        members = groups[:, None] == np.arange(self._groups)
        self._seats = members.sum(0).max()
        places = groups * self._seats + members.cumsum(0)[members] - 1
        occupants = np.zeros(self._groups * self._seats, np.int64)
        occupants[places] = np.arange(len(groups))

        # How far back each stored token lies. Slots that hold nothing for a row get a negative distance.
        in_prompt = prompt_lengths[groups, None] - np.arange(self._prompt_tokens)
        distances = [
            np.where(in_prompt > 0, in_prompt + ages[:, None], -1),
            ages[:, None] - np.arange(self._own_tokens),
        ]
        tensors = (places, occupants, ages, np.arange(len(ages)), np.concatenate(distances, 1)[:, None, None])
        self._places, self._occupants, self._ages, self._numbers, self._distances = (
            torch.from_numpy(array).to(device) for array in tensors
        )
        self._hidden: dict[int | None, torch.Tensor] = {None: self._distances < 0}

    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule
    ) -> torch.Tensor:
        _, heads, rows, _ = query.shape
        own_keys, own_values = self._rows.view(layer, (key, value), rows, self._own_tokens)
        own_keys[self._numbers, :, self._ages] = key[0].transpose(0, 1)
        own_values[self._numbers, :, self._ages] = value[0].transpose(0, 1)
        prompt_keys, prompt_values = self._prompts.view(layer, (key, value), self._groups, self._prompt_tokens)

        query = query[0].transpose(0, 1).unflatten(1, (key.shape[1], -1))  # [row, key head, its query heads, width]
        products = torch.cat([self._per_group(query, prompt_keys.mT), query @ own_keys.mT], -1)
        if rule.window not in self._hidden:
            self._hidden[rule.window] = self._hidden[None] | (self._distances >= (rule.window or 0))
        weights = rule.weigh(products.view(rows, heads, 1, -1), self._hidden[rule.window])
        on_prompt, on_own = weights.to(value.dtype).view(products.shape).tensor_split([self._prompt_tokens], -1)
        return (self._per_group(on_prompt, prompt_values) + on_own @ own_values).reshape(1, rows, heads, -1)

    def _per_group(self, rows: torch.Tensor, prompts: torch.Tensor) -> torch.Tensor:
        """Multiply each row by its prompt's matrix."""
        seated = rows[self._occupants].unflatten(0, (self._groups, self._seats)).transpose(1, 2).flatten(2, 3)
        product = (seated @ prompts).unflatten(2, (self._seats, -1))
        return product.transpose(1, 2).flatten(0, 1)[self._places]
