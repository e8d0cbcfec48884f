"""Background threads at interpreter exit."""

import subprocess
import sys

import pytest

SCRIPT = """
import threading, torch
from abreast import threads

def multiply():
    for _ in range(20):
        torch.ones(400, 400) @ torch.ones(400, 400)
        busy.set()
    print("done")

busy = threading.Event()
threads.spawn("stuck", threading.Event().wait)
threads.spawn("busy", multiply)
busy.wait()
"""


@pytest.mark.slow
def test_a_busy_thread_does_not_abort_the_exit_and_a_stuck_one_does_not_prevent_it():
    process = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stdout) == (0, "done\n"), process.stderr
