"""Scripts that know nothing of the guard, under the real launcher."""

import json
import os
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
START = """\
import os, signal, sys, time
import torch
from torch.distributed import *
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if sys.argv[1] == "nccl" else torch.device("cpu")
init_process_group(sys.argv[1], device_id=device if device.index is not None else None)
rank = get_rank()
"""
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
BACKENDS = pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=TWO_GPUS)])


def launch(folder, command, body):
    (folder / "train.py").write_text(START + body)
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


@BACKENDS
def test_run_as_a_module_it_reports_a_killed_rank(tmp_path, backend):
    body = """\
assert sys.argv[2:] == ["--timeout", "mine"] and __name__ == "__main__"
all_reduce(torch.ones(1, device=device))
rank and os.kill(os.getpid(), signal.SIGKILL)
barrier()
"""
    command = [*TORCHRUN, "-m", "abreast.guard", "--output-dir", "out", "train.py", backend, "--timeout", "mine"]
    job = launch(tmp_path, command, body)
    report = json.loads((tmp_path / "out/fault-report.json").read_text())
    assert (job.returncode, report["kind"], report["culprits"]) == (1, "lost", [1]), job.stderr


@BACKENDS
def test_run_around_a_launcher_it_reports_a_mismatch(tmp_path, backend):
    command = [sys.executable, "-m", "abreast", "guard", *TORCHRUN, "train.py", backend]
    job = launch(tmp_path, command, "all_reduce(torch.ones(3 + rank, device=device))\nbarrier()\n")
    report = (tmp_path / "fault-report.txt").read_text()
    assert (job.returncode, job.stderr.count(report)) == (1, 1), job.stderr
    assert "float32[3], SUM)  train.py:7" in report
    assert "float32[4], SUM)  train.py:7" in report


@TWO_GPUS
def test_a_healthy_nccl_run_prints_nothing(tmp_path):
    body = """\
from abreast import guard
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).to(device))
for _ in range(20):
    model(torch.ones(2, 4, device=device)).sum().backward()
    x = torch.ones(1, device=device)
    with guard.exchange("sum"):
        all_reduce(x)
    assert x.item() == 2
    [work.wait() for work in batch_isend_irecv([P2POp(isend, x, 1 - rank), P2POp(irecv, x.clone(), 1 - rank)])]
destroy_process_group()
"""
    job = launch(tmp_path, [*TORCHRUN, "-m", "abreast.guard", "--strict", "train.py", "nccl"], body)
    assert job.returncode == 0, job.stderr
    assert "abreast.guard:" not in job.stderr
