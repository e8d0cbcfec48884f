"""Attention over packed segments: a call for each segment on any device, or one variable-length call on a GPU.

Queries, keys and values are [1, head, token, head_dim], and keys and values may have fewer heads than queries.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.utils.checkpoint import checkpoint

from abreast.model.attention import AttentionParams
from abreast.model.kernels.check import KernelCheck
from abreast.model.kernels.linear import matmul_float32

KeysAndValues = tuple[Tensor, Tensor]

# Where a kernel needs a mask, or there is no kernel, this many queries are taken at a time.
QUERY_CHUNK = 256
# torch 2.11 takes grouped heads unasked, and has no such argument.
_varlen_attn: Callable[..., object] = (
    functools.partial(varlen.varlen_attn, enable_gqa=True)
    if "enable_gqa" in (varlen.varlen_attn.__kwdefaults__ or ())
    else varlen.varlen_attn
)
_varlen_checks: dict[tuple[torch.dtype, int, int, int, bool], KernelCheck] = {}


class Segment(NamedTuple):
    """Consecutive tokens that attend causally to each other, and to all tokens of their `ancestors`.

    `position` is the position id of its first token. `ancestors` are indices into a pass's pasts followed by its
    segments, where a past is keys and values that an earlier pass has computed.
    """

    position: int
    length: int
    ancestors: tuple[int, ...]


def concat_kv(parts: list[KeysAndValues]) -> KeysAndValues:
    if len(parts) == 1:
        return parts[0]
    return torch.cat([key for key, _ in parts], 2), torch.cat([value for _, value in parts], 2)


class TreeAttention:
    """Attention for all layers of a pass over `segments`, by the fastest way that serves each."""

    def __init__(self, segments: list[Segment]) -> None:
        self._segments = segments
        self._longest = max(segment.position + segment.length for segment in segments)
        self._varlen: VarlenAttention | None = None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, pasts: Sequence[KeysAndValues] = ()
    ) -> Tensor:
        """Returns [1, token, head, head_dim]."""
        if params.bidirectional:
            causal = self(query, key, value, replace(params, bidirectional=()), pasts)
            return _with_bidirectional_spans(causal, self._segments, query, key, value, params, pasts)
        indexer, params = params.indexer, params.within(self._longest)
        if indexer and not params.indexer:
            (key, _), pasts = indexer.split(key), [(indexer.split(keys)[0], values) for keys, values in pasts]
        if not can_use_varlen(query, key, value, params):
            return segment_attention(self._segments, query, key, value, params, pasts)
        if self._varlen is None:
            self._varlen = VarlenAttention(self._segments, [past.shape[2] for past, _ in pasts], query.device)
        return self._varlen(query, key, value, params, pasts)


# The plain path


def segment_attention(
    segments: list[Segment],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    pasts: Sequence[KeysAndValues] = (),
) -> Tensor:
    """Returns [1, token, head, head_dim]."""
    # One split has one backward. Slices would each fill a gradient the size of the whole.
    lengths = [segment.length for segment in segments]
    queries, keys, values = (
        tensor.split(lengths, 2) if len(lengths) > 1 else [tensor] for tensor in (query, key, value)
    )
    parts = [*pasts, *zip(keys, values, strict=True)]
    outputs = []
    for index, (segment, own) in enumerate(zip(segments, _split_params(params, lengths), strict=True)):
        visible = concat_kv([parts[part] for part in (*segment.ancestors, len(pasts) + index)])
        outputs.append(causal_attention(queries[index], *visible, own).transpose(1, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _with_bidirectional_spans(
    causal: Tensor,
    segments: list[Segment],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    pasts: Sequence[KeysAndValues],
) -> Tensor:
    """`causal` [1, token, head, head_dim], with each span's queries seeing all of it. A span lies in one segment."""
    lengths = [segment.length for segment in segments]
    starts = np.cumsum([0, *lengths])
    parts = [*pasts, *zip(key.split(lengths, 2), value.split(lengths, 2), strict=True)]
    outputs, done = [], 0
    for start, stop in params.bidirectional:
        index = int(np.searchsorted(starts, start, side="right")) - 1
        own = key[:, :, starts[index] : stop], value[:, :, starts[index] : stop]
        keys, values = concat_kv([*(parts[part] for part in segments[index].ancestors), own])
        mask = query.new_zeros(stop - start, keys.shape[2])
        if params.window:
            mask = (mask - torch.inf).tril(keys.shape[2] - len(mask) - params.window)
        outputs += [causal[:, done:start], _attend(query[:, :, start:stop], keys, values, mask, params).transpose(1, 2)]
        done = stop
    return torch.cat([*outputs, causal[:, done:]], 1)


