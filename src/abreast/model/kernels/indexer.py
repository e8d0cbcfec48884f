"""Sparse attention in which an indexer chooses each query's keys, in groups of consecutive tokens."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Indexer:
    """A query sees the `budget // group_size` whole groups that score best, and the tokens after the last whole one.

    `queries` are [token, index head, width]. A group is scored by the index key of its last token. Those are the last
    `width` channels of attention's keys, so prefixes and caches hold them like any other.
    """

    queries: Tensor
    budget: int
    group_size: int

    def sees_all(self, num_keys: int) -> bool:
        return num_keys // self.group_size <= self.budget // self.group_size

    def split(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """From [batch, head, token, channel] to attention's own keys, and the index keys, [batch, 1, token, width]."""
        width = self.queries.shape[-1]
        return key[..., :-width], key[:, :1, :, -width:].detach()

    def select(self, products: Tensor, positions: Tensor) -> Tensor:
        """Which keys the queries at `positions` may see, [query, key]. It leaves later keys to the causal mask.

        `products` are [query, index head, key], of the index queries and keys. Key `j` is the one at position `j`.
        """
        size, keys = self.group_size, torch.arange(products.shape[-1], device=products.device)
        whole_groups = (positions[:, None] + 1) // size
        scores = products[..., size - 1 :: size].relu().sum(1)
        scores = scores.masked_fill(keys[: scores.shape[1]] >= whole_groups, -torch.inf)
        best = scores.topk(min(self.budget // size, scores.shape[1])).indices
        chosen = scores.new_zeros(len(scores), scores.shape[1] + 1, dtype=torch.bool).scatter_(1, best, True)
        return chosen.index_select(1, keys // size) | (keys // size >= whole_groups)
