"""The recurrence of linear attention, which gated DeltaNet, Kimi's delta attention and Mamba 2 are cases of.

Each head has a float32 state of [key_dim, value_dim]. For each token:

    state = exp(log_decay) * state
    update = beta * (value - key @ state)    by the delta rule, and else the value itself
    state = state + outer(key, update)
    output = query @ state

By the delta rule, keys have length 1 and queries 1 / √key_dim. `scan` takes whole sequences, and `scan_step` one token.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from abreast.log import logger
from abreast.model.kernels.check import KernelCheck
from abreast.model.kernels.twins import Kernel, TritonKernel

CHUNK = 64  # tokens
_CHANNEL_CHUNK = 16  # where each channel has its own decay, which takes key_dim times the memory
NORM_EPS = 1e-6
# What has decayed by more is lost in rounding anyway, and would lead to subnormal numbers, which CPUs are slow at.
_MIN_LOG_DECAY = -30.0


class ScanInputs(NamedTuple):
    """Queries and keys may have fewer heads than values.

    Attributes:
        query: [token, key head, key_dim].
        key: [token, key head, key_dim].
        value: [token, head, value_dim].
        log_decay: [token, head, 1 or key_dim].
        beta: [token, head, 1], for the delta rule.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor
    beta: Tensor | None


class _Chunks(NamedTuple):
    """Sequences cut into chunks: every sequence's first, then every second, and so on. Longer sequences come first.

    Attributes:
        sources: [chunk * size], the token in each place.
        is_real: [chunk, 1, size, 1], false for the padding that ends a sequence's last chunk.
        places: [token], the inverse of `sources`.
        order: [sequence], from the longest to the shortest.
        ranks: [sequence], the inverse of `order`.
        counts: How many sequences have a first chunk, a second, and so on.
    """

    sources: Tensor
    is_real: Tensor
    places: Tensor
    order: Tensor
    ranks: Tensor
    counts: list[int]


