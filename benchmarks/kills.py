"""Kill tiny training jobs at random moments, resume each on a random number of processes, and compare the ends.

python -m benchmarks.kills 50
"""

import contextlib
import itertools
import random
import sys
import tempfile

from tests.loop.test_same_bits import CASES, bits, killed_until_done
from tests.processes import on_ranks


def main(wanted):
    jobs = same = kills = in_saves = 0
    for case in itertools.cycle(["sft", "grpo", "sft-bf16", "grpo-bf16"]):
        if kills >= wanted:
            break
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            (expected,) = on_ranks(1, lambda make=CASES[case]: bits(make()))
            got, killed, while_saving = killed_until_done(CASES[case], random.Random(jobs))
        jobs, same, kills, in_saves = jobs + 1, same + (got == expected), kills + killed, in_saves + while_saving
    print(f"{kills} kills, {in_saves} of them inside a save: {same} of {jobs} jobs ended with the same bits")
    sys.exit(same != jobs)


if __name__ == "__main__":
    main(int(sys.argv[1]))
