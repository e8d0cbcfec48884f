"""Where the steps since the last log entry spent their time, on every rank."""

from collections import Counter
from typing import Any, get_args

from abreast import timing
from abreast.metrics import Metrics, report
from abreast.ranks.collectives import gather_objects

_PHASES = get_args(timing.Phase)


class Stopwatch:
    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._steps = self._tokens = 0
        self._by_rank: dict[str, list[float]] = {}
        self.latest: dict[str, Any] = {}  # for the progress bar

    def count(self, tokens: int, statistics: Metrics) -> None:
        """A step is complete."""
        self._steps, self._tokens = self._steps + 1, self._tokens + tokens
        self.stop()
        self.latest |= {**report(statistics), "tokens_per_second": self._tokens / self._spent.total()}

    def stop(self) -> None:
        """The time up to now was the steps'."""
        self._spent.update(timing.take())

    def start(self) -> None:
        """The time since `stop` was not."""
        timing.take()

    def read(self) -> dict[str, float]:
        """The figures for a log entry, the same on every rank. All must call it."""
        spent, steps, tokens = self._spent, self._steps, self._tokens
        self._spent, self._steps, self._tokens = Counter(), 0, 0
        if not steps:
            return {}
        ranks = gather_objects([spent[phase] / steps for phase in _PHASES], label="share the times")
        phases = zip(_PHASES, zip(*ranks, strict=True), strict=True)
        self._by_rank = {phase: list(seconds) for phase, seconds in phases if any(seconds)}
        means = {f"time/{phase}": sum(seconds) / len(ranks) for phase, seconds in self._by_rank.items()}
        whole = sum(means.values())
        return {
            **means,
            "time/wait_share": means.get("time/wait", 0.0) / whole,
            "tokens_per_second": tokens / steps / whole,
        }

    def notes(self) -> dict[str, Any]:
        """Each rank's seconds a step behind the last reading, given once."""
        by_rank, self._by_rank = self._by_rank, {}
        rounded = {phase: [round(value, 5) for value in seconds] for phase, seconds in by_rank.items()}
        return {"_seconds": rounded} if rounded else {}
