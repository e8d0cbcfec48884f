"""Injects faults into tiny SFT, DPO and GRPO jobs, and checks that each ends as the undisturbed run does.

    python -m benchmarks.campaign --faults 1000 --part 1/4

A job is started again after each fault that ends it, on two or three processes, until it has finished. Faults are drawn
from the job's number, so any job can be run again with `--jobs N`. Only those that struck are counted.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import json
import os
import random
import resource
import signal
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from abreast import ranks
from tests import runs, tiny
from tests.processes import Job, on_ranks

STEPS = 24
DEADLINE = 15  # seconds without progress, after which the guard ends a job that has a stopped rank
HANG = 150  # seconds
PASSES = ("forward", "backward")
EVENTS = ("step_begin", "pre_optimizer_step", "optimizer_step", "step_end", "log")
FATAL = ("exception", "kill", "stop", "full disk")


class Fault(NamedTuple):
    kind: str
    rank: int
    step: int  # the number of complete steps when it strikes
    place: str
    skip: int  # how many visits of that place pass first


def draw_faults(draw: random.Random, first_step: int, processes: int) -> list[Fault]:
    """For one start of a job: it may run out of memory, and then something ends it."""

    def at(kind: str, places: tuple[str, ...], steps: int) -> Fault:
        place = draw.choice(places)
        return Fault(kind, draw.randrange(processes), first_step + steps, place, draw.randrange(2) * (place in PASSES))

    steps = draw.randint(0, 3)
    shortages = [at("out of memory", PASSES, step) for step in range(steps + 1) if draw.random() < 0.7]
    return [*shortages, at(draw.choice(FATAL), PASSES + EVENTS, steps)]


def create_trainer(method: str, exact: bool, strike):
    """`strike(place, step)` is called wherever a fault may strike."""
    model = tiny.model()
    # AdamW would turn rounding in a gradient near 0 into a whole step.
    optimizer = (
        torch.optim.AdamW(model.parameters(), 0.003) if exact else torch.optim.SGD(model.parameters(), 0.01, 0.9)
    )
    events = {
        event: functools.partial(lambda event, state, _: strike(event, state.global_step), event) for event in EVENTS
    }
    arguments = {"callbacks": [runs.On(**events)], "optimizers": (optimizer, None)}
    config = {"max_steps": STEPS, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 2}
    config |= {"full_determinism": exact, "ddp_timeout": DEADLINE, "ddp_bucket_cap_mb": 0.01}
    make = {"SFT": runs.sft, "DPO": functools.partial(runs.preferring, "DPO"), "GRPO": runs.grpo}[method]
    trainer = make(model=model, arguments=arguments, **config)

    def in_a_pass(_, __, output):
        strike("forward", trainer.state.global_step)
        if output.requires_grad:
            output.register_hook(lambda _: strike("backward", trainer.state.global_step))

    model.model.layers[0].mlp.register_forward_hook(in_a_pass)
    return trainer


def train(method: str, exact: bool, faults: list[Fault], start: int = 0) -> dict[str, torch.Tensor]:
    visits = collections.Counter()

    def strike(place: str, step: int) -> None:
        visit, visits[place, step] = visits[place, step], visits[place, step] + 1
        # A rank that makes fewer passes in that step meets the fault in a later one.
        for fault in [one for one in faults if one.place == place and (one.step, one.skip) <= (step, visit)][:1]:
            faults.remove(fault)
            if fault.kind == "full disk" or fault.rank == ranks.rank():
                Path(f"struck-{fault.kind}-{start}-{fault.step}").touch()
            if fault.kind == "full disk":  # for every rank: no file may grow past a few pages
                resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, resource.RLIM_INFINITY))
            if fault.rank == ranks.rank():
                if fault.kind == "out of memory":
                    raise torch.OutOfMemoryError("Injected.")
                if fault.kind == "exception":
                    raise ZeroDivisionError("Injected.")
                if fault.kind != "full disk":
                    os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)

    trainer = create_trainer(method, exact, strike)
    trainer.train(resume_from_checkpoint=bool(saved_steps()))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return runs.weights(trainer.model)


def saved_steps() -> list[int]:
    return [int(path.name.removeprefix("checkpoint-")) for path in Path("out").glob("checkpoint-*")]


@functools.cache
def undisturbed(method: str, exact: bool) -> dict[str, torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return on_ranks(1, lambda: train(method, exact, []))[0]


def run_job(number: int, most_starts: int = 40) -> dict[str, object]:
    """Raises if the job hangs, fails without a fault, or ends with other weights."""
    draw, method, exact = random.Random(number), ("SFT", "DPO", "GRPO")[number % 3], number % 2 == 0
    expected = undisturbed(method, exact)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for start in itertools.count(1):
            processes, struck = draw.choice((2, 2, 2, 3)), set(Path().glob("struck-*"))
            faults = draw_faults(draw, max(saved_steps(), default=0), processes) if start < most_starts else []
            job = Job(processes, functools.partial(train, method, exact, faults, start))
            if not any(job.wait(HANG)):
                break
            assert set(Path().glob("struck-*")) - struck, f"job {number} failed without a fault:\n{job.output}"
        for weights in job.results():
            if exact:
                assert runs.digest(weights) == runs.digest(expected), f"job {number} ends with other bits"
            runs.assert_same_weights(runs.weights(tiny.model()), expected, weights)
        kinds = collections.Counter(path.name.split("-")[1] for path in Path().glob("struck-*"))
    return {"job": number, "method": method, "full_determinism": exact, "starts": start, "faults": dict(kinds)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=1000, help="in all parts together")
    parser.add_argument("--part", default="1/1", help="as in 2/4. The parts may run at the same time.")
    parser.add_argument("--jobs", type=int, nargs="+", help="run just these")
    options = parser.parse_args()
    part, parts = map(int, options.part.split("/"))
    total = collections.Counter()
    for number in options.jobs or itertools.count(part - 1, parts):
        result = run_job(number)
        total.update(result["faults"])
        print(json.dumps(result), flush=True)
        if not options.jobs and total.total() * parts >= options.faults:
            break
    print(f"{total.total()} faults, no hang, and every job ended with the undisturbed weights: {dict(total)}")


if __name__ == "__main__":
    main()
