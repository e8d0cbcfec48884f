"""Starts ranks with the simulated driver loaded. It runs in a process of its own, which has its own fork server."""

import multiprocessing
import os

import cloudpickle

from tests import processes


def prepare():
    # peft imports bitsandbytes where it is installed, which must not find a GPU and look for its kernels.
    multiprocessing.set_forkserver_preload(["tests.gpu.driver", "tests.preload", "bitsandbytes", "tests.gpu.device"])


def launch(job, ranks, folder):
    """The job and its results stay pickled here, so that this process need not import torch."""

    def work():
        if ranks == 1:  # as if started without a launcher, or accelerate would ask for NCCL
            del os.environ["LOCAL_RANK"]
        return cloudpickle.dumps(cloudpickle.loads(job)())

    os.chdir(folder)
    return processes.on_ranks(ranks, work)
