"""What the guard costs on two CPU processes, beside TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python benchmarks/guard_cost.py all_reduce
    python benchmarks/guard_cost.py step

The variants alternate in the same two processes, each trial with a process group of its own, so that the machine's
drift falls on all alike. In a bare trial, the guard's kernels are not registered and its watchdog is not running.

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
from abreast.guard import compare, intercept

VARIANTS = ("bare", "guard", "guard, as on NCCL", "guard, as on two hosts", "DEBUG=DETAIL")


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


def init_group(variant, rank, store):
    """A process group that is guarded or not. The guard has no switch for this, so reach inside it."""
    intercept.HOST_BACKENDS = set() if "NCCL" in variant else {"gloo"}
    compare.SHM_DIR = Path("/dev/null" if "hosts" in variant else "/dev/shm")
    dist.set_debug_level(dist.DebugLevel.DETAIL if variant == "DEBUG=DETAIL" else dist.DebugLevel.OFF)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    if not variant.startswith("guard"):
        guard._guard._on_destroy_process_group()
        guard._guard._kernels._destroy()
        guard._guard._kernels = None


class GuardCpuTimer:
    def __init__(self, interceptor):
        self._in_calls = 0.0
        self._run, interceptor.run = interceptor.run, self._timed

    def seconds(self):
        threads = [thread for thread in threading.enumerate() if thread.name.startswith("abreast.guard")]
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threads]
        return self._in_calls + sum(map(time.clock_gettime, clocks))

    def _timed(self, *arguments):
        start = time.thread_time()
        try:
            return self._run(*arguments)
        finally:
            self._in_calls += time.thread_time() - start


def run_trial(action, count, count_cpu):
    """The seconds of each of `count` actions, and the guard's CPU seconds over them all."""
    for _ in range(2):
        action()
    cpu = GuardCpuTimer(guard._guard._interceptor).seconds if count_cpu else float
    before, timestamps = cpu(), [time.perf_counter()]
    for _ in range(count):
        action()
        timestamps.append(time.perf_counter())
    return [end - start for start, end in itertools.pairwise(timestamps)], cpu() - before


def worker(rank, flags, port):
    torch.set_num_threads(1)
    guard.install()
    store, steps = dist.TCPStore("127.0.0.1", port), flags.what == "step"
    make, count, variants = (training_step, 4, VARIANTS[:2]) if steps else (small_all_reduce, 150, VARIANTS)
    trials, cpu, until = defaultdict(list), 0.0, time.monotonic() + flags.seconds
    for number in itertools.count():
        for variant in variants if number % 2 else reversed(variants):
            init_group(variant, rank, dist.PrefixStore(f"{number} {variant}", store))
            seconds, used = run_trial(make(), count, steps and variant == "guard")
            trials[variant].append(seconds)
            cpu += used
            done = torch.tensor(float(time.monotonic() > until))
            dist.all_reduce(done)
            dist.destroy_process_group()
            gc.collect()
        if done and number:
            break
    if rank == 0:
        print_results(trials)
        if steps:
            print(f"The guard's CPU time is {cpu / sum(map(sum, trials['guard'])):.2%} of its steps' time.")


def print_results(trials):
    print(f"{len(trials['bare'])} trials each. +- is one standard error.")
    print(f"{'':22} {'mean ms':>9} {'x bare':>16} {'median ms':>11} {'x bare':>7}")
    means = {variant: [statistics.mean(seconds) for seconds in trials[variant]] for variant in trials}
    medians = {variant: statistics.median(itertools.chain(*trials[variant])) for variant in trials}
    bare = statistics.mean(means["bare"])
    for variant in sorted(trials, key=VARIANTS.index):
        extra = [ours - theirs for ours, theirs in zip(means[variant], means["bare"], strict=True)]
        mean, error = statistics.mean(means[variant]), statistics.stdev(extra) / len(extra) ** 0.5
        print(
            f"{variant:22} {mean * 1e3:9.3f} {mean / bare:7.3f} +- {error / bare:5.3f} "
            f"{medians[variant] * 1e3:11.3f} {medians[variant] / medians['bare']:7.3f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["all_reduce", "step"])
    parser.add_argument("--seconds", type=float, default=90)
    flags = parser.parse_args()
    # As under torchrun, the launcher keeps the store.
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    torch.multiprocessing.spawn(worker, (flags, server.port), nprocs=2)
