"""One decoding step, and what it needs on the device: the caches, copies of weights, and CUDA graphs."""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor

from abreast.log import logger
from abreast.model.capacity import spare_memory_gauge, total_memory
from abreast.model.introspection import has_user_hooks
from abreast.model.kernels.decode_attention import DecodeGrid, decode_attention
from abreast.model.kernels.decoding import DecodingWeights
from abreast.model.network import Policy
from abreast.model.routing import Choices
from abreast.rollout.cache import DecodeShape, DecodeStates, DecodeView, KVCache, StateCache
from abreast.rollout.graphs import GraphRunner, pad_shape, with_fewer_rows

# Frozen weights are copied for decoding, with any adapter merged, if the copy takes at most this share of all memory.
COPY_SHARE = 1 / 4
# A decoder outlasts its batch if it takes at most this share of what training would have left for activations.
KEPT_SHARE = 1 / 3
_FIRST_COMPLETION_TOKENS = 1024  # that a graph's cache has room for at first, if completions may get so long
_log_once = functools.cache(logger.info)


class Decoder:
    """Use it inside `policy.running(decode=decoder.weights)`. On a GPU it can serve one batch after another."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.prompt_cache, self.completion_cache, self.state_cache = KVCache(), KVCache(), StateCache()
        self._experts = StateCache()  # where a step leaves its routers' choices, at an address that graphs can hold
        caches = self.prompt_cache, self.completion_cache, self.state_cache, self._experts
        self.weights = DecodingWeights(copies_frozen=_has_room_for_a_copy(policy))
        self._addresses = _addresses(policy)
        self._largest = DecodeShape(0, 0, 0, 0, 0)
        self._graphs = None
        if _can_use_graphs(policy):
            self._graphs = GraphRunner(policy.model, policy.dtype, lambda: sum(cache.reallocations for cache in caches))

    @property
    def cache_bytes(self) -> int:
        return self.prompt_cache.nbytes + self.completion_cache.nbytes + self.state_cache.nbytes

    def is_worth_keeping(self) -> bool:
        """Whether to hold on to its memory while the policy trains, so that the next batch records no graphs."""
        policy = self.policy
        if not (self._graphs and self._graphs.enabled) or policy.sharded or policy.recompute_every == 0:
            return False
        held = self.cache_bytes + self.weights.nbytes
        # For gradients and moments, which may not exist yet.
        reserve = 3 * sum(weight.nbytes for weight in policy.model.parameters() if weight.requires_grad)
        return held <= KEPT_SHARE * (spare_memory_gauge(policy.device)() + held - reserve)

    def resume(self, policy: Policy) -> bool:
        """Take up the policy's present weights. Returns False if its graphs cannot serve that policy."""
        same = policy.model is self.policy.model and _addresses(policy) == self._addresses
        if not (same and self._graphs and _can_use_graphs(policy)):
            return False
        self.policy = policy
        self.weights.refresh()
        self._graphs.distrust()
        return True

    def step(self, shape: DecodeShape, table: np.ndarray, max_tokens: int) -> Tensor:
        """The next logits, [row, vocabulary], of completions that have at most `max_tokens`.

        For each row, `table` has its last token, its group, its place in that, its prompt's and its own length, and
        its position id.
        """
        rows, ahead = shape.rows, []
        graphs = self._graphs if self._graphs and self._graphs.enabled else None
        if graphs and decode_attention.failed:
            shape = pad_shape(shape)
        elif graphs:
            shape = self._grow(pad_shape(shape), max_tokens)
            ahead = with_fewer_rows(shape)
        tokens, groups, members, prompt_lengths, offsets, positions = table
        padded = np.zeros((6, shape.rows), np.int64)  # a padding row of zeros is harmless: it writes to a free slot
        padded[:, :rows] = (
            tokens,
            groups * shape.group_size + members,
            prompt_lengths,
            offsets,
            positions,
            np.ones(rows),
        )
        inputs = torch.from_numpy(padded).to(self.policy.device, non_blocking=True)
        hidden = graphs.run(self._forward, shape, inputs, ahead) if graphs else self._forward(shape, inputs)
        return self.policy.head.sampling_logits(hidden[:rows])

    def chosen_experts(self, rows: int) -> np.ndarray:
        """[row, layer, k], in the last step. It needs `policy.sampler_routing`."""
        return self._experts.layers[self.policy.model][:rows].cpu().numpy().astype(np.int16)

    def _grow(self, shape: DecodeShape, max_tokens: int) -> DecodeShape:
        """The kernel reads only the tokens that rows have. So sizes other than the rows only double, and seldom."""
        prompt_tokens, completion_tokens = (1 << (size - 1).bit_length() for size in shape[3:])
        completion_tokens = min(max(completion_tokens, _FIRST_COMPLETION_TOKENS), max(max_tokens, shape[4]))
        sizes = *shape[:3], prompt_tokens, completion_tokens
        self._largest = DecodeShape(*map(max, sizes, self._largest))
        return self._largest._replace(rows=shape.rows)

    def _forward(self, shape: DecodeShape, inputs: Tensor) -> Tensor:
        tokens, cells, prompt_lengths, offsets, positions, commits = inputs
        grid = DecodeGrid(shape.groups, shape.group_size, cells, prompt_lengths, offsets)
        view = DecodeView(
            self.prompt_cache, self.completion_cache, DecodeStates(self.state_cache, commits), shape, grid
        )
        choices = Choices() if self.policy.sampler_routing else None
        hidden = self.policy.run_packed(tokens, positions, view, choices=choices)
        if choices:
            experts = choices.own
            self._experts.reserve(self.policy.model, experts, len(experts)).copy_(experts)
        return hidden


def _can_use_graphs(policy: Policy) -> bool:
    if policy.device.type != "cuda" or not policy.packed:
        return False
    hooked = next((name for name, module in policy.model.named_modules() if has_user_hooks(module)), None)
    if hooked is not None:
        _log_once(f"Decoding uses no CUDA graphs, since a replay would not call the hook on {hooked or 'the model'}.")
    return hooked is None


def _has_room_for_a_copy(policy: Policy) -> bool:
    # A merged adapter rounds differently. Where results must repeat bit for bit, memory may not decide that.
    if torch.are_deterministic_algorithms_enabled():
        return False
    size = policy.model.num_parameters() * policy.dtype.itemsize
    return size <= COPY_SHARE * (total_memory(policy.device) or 0)


def _addresses(policy: Policy) -> list[int]:
    if policy.sharded:
        return []
    return [tensor.data_ptr() for tensor in itertools.chain(policy.model.parameters(), policy.model.buffers())]
