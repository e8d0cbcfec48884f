"""What layers other than attention carry from token to token: a convolution's last inputs, and a recurrent state.

A `StateView` is to them what an `AttentionView` is to attention. It knows which token follows which.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from abreast.model.kernels.attention import Segment
from abreast.model.kernels.scan import ScanInputs, Sequences, scan

# From [batch, reach + token, channel] to [batch, token, ...]. A token's output depends on it and the `reach` before it.
Windowed = Callable[[Tensor], Tensor]
States = Mapping[nn.Module, Tensor]  # after some token: [1, reach, channel] or [1, head, key_dim, value_dim]


class StateView(Protocol):
    def slide(self, layer: nn.Module, inputs: Tensor, reach: int, function: Windowed, /) -> Tensor:
        """Apply `function` along each sequence of `inputs` [token, channel]. Zeros come before a first token."""

    def scan(self, layer: nn.Module, inputs: ScanInputs, /) -> Tensor:
        """The outputs of `kernels.scan`'s recurrence, [token, head, value_dim]."""


class _Spacing(NamedTuple):
    """The segments, each after a copy of the `reach` tokens before it. All are indices into what came before."""

    sources: Tensor  # into zeros, then the pasts' last tokens, then the pass's tokens
    outputs: Tensor  # into the function's outputs
    tails: Tensor  # into the spaced tokens: the last `reach` up to each end


class _Level(NamedTuple):
    """The segments at one depth of the tree, which do not depend on each other."""

    segments: list[int]
    sequences: Sequences
    parents: Tensor  # indices into the level before, or for the roots into zeros followed by the pasts


class TreeStates:
    """A `StateView` in which a segment starts from its parent's state, and sends its gradient back through that.

    The segments' `ancestors` count `pasts` first. `ends` has, for some segments, a function that takes their states.
    """

    def __init__(
        self,
        segments: list[Segment],
        pasts: Sequence[States] = (),
        ends: Sequence[tuple[int, Callable[[nn.Module, Tensor], None]]] = (),
    ) -> None:
        self._segments, self._pasts, self._ends = segments, pasts, ends
        # As indices into zeros, the pasts and the segments.
        self._parents = [1 + segment.ancestors[-1] if segment.ancestors else 0 for segment in segments]
        self._spacing = functools.cache(functools.partial(_space, segments, self._parents, len(pasts), ends))
        self._levels = functools.cache(functools.partial(_arrange, segments, self._parents, len(pasts)))

    def slide(self, layer: nn.Module, inputs: Tensor, reach: int, function: Windowed) -> Tensor:
        before = [inputs.new_zeros(reach, inputs.shape[1]), *(past[layer].squeeze(0) for past in self._pasts)]
        spacing = self._spacing(reach, inputs.device)
        if len(self._segments) == 1:
            spaced = torch.cat([before[self._parents[0]], inputs])
            outputs = function(spaced.unsqueeze(0)).squeeze(0)
        else:
            spaced = torch.cat([*before, inputs]).index_select(0, spacing.sources)
            outputs = function(spaced.unsqueeze(0)).squeeze(0).index_select(0, spacing.outputs)
        if self._ends:
            tails = spaced.index_select(0, spacing.tails).unflatten(0, (len(self._ends), reach))
            for (_, store), tail in zip(self._ends, tails.split(1), strict=True):
                store(layer, tail)
        return outputs

    def scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        levels, order = self._levels(inputs.value.device)
        sizes = [int(level.sequences.lengths.sum()) for level in levels]

        def by_level(tokens: Tensor | None) -> Sequence[Tensor | None]:
            if tokens is None or len(levels) == 1:
                return [tokens] * len(levels)
            return (tokens if order is None else tokens.index_select(0, order[0])).split(sizes)

        pasts = [past[layer] for past in self._pasts]
        states = torch.cat([torch.zeros_like(pasts[0]), *pasts]) if pasts else None
        outputs = []
        for level, *parts in zip(levels, *map(by_level, inputs), strict=True):
            initial = None if states is None else states.index_select(0, level.parents)
            output, states = scan(ScanInputs._make(parts), initial, level.sequences)
            outputs.append(output)
            for segment, store in self._ends:
                if segment in level.segments:
                    store(layer, states.narrow(0, level.segments.index(segment), 1))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if order is None else output.index_select(0, order[1])


def _space(
    segments: list[Segment],
    parents: list[int],
    num_pasts: int,
    ends: Sequence[tuple[int, object]],
    reach: int,
    device: torch.device,
) -> _Spacing:
    spans = _spans([reach] * (1 + num_pasts) + [segment.length for segment in segments])
    for index, parent in enumerate(parents, 1 + num_pasts):
        spans[index] = np.append(spans[parent][len(spans[parent]) - reach :], spans[index])
    places = _spans([reach + segment.length for segment in segments])
    outputs = [place[: segment.length] for place, segment in zip(places, segments, strict=True)]
    tails = [places[end][segments[end].length :] for end, _ in ends]
    return _Spacing(*(_to_device(parts, device) for parts in (spans[1 + num_pasts :], outputs, tails)))


def _arrange(
    segments: list[Segment], parents: list[int], num_pasts: int, device: torch.device
) -> tuple[list[_Level], tuple[Tensor, Tensor] | None]:
    """The tree's levels. If their tokens are not in the pass's order, also the permutation to theirs, and back."""
    levels: list[_Level] = []
    previous = {index: index for index in range(1 + num_pasts)}
    while members := [index for index, parent in enumerate(parents) if parent in previous]:
        sequences = Sequences([segments[member].length for member in members], device)
        starts = np.array([previous[parents[member]] for member in members])
        levels.append(_Level(members, sequences, _to_device([starts], device)))
        previous = {1 + num_pasts + member: place for place, member in enumerate(members)}
    spans = _spans([segment.length for segment in segments])
    order = np.concatenate([spans[member] for level in levels for member in level.segments])
    if (np.diff(order) == 1).all():
        return levels, None
    return levels, (_to_device([order], device), _to_device([np.argsort(order)], device))


def _spans(lengths: list[int]) -> list[np.ndarray]:
    """The indices of parts that lie end to end."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def _to_device(parts: list[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate([np.zeros(0, np.int64), *parts])).to(device, non_blocking=True)
