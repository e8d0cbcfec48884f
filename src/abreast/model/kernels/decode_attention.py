"""Attention for one new token a row, over the row's own cache and a prompt that it shares with its group."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from abreast.model.attention import AttentionParams
from abreast.model.kernels.attention import KeysAndValues
from abreast.model.kernels.linear import matmul_float32
from abreast.model.kernels.twins import TritonKernel


class DecodeGrid:
    """The rows in a grid of [group, member], so that one matrix product reads a prompt for all its rows.

    Three tensors of shape [row] describe them: `cells` is the flat index in that grid, `prompt_lengths` the number of
    tokens in the prompt's slot, and `offsets` the index of the new token in the row's own slot.
    """

    def __init__(self, groups: int, group_size: int, cells: Tensor, prompt_lengths: Tensor, offsets: Tensor) -> None:
        self.groups, self.group_size = groups, group_size
        self.cells, self.prompt_lengths, self.offsets = cells, prompt_lengths, offsets
        self.rows = torch.arange(len(cells), device=cells.device)
        # Padding rows claim cell 0 too. They come last, so the lowest row wins. An empty cell names the last row.
        self.row_of_cell = cells.new_full([groups * group_size], len(cells) - 1)
        self.row_of_cell.scatter_reduce_(0, cells, self.rows, "amin")
        self._masks: dict[int | None, Tensor] = {}

    @functools.cached_property
    def has_prompt(self) -> Tensor:
        """[row, 1, 1, 1]. A padding row has none."""
        return (self.prompt_lengths > 0)[:, None, None, None]

    def mask(self, prompt_tokens: int, completion_tokens: int, window: int | None) -> Tensor:
        """[row, 1, 1, prompt and completion]: 0 where the new token sees a cached one, and -inf where not."""
        if window not in self._masks:
            arange, offsets = functools.partial(torch.arange, device=self.cells.device), self.offsets[:, None]
            # How far each cached token lies behind the new one. It is negative where the cache holds nothing.
            in_prompt = self.prompt_lengths[:, None] - arange(prompt_tokens)
            in_prompt = torch.where(in_prompt > 0, in_prompt + offsets, -1)
            distances = torch.cat([in_prompt, offsets - arange(completion_tokens)], 1)[:, None, None]
            visible = (distances >= 0) & (distances < window) if window else distances >= 0
            self._masks[window] = torch.where(visible, 0.0, -torch.inf)
        return self._masks[window]

    def sparse_mask(self, prompt_keys: Tensor, keys: Tensor, params: AttentionParams) -> Tensor:
        """[row, 1, 1, prompt and completion]: whether the chunk or the indexer lets the new token see a cached one."""
        prompt_tokens, lengths = prompt_keys.shape[2], self.prompt_lengths[:, None]
        columns = torch.arange(prompt_tokens + keys.shape[2], device=keys.device)
        positions = torch.where(columns < prompt_tokens, columns, columns - prompt_tokens + lengths)
        own_positions = self.prompt_lengths + self.offsets
        if params.chunk:
            return (positions // params.chunk == own_positions[:, None] // params.chunk)[:, None, None]
        indexer = params.indexer
        assert indexer
        queries, (_, prompt_keys), (_, keys) = indexer.queries[:, None], indexer.split(prompt_keys), indexer.split(keys)
        products = self.products(queries, prompt_keys, keys)[:, 0]
        by_position = torch.where(columns < lengths, columns, columns - lengths + prompt_tokens)
        products = products.gather(2, by_position.clamp(max=len(columns) - 1)[:, None].expand_as(products))
        return indexer.select(products, own_positions).gather(1, positions)[:, None, None]

    def products(self, query: Tensor, prompt_keys: Tensor, keys: Tensor) -> Tensor:
        """Of `query` [row, key head, its query heads, head_dim] with the prompt's keys and then the row's own."""
        return torch.cat([self.by_group(matmul_float32, query, prompt_keys.mT), matmul_float32(query, keys.mT)], -1)

    def by_group(self, matmul: Callable[[Tensor, Tensor], Tensor], rows: Tensor, prompts: Tensor) -> Tensor:
        """Multiply each of `rows` [row, head, m, k] by its group's matrix in `prompts` [group, head, k, n]."""
        grid = rows.index_select(0, self.row_of_cell).unflatten(0, (self.groups, self.group_size))
        product = matmul(grid.transpose(1, 2).flatten(2, 3), prompts).unflatten(2, (self.group_size, -1))
        return product.transpose(1, 2).flatten(0, 1).index_select(0, self.cells)


def attend_to_caches(
    query: Tensor, prompts: KeysAndValues, completions: KeysAndValues, grid: DecodeGrid, params: AttentionParams
) -> Tensor:
    """`decode_attention`, by its kernel unless a chunk or an indexer may hide some of the caches' tokens."""
    indexer, params = params.indexer, params.within(prompts[0].shape[2] + completions[0].shape[2])
    visible = grid.sparse_mask(prompts[0], completions[0], params) if params.chunk or params.indexer else None
    if indexer:
        prompts, completions = ((indexer.split(keys)[0], values) for keys, values in (prompts, completions))
    if visible is None:
        return decode_attention(query, prompts, completions, grid, params)
    return _masked_attention(query, prompts, completions, grid, params, visible)


@TritonKernel
def decode_attention(
    query: Tensor, prompts: KeysAndValues, completions: KeysAndValues, grid: DecodeGrid, params: AttentionParams
) -> Tensor:
    """[row, head, head_dim] in and out. The caches are [group or row, key head, token, head_dim].

    The kernel reads only the tokens that a row has, however many the caches have room for.
    """
    return _masked_attention(query, prompts, completions, grid, params, None)


def _masked_attention(
    query: Tensor,
    prompts: KeysAndValues,
    completions: KeysAndValues,
    grid: DecodeGrid,
    params: AttentionParams,
    visible: Tensor | None,
) -> Tensor:
    (prompt_keys, prompt_values), (keys, values), (rows, heads, _) = prompts, completions, query.shape
    query = query.unflatten(1, (keys.shape[1], -1))  # [row, key head, its query heads, head_dim]
    scores = grid.products(query, prompt_keys, keys)
    mask = grid.mask(prompt_keys.shape[2], keys.shape[2], params.window)
    if visible is not None:
        mask = mask.where(visible, -torch.inf)
    weights = params.softmax(scores.view(rows, heads, 1, -1), mask).to(values.dtype).view(scores.shape)
    on_prompt, on_completion = weights.tensor_split([prompt_keys.shape[2]], -1)
    output = (on_completion @ values).addcmul_(grid.by_group(torch.matmul, on_prompt, prompt_values), grid.has_prompt)
    return output.reshape(rows, heads, -1)
