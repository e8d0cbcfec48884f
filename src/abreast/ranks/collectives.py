"""Collectives. Each takes a `label`, which names the call in a fault report."""

import functools
import gc
import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from abreast import guard, timing
from abreast.errors import InputError
from abreast.metrics import Metric, Metrics, combine, exact_quantile
from abreast.ranks import world

T = TypeVar("T")

BUCKET_BYTES = 2**25
# Every rank first sends a header: its payload's length, and the payload's start. Most payloads fit in it.
_LENGTH_BYTES = 8
INLINE_BYTES = 120


# Python objects


def gather_objects(value: T, *, label: str = "gather_objects") -> list[T]:
    """Every rank's picklable `value`, in rank order. `label` names the call in a fault report."""
    if world.size() == 1:
        return [value]
    payload = pickle.dumps(value)
    with timing.phase("wait"), guard.exchange(label):
        payloads = gather_bytes(payload)
    with _gc_disabled():
        return [pickle.loads(payload) for payload in payloads]


def merge(statistics: Mapping[str, Metric], *, label: str = "merge statistics") -> Metrics:
    """Merge all ranks' metrics in one exchange. Ranks may hold different names, or none."""
    return combine(gather_objects(combine([statistics]), label=label))


def any_rank(flags: list[bool], *, label: str) -> list[bool]:
    """Which flags are set on any rank. Unlike a gather's, its cost does not grow with the number of ranks."""
    if world.size() == 1:
        return flags
    merged = torch.tensor(flags, dtype=torch.uint8, device=world.communication_device())
    with timing.phase("wait"), guard.exchange(label):
        dist.all_reduce(merged, dist.ReduceOp.MAX, group=world.group())
        return merged.bool().tolist()


def gather_bytes(payload: bytes) -> list[bytes]:
    """Every rank's payload, moving at most about twice their total size.

    torch's `all_gather_object` always takes two collectives, and pads every payload to the longest.
    """
    start, tail = payload[:INLINE_BYTES], payload[INLINE_BYTES:]
    headers = _gather_padded(len(payload).to_bytes(_LENGTH_BYTES, "little") + start, _LENGTH_BYTES + INLINE_BYTES)
    lengths = [int.from_bytes(header[:_LENGTH_BYTES], "little") for header in headers]
    starts = [bytes(header[_LENGTH_BYTES:][:length]) for header, length in zip(headers, lengths, strict=True)]
    sizes = [max(0, length - INLINE_BYTES) for length in lengths]
    if not any(sizes):
        return starts
    # An all-reduce needs no padding, but moves each byte twice.
    padding_is_cheaper = max(sizes) * len(sizes) <= 2 * sum(sizes)
    tails = _gather_padded(tail, max(sizes)) if padding_is_cheaper else _gather_by_all_reduce(tail, sizes)
    return [start + tail[:size] for start, tail, size in zip(starts, tails, sizes, strict=True)]


def _gather_padded(payload: bytes, width: int) -> list[memoryview]:
    buffer = torch.empty(world.size() * width, dtype=torch.uint8, device=world.communication_device())
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
    all_gather(buffer, _to_buffer(payload, 0, width), group=world.group())
    return _split_buffer(buffer, [width] * world.size())


def _gather_by_all_reduce(payload: bytes, sizes: list[int]) -> list[memoryview]:
    """Each rank writes its own range of a buffer of zeros, so the sum of the buffers holds every payload."""
    buffer = _to_buffer(payload, sum(sizes[: world.rank()]), sum(sizes))
    dist.all_reduce(buffer, group=world.group())
    return _split_buffer(buffer, sizes)


def _to_buffer(payload: bytes, offset: int, size: int) -> Tensor:
    buffer = np.zeros(size, np.uint8)
    buffer[offset : offset + len(payload)] = np.frombuffer(payload, np.uint8)
    return torch.from_numpy(buffer).to(world.communication_device())


def _split_buffer(buffer: Tensor, sizes: list[int]) -> list[memoryview]:
    view = buffer.cpu().numpy().data
    return [view[end - size : end] for end, size in zip(itertools.accumulate(sizes), sizes, strict=True)]


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """While thousands of objects are unpickled, the collector would walk the whole heap again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


# Ragged tensors: the ranks exchange their shapes first


def gather(tensor: Tensor, *, label: str = "gather") -> Tensor:
    """All ranks' tensors, concatenated along the first dimension. A scalar counts as one element."""
    shapes = _gather_shapes(tensor, label)
    padded = shapes.pad(tensor)
    if world.size() == 1 or not padded.numel():
        return padded
    # As bytes, because backends differ in the types they carry.
    sent = padded.to(world.communication_device()).view(-1).view(torch.uint8)
    received = [torch.empty_like(sent) for _ in shapes.lengths]
    with guard.exchange(label):
        dist.all_gather(received, sent, group=world.group())
    parts = [part.view(padded.dtype).view(padded.shape) for part in received]
    return torch.cat([part[:length] for part, length in zip(parts, shapes.lengths, strict=True)]).to(tensor.device)


