"""Sets of ranks as text, as in `0-5, 7`."""

from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import groupby


def fold(ranks: Iterable[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(set(ranks))), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


@lru_cache(maxsize=1024)
def unfold(text: str) -> frozenset[int]:
    ends = [span.split("-") for span in text.split(", ") if span]
    return frozenset(rank for end in ends for rank in range(int(end[0]), int(end[-1]) + 1))


def named(ranks: Collection[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {fold(ranks)}"
