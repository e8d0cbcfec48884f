"""The GPU table, counted on a simulated H100: `python -m benchmarks.modelled`. It exits 1 on a missed target.

These figures are modelled, not measured. `tests/gpu/counting/costs.py` has the model. It needs a CPU build of torch, a
C++ compiler, triton, peft and bitsandbytes.
"""

from tests.gpu.counting import Counting  # isort: skip  (it must come before torch)

import argparse
import sys
from contextlib import contextmanager

from benchmarks.table import report
from benchmarks.table.cases import Bench, Cost
from benchmarks.table.loops import Abreast, Plain


class Counter:
    timed_steps = 0

    def __init__(self, device):
        self._device = device

    def start(self, *, count):
        self._device.reset()

    def stop(self):
        count = self._device.count()
        return Cost(count.launches, count.ms / 1e3, count.peak, count.host, count.profile())

    @contextmanager
    def memory(self, size):
        before, self._device.memory.size = self._device.memory.size, size
        try:
            yield
        finally:
            self._device.memory.size = before


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(report.ROWS)}")
    parser.add_argument("--profile", action="store_true", help="say where time and memory go")
    parser.add_argument("--no-plain", action="store_true", help="leave out the plain loop")
    options = parser.parse_args()
    device = Counting().install()
    loops = {"abreast": Abreast(device.name)} | ({} if options.no_plain else {"Plain loop": Plain(device.name)})
    benches = {name: Bench(loop, Counter(device)) for name, loop in loops.items()}
    print("Modelled on a simulated H100.\n")
    sys.exit(not report.print_table(options.rows or report.ROWS, benches, profile=options.profile))


if __name__ == "__main__":
    main()
