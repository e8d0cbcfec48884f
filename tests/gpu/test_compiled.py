"""The compiled kernels: their numbers from torch's compiler, their fallback, and the launches that they come to."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from abreast.model import head
from abreast.model.kernels import compiled, elementwise
from abreast.rollout import sampling
from tests import runs
from tests.gpu.watching import distance, warnings_from_now

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def columns(*values):
    return torch.tensor(values, device=DEVICE)


@pytest.mark.parametrize(
    ("kernel", "make_args"),
    [
        (head._tile_stats, lambda: (random(3, 70), columns([-4], [9], [70]), 0.5, 3.0, 0.7, True)),
        (sampling._exponential_noise, lambda: (columns([2**63 - 1, 0], [7, 2**40]), columns(*range(50)))),
    ],
    ids=["tile_stats", "noise"],
)
def test_a_compiled_kernel_is_its_twin(kernel, make_args):
    torch.manual_seed(0)
    args = make_args()
    torch.testing.assert_close(kernel.launch(*args), kernel.plain(*args))


def test_a_compiled_gradient_is_autograds():
    torch.manual_seed(0)
    function = elementwise._fused_add_rms_norm
    residual, branch, weight = (tensor.requires_grad_() for tensor in (random(5, 32), random(5, 32), random(32)))
    args, grad_outputs = (residual, branch, weight, 0.1, 1.0, torch.float32), (random(5, 32), random(5, 32))
    expected = torch.autograd.grad(function.plain(*args), [residual, weight], grad_outputs)
    needed = (True, False, True, False, False, False)
    torch.testing.assert_close(function.backward.launch(grad_outputs[0], needed, *args, grad_outputs[1]), expected)


def cannot_build(function, **_):
    raise OSError("no C compiler")


def doubled(function, **_):
    return lambda *args: torch.utils._pytree.tree_map(lambda tensor: 2 * tensor, function(*args))


@pytest.mark.parametrize(("compile_kernel", "reason"), [(cannot_build, "no C compiler"), (doubled, "differ")])
def test_a_kernel_that_fails_gives_way_to_its_twin_with_one_warning(compile_kernel, reason, gpu):
    def train(replace):
        compiled.compile_kernel = replace or compiled.compile_kernel
        return warnings_from_now(), runs.outcome(runs.sft(use_cpu=False, max_steps=2))

    (none, expected), (warnings, actual) = gpu(lambda _: train(None)), gpu(lambda _: train(compile_kernel))
    assert (none, distance(expected, actual)) == ([], 0)
    assert len(warnings) == len(set(warnings)) > 5 and all(reason in warning for warning in warnings)


def test_offloading_gives_the_same_update(gpu):
    def train(device, **config):
        trainer = runs.sft(use_cpu=False, max_steps=2, activation_checkpointing=True, **config)
        return runs.outcome(trainer), device.host_memory.peak

    (expected, _), (actual, pinned) = gpu(train), gpu(lambda device: train(device, activation_offloading=True))
    assert distance(expected, actual) == 0 and pinned > 0


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the simulated GPU needs a CPU build")
@pytest.mark.exhaustive
def test_the_counted_step_and_token_meet_their_targets_and_no_kernel_falls_back():
    command = [sys.executable, "-m", "benchmarks.modelled", "sft", "decode", "--no-plain"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (done.returncode, "is off" in done.stderr) == (0, False), done.stdout + done.stderr
