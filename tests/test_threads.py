import subprocess
import sys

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


def test_a_busy_thread_does_not_abort_the_exit_and_a_stuck_one_does_not_prevent_it():
    ended = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stdout) == (0, "done\n"), ended.stderr
