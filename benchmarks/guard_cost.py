"""What the guard costs on two CPU processes, beside TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python benchmarks/guard_cost.py all_reduce
    python benchmarks/guard_cost.py step

The ways take turns in the same two processes, each turn with a process group of its own, so that the machine's
drift falls on all alike. In a bare turn, the guard's kernels are not registered and its watchdog is not running.

A step's time varies by more than the guard adds, so the CPU time is counted as well: that of the guard's threads,
and all that the calling thread spends below the guard's kernel, which includes launching the collective.
"""

import argparse
import gc
import itertools
import os
import statistics
import threading
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

from abreast import guard
from abreast.guard import groups, near_gate

WAYS = ("bare", "guard", "guard, as on NCCL", "guard, as on two hosts", "DEBUG=DETAIL")


def small_all_reduce():
    x = torch.zeros(16)
    return lambda: dist.all_reduce(x)


def training_step():
    """DDP on a transformer of 3M weights and 2,048 tokens a rank, with five exchanges as in abreast's trainers."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4), bucket_cap_mb=4)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(16, 128, 256)

    def step():
        with guard.watch("a callback"):
            guard.advance()
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for label in "abcde":
            with guard.exchange(label):
                dist.all_gather_object([None, None], label)

    return step


def begin(way, rank, store):
    """A process group that is guarded or not. The guard has no switch for this, so reach inside it."""
    groups.ON_HOST = set() if "NCCL" in way else {"gloo"}
    near_gate.FOLDER = Path("/dev/null" if "hosts" in way else "/dev/shm")
    dist.set_debug_level(dist.DebugLevel.DETAIL if way == "DEBUG=DETAIL" else dist.DebugLevel.OFF)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if not way.startswith("guard"):
        guard._guard._on_destroy()
        guard._guard._kernels._destroy()
        guard._guard._kernels = None


class GuardCpu:
    def __init__(self, member):
        self._in_calls, self._run, member.run = 0.0, member.run, self._timed

    def seconds(self):
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("abreast.guard")]
        return self._in_calls + sum(time.clock_gettime(time.pthread_getcpuclockid(it.ident)) for it in threads)

    def _timed(self, *arguments):
        start = time.thread_time()
        try:
            return self._run(*arguments)
        finally:
            self._in_calls += time.thread_time() - start


def turn(action, count, count_cpu):
    """The seconds of each of `count` actions, and the guard's CPU seconds over them all."""
    for _ in range(2):
        action()
    cpu = GuardCpu(guard._guard._member).seconds if count_cpu else float
    before, moments = cpu(), [time.perf_counter()]
    for _ in range(count):
        action()
        moments.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(moments)], cpu() - before


def work(rank, flags, port):
    torch.set_num_threads(1)
    guard.install()
    store, steps = dist.TCPStore("127.0.0.1", port), flags.what == "step"
    make, count, ways = (training_step, 4, WAYS[:2]) if steps else (small_all_reduce, 150, WAYS)
    turns, cpu, until = defaultdict(list), 0.0, time.monotonic() + flags.seconds
    for number in itertools.count():
        for way in ways if number % 2 else reversed(ways):
            begin(way, rank, dist.PrefixStore(f"{number} {way}", store))
            seconds, used = turn(make(), count, steps and way == "guard")
            turns[way].append(seconds)
            cpu += used
            done = torch.tensor(float(time.monotonic() > until))
            dist.all_reduce(done)
            dist.destroy_process_group()
            gc.collect()
        if done and number:
            break
    if rank == 0:
        show(turns)
        if steps:
            print(f"The guard's CPU time is {cpu / sum(map(sum, turns['guard'])):.2%} of its steps' time.")


def show(turns):
    print(f"{len(turns['bare'])} turns each. +- is one standard error.")
    print(f"{'':22} {'mean ms':>9} {'x bare':>16} {'median ms':>11} {'x bare':>7}")
    means = {way: [statistics.mean(seconds) for seconds in turns[way]] for way in turns}
    medians = {way: statistics.median(itertools.chain(*turns[way])) for way in turns}
    bare = statistics.mean(means["bare"])
    for way in sorted(turns, key=WAYS.index):
        extra = [own - theirs for own, theirs in zip(means[way], means["bare"], strict=True)]
        mean, error = statistics.mean(means[way]), statistics.stdev(extra) / len(extra) ** 0.5
        print(
            f"{way:22} {mean * 1e3:9.3f} {mean / bare:7.3f} +- {error / bare:5.3f} "
            f"{medians[way] * 1e3:11.3f} {medians[way] / medians['bare']:7.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["all_reduce", "step"])
    parser.add_argument("--seconds", type=float, default=90)
    flags = parser.parse_args()
    # As under torchrun, the launcher keeps the store.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(work, (flags, server.port), nprocs=2)
