"""Sums over the ranks that run in the background, while a rank goes on computing."""

from contextlib import nullcontext

import torch
import torch.distributed as dist

from abreast import guard
from abreast.ranks import world


class Sums:
    """Every rank must `start` tensors of the same sizes in the same order, but each in its own time."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._running: list[tuple[torch.Tensor, torch.Tensor, dist.Work]] = []

    def start(self, flat: torch.Tensor) -> None:
        sent = flat.to(world.wire())
        # On a GPU, a named exchange waits for every rank. Once is enough.
        with guard.exchange(self._label) if sent.is_cpu or not self._running else nullcontext():
            self._running.append((flat, sent, dist.all_reduce(sent, async_op=True)))

    def finish(self) -> None:
        """Each tensor then holds its sum."""
        while self._running:
            flat, sent, work = self._running.pop(0)
            work.wait()
            if sent is not flat:
                flat.copy_(sent)
            guard.advance()
