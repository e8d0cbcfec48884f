"""What the guard costs on two CPU processes, beside TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python benchmarks/guard_cost.py all_reduce
    python benchmarks/guard_cost.py step

The ways take turns in the same two processes, each turn with a process group of its own, so that the machine's
drift falls on all alike. In a bare turn, the guard's kernels are not registered and its watchdog is not running.
"""

import argparse
import gc
import itertools
import os
import statistics
import time
from collections import defaultdict

import torch
import torch.distributed as dist

from abreast import guard
from abreast.guard import groups

WAYS = ("bare", "guard", "guard, as on NCCL", "DEBUG=DETAIL")


def small_all_reduce():
    x = torch.zeros(16)
    return lambda: dist.all_reduce(x)


def training_step():
    """DDP on a transformer of 3M weights and 1,024 tokens a rank, with five exchanges as in abreast's trainers."""
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4), bucket_cap_mb=4)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 128, 256)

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
    state = guard._guard
    groups.ON_HOST = set() if way == "guard, as on NCCL" else {"gloo"}
    dist.set_debug_level(dist.DebugLevel.DETAIL if way == "DEBUG=DETAIL" else dist.DebugLevel.OFF)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if not way.startswith("guard"):
        state._on_destroy()
        state._kernels._destroy()
        state._kernels = None


def work(rank, flags, port):
    torch.set_num_threads(1)
    guard.install()
    store = dist.TCPStore("127.0.0.1", port)
    make, count, ways = (small_all_reduce, 300, WAYS) if flags.what == "all_reduce" else (training_step, 4, WAYS[:2])
    means, until = defaultdict(list), time.monotonic() + flags.seconds
    for turn in itertools.count():
        for way in ways if turn % 2 else reversed(ways):
            begin(way, rank, dist.PrefixStore(f"{turn} {way}", store))
            means[way].append(mean_seconds(make(), count))
            done = torch.tensor(float(time.monotonic() > until))
            dist.all_reduce(done)
            dist.destroy_process_group()
            gc.collect()
        if done and turn:
            break
    if rank == 0:
        show(means)


def mean_seconds(action, count):
    for _ in range(2):
        action()
    start = time.perf_counter()
    for _ in range(count):
        action()
    return (time.perf_counter() - start) / count


def show(means):
    print(f"{'':18} {'ms':>9} {'x bare':>8} {'+-':>6}   ({len(means['bare'])} turns; +- is one standard error)")
    bare = statistics.mean(means["bare"])
    for way in sorted(means, key=WAYS.index):
        extra = [own - theirs for own, theirs in zip(means[way], means["bare"], strict=True)]
        mean, error = statistics.mean(means[way]), statistics.stdev(extra) / len(extra) ** 0.5
        print(f"{way:18} {mean * 1e3:9.3f} {mean / bare:8.3f} {error / bare:6.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["all_reduce", "step"])
    parser.add_argument("--seconds", type=float, default=90)
    flags = parser.parse_args()
    # As under torchrun, the launcher keeps the store.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(work, (flags, server.port), nprocs=2)
