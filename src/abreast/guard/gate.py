"""Checks a call before it is launched, without waiting for any other rank.

The first rank to reach a call posts its fingerprint, and each later one compares its own with that. A rank that
differs never launches, so no two ranks in conflict ever exchange a byte.
"""

from datetime import timedelta

from torch.distributed import Store

from .call import Fingerprint

SLOTS = 1024  # per lane, used in turn
FOREVER = timedelta(days=20)  # the store's client counts milliseconds in 31 bits


class Gate:
    """Through the store: one request a call."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._seen: dict[str, str] = {}

    def first(self, lane: str, number: int, own: Fingerprint) -> Fingerprint:
        """The fingerprint of the first rank to come to this call."""
        key, mine = f"gate/{lane}/{number % SLOTS}", " ".join(map(str, (number, *own)))
        found = self._seen.get(key, "")
        while not found or int(found.partition(" ")[0]) < number:
            found = self._seen[key] = self._store.compare_set(key, found, mine).decode()
        posted, *theirs = map(int, found.split())
        # A later call in the slot means that some rank is far ahead. The watchdog still compares this one.
        return Fingerprint(*theirs) if posted == number else own

    def assemble(self, lane: str, size: int) -> None:
        """Wait for every member. NCCL's own timeout cannot be put off once a call is launched."""
        turn, place = divmod(self._store.add(f"arrived/{lane}", 1) - 1, size)
        if place == size - 1:
            self._store.set(f"go/{lane}/{turn}", "1")
            self._store.delete_key(f"go/{lane}/{turn - 1}")
        else:
            self._store.wait([f"go/{lane}/{turn}"], FOREVER)
