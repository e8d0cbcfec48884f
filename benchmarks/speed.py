"""abreast against TRL, from one script: `make benchmark`, or `python -m benchmarks.speed` where both are installed.

TRL runs under each of its candidate settings, and its fastest counts. abreast runs under one, not tuned for it.
"""

import argparse
import json
import os
import subprocess
import sys
from typing import NamedTuple

from benchmarks import limit

# At these sizes TRL already takes up to 9 GiB. With its continuous batching it passes 13.
CANDIDATES = {
    "grpo-long-prompt": [{"micro_batch": 2}, {"micro_batch": 1}],
    "grpo-long-completion": [{"micro_batch": 2}, {"micro_batch": 1}],
    "dpo": [{"micro_batch": 1}],
    "sft": [{"micro_batch": 2}, {"micro_batch": 1}, {"micro_batch": 4, "padding_free": True, "max_length": None}],
    "sft-lora": [{"micro_batch": 2}, {"micro_batch": 4}],
    "grpo-lora": [{"micro_batch": 2}, {"micro_batch": 1}],
    "grpo-hybrid": [{"micro_batch": 2}],
}
# Freed memory stays in the process, so that page faults slow neither side.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**37)}


def run_module(module, *arguments, processes=1):
    """Run a benchmark's module in new processes, and return the last JSON object that it prints."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(torchrun if processes > 1 else []), "-m", module, *arguments]
    process = subprocess.run(command, env=os.environ | ALLOCATOR, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{process.stderr[-3000:]}\n{' '.join(command)} failed.")
    return json.loads(next(line for line in reversed(process.stdout.splitlines()) if line.startswith('{"')))


class Result(NamedTuple):
    """The metrics that `benchmarks.workloads` printed under each library."""

    workload: str
    abreast: dict
    trl: dict

    def ratio(self, metric):
        return self.abreast[metric] / self.trl[metric]


def compare(workload, flags):
    def measure(library, settings):
        arguments = [library, workload, f"--steps={flags.steps}", f"--settings={json.dumps(settings)}"]
        if flags.data:
            arguments.append(f"--data={flags.data}")
        metrics = {"settings": settings, **run_module("benchmarks.workloads", *arguments, processes=flags.processes)}
        print(library, workload, json.dumps(metrics), file=sys.stderr, flush=True)
        return metrics

    # Each process has a model of its own, so several have less memory for their micro-batches.
    candidates = CANDIDATES[workload] if flags.processes == 1 else [{"micro_batch": 1}]
    abreast = measure("abreast", candidates[0])
    trl_runs = [measure("trl", settings) for settings in candidates]
    return Result(workload, abreast, max(trl_runs, key=lambda metrics: metrics["tokens_per_second"]))


def print_table(results, rates):
    print("| Workload | Tokens a second | TRL's | Ratio | Whole run | Memory | Share of the limit | TRL's best |")
    print("|---" * 8 + "|")
    for result in results:
        share = rates and limit.Work(*result.abreast["work"]).seconds(rates) / result.abreast["seconds_per_step"]
        cells = [
            f"{result.abreast['tokens_per_second']:.0f}",
            f"{result.trl['tokens_per_second']:.0f}",
            f"{result.ratio('tokens_per_second'):.1f}",
            f"{result.ratio('whole_tokens_per_second'):.1f}",
            f"{result.ratio('peak_mib'):.2f}",
            f"{share:.0%}" if rates else "",
            json.dumps(result.trl["settings"]),
        ]
        print(f"| {result.workload} | {' | '.join(cells)} |")


def save_chart(results, path):
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "abreast"})
    figure, axes = pyplot.subplots(figsize=(7, 0.8 + 0.5 * len(results)), layout="constrained")
    positions = range(len(results))
    abreast_speeds = [result.abreast["tokens_per_second"] for result in results]
    trl_speeds = [result.trl["tokens_per_second"] for result in results]
    bars = axes.barh([position - 0.2 for position in positions], abreast_speeds, 0.38, color="#2563a8", label="abreast")
    axes.bar_label(bars, [f" {result.ratio('tokens_per_second'):.1f} times" for result in results])
    axes.barh([position + 0.2 for position in positions], trl_speeds, 0.38, color="#a8adb5", label="TRL")
    axes.set(yticks=positions, yticklabels=[result.workload for result in results], xlabel="tokens a second")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(CANDIDATES))
    parser.add_argument("--data", help="GSM8K's training split as JSONL. By default it comes from the hub.")
    parser.add_argument("--steps", type=int, default=2, help="the first is not timed")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--chart", help="an image to write")
    flags = parser.parse_args()
    # With several processes, each sees only its own completions, and so only part of the work.
    rates = run_module("benchmarks.limit") if flags.processes == 1 else None
    if rates:
        print(", ".join(f"{rate / 1e9:.0f} GFLOP/s at {rows} rows" for rows, rate in rates.items()), flush=True)
    results = [compare(workload, flags) for workload in flags.workloads]
    print_table(results, rates)
    if flags.chart:
        save_chart(results, flags.chart)


if __name__ == "__main__":
    main()
