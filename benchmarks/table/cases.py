"""The table's cases. Each runs a job under a loop, and reads its cost off a meter."""

import functools
import gc
import math
import statistics
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import NamedTuple, Protocol
from unittest import mock

import numpy as np
import torch
import transformers

from benchmarks.table import checkpoints
from benchmarks.table.loops import Abreast, Job, Plain, Sampling

GB = 10**9
CONTEXT = GB // 2  # the CUDA context, which no allocator sees


class Cost(NamedTuple):
    """Of a stretch of a run. `peak` has the device's bytes with the context, and `host` the host's."""

    launches: float
    seconds: float
    peak: int
    host: int
    profile: str = ""


class Meter(Protocol):
    timed_steps: int  # that it needs after a step to warm up and a step to count

    def start(self, *, count: bool) -> None: ...
    def stop(self) -> Cost: ...
    def memory(self, size: int) -> AbstractContextManager[None]:
        """Make the device one of `size` bytes, or as near as it gets."""


class Result(NamedTuple):
    """`figures` are by their unit. `cost` is that of `job`."""

    figures: dict[str, float]
    cost: Cost | None = None
    job: Job | None = None
    note: str = ""


class Bench(NamedTuple):
    """Where the cases run. A rehearsal has smaller models, and divides counts of tokens and of prompts by `shrink`."""

    loop: Abreast | Plain
    meter: Meter
    small: transformers.PretrainedConfig = checkpoints.QWEN3_06B
    large: transformers.PretrainedConfig = checkpoints.LLAMA_8B
    tuned: transformers.PretrainedConfig = checkpoints.LLAMA_8B  # in full
    hybrid: transformers.PretrainedConfig = checkpoints.QWEN3_5
    shrink: int = 1
    long_row_shrink: int = 1
    long_row_layers: int | None = None  # that the longest row of all goes through

    def rows(self, lengths):
        rng = np.random.default_rng(list(lengths))
        return [rng.integers(checkpoints.WORDS, size=max(2, length // self.shrink)).tolist() for length in lengths]

    def steps(self, lengths):
        return [self.rows(lengths)] * (2 + self.meter.timed_steps)

    def costs(self, job, start, stop, **options):
        """The cost between two of the loop's events, for each step."""
        costs = []

        def listen(event):
            if event == start:
                self.meter.start(count=len(costs) == 1)
            elif event == stop:
                costs.append(self.meter.stop())

        gc.collect()
        self.loop.run(job, listen, **options)
        assert len(costs) == len(job.steps), f"{len(job.steps)} steps ran, and {stop!r} came {len(costs)} times"
        return costs

    def cost(self, job, start, stop, *, per=1, **options):
        """Counting may slow a step, so its time is taken from later ones if there are any."""
        _, counted, *timed = self.costs(job, start, stop, **options)
        seconds = statistics.median(cost.seconds for cost in timed or [counted])
        return counted._replace(launches=counted.launches / per, seconds=seconds / per)


def micro_batch(bench):
    """The mean of a step's two, of which the second adds to the first's gradient. The optimizer is left out."""
    job = Job(bench.small, bench.steps([1024] * 16), 8, {"activation_checkpointing": True})
    cost = bench.cost(job, "step", "backward", per=2)
    yield Result({"launches": cost.launches, "ms": cost.seconds * 1e3}, cost, job)


def decoding(bench):
    """The mean of the 32 tokens around the 256th, with sampling, in the second generation batch."""
    first, last = 240 // bench.shrink, 272 // bench.shrink
    job = Job(bench.small, bench.steps([200] * (32 // bench.shrink)), 8, sampling=Sampling(last, unwatched=first - 1))
    cost = bench.cost(job, f"token {first}", f"token {last}", per=last - first)
    yield Result({"launches": cost.launches, "ms": cost.seconds * 1e3}, cost)


def on_hybrid(case):
    """The case, with the hybrid model in the small one's place."""
    return lambda bench: case(bench._replace(small=bench.hybrid))


def prefill(bench):
    """The passes that take in 32 prompts, and the time to their first token."""
    job = Job(bench.small, bench.steps([200] * (32 // bench.shrink)), 8, sampling=Sampling(1))
    sizes = []

    def watch(model):
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))

    def forget(event):
        if event == "step":
            sizes.clear()

    bench.loop.run(replace(job, steps=job.steps[:1]), forget, on_model=watch)
    # A prompt's last token may be left to the first decoding step.
    passes = np.searchsorted(np.cumsum(sizes), sum(len(prompt) - 1 for prompt in job.steps[0])) + 1
    cost = bench.cost(job, "step", "generated")
    yield Result({"passes": int(passes), "ms": cost.seconds * 1e3}, cost)


def graphs(bench):
    """Two generation batches, with an update between them.

    Prompts of 100 to 400 tokens run on to the model's last position, so that the batch shrinks as a real one does.
    """
    rng, model = np.random.default_rng(0), checkpoints.changed(bench.small, max_position_embeddings=512 // bench.shrink)
    steps = [bench.rows(rng.integers(100, 400, 32 // bench.shrink)) for _ in range(2)]
    recorded = []

    def listen(event):
        if event == "updated":
            recorded.append(graph_class.call_count - sum(recorded))

    if isinstance(bench.loop, Abreast):  # `generate` records none
        with mock.patch.object(torch.cuda, "CUDAGraph", wraps=torch.cuda.CUDAGraph) as graph_class:
            bench.loop.run(Job(model, steps, 8, sampling=Sampling(512 // bench.shrink, trained_groups=1)), listen)
        yield Result({"in the first": recorded[0], "in the second": recorded[1]})


def longest_row(bench, *, gigabytes, target):
    """Yields each longer row that was trained on within the memory, after a short one that makes Adam's moments."""
    settings, is_ours = (
        {"activation_checkpointing": True, "activation_offloading": True},
        isinstance(bench.loop, Abreast),
    )
    size, short, length = gigabytes * GB, 64, (target if is_ours else 50 * gigabytes) // bench.long_row_shrink
    # An offloaded row's peak does not depend on the layers that it goes through, and its time and host memory do.
    shorten = functools.partial(_run_only, bench.long_row_layers if is_ours and gigabytes > 24 else None)
    peaks, longest, too_long = {}, 0, math.inf
    yield Result({"tokens": longest})
    for _ in range(3 if is_ours else 6):  # the plain loop's peak is no straight line
        job = Job(bench.large, [bench.rows([short]), bench.rows([length])], 1, settings, lora_rank=32, four_bit=True)
        costs = []
        with bench.meter.memory(size), suppress(torch.OutOfMemoryError):
            costs = bench.costs(job, "step", "updated", on_model=shorten)
        if costs and costs[-1].peak <= size:
            longest = length
            yield Result({"tokens": longest}, costs[-1], job)
        else:
            too_long = length
        peaks |= {short: costs[0].peak, length: costs[-1].peak} if costs else {}
        length = _next_length(peaks, size, longest, too_long)
        if length < 1.02 * max(longest, short):
            return


def _next_length(peaks, size, longest, too_long):
    """Where the line through the last two peaks is just under `size`. Failing that, a step that brackets it."""
    if len(peaks) > 1:
        (length, peak), (other_length, other_peak) = list(peaks.items())[-2:]
        slope = (peak - other_peak) / (length - other_length)
        if slope > 0 and longest < (guess := 0.99 * (length + (size - peak) / slope)) < too_long:
            return int(guess)
    return 2 * longest if too_long == math.inf else (longest + too_long) // 2 if longest else too_long // 4


def _run_only(layers, model):
    if layers:
        model.config.num_hidden_layers = layers


def full_tuning(bench, *, pure_bf16):
    """A whole step of two rows of 512 tokens, with AdamW."""
    settings = {"activation_checkpointing": True, "pure_bf16": pure_bf16}
    dtype = torch.bfloat16 if pure_bf16 else torch.float32
    job = Job(bench.tuned, bench.steps([512] * 2)[:2], 1, settings, plain_dtype=dtype)
    with bench.meter.memory(200 * GB):
        cost = bench.cost(job, "step", "updated")
    yield Result({"bytes a weight": cost.peak / checkpoints.count_weights(job.model)}, cost, job)


def prediction(bench):
    """How far `abreast check` is from the peak, at worst, over jobs whose memory goes to different things."""
    if not isinstance(bench.loop, Abreast):
        return
    recomputed, steps = {"activation_checkpointing": True}, lambda *lengths: bench.steps(lengths)[:2]
    jobs = {
        "recomputed": (80, Job(bench.small, steps(*[1024] * 16), 8, recomputed)),
        "kept": (80, Job(bench.small, steps(*[1024] * 16), 8)),
        "partly kept": (24, Job(bench.small, steps(*[1024] * 16), 8)),
        "pure_bf16": (80, Job(bench.small, steps(*[2048] * 16), 8, recomputed | {"pure_bf16": True})),
        "GRPO": (80, Job(bench.small, steps(*[200] * 32), 8, sampling=Sampling(64, trained_groups=2))),
        "LoRA": (80, Job(bench.large, steps(4096), 1, lora_rank=16)),
        "long QLoRA": (24, Job(bench.large, steps(60_000), 1, {"activation_offloading": True}, None, 32, True)),
    }
    errors, lines = [], []
    for name, (gigabytes, job) in jobs.items():
        with bench.meter.memory(gigabytes * GB):
            predicted = bench.loop.predict(job, gigabytes * GB)
            cost = bench.costs(job, "step", "updated")[-1]
        errors.append(100 * abs(predicted / cost.peak - 1))
        lines.append(f"{name}, in {gigabytes} GB: {predicted / GB:.1f} GB predicted for {cost.peak / GB:.1f}")
    yield Result({"% off at worst": max(errors)}, note="\n".join(lines))


def lora(bench):
    """Rank 16 on a checkpoint that is loaded by name, with no other setting."""
    job, frozen = Job(bench.large, bench.steps([1024])[:2], 1, lora_rank=16), []

    def watch(model):
        frozen.extend(weight for weight in model.parameters() if not weight.requires_grad)

    cost = bench.cost(job, "step", "updated", on_model=watch)
    size = sum(weight.nbytes for weight in frozen) / sum(weight.numel() for weight in frozen)
    yield Result({"bytes a frozen weight": size}, cost, job)