class Sequences:
    """The lengths of sequences that lie end to end. Made once for all layers of a pass."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self._device = np.array(lengths), device
        self._chunks: dict[int, _Chunks] = {}

    @functools.cached_property
    def bounds(self) -> dict[str, Tensor]:
        """As flash-linear-attention takes them. With a copy on the host, it does not wait for the device."""
        on_host = torch.from_numpy(np.append(0, self.lengths.cumsum()))
        return {"cu_seqlens": on_host.to(self._device, non_blocking=True), "cu_seqlens_cpu": on_host}

    def chunks(self, size: int) -> _Chunks:
        if size not in self._chunks:
            lengths, order = self.lengths, np.argsort(-self.lengths, kind="stable")
            steps, ranks = np.nonzero(np.arange(0, lengths.max(), size)[:, None] < lengths[order])
            offsets, owners = steps[:, None] * size + np.arange(size), order[ranks, None]
            is_real = offsets < lengths[owners]
            sources = (lengths.cumsum() - lengths)[owners] + np.minimum(offsets, lengths[owners] - 1)
            places = np.flatnonzero(is_real)[np.argsort(sources[is_real])]
            arrays = sources.ravel(), is_real[:, None, :, None], places, order, np.argsort(order)
            first, second, third, fourth, fifth = (
                torch.from_numpy(array).to(self._device, non_blocking=True) for array in arrays
            )
            self._chunks[size] = _Chunks(first, second, third, fourth, fifth, np.bincount(steps).tolist())
        return self._chunks[size]


def scan(inputs: ScanInputs, initial: Tensor | None, sequences: Sequences) -> tuple[Tensor, Tensor]:
    """The outputs, shaped like the values, and the states after each sequence, [sequence, head, key_dim, value_dim].

    The sequences start from the `initial` states, or from zeros. It is differentiable, also through the states.
    """
    with torch.autocast(inputs.value.device.type, enabled=False):
        return (_fla_scan if _suits_fla(inputs.value) else chunked_scan)(*inputs, initial, sequences)


# The plain path


def chunked_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None,
    initial: Tensor | None,
    sequences: Sequences,
) -> tuple[Tensor, Tensor]:
    """Within a chunk, tokens act on each other by matrix products. Only the state goes from chunk to chunk."""
    size = min(CHUNK if log_decay.shape[-1] == 1 else _CHANNEL_CHUNK, int(sequences.lengths.max()))
    chunks, heads, dtype = sequences.chunks(size), value.shape[1], value.dtype

    def by_chunk(tokens: Tensor) -> Tensor:
        """To [chunk, head, size, width], in float32."""
        parts = tokens.index_select(0, chunks.sources).unflatten(0, (-1, size)).transpose(1, 2)
        return _repeat_heads(parts, heads).float().contiguous()

    if beta is not None:
        query, key = _unit_length(query, query.shape[-1] ** -0.5), _unit_length(key, 1.0)
    query, key, value = by_chunk(query), by_chunk(key), by_chunk(value)
    # Its differences are small beside it. In float32 they would depend on where a token falls in its chunk.
    sum_dtype = torch.float64 if log_decay.shape[-1] == 1 else torch.float32
    log_decay = (by_chunk(log_decay) * chunks.is_real).cumsum(2, dtype=sum_dtype)
    from_start, to_end = _decay(log_decay), _decay(log_decay[:, :, -1:] - log_decay)

    # A chunk's updates are `updates - erased @ state`, with the state that the chunk starts from.
    if beta is None:
        (attention,), updates, erased = _decayed_products(log_decay, key, query), value * chunks.is_real, None
    else:
        attention, overlaps = _decayed_products(log_decay, key, query, key)
        beta = by_chunk(beta) * chunks.is_real
        rates = torch.diag_embed(beta[..., 0])
        mixing = torch.linalg.solve_triangular(overlaps * beta, rates, upper=False, unitriangular=True)
        updates, erased = mixing @ value, mixing @ (key * from_start)

    parts = query * from_start, attention, updates, (key * to_end).mT, from_start[:, :, -1:].mT
    steps = zip(*(part.split(chunks.counts) for part in parts), strict=True)
    erasures = [None] * len(chunks.counts) if erased is None else erased.split(chunks.counts)
    state = None if initial is None else initial.index_select(0, chunks.order)
    outputs, finals = [], []
    for (reading, weights, update, writing, decay), erasing in zip(steps, erasures, strict=True):
        if state is None:
            outputs.append(weights @ update)
            state = writing @ update
            continue
        if len(state) > len(update):
            state, ended = state.split([len(update), len(state) - len(update)])
            finals.append(ended)
        if erasing is not None:
            update = update - erasing @ state
        outputs.append(weights @ update + reading @ state)
        state = torch.addcmul(writing @ update, state, decay)
    assert state is not None
    output = torch.cat([part.transpose(1, 2) for part in outputs]).flatten(0, 1).index_select(0, chunks.places)
    return output.to(dtype), torch.cat([state, *reversed(finals)]).index_select(0, chunks.ranks)


def _unit_length(heads: Tensor, length: float) -> Tensor:
    heads = heads.float()
    return heads * ((heads.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() * length)


def _repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Repeat grouped heads, which are in dimension 1."""
    return tensor if tensor.shape[1] == heads else tensor.repeat_interleave(heads // tensor.shape[1], 1)


def _decay(log_decay: Tensor) -> Tensor:
    return log_decay.float().clamp(_MIN_LOG_DECAY, 0).exp()


def _decayed_products(log_decay: Tensor, key: Tensor, *readers: Tensor) -> list[Tensor]:
    """For each of `readers`, [..., i, j]: its token i times key j, as that has decayed by then. 0 where j is later."""
    if log_decay.shape[-1] == 1:
        decay = _decay(log_decay - log_decay.mT).tril()
        return [reader @ key.mT * decay for reader in readers]

    def by_channel(log_decay: Tensor, key: Tensor, readers: Tensor) -> Tensor:
        return readers @ (_decay(log_decay.unsqueeze(-2) - log_decay.unsqueeze(-3)) * key.unsqueeze(-3)).mT

    products = checkpoint(by_channel, log_decay, key, torch.stack(readers, -2), use_reentrant=False)
    return [part.tril() for part in products.unbind(-2)]


# flash-linear-attention


def _suits_fla(value: Tensor) -> bool:
    # It tunes its kernels by timing them, so ranks may round differently.
    is_allowed = value.is_cuda and value.element_size() == 2 and not torch.are_deterministic_algorithms_enabled()
    return is_allowed and _has_fla()


@functools.cache
def _has_fla() -> bool:
    if not (found := importlib.util.find_spec("fla") is not None):
        logger.info("Linear attention runs in plain torch. With flash-linear-attention installed, it is faster.")
    return found


class _FlaScan(Kernel[..., tuple[Tensor, Tensor]]):
    """Autograd goes through either path, so the check at first use compares gradients too."""

    _CHECKED_LENGTHS = 70, 1, 33

    def launch(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        initial: Tensor | None,
        sequences: Sequences,
    ) -> tuple[Tensor, Tensor]:
        from fla import ops

        query, key = (_repeat_heads(part, value.shape[1]).to(value.dtype) for part in (query, key))
        shared = {"q": query[None], "k": key[None], "v": value[None], "g": log_decay.squeeze(-1)[None]}
        options = {"initial_state": initial, "output_final_state": True, **sequences.bounds}
        if beta is None:
            output, final = ops.chunk_simple_gla(**shared, scale=1.0, **options)
        else:
            kernel = ops.chunk_gated_delta_rule if log_decay.shape[-1] == 1 else ops.chunk_kda
            output, final = kernel(**shared, beta=beta.squeeze(-1)[None], use_qk_l2norm_in_kernel=True, **options)
        return output.squeeze(0), final

    def results(self, path: Callable[..., tuple[Tensor, Tensor]], /, *args: object, **_: object) -> list[Tensor]:
        leaves = [arg for arg in args if isinstance(arg, Tensor)]
        # Hooks of our own, so that activation checkpointing does not take these tensors for the block's.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            outputs = path(*args)
            gradients = torch.autograd.grad(outputs, leaves, [_noise(output) for output in outputs])
        return [*(output.detach() for output in outputs), *gradients]

    def _compare(self, check: KernelCheck, /, *args: object, **_: object) -> bool:
        """On a few short sequences of random tokens, which have the real ones' heads and dtypes."""
        lengths = list(self._CHECKED_LENGTHS)
        query, key, value, log_decay, *beta = (
            _noise(arg.new_empty(sum(lengths), *arg.shape[1:]), seed)
            for seed, arg in enumerate(args[:5])
            if isinstance(arg, Tensor)
        )
        initial = _noise(value.new_empty(len(lengths), value.shape[1], key.shape[2], value.shape[2]).float())
        tensors = query, key, value, -0.1 * log_decay.abs(), beta[0].sigmoid() if beta else None, initial
        leaves = (None if tensor is None else tensor.requires_grad_() for tensor in tensors)
        return super()._compare(check, *leaves, Sequences(lengths, value.device))


def _noise(like: Tensor, seed: int = 9) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(like.detach())


_fla_scan = _FlaScan(chunked_scan, "of flash-linear-attention")


# Decoding


class _StepKernel(TritonKernel[..., Tensor]):
    def results(self, path: Callable[..., Tensor], /, *args: Tensor, **_: object) -> list[Tensor]:
        *inputs, state, commits = args
        state = state.clone()
        return [path(*inputs, state, torch.ones_like(commits)), state]


@_StepKernel
def scan_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor, commits: Tensor
) -> Tensor:
    """One token for each row of `state`, [row, head, key_dim, value_dim], which advances where `commits` [row] is 1."""
    with torch.autocast(state.device.type, enabled=False):
        if beta is not None:
            query, key = _unit_length(query, query.shape[-1] ** -0.5), _unit_length(key, 1.0)
        query, key = (_repeat_heads(part, value.shape[1]).float() for part in (query, key))
        # Both products in one pass over the old state.
        recalled, output = (torch.stack([key, query], 2) * log_decay.exp().unsqueeze(2) @ state).unbind(2)
        update = value.float() if beta is None else beta * (value - recalled)
        output = output + (query * key).sum(-1, keepdim=True) * update
        commits = commits[:, None, None]
        state.mul_((log_decay * commits).exp().unsqueeze(3)).addcmul_(key.unsqueeze(3), (update * commits).unsqueeze(2))
        return output.to(value.dtype)
