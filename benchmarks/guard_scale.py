"""Many ranks' guards, simulated in one process against one real store: what does each ask of the store?

python benchmarks/guard_scale.py
"""

import time
from collections import Counter
from dataclasses import dataclass

from torch.distributed import TCPStore

from abreast.guard.activity import Activity
from abreast.guard.board import Board
from abreast.guard.call import Call
from abreast.guard.gate import Gate
from abreast.guard.lane import Lane
from abreast.guard.lookout import Lookout
from abreast.guard.pulse import Pulse
from abreast.guard.rank import Rank
from abreast.guard.settings import Settings

CALL = Call("all_reduce", "float32", "[1024]", "SUM", line="/job/train.py:42", direct=True)


class MeteredStore:
    """One rank's connection, which counts its requests and their bytes."""

    def __init__(self, store):
        self._store, self.used = store, Counter()

    def __getattr__(self, name):
        def request(*arguments):
            answer = getattr(self._store, name)(*arguments)
            self.used.update(requests=1, bytes=size(arguments) + size(answer))
            return answer

        return request


def size(value):
    if isinstance(value, list | tuple):
        return sum(map(size, value))
    return len(value) if isinstance(value, str | bytes) else 8


class Simulated:
    """A rank on NCCL in two groups, as in hybrid sharding: the world, and the eight ranks of its host."""

    def __init__(self, store, number, world_size):
        host = range(number // 8 * 8, number // 8 * 8 + 8)
        groups = {"world": range(world_size), f"host {host[0]}": host}
        lanes = {
            name: Lane(name, name, ranks, on_host=False, timeout=600, pair=False) for name, ranks in groups.items()
        }
        self.store, self.rank = MeteredStore(store), Rank(number, world_size, 600, Settings(), Activity(), lanes)
        board = Board(self.store, number, self.rank.activity.clock)
        self.lookout, self.gate = Lookout(self.rank, board, Pulse(self.rank, board)), Gate(self.store)

    def call(self, times, call=CALL):
        self.rank.activity.progress += 1
        for lane in self.rank.lanes.values():
            for _ in range(times):
                lane.append(call, blocking=True)


class World:
    def __init__(self, size):
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.ranks = [Simulated(self.server, number, size) for number in range(size)]

    def round(self, calls):
        """Every rank makes its calls, and then its watchdog looks. Returns the faults found, and a look's seconds."""
        for rank in self.ranks:
            rank.call(calls)
        start = time.perf_counter()
        faults = [fault for rank in self.ranks if (fault := rank.lookout.look())]
        return faults, (time.perf_counter() - start) / len(self.ranks)

    def busiest(self):
        """The most that any rank has asked since the last time."""
        most = {what: max(rank.store.used[what] for rank in self.ranks) for what in ("requests", "bytes")}
        for rank in self.ranks:
            rank.store.used.clear()
        return most


@dataclass
class Load:
    requests: float  # of the busiest rank, in a round
    bytes: float
    seconds: float
    check_requests: int  # of the busiest rank, for a call that is checked before it is launched


def measure(size, calls, rounds=2):
    world = World(size)
    world.round(calls)
    world.busiest()
    faults, seconds = zip(*(world.round(calls) for _ in range(rounds)), strict=True)
    assert not any(faults), faults
    most = world.busiest()
    for rank in world.ranks:
        assert rank.gate.first("world", 1, CALL.fingerprint) == CALL.fingerprint
    return Load(most["requests"] / rounds, most["bytes"] / rounds, min(seconds), world.busiest()["requests"])


if __name__ == "__main__":
    print("ranks  calls a round  requests a round  bytes a round  ms a round  requests a checked call")
    for ranks, calls in [(16, 10), (128, 10), (1024, 10), (128, 1), (128, 100), (128, 2000)]:
        load = measure(ranks, calls)
        print(
            f"{ranks:5}  {2 * calls:13}  {load.requests:16.1f}  {load.bytes:13.0f}  {load.seconds * 1e3:10.2f}  "
            f"{load.check_requests:23}"
        )
