"""One random fault in a random program, with the guard's real timings. GUARD_SEEDS=0:200 makes a longer run."""

import os
import random

import pytest

from tests.guard.jobs import LIKE_NCCL

pytestmark = pytest.mark.slow

SEEDS = range(*map(int, os.environ.get("GUARD_SEEDS", "0:10").split(":")))
CALLS = [
    "dist.all_reduce(x)",
    "dist.all_reduce(x, async_op=True).wait()",
    "dist.broadcast(x, src=0)",
    "dist.all_gather([torch.empty_like(x) for _ in range(world)], x)",
    "dist.reduce(x, dst=world - 1)",
    "rank < 2 and dist.all_reduce(x, group=pair)",
]
FAULTS = {
    "raise": ("raise ValueError('injected')", {"raised"}),
    "exit": ("sys.exit(3)", {"left"}),
    "kill": ("os.kill(os.getpid(), signal.SIGKILL)", {"lost"}),
    "skip": ("skip = True", {"mismatch", "cycle"}),
    "shape": ("x = torch.ones(999)", {"mismatch"}),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_no_fault_hangs(run, seed, record_property):
    rng = random.Random(seed)
    name = sorted(FAULTS)[seed % len(FAULTS)]
    ranks, launcher = rng.randint(2, 4), rng.random() < 0.5
    calls = rng.choices(CALLS, k=rng.randint(1, 12))
    point = rng.randrange(len(calls))
    culprit = rng.randrange(2 if "pair" in calls[point] else ranks)
    # Unchecked, gloo aborts on unequal sizes where NCCL would hang.
    like_nccl = name not in ("skip", "shape") and rng.random() < 0.3
    action, kinds = FAULTS[name]

    lines = ["pair = dist.new_group([0, 1])"]
    for step, call in enumerate(calls):
        lines.append(f"x, skip = torch.ones({step + 2}), False")
        if step == point:
            lines.append(f"if rank == {culprit}: mark_fault(); {action}")
        lines.append(f"skip or ({call})  # step {step}")
    lines.append("dist.barrier()")

    result = run("\n".join(lines), ranks, launcher=launcher, before=LIKE_NCCL * like_nccl)
    record_property("fault", name)
    record_property("seconds", result.seconds)
    assert result.report["kind"] in kinds, result.output
    result.assert_reported(result.report["kind"], None if name in ("skip", "shape") else [culprit])
    if name == "shape":
        assert result.row(culprit)["call"]["shape"] == "[999]"
        assert result.row(culprit)["line"].endswith(result.line(f"step {point}"))
