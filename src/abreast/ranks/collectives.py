"""Ragged collectives. Ranks first tell each other what they hold, so no shape is ever assumed."""

import functools
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from abreast import guard, timing
from abreast.errors import InputError
from abreast.metrics import Metric, Metrics, combine
from abreast.ranks import parcels, world
from abreast.ranks.quantiles import exact_quantile

T = TypeVar("T")


def gather_objects(value: T, *, label: str = "gather_objects") -> list[T]:
    """Every rank's picklable `value`, in rank order. `label` names the call in a fault report."""
    if world.size() == 1:
        return [value]
    parcel = pickle.dumps(value)
    with timing.phase("wait"), guard.exchange(label):
        received = parcels.gather(parcel)
    return parcels.opened(received)


def any_rank(flags: list[bool], *, label: str) -> list[bool]:
    """Which flags are set on any rank. Unlike a gather, it costs a rank the same however many there are."""
    if world.size() == 1:
        return flags
    merged = torch.tensor(flags, dtype=torch.uint8, device=world.wire())
    with timing.phase("wait"), guard.exchange(label):
        dist.all_reduce(merged, dist.ReduceOp.MAX)
        return merged.bool().tolist()


def gather(tensor: torch.Tensor, *, label: str = "gather") -> torch.Tensor:
    """All ranks' tensors, joined along the first dimension. A scalar counts as one element."""
    outline = _outline(tensor, label)
    mine = outline.padded(tensor)
    if world.size() == 1 or not mine.numel():
        return mine
    # As bytes, because backends differ in the types they carry.
    sent = mine.to(world.wire()).view(-1).view(torch.uint8)
    parts = [torch.empty_like(sent) for _ in outline.lengths]
    with guard.exchange(label):
        dist.all_gather(parts, sent)
    rows = (part.view(mine.dtype).view(mine.shape)[:n] for part, n in zip(parts, outline.lengths, strict=True))
    return torch.cat(list(rows)).to(tensor.device)


def reduce(tensor: torch.Tensor, reduction: str = "sum", *, label: str = "reduce") -> torch.Tensor:
    """The `"sum"` or `"mean"` at each index of the first dimension, over the ranks whose tensors reach it."""
    if reduction not in ("sum", "mean"):
        raise InputError(f"reduction={reduction!r} is unknown. Use 'sum' or 'mean'.")
    outline = _outline(tensor.long() if tensor.dtype == torch.bool else tensor, label)
    total = outline.padded(tensor)
    if total.numel():
        sum_in_place([total], label=label)
    if reduction == "mean":
        holders = (torch.tensor(outline.lengths) > torch.arange(len(total))[:, None]).sum(1)
        total = total / holders.to(total.device).view(-1, *[1] * len(outline.tail))
    return total[0] if outline.scalar else total


def quantile(values: torch.Tensor, q: float, *, label: str = "quantile") -> torch.Tensor | None:
    """The exact `q`-quantile of all ranks' values, or None where no rank has any."""
    return exact_quantile(gather(values.flatten(), label=label), q)


def merge(statistics: Mapping[str, Metric], *, label: str = "merge statistics") -> Metrics:
    """Merge all ranks' statistics in one exchange. Ranks may hold different names, or none."""
    return combine(gather_objects(combine([statistics]), label=label))


def sum_in_place(tensors: Iterable[torch.Tensor], *, label: str, bucket_bytes: int = 2**25) -> None:
    """Sum tensors whose shapes are the same on every rank."""
    if world.size() > 1:
        with guard.exchange(label):
            for flat in _buckets(tensors, bucket_bytes):
                dist.all_reduce(flat)


def copy_from_first(tensors: Iterable[torch.Tensor], *, label: str, bucket_bytes: int = 2**25) -> None:
    copy_from(0, tensors, label=label, bucket_bytes=bucket_bytes)


def copy_from(rank: int, tensors: Iterable[torch.Tensor], *, label: str, bucket_bytes: int = 2**25) -> None:
    """Overwrite tensors with that rank's, whose shapes are the same."""
    if world.size() > 1:
        with guard.exchange(label):
            for flat in _buckets(tensors, bucket_bytes):
                dist.broadcast(flat.view(torch.uint8), src=rank)


def _buckets(tensors: Iterable[torch.Tensor], limit: int) -> Iterator[torch.Tensor]:
    """Yield flat runs of the tensors for the caller to change, and write each change back."""
    buckets: list[list[torch.Tensor]] = []
    room = 0
    for tensor in tensors:
        if not buckets or tensor.nbytes > room or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            room = limit
        buckets[-1].append(tensor.detach())
        room -= tensor.nbytes
    for bucket in buckets:
        pieces = [tensor.reshape(-1) for tensor in bucket]
        flat = (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).to(world.wire())
        yield flat
        for tensor, piece in zip(bucket, flat.split([len(piece) for piece in pieces]), strict=True):
            if piece.data_ptr() != tensor.data_ptr():
                tensor.copy_(piece.view(tensor.shape))
        guard.advance()


class _Outline(NamedTuple):
    """What the ranks hold between them."""

    lengths: list[int]
    tail: tuple[int, ...]
    dtype: torch.dtype
    scalar: bool

    def padded(self, tensor: torch.Tensor) -> torch.Tensor:
        padded = torch.zeros((max(self.lengths), *self.tail), dtype=self.dtype, device=tensor.device)
        if tensor.numel():
            padded[: self.lengths[world.rank()]] = tensor.detach()
        return padded


def _outline(tensor: torch.Tensor, label: str) -> _Outline:
    held = gather_objects((tuple(tensor.shape), tensor.dtype), label=label)
    # An empty tensor's type and width are often accidents, as in `torch.tensor([])`.
    shapes, dtypes = zip(*([(shape, dtype) for shape, dtype in held if math.prod(shape)] or held[:1]), strict=True)
    if len({shape[1:] for shape in shapes}) > 1:
        first_with = {shape: rank for rank, (shape, _) in reversed(list(enumerate(held)))}
        found = ", ".join(f"{list(shape)} on rank {rank}" for shape, rank in reversed(first_with.items()))
        raise InputError(
            f"{label} got tensors that differ beyond their first dimension: {found}. "
            "Flatten them, or pad the other dimensions to one size."
        )
    lengths = [(shape[0] if shape else 1) if math.prod(shape) else 0 for shape, _ in held]
    return _Outline(lengths, shapes[0][1:], functools.reduce(torch.promote_types, dtypes), set(shapes) == {()})
