"""Where the ranks' watchdogs meet: a corner of the store that the process group already has."""

import os
import uuid
from collections.abc import Iterable
from dataclasses import replace

from torch.distributed import PrefixStore, Store, TCPStore

from . import wire
from .records import Fault, Status, View
from .timing import Clock

TURN = 1.0  # seconds between readings of every rank's status


def base_store(store: Store) -> Store:
    return store._underlying_non_prefix_store if isinstance(store, PrefixStore) else store  # type: ignore[attr-defined]


def connect(store: Store) -> Store:
    """A connection that no other thread can hold up, and that does not keep the store's server alive."""
    return store.clone() if isinstance(base_store(store), TCPStore) else store  # type: ignore[attr-defined]


def fresh_corner(store: Store, rank: int) -> str:
    """The prefix of this run's keys. A store outlives `destroy_process_group` and torchrun's restarts."""
    node, attempt = os.environ.get("GROUP_RANK", "0"), os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    run = store.compare_set("abreast.guard", "", uuid.uuid4().hex).decode()
    while True:
        # Nodes count their restarts apart, so a count means something only beside the same node's.
        same_attempt = store.compare_set(f"{run}/attempt/{node}", "", attempt).decode() == attempt
        if same_attempt and store.add(f"{run}/member/{rank}", 1) == 1:
            return uuid.UUID(run).hex  # it goes into file names
        run = store.compare_set("abreast.guard", run, uuid.uuid4().hex).decode()


class Board:
    def __init__(self, store: Store, rank: int, clock: Clock) -> None:
        self.store, self.rank, self._clock = store, rank, clock
        self.alarm: Fault | None = None
        self.reported = False
        self.beat = 0
        self.known: View = {}  # the latest status of every rank that was ever read
        self._heard: dict[int, float] = {}  # when each last changed
        self._keys: set[str] = set()
        self._turn, self._turn_since = "", 0.0

    def post(self, status: Status) -> None:
        status = replace(status, beat=self.beat + 1)
        self.store.set(f"status/{self.rank}", wire.encode(status))
        self.beat = self._note(status).beat

    def read(self, ranks: Iterable[int]) -> View:
        """These ranks' statuses, and the alarm, in one request. A rank that has posted nothing is left out."""
        ranks = list(ranks)
        alarm, reported, turn, *texts = self._get(["alarm", "reported", "turn", *(f"status/{rank}" for rank in ranks)])
        self.alarm, self.reported = wire.decode(Fault, alarm) if alarm else None, bool(reported)
        if turn.decode() != self._turn:
            self._turn, self._turn_since = turn.decode(), self._clock.now()
        return {rank: self._note(wire.decode(Status, text)) for rank, text in zip(ranks, texts, strict=True) if text}

    def sound(self, fault: Fault) -> bool:
        """Raise the alarm. True for the first rank that does, which then writes the report."""
        self.alarm = wire.decode(Fault, self.store.compare_set("alarm", "", wire.encode(fault)))
        return self.once("reporter")

    def mark_reported(self) -> None:
        self.reported = True
        self.store.set("reported", "1")

    def once(self, what: str) -> bool:
        """True for one rank only."""
        return self.store.add(f"once/{what}", 1) == 1

    def take_turn(self) -> bool:
        """Whether this rank may read all the others now. The rank that had the last turn is first to get the next."""
        wait = TURN if self._turn.startswith(f"{self.rank} ") else 2 * TURN
        if self._turn and self._clock.now() - self._turn_since < wait:
            return False
        mine = f"{self.rank} {uuid.uuid4().hex}"
        return self.store.compare_set("turn", self._turn, mine).decode() == mine

    def count(self, what: str, more: int = 0) -> int:
        return self.store.add(f"count/{what}", more)

    def _get(self, keys: list[str]) -> list[bytes]:
        # Reading a key that does not exist would block.
        new = [key for key in keys if key not in self._keys]
        if new and not self.store.check(new):
            for key in new:
                self.store.compare_set(key, "", "")
        self._keys.update(new)
        return self.store.multi_get(keys)

    def _note(self, status: Status) -> Status:
        now, before = self._clock.now(), self.known.get(status.rank)
        if before is None or before.beat != status.beat:
            self._heard[status.rank] = now
        silent = now - self._heard[status.rank]
        self.known[status.rank] = replace(status, silent=silent, idle=status.idle + silent)
        return self.known[status.rank]
