"""A lane is the calls that its members must all make, in one order: a group's, or one sender's to one receiver."""

from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from . import spans
from .call import Call
from .records import Position

HISTORY = 8192  # calls; further than a host runs ahead of its device
TAIL = 16
_MASK = 2**61 - 1


class Entry(NamedTuple):
    number: int  # from 1
    call: Call
    digest: int  # of all the calls up to here
    fine_digest: int  # of the parts that may differ without harm


class Lane:
    """Written by the thread that makes the calls and read by the watchdog, which is why entries never change."""

    def __init__(self, name: str, group: str, members: Iterable[int], *, on_host: bool, timeout: float, pair: bool):
        self.name, self.group, self.pair = name, group, pair
        self.members = sorted(members)
        self.on_host = on_host  # a blocking call blocks the calling thread, as on gloo, rather than a device's stream
        self.timeout = timeout  # torch's own
        self.last = Entry(0, Call(""), 0, 0)
        self.blocked = False  # the last call keeps this rank from making others until it is done
        self.inside = False  # a thread is waiting in the last call
        self.patient = False  # torch's timeout does not apply to the last call
        self.threaded = False  # another thread than the main one has used it
        self.fussy = True  # the fine digest is still worth comparing
        self.disputed = range(0)  # the calls since a neighbour's digest last agreed
        self._members = spans.fold(self.members)
        self._history: dict[int, Entry] = {}
        self._seen = (0, 0.0)  # the count, and when the watchdog first saw it

    def append(self, call: Call, *, blocking: bool, aside: bool = False) -> int:
        self.blocked = self.patient = False
        self.threaded |= aside
        number, _, digest, fine = self.last
        essence, even_shape, origin = call.fingerprint
        number += 1
        entry = Entry(number, call, (digest * 31 + essence) % _MASK, (fine * 31 + even_shape + origin) % _MASK)
        self._history[number] = self.last = entry
        self._history.pop(number - HISTORY, None)
        self.blocked = blocking
        return number

    def entry(self, number: int) -> Entry | None:
        return self._history.get(number)

    def neighbours(self, rank: int) -> set[int]:
        at = bisect_left(self.members, rank)
        return {self.members[at - 1], self.members[(at + 1) % len(self.members)]} - {rank}

    def position(self, now: float, deadline: float, *, final: bool, focus: int = 0) -> Position:
        """`final` adds the last few calls, and `focus` the call of that number and the one before."""
        count, call, digest, fine = self.last
        if count != self._seen[0]:
            self._seen = (count, now)
        numbers = [*self.disputed, *(range(count - TAIL, count) if final else ()), focus - 1, focus]
        calls = {str(number): entry.call for number in numbers if (entry := self.entry(number))} | {str(count): call}
        return Position(
            group=self.group,
            members=self._members,
            deadline=deadline,
            count=count,
            age=now - self._seen[1],
            digest=digest,
            fine_digest=fine if self.fussy else None,
            blocked=self.blocked and not self.threaded,
            pair=self.pair,
            disputed=bool(self.disputed),
            calls=calls,
        )
