"""Kill tiny training jobs at random moments, resume each on a random number of processes, and compare the results.

python -m benchmarks.kills 50
"""

import contextlib
import itertools
import random
import sys
import tempfile

from tests.parallel.test_same_bits import CASES, bits, killed_until_done
from tests.processes import on_ranks


def main(min_kills):
    jobs = identical = kills = kills_in_saves = 0
    for case in itertools.cycle(["sft", "grpo", "sft-bf16", "grpo-bf16"]):
        if kills >= min_kills:
            break
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            (expected,) = on_ranks(1, lambda make=CASES[case]: bits(make()))
            result, job_kills, job_kills_in_saves = killed_until_done(CASES[case], random.Random(jobs))
        jobs += 1
        identical += result == expected
        kills += job_kills
        kills_in_saves += job_kills_in_saves
    print(f"{kills} kills, {kills_in_saves} of them inside a save: {identical} of {jobs} jobs ended with the same bits")
    sys.exit(identical != jobs)


if __name__ == "__main__":
    main(int(sys.argv[1]))
