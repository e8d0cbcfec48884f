"""Attention over a layout, and over a prefix that several micro-batches share."""

from typing import Self

import torch
from torch import nn

from abreast.model import causal, varlen
from abreast.model.attention import Rule
from abreast.model.layout import Segment

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


class Prefix:
    """The keys and values of a text's first `length` tokens, computed once. `outputs` are the model's, if wanted.

    Those that follow it use detached copies, where gradients gather. One backward pass from `reached` then sends
    the sum through the prefix's own graph, and on to the copies of any prefix that it follows in turn.
    """

    def __init__(self, length: int, layers: dict[nn.Module, KeysAndValues] | None = None) -> None:
        self.length, self.layers = length, layers or {}
        self.outputs: torch.Tensor | None = None
        self._links: list[tuple[torch.Tensor, torch.Tensor]] = []

    def keep(self, layer: nn.Module, key: torch.Tensor, value: torch.Tensor) -> None:
        if layer not in self.layers:  # activation checkpointing runs a layer twice
            self.layers[layer] = (self.lend(key), self.lend(value))

    def lend(self, source: torch.Tensor) -> torch.Tensor:
        copy = source.detach().requires_grad_(source.requires_grad)
        self._links.append((source, copy))
        return copy

    def reached(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Its tensors that a gradient has come back to, and those gradients."""
        links = [(source, copy.grad) for source, copy in self._links if copy.grad is not None]
        return [source for source, _ in links], [gradient for _, gradient in links]

    def first(self, length: int) -> Self:
        return type(self)(
            length, {layer: (k[:, :, :length], v[:, :, :length]) for layer, (k, v) in self.layers.items()}
        )


class TreeView:
    """Each segment attends to the prefix that the layout comes `after`, to its ancestors and to itself."""

    def __init__(self, segments: list[Segment], *, after: Prefix | None = None, into: Prefix | None = None) -> None:
        self._segments, self._after, self._into = segments, after, into
        self._runs: varlen.Runs | None = None

    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule
    ) -> torch.Tensor:
        before = [self._after.layers[layer]] if self._after else []
        if self._into:
            self._into.keep(layer, *_joined([*before, (key, value)]))
        if not varlen.serves(query, key, value, rule, by_segment):
            return by_segment(self._segments, query, key, value, rule, *before)
        self._runs = self._runs or varlen.Runs(self._segments, self._after.length if self._after else 0, query.device)
        return self._runs.attend(query, *_joined([*before, (key, value)]), rule)


def by_segment(
    segments: list[Segment],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rule: Rule,
    *before: KeysAndValues,
) -> torch.Tensor:
    """The path that runs anywhere: a call for each segment."""
    # One split has one backward. Slices would each fill a gradient the size of the whole.
    lengths = [segment.length for segment in segments]
    queries, keys, values = (tensor.split(lengths, 2) for tensor in (query, key, value))
    outputs = []
    for number, segment in enumerate(segments):
        seen = _joined([*before, *((keys[part], values[part]) for part in (*segment.ancestors, number))])
        outputs.append(causal.attend(queries[number], *seen, rule).transpose(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _joined(parts: list[KeysAndValues]) -> KeysAndValues:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([key for key, _ in parts], 2), torch.cat([value for _, value in parts], 2)
