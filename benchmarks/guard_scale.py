"""Many ranks' guards, simulated in one process against one real store: what does each ask of the store?

python benchmarks/guard_scale.py
"""

import time
from collections import Counter
from dataclasses import dataclass

from torch.distributed import TCPStore

from abreast.guard.compare import StoreFingerprints
from abreast.guard.config import Settings
from abreast.guard.heartbeat import HeartbeatClient, LivenessProbe
from abreast.guard.records import Call
from abreast.guard.state import Activity, CallLog, RankState
from abreast.guard.watchdog import HealthCheck

CALL = Call("all_reduce", "float32", "[1024]", "SUM", line="/job/train.py:42", direct=True)


class MeteredStore:
    """One rank's connection, which counts its requests and their bytes."""

    def __init__(self, store):
        self._store, self.used = store, Counter()

    def __getattr__(self, name):
        def request(*arguments):
            answer = getattr(self._store, name)(*arguments)
            self.used.update(requests=1, bytes=count_bytes(arguments) + count_bytes(answer))
            return answer

        return request


def count_bytes(value):
    if isinstance(value, list | tuple):
        return sum(map(count_bytes, value))
    return len(value) if isinstance(value, str | bytes) else 8


class SimulatedRank:
    """A rank on NCCL in two groups, as in hybrid sharding: the world, and the eight ranks of its host."""

    def __init__(self, store, rank, world_size):
        host = range(rank // 8 * 8, rank // 8 * 8 + 8)
        groups = {"world": range(world_size), f"host {host[0]}": host}
        self.store = MeteredStore(store)
        self.state = RankState(rank, world_size, 600, Settings(), Activity())
        for name, ranks in groups.items():
            self.state.logs[name] = CallLog(name, name, ranks, on_host=False, timeout=600, p2p=False)
        client = HeartbeatClient(self.store, rank, self.state.activity.clock)
        self.health_check = HealthCheck(self.state, client, LivenessProbe(self.state, client))
        self.fingerprints = StoreFingerprints(self.store)

    def call(self, times, call=CALL):
        self.state.activity.progress += 1
        for log in self.state.logs.values():
            for _ in range(times):
                log.append(call, blocking=True)


class SimulatedJob:
    def __init__(self, size):
        self.server = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.ranks = [SimulatedRank(self.server, rank, size) for rank in range(size)]

    def run_round(self, calls):
        """Every rank makes its calls, and then one health check. Returns the faults found, and a check's seconds."""
        for rank in self.ranks:
            rank.call(calls)
        start = time.perf_counter()
        faults = [fault for rank in self.ranks if (fault := rank.health_check.run())]
        return faults, (time.perf_counter() - start) / len(self.ranks)

    def pop_peak_load(self):
        """The most requests and bytes of any rank since the last call."""
        peak = {unit: max(rank.store.used[unit] for rank in self.ranks) for unit in ("requests", "bytes")}
        for rank in self.ranks:
            rank.store.used.clear()
        return peak


@dataclass
class Load:
    requests: float  # of the busiest rank, in a round
    bytes: float
    seconds: float
    check_requests: int  # of the busiest rank, for a call that is checked before it is launched


def measure(size, calls, rounds=2):
    job = SimulatedJob(size)
    job.run_round(calls)
    job.pop_peak_load()
    faults, seconds = zip(*(job.run_round(calls) for _ in range(rounds)), strict=True)
    assert not any(faults), faults
    peak = job.pop_peak_load()
    for rank in job.ranks:
        assert rank.fingerprints.get_or_set("world", 1, CALL.fingerprint) == CALL.fingerprint
    return Load(peak["requests"] / rounds, peak["bytes"] / rounds, min(seconds), job.pop_peak_load()["requests"])


if __name__ == "__main__":
    print("ranks  calls a round  requests a round  bytes a round  ms a round  requests a checked call")
    for ranks, calls in [(16, 10), (128, 10), (1024, 10), (128, 1), (128, 100), (128, 2000)]:
        load = measure(ranks, calls)
        print(
            f"{ranks:5}  {2 * calls:13}  {load.requests:16.1f}  {load.bytes:13.0f}  {load.seconds * 1e3:10.2f}  "
            f"{load.check_requests:23}"
        )
