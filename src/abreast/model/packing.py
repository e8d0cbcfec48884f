"""Sequences packed into a prefix tree, so that tokens they share are computed once, and attention over that tree.

Within a micro-batch, `pack` stores a shared prefix once. Across micro-batches, a `Prefix` holds its keys and values,
and the states of any other layers that mix tokens.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor, nn

from abreast.data.plan import MIN_SHARED_PREFIX
from abreast.data.sample import common_length
from abreast.model.attention import AttentionParams
from abreast.model.kernels.attention import KeysAndValues, Segment, TreeAttention, concat_kv
from abreast.model.states import TreeStates


@dataclass(frozen=True)
class PackedTree:
    """The tokens and position ids of `segments`, end to end. Token `j` of sequence `i` is `tokens[indices[i][j]]`."""

    tokens: np.ndarray
    positions: np.ndarray
    segments: list[Segment]
    indices: list[np.ndarray]


def pack(sequences: list[np.ndarray], start: int = 0) -> PackedTree:
    """Pack sequences of token ids whose first tokens have position `start`."""
    segments: list[Segment] = []
    tokens: list[np.ndarray] = []
    indices = [np.empty(len(sequence), np.int64) for sequence in sequences]
    num_tokens = 0
    # Each node: the sequences that pass through it, how many of their tokens are packed, and the segments of those.
    nodes: list[tuple[list[int], int, tuple[int, ...]]] = [(list(range(len(sequences))), 0, ())]
    while nodes:
        members, depth, ancestors = nodes.pop()
        branches: dict[bytes, list[int]] = {}
        for member in members:
            next_tokens = sequences[member][depth : depth + MIN_SHARED_PREFIX]
            if len(next_tokens):
                branches.setdefault(next_tokens.tobytes(), []).append(member)
        for branch in branches.values():
            length = common_length(*(sequences[member][depth:] for member in branch))
            for member in branch:
                indices[member][depth : depth + length] = np.arange(num_tokens, num_tokens + length)
            nodes.append((branch, depth + length, (*ancestors, len(segments))))
            segments.append(Segment(start + depth, length, ancestors))
            tokens.append(sequences[branch[0]][depth : depth + length])
            num_tokens += length
    positions = [np.arange(segment.position, segment.position + segment.length) for segment in segments]
    return PackedTree(np.concatenate(tokens), np.concatenate(positions), segments, indices)


def graft(segments: list[Segment], first: int, past: int | None) -> list[Segment]:
    """A tree's segments for a pass in which they have the indices from `first` on, and follow the past `past`."""
    root = () if past is None else (past,)
    return [
        segment._replace(ancestors=(*root, *(first + ancestor for ancestor in segment.ancestors)))
        for segment in segments
    ]


class Prefix:
    """What later tokens need of a sequence's first `length` tokens, computed once.

    `layers` has each attention layer's keys and values, [1, head, length, head_dim]. `states` has those of convolutions
    and recurrent layers after the last token. `outputs` has the head's inputs, [length, hidden], if the prefix holds
    loss positions.

    All of these are detached leaves, in which the gradients of the passes that follow the prefix accumulate. One
    `torch.autograd.backward(*prefix.gradients())` then sends the sum through the prefix's own graph, and on to the
    leaves of any prefix that it follows in turn.
    """

    def __init__(
        self,
        length: int,
        layers: dict[nn.Module, KeysAndValues] | None = None,
        states: dict[nn.Module, Tensor] | None = None,
    ) -> None:
        self.length = length
        self.layers, self.states = layers or {}, states or {}
        self.outputs: Tensor | None = None
        self._leaves: list[tuple[Tensor, Tensor]] = []

    def store(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        if layer not in self.layers:  # activation checkpointing runs a layer twice
            self.layers[layer] = (self.detach(key), self.detach(value))

    def store_state(self, layer: nn.Module, state: Tensor) -> None:
        if layer not in self.states:
            self.states[layer] = self.detach(state)

    def detach(self, tensor: Tensor) -> Tensor:
        """A leaf with the tensor's values, whose gradient `gradients` will report."""
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        self._leaves.append((tensor, leaf))
        return leaf

    def gradients(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors whose leaves have a gradient, and those gradients."""
        pairs = [(tensor, leaf.grad) for tensor, leaf in self._leaves if leaf.grad is not None]
        return [tensor for tensor, _ in pairs], [gradient for _, gradient in pairs]

    def can_truncate(self, length: int) -> bool:
        """A state cannot be taken back to an earlier token."""
        return length == self.length or not self.states

    def truncate(self, length: int) -> Self:
        """A new prefix of the first `length` tokens."""
        assert self.can_truncate(length)
        layers = {layer: (key[:, :, :length], value[:, :, :length]) for layer, (key, value) in self.layers.items()}
        return type(self)(length, layers, self.states)


class TreeView:
    """An `AttentionView` in which each segment attends to `past`, to its ancestors and to itself.

    With `store_in`, the pass computes that prefix: each layer's keys and values, after those of `past`, go there,
    and so do the states.
    """

    def __init__(self, segments: list[Segment], *, past: Prefix | None = None, store_in: Prefix | None = None) -> None:
        self._past, self._store_in = past, store_in
        segments = graft(segments, first=1, past=0) if past else segments
        self._attention = TreeAttention(segments)
        ends = [(len(segments) - 1, store_in.store_state)] if store_in else []
        self.states = TreeStates(segments, [past.states] if past else [], ends)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        pasts = [self._past.layers[layer]] if self._past else []
        if self._store_in:
            self._store_in.store(layer, *concat_kv([*pasts, (key, value)]))
        return self._attention(query, key, value, params, pasts)