def _split_params(params: AttentionParams, lengths: list[int]) -> list[AttentionParams]:
    """For runs of so many queries. An indexer has something for each."""
    if not (indexer := params.indexer):
        return [params] * len(lengths)
    return [replace(params, indexer=replace(indexer, queries=part)) for part in indexer.queries.split(lengths)]


def causal_attention(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """A sequence's last tokens attend to all of it. Returns [1, head, query, head_dim].

    No mask or weights are ever made for all queries at once, so memory grows linearly with the length.
    """
    num_queries, num_keys = query.shape[2], key.shape[2]
    if params.chunk:
        return _chunked_attention(query, key, value, params.chunk, replace(params, chunk=None))
    window = params.window if params.window and params.window < num_keys else None
    if params.is_plain and not (window or params.indexer) and num_queries == num_keys:
        return _sdpa(query, key, value, None, params)
    attend = functools.partial(_masked_attention, window=window)
    chunk_size = QUERY_CHUNK // 2 if query.is_cpu else QUERY_CHUNK  # a CPU's kernel skips no masked key
    if num_queries <= chunk_size and not window:
        return attend(query, key, value, params=params)
    if torch.is_grad_enabled() and (not params.is_plain or num_queries > 4 * QUERY_CHUNK):
        # Saved for the backward pass, the chunks' masks or weights would add up to the whole square.
        attend = functools.partial(checkpoint, attend, use_reentrant=False)
    outputs = []
    position = num_keys - num_queries
    chunks = query.split(chunk_size, 2)
    for chunk, own in zip(chunks, _split_params(params, [chunk.shape[2] for chunk in chunks]), strict=True):
        first_key = max(0, position - window + 1) if window else 0
        position += chunk.shape[2]
        outputs.append(attend(chunk, key[:, :, first_key:position], value[:, :, first_key:position], params=own))
    return torch.cat(outputs, 2)


def _chunked_attention(query: Tensor, key: Tensor, value: Tensor, size: int, params: AttentionParams) -> Tensor:
    """Each chunk of `size` positions is a sequence of its own."""
    first_position = key.shape[2] - query.shape[2]
    keys, values = (tensor.split(size, 2)[first_position // size :] for tensor in (key, value))
    lengths = [part.shape[2] for part in keys]
    queries = query.split([lengths[0] - first_position % size, *lengths[1:]], 2)
    return torch.cat([causal_attention(*parts, params) for parts in zip(queries, keys, values, strict=True)], 2)


def _masked_attention(
    query: Tensor, key: Tensor, value: Tensor, *, window: int | None, params: AttentionParams
) -> Tensor:
    mask = _causal_mask(query.shape[2], key.shape[2], window, query.dtype, query.device)
    if indexer := params.indexer:
        key, index_keys = indexer.split(key)
        products = matmul_float32(indexer.queries.flatten(0, 1), index_keys[0, 0].T).unflatten(0, (len(mask), -1))
        positions = torch.arange(key.shape[2] - len(mask), key.shape[2], device=key.device)
        mask = mask.where(indexer.select(products, positions), -torch.inf)
    return _attend(query, key, value, mask, params)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    if params.is_plain:
        return _sdpa(query, key, value, mask, params)
    key, value = _repeat_kv(key, value, query.shape[1])
    return params.softmax(matmul_float32(query, key.mT), mask).to(value.dtype) @ value


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, params: AttentionParams) -> Tensor:
    if not query.is_cpu:  # a GPU's float32 kernel takes no grouped heads
        key, value = _repeat_kv(key, value, query.shape[1])
    grouped = key.shape[1] != query.shape[1]
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, params.dropout, is_causal=mask is None, scale=params.scale, enable_gqa=grouped
    )


def _repeat_kv(key: Tensor, value: Tensor, num_heads: int) -> KeysAndValues:
    """Repeat grouped heads, which are in dimension 1."""
    repeats = num_heads // key.shape[1]
    if repeats == 1:
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


@functools.lru_cache(16)  # so that the layers share one
def _causal_mask(
    num_queries: int, num_keys: int, window: int | None, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """[query, key]: 0 where a query sees a key, and -inf where not. The last query is at the last key."""
    with torch.inference_mode(False):
        masked = torch.full((num_queries, num_keys), -torch.inf, dtype=dtype, device=device)
        future = masked.triu(num_keys - num_queries + 1)
        return future + masked.tril(num_keys - num_queries - window) if window else future


# The fast path


class VarlenAttention:
    """All segments in one call of torch's variable-length kernel. Made once for all layers of a pass.

    To the kernel each segment is a sequence, whose keys are its ancestors' and its own. Where segments share
    ancestors, those keys are gathered. Rows that share nothing reach the kernel as views, and so do their gradients.
    """

    def __init__(self, segments: list[Segment], past_lengths: Sequence[int], device: torch.device) -> None:
        query_lengths = [segment.length for segment in segments]
        lengths = [*past_lengths, *query_lengths]
        visible = [(*segment.ancestors, index) for index, segment in enumerate(segments, len(past_lengths))]
        key_lengths = [sum(lengths[part] for part in parts) for parts in visible]
        self._cu_seqlens = [
            torch.from_numpy(np.cumsum([0, *counts], dtype=np.int32)).to(device, non_blocking=True)
            for counts in (query_lengths, key_lengths)
        ]
        self._max_seqlens = max(query_lengths), max(key_lengths)
        self._key_indices = None
        if (order := list(itertools.chain(*visible))) != list(range(len(lengths))):
            spans = np.split(np.arange(sum(lengths)), np.cumsum(lengths))
            indices = np.concatenate([spans[part] for part in order])
            self._key_indices = torch.from_numpy(indices).to(device, non_blocking=True)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, pasts: Sequence[KeysAndValues] = ()
    ) -> Tensor:
        """Returns [1, token, head, head_dim]."""
        key, value = (self._gather(parts) for parts in zip(*pasts, (key, value), strict=True))
        # The kernel aligns a sequence's last query with its last key.
        window = (params.window - 1 if params.window else -1, 0)
        output = _varlen_attn(
            _by_token(query), key, value, *self._cu_seqlens, *self._max_seqlens, scale=params.scale, window_size=window
        )
        assert isinstance(output, Tensor)
        return output.unsqueeze(0)

    def _gather(self, parts: Sequence[Tensor]) -> Tensor:
        tokens = torch.cat([*map(_by_token, parts)]) if len(parts) > 1 else _by_token(parts[0])
        return tokens if self._key_indices is None else tokens.index_select(0, self._key_indices)


def _by_token(heads: Tensor) -> Tensor:
    """From [1, head, token, head_dim] to [token, head, head_dim]. The kernel takes any strides but a head's own."""
    tokens = heads.squeeze(0).transpose(0, 1)  # the backward pass of `heads[0]` would fill and copy a whole tensor
    return tokens if tokens.stride(-1) == 1 else tokens.contiguous()


def can_use_varlen(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> bool:
    """Whether the kernel computes this kind of attention. Each kind is checked at its first use."""
    if not _has_varlen_kernel(query) or not params.is_plain or params.dropout or params.chunk or params.indexer:
        return False
    if not query.shape[-1] == value.shape[-1] <= 256:
        return False
    kind = (query.dtype, query.shape[1], key.shape[1], query.shape[-1], bool(params.window))
    check = _varlen_checks.setdefault(kind, KernelCheck("The variable-length attention kernel"))
    if check.passed is None:
        return _check_varlen(check, (query, key, value), windowed=bool(params.window))
    return check.passed


def _has_varlen_kernel(query: Tensor) -> bool:
    return query.is_cuda and query.element_size() == 2 and torch.cuda.get_device_capability(query.device)[0] >= 8


def _check_varlen(check: KernelCheck, examples: tuple[Tensor, Tensor, Tensor], *, windowed: bool) -> bool:
    """Compare outputs and gradients on a small tree, with the heads and dtype of the example query, key and value."""
    segments = [Segment(0, 70, ()), Segment(70, 33, (0,)), Segment(70, 1, (0,)), Segment(0, 20, ())]
    length = sum(segment.length for segment in segments)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (
        torch.randn(1, example.shape[1], length, example.shape[3], generator=generator).to(example).requires_grad_()
        for example in examples
    )
    params = AttentionParams(query.shape[-1] ** -0.5, window=9 if windowed else None)
    grad_output = query.detach().transpose(1, 2).flip(1)

    def output_and_gradients(attend: Callable[[Tensor, Tensor, Tensor, AttentionParams], Tensor]) -> list[Tensor]:
        # Hooks of our own, so that activation checkpointing does not take these tensors for the block's.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            output = attend(query, key, value, params)
            return [output.detach(), *torch.autograd.grad(output, (query, key, value), grad_output)]

    fast, plain = VarlenAttention(segments, (), query.device), functools.partial(segment_attention, segments)
    return check.run(lambda: output_and_gradients(fast), lambda: output_and_gradients(plain), query.dtype)
