"""Continuous batching on the training weights: finished sequences leave the batch, and waiting groups join it."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from abreast.data.plan import MIN_SHARED_PREFIX
from abreast.data.sample import common_length
from abreast.model.packing import Prefix
from abreast.model.vision import rotary_positions
from abreast.rollout.cache import DecodeShape, KVCache, StateCache, bytes_per_row, bytes_per_token
from abreast.rollout.decoder import Decoder
from abreast.rollout.prefill import Prefiller
from abreast.rollout.sampling import SamplingParams, Sequence, sample_tokens

T = TypeVar("T")
_PREFIX_LOOKBACK = 16  # running groups that are searched for a prefix of a new prompt
# Of free memory. The rest is for the caches' spare capacity, a prefill's activations and the logits.
_CACHE_MEMORY_FRACTION = 0.4


@dataclass
class _Group:
    """Sequences that were admitted with the same tokens. All but the last, which each decodes, are `prefilled`.

    Their position ids are `shift` from their lengths, where images take fewer positions than tokens.
    """

    sequences: list[Sequence]
    prefilled: np.ndarray
    shift: int


@dataclass(eq=False)
class Scheduler:
    """Decodes up to `max_num_seqs` sequences at a time, of at most `max_tokens` each. Use it inside `policy.running`.

    `running[i]` has slot `i` of the completion and state caches, and group `j` has slot `j` of the prompt cache.
    """

    decoder: Decoder
    params: SamplingParams
    max_num_seqs: int
    max_tokens: int
    on_progress: Callable[[], None]

    def __post_init__(self) -> None:
        self.running: list[Sequence] = []
        self._groups: list[_Group] = []
        self._paused: dict[Sequence, Prefix] = {}  # what is cached of sequences that are between two turns
        policy = self.decoder.policy
        self._prompt_cache, self._completion_cache = self.decoder.prompt_cache, self.decoder.completion_cache
        self._state_cache = self.decoder.state_cache
        self.prefiller = Prefiller(policy)
        budget = (_free_bytes(policy.device) + self.decoder.cache_bytes) * _CACHE_MEMORY_FRACTION
        token_bytes = bytes_per_token(policy.model.config, policy.dtype)
        self._max_cached_tokens = budget / token_bytes
        self._state_tokens = bytes_per_row(policy.model.config) / token_bytes  # as many take the room of a row's states

    def run(self, groups: list[list[Sequence]], on_turn_end: Callable[[Sequence], bool]) -> None:
        """Generate a turn of each sequence. If `on_turn_end` returns True, keep its keys and values for another."""
        waiting = deque((group, self._paused.pop(group[0], None)) for group in groups)
        self._paused.clear()
        while waiting or self.running:
            if count := self._count_admissible(group for group, _ in waiting):
                self.admit([waiting.popleft() for _ in range(count)])
                self.on_progress()

            sample_tokens(self.running, self.decode(), self.params)
            if self.decoder.policy.sampler_routing:
                for sequence, experts in zip(self.running, self.decoder.chosen_experts(len(self.running)), strict=True):
                    sequence.experts.append(experts)

            finished = [sequence for sequence in self.running if sequence.is_finished(self.params)]
            self._paused |= {sequence: self._copy_cache(sequence) for sequence in finished if on_turn_end(sequence)}
            if finished:
                self._remove(set(finished))
            self.on_progress()

    def admit(self, groups: list[tuple[list[Sequence], Prefix | None]]) -> None:
        """Prefill groups together. What a group's own prefix or a running prompt holds is not computed again."""
        prompts: dict[int, tuple[np.ndarray, Prefix | None]] = {}
        for slot, (group, past) in enumerate(groups, len(self._groups)):
            tokens = group[0].all_tokens[:-1]
            prompts[slot] = tokens, past.truncate(min(past.length, len(tokens))) if past else self._find_prefix(tokens)
        prefixes = {slot: known for slot, (_, known) in prompts.items() if known}
        missing = [slot for slot, (tokens, known) in prompts.items() if len(tokens) > (known.length if known else 0)]
        if missing:
            prefixes.update(zip(missing, self.prefiller.compute([prompts[slot] for slot in missing]), strict=True))
        self._prompt_cache.write(prefixes)
        states = (prefixes[slot].states if slot in prefixes else {} for slot in prompts)
        self._state_cache.fork(len(self.running), [*zip(states, (len(group) for group, _ in groups), strict=True)])
        for (group, _), (tokens, _) in zip(groups, prompts.values(), strict=True):
            self._groups.append(_Group(list(group), tokens, rotary_positions(self.decoder.policy.model, tokens).shift))
            self.running += group

    def decode(self) -> Tensor:
        """The next logits of the running sequences, [sequence, vocabulary]."""
        running = self.running
        grid = {
            sequence: (slot, member)
            for slot, group in enumerate(self._groups)
            for member, sequence in enumerate(group.sequences)
        }
        slots, members = np.array([grid[sequence] for sequence in running]).T
        prompt_lengths = np.array([len(group.prefilled) for group in self._groups])[slots]
        offsets = np.array([len(sequence.prompt) + len(sequence.tokens) - 1 for sequence in running]) - prompt_lengths
        tokens = [sequence.tokens[-1] if sequence.tokens else sequence.prompt[-1] for sequence in running]

        shape = DecodeShape(
            rows=len(running),
            groups=len(self._groups),
            group_size=int(members.max()) + 1,
            prompt_tokens=int(prompt_lengths.max()),
            completion_tokens=int(offsets.max()) + 1,
        )
        positions = prompt_lengths + offsets + np.array([group.shift for group in self._groups])[slots]
        table = np.array([tokens, slots, members, prompt_lengths, offsets, positions])
        return self.decoder.step(shape, table, max(self.max_tokens, self.params.max_new_tokens))

    def _count_admissible(self, waiting: Iterable[list[Sequence]]) -> int:
        """How many groups fit, even if every sequence grows to its full length. An empty batch takes any one."""
        count, rows = 0, len(self.running)
        longest_prompt = max((len(group.prefilled) for group in self._groups), default=0)
        for group in waiting:
            rows += len(group)
            longest_prompt = max(longest_prompt, len(group[0].prompt) + len(group[0].tokens))
            tokens = rows * (self.max_tokens + self._state_tokens) + (len(self._groups) + count + 1) * longest_prompt
            if rows > len(group) and (rows > self.max_num_seqs or tokens > self._max_cached_tokens):
                break
            count += 1
        return count

    def _find_prefix(self, tokens: np.ndarray) -> Prefix | None:
        """The longest prefix of `tokens` that a recent group has in the cache, if it is worth reusing."""
        if self._state_cache.layers:  # the states after a prompt are gone, once its rows have moved on
            return None
        slots = range(len(self._groups))[-_PREFIX_LOOKBACK:]
        matches = ((common_length(tokens, self._groups[slot].prefilled), slot) for slot in slots)
        length, slot = max(matches, default=(0, 0))
        return Prefix(length, self._prompt_cache.read(slot, length)) if length >= MIN_SHARED_PREFIX else None

    def _copy_cache(self, sequence: Sequence) -> Prefix:
        """The keys, values and states of all its tokens but the last, which has just been sampled."""
        slot, group = next((slot, group) for slot, group in enumerate(self._groups) if sequence in group.sequences)
        length = len(sequence.prompt) + len(sequence.tokens) - 1
        prompt = self._prompt_cache.read(slot, len(group.prefilled))
        row = self.running.index(sequence)
        completion = self._completion_cache.read(row, length - len(group.prefilled))
        layers = {}
        for layer, (keys, values) in completion.items():
            prompt_keys, prompt_values = prompt[layer]
            layers[layer] = torch.cat([prompt_keys, keys], 2), torch.cat([prompt_values, values], 2)
        return Prefix(length, layers, self._state_cache.read(row))

    def _remove(self, finished: set[Sequence]) -> None:
        for group in self._groups:
            group.sequences = [sequence for sequence in group.sequences if sequence not in finished]
        keep = [sequence not in finished for sequence in self.running]
        _compact(self.running, keep, self._completion_cache, self._state_cache)
        _compact(self._groups, [bool(group.sequences) for group in self._groups], self._prompt_cache)


def _compact(items: list[T], keep: list[bool], *caches: KVCache | StateCache) -> None:
    """Drop items and their cache slots. The last items fill the holes, so that the others need not move."""
    count = sum(keep)
    holes = [slot for slot in range(count) if not keep[slot]]
    sources = [slot for slot in range(count, len(items)) if keep[slot]]
    for cache in caches if holes else ():
        cache.copy_slots(sources, holes)
    for hole, source in zip(holes, sources, strict=True):
        items[hole] = items[source]
    del items[count:]


def _free_bytes(device: torch.device) -> float:
    # Where results must repeat bit for bit, the memory that happens to be free may not decide what is batched.
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return math.inf
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
