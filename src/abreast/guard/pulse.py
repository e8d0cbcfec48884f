"""Tells a rank that is dead from one that is silent because its main thread holds the GIL.

On the same machine, its process is there or it is not. For other machines, each rank keeps a thread waiting on a
queue in the store. That wait is in C++, so it takes a token off the queue without the GIL.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from torch.distributed import Store, TCPStore

from . import processes, timing
from .board import Board, base_store, connect
from .gate import FOREVER
from .rank import Rank
from .records import Status, View


class Pulse:
    def __init__(self, rank: Rank, board: Board) -> None:
        self._rank, self._board, self._clock = rank, board, rank.activity.clock
        base = base_store(board.store)
        self._has_queues = isinstance(base, TCPStore) and base.libuvBackend  # type: ignore[attr-defined]
        self._pinged: dict[str, float] = {}
        self._thread: threading.Thread | None = None
        self._stopping = False

    def mark_lost(self, view: View, ranks: Iterable[int]) -> View:
        return view | {
            rank: replace(view[rank], lost=True) for rank in ranks if rank in view and self._is_lost(view[rank])
        }

    def mark_dead_here(self, view: View) -> View:
        return self.mark_lost(view, [rank for rank, status in view.items() if processes.is_local(status.process)])

    def _is_lost(self, peer: Status) -> bool:
        if peer.process and processes.is_local(peer.process):
            # It may have said goodbye and gone since its status was read.
            gone = peer.ending is None and not processes.is_alive(peer.process)
            return gone and self._board.read([peer.rank])[peer.rank].ending is None
        if self._thread is None and self._has_queues:
            self._thread = threading.Thread(target=self._answer, args=[connect(self._board.store)], daemon=True)
            self._thread.start()
        return peer.ending is None and peer.silent > timing.SILENCE and self._ignores_ping(peer)

    def stop(self) -> None:
        """A thread still inside torch when the interpreter ends would abort the process."""
        if self._thread and not self._stopping:
            self._stopping = True
            while self._thread.is_alive():
                self._board.store.queue_push(_queue(self._board.rank, self._rank.pongs or 0), "stop")
                self._thread.join(timing.TICK)

    def _ignores_ping(self, peer: Status) -> bool:
        if peer.pongs is None:
            return peer.silent > timing.STORE
        queue = _queue(peer.rank, peer.pongs)
        if queue not in self._pinged:
            self._pinged[queue] = self._clock.now()
            if self._board.once(queue):
                self._board.store.queue_push(queue, "ping")
        return self._clock.now() - self._pinged[queue] > timing.PONG and self._board.store.queue_len(queue) > 0

    def _answer(self, store: Store) -> None:
        store.set_timeout(FOREVER)
        with suppress(RuntimeError):  # the watchdog deals with a lost store
            while not self._stopping:
                self._rank.pongs = 0 if self._rank.pongs is None else self._rank.pongs + 1
                store.queue_pop(_queue(self._board.rank, self._rank.pongs))


def _queue(rank: int, pongs: int) -> str:
    return f"ping/{rank}/{pongs}"
