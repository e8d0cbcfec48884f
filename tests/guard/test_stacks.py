import subprocess
import sys

import pytest

# The main thread's stack grows and shrinks, while collections on the other thread run finalizers that let it go on.
SCRIPT = """
import gc, sys, threading, time
from abreast.guard.stacks import capture_stacks
class Cycle:
    def __init__(self): self.me = self
    def __del__(self): time.sleep(0)
def deep(n):
    if n: return deep(n - 1)
    time.sleep(0)
def other(n, a=1, b=2, c=3, d=4, e=5):
    if n: return other(n - 1)
    time.sleep(0)
def watch():
    n = 0
    while time.process_time() < until:
        [Cycle() for _ in range(n % 7)]; n += 1
        capture_stacks()
gc.set_threshold(9, 1000, 1000); sys.setswitchinterval(1e-5)
until = time.process_time() + 1.5
t = threading.Thread(target=watch, daemon=True); t.start()
while t.is_alive(): deep(300); other(7)
"""


@pytest.mark.slow
def test_reading_the_stack_of_a_running_thread_does_not_crash():
    assert subprocess.run([sys.executable, "-c", SCRIPT], timeout=120).returncode == 0
