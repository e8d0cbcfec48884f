"""Prefill: the keys, values and states of prompts, before a token is decoded. Many prompts take one packed pass."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from abreast.data.images import cut_after
from abreast.data.plan import MIN_SHARED_PREFIX
from abreast.data.sample import common_length
from abreast.model.attention import AttentionParams
from abreast.model.introspection import vocab_size
from abreast.model.kernels.attention import Segment, TreeAttention, concat_kv
from abreast.model.network import Policy
from abreast.model.packing import Prefix, graft, pack
from abreast.model.states import TreeStates
from abreast.model.vision import packed_positions

# A prompt's tokens, and a prefix of them that is known already, if any is.
Prefill = tuple[np.ndarray, Prefix | None]

# A pass takes this many elements of hidden states: on a GPU, 32,768 tokens at a width of 1,024.
PASS_ELEMENTS = {"cpu": 2**21, "other": 2**25}
MIN_PASS_TOKENS = 1024


@dataclass
class Prefiller:
    """Use it inside `policy.running`."""

    policy: Policy

    def compute(self, prompts: list[Prefill]) -> list[Prefix]:
        """A prefix for each prompt's tokens, in as few passes as the token budget allows."""
        tokens, known = [tokens for tokens, _ in prompts], [past or Prefix(0) for _, past in prompts]
        # In this order, no earlier prompt shares more with a prompt than the one just before it.
        waiting = sorted(range(len(prompts)), key=lambda index: _identity(tokens[index]))
        self.policy.read_ahead(tokens[index][known[index].length :] for index in waiting)
        while waiting := [index for index in waiting if known[index].length < len(tokens[index])]:
            batch = _fill_pass([(tokens[index], known[index]) for index in waiting], self._budget)
            prefixes = prefill(self.policy, batch)
            for index, prefix in zip(waiting, prefixes, strict=False):
                known[index] = prefix
            # One object for each length, since `prefill` packs the prompts of one past together.
            last_tokens, last, truncate = batch[-1][0], prefixes[-1], functools.cache(prefixes[-1].truncate)
            for index in waiting[len(batch) :]:
                shared = common_length(tokens[index], last_tokens)
                if shared >= known[index].length + MIN_SHARED_PREFIX and last.can_truncate(shared):
                    known[index] = truncate(shared)
        return known

    @property
    def _budget(self) -> int:
        """The most tokens in a pass. A model that applies its head itself makes logits for all of them."""
        head = self.policy.head.linear
        width = vocab_size(self.policy.model) if head is None else head.in_features
        return max(MIN_PASS_TOKENS, PASS_ELEMENTS.get(self.policy.device.type, PASS_ELEMENTS["other"]) // width)


def _fill_pass(prompts: list[tuple[np.ndarray, Prefix]], budget: int) -> list[Prefill]:
    """The first prompts, with at most `budget` tokens to compute. A prompt that exceeds it alone is cut short."""
    batch: list[Prefill] = []
    previous: dict[Prefix | None, np.ndarray] = {}
    for tokens, prefix in prompts:
        past = prefix if prefix.length else None
        shared = common_length(tokens, previous.get(past, tokens[:0]))
        start = shared if shared >= prefix.length + MIN_SHARED_PREFIX else prefix.length
        if len(tokens) - start > budget:
            return batch or [(tokens[: cut_after(tokens, start + budget)], past)]
        batch.append((tokens, past))
        previous[past] = tokens
        budget -= len(tokens) - start
    return batch


def prefill(policy: Policy, prompts: list[Prefill]) -> list[Prefix]:
    """One pass over the prompts' new tokens. Those that follow the same past, or none, form a prefix tree."""
    members: dict[Prefix | None, list[int]] = {}
    for index, (_, past) in enumerate(prompts):
        members.setdefault(past, []).append(index)
    pasts = [past for past in members if past]

    # A layer's keys lie end to end: each past's, then each tree's.
    past_offsets = np.cumsum([0, *(past.length for past in pasts)])
    trees, segments, key_indices, own_indices = [], list[Segment](), {}, {}
    offset = past_offsets[-1]
    for past, indices in members.items():
        start, number = (past.length, pasts.index(past)) if past else (0, None)
        tree = pack([prompts[index][0][start:] for index in indices], start)
        in_past = np.arange(start) + past_offsets[number or 0]
        for index, in_tree in zip(indices, tree.indices, strict=True):
            key_indices[index] = np.append(in_past, offset + in_tree)
            own_indices[index] = offset - past_offsets[-1] + in_tree
        segments += graft(tree.segments, len(pasts) + len(segments), number)
        trees.append(tree)
        offset += len(tree.tokens)

    view = _PrefillView(segments, pasts, [key_indices[index] for index in range(len(prompts))], policy.device)
    tokens = np.concatenate([tree.tokens for tree in trees])
    positions = np.concatenate([tree.positions for tree in trees])
    sequences = [prompts[index][0] for index in own_indices]
    positions = packed_positions(policy.model, sequences, list(own_indices.values()), positions)
    policy.run_packed(tokens, positions, view, output_indices=np.zeros(0, np.int64))
    return view.prefixes


class _PrefillView:
    """An `AttentionView` that fills a prefix for each of `key_indices`, with the keys and values at those indices.

    A prompt ends where a segment does, so its states are that segment's.
    """

    def __init__(
        self, segments: list[Segment], pasts: list[Prefix], key_indices: list[np.ndarray], device: torch.device
    ) -> None:
        self.prefixes = [Prefix(len(indices)) for indices in key_indices]
        self._attention, self._pasts = TreeAttention(segments), pasts
        self._key_indices = torch.from_numpy(np.concatenate(key_indices)).to(device, non_blocking=True)
        stops = sum(past.length for past in pasts) + np.cumsum([segment.length for segment in segments])
        last_segments = np.searchsorted(stops, [indices[-1] for indices in key_indices], side="right").tolist()
        ends = [(segment, prefix.store_state) for segment, prefix in zip(last_segments, self.prefixes, strict=True)]
        self.states = TreeStates(segments, [past.states for past in pasts], ends)

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        pasts, lengths = [past.layers[layer] for past in self._pasts], [prefix.length for prefix in self.prefixes]
        keys, values = (
            tensor.index_select(2, self._key_indices).split(lengths, 2) for tensor in concat_kv([*pasts, (key, value)])
        )
        for prefix, *pair in zip(self.prefixes, keys, values, strict=True):
            prefix.store(layer, *pair)
        return self._attention(query, key, value, params, pasts)


def _identity(tokens: np.ndarray) -> bytes:
    return tokens.astype(np.int32, copy=False).tobytes()
