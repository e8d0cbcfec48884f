"""Activation offloading: the inputs of recomputed blocks wait in pinned host memory until the backward pass.

Copies run on a stream of their own: out while the block runs forward, and back while the next block runs backward.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# torch rounds a pinned allocation up to a power of two, and reuses it only for that size. Equal pieces waste nothing.
PIECE_BYTES = 2**26


class Offloader:
    """Offloads the inputs of one forward pass's blocks, which come in order."""

    def __init__(self) -> None:
        # Weak, since a block that needs no gradient drops its input, which then must not be fetched.
        self._latest: weakref.ref[_HostCopy] | None = None

    @contextmanager
    def offloading(self, hidden: Tensor) -> Iterator[None]:
        """Run a checkpointed block inside it. `hidden` is the block's input, and must be contiguous."""
        copy = _HostCopy(hidden, self._latest)
        self._latest = weakref.ref(copy)
        # Autograd keeps the hooks as long as what they packed, so they must not refer to `hidden`.
        pack = functools.partial(_pack, copy)
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                yield
        finally:
            # Once the input is freed, later kernels may write over it.
            torch.cuda.current_stream(hidden.device).wait_stream(_copy_stream(hidden.device))


class _HostCopy:
    def __init__(self, tensor: Tensor, previous: "weakref.ref[_HostCopy] | None") -> None:
        self.shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._previous = previous
        self._prefetched: Tensor | None = None
        sources = _split(tensor.detach())
        self._pieces = [torch.empty(len(source), dtype=tensor.dtype, pin_memory=True) for source in sources]
        _start_copies(self._pieces, sources, self._device)

    def prefetch(self) -> Tensor:
        if self._prefetched is None:
            self._prefetched = torch.empty(self.shape, dtype=self._dtype, device=self._device)
            _start_copies(_split(self._prefetched), self._pieces, self._device)
        return self._prefetched

    def fetch(self) -> Tensor:
        tensor, self._prefetched = self.prefetch(), None
        torch.cuda.current_stream(self._device).wait_stream(_copy_stream(self._device))
        if previous := self._previous and self._previous():
            previous.prefetch()
        return tensor


def _pack(copy: _HostCopy, tensor: Tensor) -> _HostCopy | Tensor:
    """Checkpointing saves the block's input, and in some versions of torch an empty tensor too."""
    return copy if tensor.shape == copy.shape else tensor.detach()


def _unpack(packed: _HostCopy | Tensor) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed.fetch()


def _split(tensor: Tensor) -> list[Tensor]:
    return list(tensor.view(-1).split(PIECE_BYTES // tensor.element_size()))


def _start_copies(targets: list[Tensor], sources: list[Tensor], device: torch.device) -> None:
    """They start once the kernels launched so far have written the sources, or are done with the targets' memory."""
    stream = _copy_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
