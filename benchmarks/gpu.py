"""The GPU table, measured beside a plain transformers loop, and the checks that need a real GPU: `make gpu`.

Each part runs in a process of its own, and is stopped after eight minutes. The most informative come first. It runs
offline, on random weights, and needs neither `datasets` nor TRL. `--rehearse` runs it on a CPU, with tiny models.
"""

import argparse
import gc
import importlib.util
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import torch

from benchmarks.table import checkpoints, report
from benchmarks.table.cases import CONTEXT, Bench, Cost
from benchmarks.table.loops import Abreast, Job, Plain, Sampling

PART_SECONDS = 8 * 60
_TABLES = {
    "training": ["sft"],
    "decoding": ["decode", "prefill", "graphs"],
    "hybrid": ["hybrid-sft", "hybrid-decode", "hybrid-prefill"],
    "memory": ["8gb", "pure", "full", "lora"],
    "long": ["24gb"],
    "longest": ["80gb"],
    "check": ["check"],
}
_TESTS = {
    "kernels": [
        "tests/gpu/test_triton.py",
        "tests/gpu/test_compiled.py",
        "tests/gpu/test_scan.py",
        "-k",
        "not compiles and not counted",
    ],
    "trainers": ["tests/gpu", "tests/guard/test_torchrun.py", "-k", "cuda or nccl"],
    "families": ["tests/model", "-k", "cuda"],
}
PARTS = [
    "training",
    "decoding",
    "repeat",
    "kernels",
    "hybrid",
    "memory",
    "trainers",
    "long",
    "families",
    "longest",
    "check",
]


class Stopwatch:
    """A `Meter` for a real device. The profiler counts launches, those inside a CUDA graph too."""

    timed_steps = 3

    def __init__(self, device):
        self._on_gpu, self._profiler, self._started = device.type == "cuda", None, 0.0

    def start(self, *, count):
        if self._on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
            torch.cuda.reset_peak_host_memory_stats()
        self._profiler = torch.profiler.profile() if count else None
        if self._profiler:
            self._profiler.start()
        self._started = time.perf_counter()

    def stop(self):
        launches, peak, host, profile = 0, psutil.Process().memory_info().rss, 0, ""
        if self._on_gpu:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated() + CONTEXT
            host = torch.cuda.host_memory_stats().get("allocated_bytes.peak", 0)
        seconds = time.perf_counter() - self._started
        if self._profiler:
            self._profiler.stop()
            launches = sum(event.device_type.name == "CUDA" for event in self._profiler.events())
            profile = self._profiler.key_averages().table(sort_by="self_device_time_total", row_limit=25)
        return Cost(launches, seconds, peak, host, profile)

    @contextmanager
    def memory(self, size):
        if not self._on_gpu:
            yield
            return
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, (size - CONTEXT) / torch.cuda.mem_get_info()[1]))
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


def create_benches(rehearse):
    """By their column's title."""
    device = torch.device("cpu" if rehearse else "cuda")
    loops = {"abreast": Abreast(device), "Plain loop": Plain(device)}
    if not rehearse and importlib.util.find_spec("liger_kernel"):
        loops["With Liger"] = Plain(device, liger=True)
    elif not rehearse:
        print("liger-kernel is not installed, so its column is left out.")
    # 8B weights with their optimizer do not fit one GPU.
    sizes = {"tuned": checkpoints.QWEN3_4B, "long_row_layers": 2}
    if rehearse:
        sizes = dict.fromkeys(["small", "large", "tuned"], checkpoints.TINY) | {"shrink": 16, "long_row_shrink": 1000}
        sizes["hybrid"] = checkpoints.TINY_HYBRID
    return {name: Bench(loop, Stopwatch(device), **sizes) for name, loop in loops.items()}


def repeats_exactly(bench):
    """Under `full_determinism` a repeat must give the same bits. Without it, the result is only reported."""
    model, met = checkpoints.changed(bench.small, num_hidden_layers=4), True
    for deterministic in (True, False):
        settings = {"full_determinism": deterministic, "learning_rate": 1e-4}
        jobs = {
            "SFT": Job(model, bench.steps([700, 300] * 4), 4, settings),
            "SFT with pure_bf16": Job(model, bench.steps([700, 300] * 4), 4, settings | {"pure_bf16": True}),
            "GRPO with LoRA": Job(model, bench.steps([200] * 4), 8, settings, Sampling(32, trained_groups=4), 16),
        }
        for name, job in jobs.items():
            models = []
            for _ in range(2):
                bench.loop.run(job, lambda _: None, on_model=models.append)
            same = all(map(torch.equal, *(trained.parameters() for trained in models)))
            print(f"{name}, full_determinism={deterministic}: {'the same' if same else 'other'} bits", flush=True)
            met &= same or not deterministic
    return met


def run_part(part, rehearse):
    if part in _TESTS:
        return subprocess.run([sys.executable, "-m", "pytest", "-q", *_TESTS[part]]).returncode == 0
    benches = create_benches(rehearse)
    if part == "repeat":
        return repeats_exactly(benches["abreast"])
    # The targets are for the model, so a miss here is shown and is no failure.
    report.print_table(_TABLES[part], benches)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--here", action="store_true", help="run one part in this process, without a deadline")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("There is no GPU. Use --rehearse to try the benchmark on a CPU.")
    if options.here:
        sys.exit(not all(run_part(part, options.rehearse) for part in options.parts))
    failed = []
    for part in options.parts or PARTS:
        print(f"\n## {part}\n", flush=True)
        command = [sys.executable, "-m", "benchmarks.gpu", part, "--here", *["--rehearse"] * options.rehearse]
        try:
            subprocess.run(command, check=True, timeout=PART_SECONDS)
        except subprocess.SubprocessError as error:
            print(error, flush=True)
            failed.append(part)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
