"""The `gpu` fixture: processes in which torch has a simulated CUDA device. `device.py` says what is real about it."""

import multiprocessing
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle
import pytest
import torch

from tests.gpu import launcher
from tests.gpu.device import Device


def compile_driver(folder):
    if not (compiler := shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("the simulated GPU needs a C++ compiler")
    torch_dir, library = Path(torch.__file__).parent, folder / "driver.so"
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{torch_dir}/include",
        f"-L{torch_dir}/lib",
        f"-Wl,-rpath,{torch_dir}/lib",
    ]
    source = Path(__file__).with_name("driver.cpp")
    subprocess.run([compiler, source, *flags, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    return library


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    """`gpu(work)` is what `work(device)` returns. With `ranks=2`, a list of what each rank's does."""
    if torch.backends.cuda.is_built():
        pytest.skip("the simulated GPU takes the place of torch's CUDA backend, and so needs a CPU build")
    driver = compile_driver(tmp_path_factory.mktemp("driver"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), launcher.prepare, [driver]) as pool:

        def run(work, *, ranks=None, capability=(9, 0)):
            job = cloudpickle.dumps(lambda: work(Device(capability).install()))
            results = [*map(cloudpickle.loads, pool.submit(launcher.launch, job, ranks or 1, Path.cwd()).result())]
            return results if ranks else results[0]

        yield run
