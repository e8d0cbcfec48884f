"""Checks a call before it is launched, with one request to the store and without waiting for any other rank.

The first rank to reach a call posts it, and each later one compares its own with that. A rank that differs never
launches, so no two ranks in conflict ever exchange a byte.
"""

from datetime import timedelta

from torch.distributed import Store

from . import wire
from .call import Call

SLOTS = 1024  # keys per lane, used in turn
FOREVER = timedelta(days=20)  # the store's client counts milliseconds in 31 bits


class Gate:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, str] = {}

    def first(self, lane: str, number: int, call: Call) -> Call:
        """The call that the first rank to come here made."""
        key, mine = f"gate/{lane}/{number % SLOTS}", f"{number} {call.json}"
        expected = self._seen.get(key, "")
        while (found := self._store.compare_set(key, expected, mine).decode()) != mine:
            posted, _, theirs = found.partition(" ")
            if int(posted) >= number:
                self._seen[key] = found
                # A later call in the slot means that some rank is far ahead. The watchdog still compares this one.
                return wire.decode(Call, theirs) if int(posted) == number else call
            expected = found
        self._seen[key] = mine
        return call

    def assemble(self, group: str, size: int) -> None:
        """Wait for the whole group. NCCL's own timeout cannot be put off once a call is launched."""
        turn, place = divmod(self._store.add(f"arrived/{group}", 1) - 1, size)
        if place == size - 1:
            self._store.set(f"go/{group}/{turn}", "1")
            self._store.delete_key(f"go/{group}/{turn - 1}")
        else:
            self._store.wait([f"go/{group}/{turn}"], FOREVER)
