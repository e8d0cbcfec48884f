"""Attention over a layout, and over a prefix that several micro-batches share."""

import torch
from torch import nn

from abreast.model.attention import Rule
from abreast.model.layout import Segment

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


class Prefix:
    """The keys and values of tokens that were computed once.

    Micro-batches attend to detached copies, where gradients gather. `backward` then sends the sum through the
    prefix's own graph, so it too is run once.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.layers: dict[nn.Module, KeysAndValues] = {}
        self._links: list[tuple[torch.Tensor, torch.Tensor]] = []

    def keep(self, layer: nn.Module, key: torch.Tensor, value: torch.Tensor) -> None:
        if layer not in self.layers:  # activation checkpointing runs a layer twice
            self.layers[layer] = (self._copy(key), self._copy(value))

    def backward(self) -> None:
        reached = [(source, copy.grad) for source, copy in self._links if copy.grad is not None]
        if reached:
            torch.autograd.backward([source for source, _ in reached], [gradient for _, gradient in reached])

    def _copy(self, source: torch.Tensor) -> torch.Tensor:
        copy = source.detach().requires_grad_(source.requires_grad)
        self._links.append((source, copy))
        return copy


class TreeView:
    """Each segment attends to the prefix, its ancestors and itself. No mask spans the whole micro-batch."""

    def __init__(self, segments: list[Segment], *, after: Prefix | None = None, into: Prefix | None = None) -> None:
        self._segments, self._after, self._into = segments, after, into
        self._masks: dict[tuple[int, int, int | None], torch.Tensor] = {}

    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule
    ) -> torch.Tensor:
        if self._into:
            self._into.keep(layer, key, value)
        # One split has one backward. Slices would each fill a gradient the size of the whole.
        lengths = [segment.length for segment in self._segments]
        queries, keys, values = (tensor.split(lengths, 2) for tensor in (query, key, value))
        before = [self._after.layers[layer]] if self._after else []
        outputs = []
        for number, segment in enumerate(self._segments):
            seen = before + [(keys[part], values[part]) for part in (*segment.ancestors, number)]
            joined = seen[0] if len(seen) == 1 else [torch.cat(parts, 2) for parts in zip(*seen, strict=True)]
            outputs.append(self._causal(queries[number], joined[0], joined[1], rule).transpose(1, 2))
        return torch.cat(outputs, 1)

    def _causal(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule) -> torch.Tensor:
        """Attention of the last tokens of a sequence to all of it."""
        rows, columns = query.shape[2], key.shape[2]
        window = rule.window if rule.window and rule.window < columns else None
        repeats = query.shape[1] // key.shape[1]
        if rule.softcap or rule.sinks is not None:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
            hidden = ~self._visible(rows, columns, window, query.device)
            return rule.weigh(query @ key.mT, hidden).to(value.dtype) @ value
        mask = None if rows == columns and not window else self._visible(rows, columns, window, query.device)
        if repeats > 1 and query.device.type != "cpu":
            # A GPU's memory-saving kernels take a mask or grouped heads, but not both.
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        return nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            mask,
            rule.dropout,
            mask is None,
            scale=rule.scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )

    def _visible(self, rows: int, columns: int, window: int | None, device: torch.device) -> torch.Tensor:
        if (rows, columns, window) not in self._masks:
            visible = torch.ones(rows, columns, dtype=torch.bool, device=device).tril_(columns - rows)
            self._masks[rows, columns, window] = visible.triu_(columns - rows - window + 1) if window else visible
        return self._masks[rows, columns, window]
