"""The table's rows with their targets, and how it is printed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.table import cases


class Row(NamedTuple):
    """`targets` are by their unit. A count of tokens must be reached, and any other must not be passed."""

    title: str
    case: Callable
    targets: dict[str, float]

    def is_met(self, figures):
        return all(
            unit in figures and (figures[unit] >= target if unit == "tokens" else figures[unit] <= target)
            for unit, target in self.targets.items()
        )


def _longest_row(gigabytes, target):
    case = functools.partial(cases.longest_row, gigabytes=gigabytes, target=target)
    return Row(f"QLoRA of rank 32, Llama 3.1 8B: the longest row in {gigabytes} GB", case, {"tokens": target})


def _full_tuning(pure_bf16, target):
    title = f"Full tuning, {'with' if pure_bf16 else 'without'} `pure_bf16`"
    return Row(title, functools.partial(cases.full_tuning, pure_bf16=pure_bf16), {"bytes a weight": target})


ROWS = {
    "sft": Row(
        "SFT, Qwen3-0.6B, 8 rows of 1,024, all layers recomputed", cases.micro_batch, {"launches": 2000, "ms": 90}
    ),
    "decode": Row("A token for 256 rows, after 200 + 256, with sampling", cases.decoding, {"launches": 500, "ms": 4.5}),
    "prefill": Row("Prefill of 32 prompts", cases.prefill, {"passes": 1}),
    "graphs": Row("CUDA graphs recorded in two generation batches", cases.graphs, {"in the second": 0}),
    "hybrid-sft": Row("SFT as above, in Qwen3.5's shape", cases.on_hybrid(cases.micro_batch), {}),
    "hybrid-decode": Row("A token as above, in Qwen3.5's shape", cases.on_hybrid(cases.decoding), {}),
    "hybrid-prefill": Row("Prefill as above, in Qwen3.5's shape", cases.on_hybrid(cases.prefill), {"passes": 1}),
    "8gb": _longest_row(8, 3000),
    "24gb": _longest_row(24, 100_000),
    "80gb": _longest_row(80, 400_000),
    "pure": _full_tuning(True, 8.5),
    "full": _full_tuning(False, 16.5),
    "lora": Row("LoRA, Llama 3.1 8B stored in bf16, default settings", cases.lora, {"bytes a frozen weight": 2}),
    "check": Row("`abreast check`'s peak, for seven jobs", cases.prediction, {"% off at worst": 15}),
}


def print_table(names, benches, *, profile=False):
    """Each row as soon as it is known. Returns whether the first of `benches` has met every target."""
    print(f"| | {' | '.join(benches)} | Target |\n" + "|---" * (len(benches) + 2) + "|", flush=True)
    met, profiles = True, []
    for row in (ROWS[name] for name in names):
        results = [_last_result(row, bench) for bench in benches.values()]
        is_met = row.is_met(results[0].figures)
        cells = [row.title, *map(_describe, results), _join(row.targets) + ("" if is_met else ": **missed**")]
        print(f"| {' | '.join(cells)} |", flush=True)
        met &= is_met
        if profile or not is_met:
            profiles.append(f"\n{row.title}\n{results[0].cost.profile if results[0].cost else results[0].note}")
    print(*profiles, sep="\n")
    return met


def _last_result(row, bench):
    try:
        return [cases.Result({}), *row.case(bench)][-1]
    except torch.OutOfMemoryError:
        return cases.Result({}, note="out of memory")


def _describe(result):
    text = _join(result.figures) or result.note or "none"
    if not result.cost:
        return text
    return f"{text} ({result.cost.peak / cases.GB:.1f} GB, and {result.cost.host / cases.GB:.1f} on the host)"


def _join(figures):
    return ", ".join(
        f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}" for unit, value in figures.items()
    )