def reduce(tensor: Tensor, reduction: str = "sum", *, label: str = "reduce") -> Tensor:
    """The `"sum"` or `"mean"` at each index of the first dimension, over the ranks whose tensors have that index."""
    if reduction not in ("sum", "mean"):
        raise InputError(f"reduction={reduction!r} is unknown. Use 'sum' or 'mean'.")
    shapes = _gather_shapes(tensor.long() if tensor.dtype == torch.bool else tensor, label)
    total = shapes.pad(tensor)
    if total.numel():
        all_reduce([total], label=label)
    if reduction == "mean":
        counts = (torch.tensor(shapes.lengths) > torch.arange(len(total))[:, None]).sum(1)
        total = total / counts.to(total.device).view(-1, *[1] * len(shapes.trailing))
    return total[0] if shapes.all_scalars else total


def quantile(values: Tensor, q: float, *, label: str = "quantile") -> Tensor | None:
    """The exact `q`-quantile of all ranks' values, or None if no rank has any."""
    return exact_quantile(gather(values.flatten(), label=label), q)


class _RaggedShapes(NamedTuple):
    lengths: list[int]  # each rank's first dimension
    trailing: tuple[int, ...]  # the other dimensions, which all share
    dtype: torch.dtype  # that all are promoted to
    all_scalars: bool

    def pad(self, tensor: Tensor) -> Tensor:
        padded = torch.zeros((max(self.lengths), *self.trailing), dtype=self.dtype, device=tensor.device)
        if tensor.numel():
            padded[: self.lengths[world.rank()]] = tensor.detach()
        return padded


def _gather_shapes(tensor: Tensor, label: str) -> _RaggedShapes:
    specs = gather_objects((tuple(tensor.shape), tensor.dtype), label=label)
    # An empty tensor's type and width are often accidents, as in `torch.tensor([])`.
    nonempty = [(shape, dtype) for shape, dtype in specs if math.prod(shape)]
    shapes, dtypes = zip(*(nonempty or specs[:1]), strict=True)
    if len({shape[1:] for shape in shapes}) > 1:
        first_ranks = {shape: rank for rank, (shape, _) in reversed(list(enumerate(specs)))}
        listing = ", ".join(f"{list(shape)} on rank {rank}" for shape, rank in reversed(first_ranks.items()))
        raise InputError(
            f"{label} got tensors that differ beyond their first dimension: {listing}. "
            "Flatten them, or pad the other dimensions to one size."
        )
    lengths = [(shape[0] if shape else 1) if math.prod(shape) else 0 for shape, _ in specs]
    return _RaggedShapes(lengths, shapes[0][1:], functools.reduce(torch.promote_types, dtypes), set(shapes) == {()})


# Tensors that have the same shapes on every rank


def all_reduce(tensors: Iterable[Tensor], *, label: str, bucket_bytes: int = BUCKET_BYTES) -> None:
    """Sum the tensors over the ranks, in place."""
    if world.size() > 1:
        with guard.exchange(label):
            for flat in _flat_buckets(tensors, bucket_bytes):
                dist.all_reduce(flat, group=world.group())


def broadcast(tensors: Iterable[Tensor], *, src: int = 0, label: str, bucket_bytes: int = BUCKET_BYTES) -> None:
    """Overwrite the tensors with those of rank `src`."""
    if world.size() > 1:
        with guard.exchange(label):
            for flat in _flat_buckets(tensors, bucket_bytes):
                dist.broadcast(flat.view(torch.uint8), group=world.group(), group_src=src)


class AsyncAllReduce:
    """Sums that run in the background. Every rank must `start` tensors of the same sizes in the same order."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._pending: list[tuple[Tensor, Tensor, dist.Work]] = []

    def start(self, tensor: Tensor) -> None:
        sent = tensor.to(world.communication_device())
        # On a GPU, a named exchange waits for every rank. Once is enough.
        with guard.exchange(self._label) if sent.is_cpu or not self._pending else nullcontext():
            self._pending.append((tensor, sent, dist.all_reduce(sent, group=world.group(), async_op=True)))

    def wait(self) -> None:
        """Return once each tensor holds its sum."""
        while self._pending:
            tensor, sent, work = self._pending.pop(0)
            work.wait()
            if sent is not tensor:
                tensor.copy_(sent)
            guard.advance()


def split_into_buckets(tensors: Iterable[Tensor], bucket_bytes: int) -> list[list[Tensor]]:
    """Runs of consecutive tensors of one dtype and at most `bucket_bytes`. A larger tensor is a bucket by itself."""
    buckets: list[list[Tensor]] = []
    free_bytes = 0
    for tensor in tensors:
        if not buckets or tensor.nbytes > free_bytes or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            free_bytes = bucket_bytes
        buckets[-1].append(tensor)
        free_bytes -= tensor.nbytes
    return buckets


def flatten(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """The tensors end to end, and a view of that in each one's shape. A single contiguous tensor is not copied."""
    parts = [tensor.reshape(-1) for tensor in tensors]
    flat = parts[0] if len(parts) == 1 and parts[0].stride() == (1,) else torch.cat(parts)
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return flat, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def _flat_buckets(tensors: Iterable[Tensor], bucket_bytes: int) -> Iterator[Tensor]:
    """Yield each bucket as one flat tensor for the caller to change, and then write the change back."""
    for bucket in split_into_buckets((tensor.detach() for tensor in tensors), bucket_bytes):
        flat, views = flatten(bucket)
        sent = flat.to(world.communication_device())
        yield sent
        if sent is not flat:
            flat.copy_(sent)
        for tensor, view in zip(bucket, views, strict=True):
            if view.data_ptr() != tensor.data_ptr():
                tensor.copy_(view)
        guard.advance()
