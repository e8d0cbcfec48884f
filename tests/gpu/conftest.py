"""The `gpu` fixture: processes in which torch has a simulated CUDA device. `device.py` says what is real about it."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle
import pytest
import torch

from tests.gpu import launcher
from tests.gpu.device import Device


@pytest.fixture(scope="session")
def gpu():
    """`gpu(work)` is what `work(device)` returns. With `ranks=2`, a list of what each rank's does."""
    if torch.backends.cuda.is_built():
        pytest.skip("the simulated GPU takes the place of torch's CUDA backend, and so needs a CPU build")
    if not shutil.which("c++"):
        pytest.skip("the simulated GPU needs a C++ compiler")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), launcher.prepare) as pool:

        def run(work, *, ranks=None, capability=(9, 0)):
            job = cloudpickle.dumps(lambda: work(Device(capability).install()))
            results = [*map(cloudpickle.loads, pool.submit(launcher.launch, job, ranks or 1, Path.cwd()).result())]
            return results if ranks else results[0]

        yield run
