"""What the page shows of a run, as plain data."""

import itertools
import math
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from abreast.errors import InputError
from abreast.log import shortened

from .digests import Curve, Spread, Stint
from .files import Entry, Folder

_BATCHES = 40  # whose completions are shown
_COMPLETIONS = 8  # of each
_LONGEST = 4000  # characters of a text


def of_all(paths: list[Path]) -> list[dict[str, Any]]:
    """Runs are named by what their paths do not share."""
    whole = list(dict.fromkeys(path.resolve() for path in paths))
    shared = os.path.commonpath([path.parent for path in whole])
    given = {path.resolve(): path for path in paths}
    return [{"name": str(path.relative_to(shared)), **_Run(Folder(given[path])).summary()} for path in whole]


class _Run:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._curves: dict[str, Curve] = defaultdict(Curve)
        self._stints: list[Stint] = []
        self._samples: Spread[Entry] = Spread(_BATCHES)
        self._step = self._trained = 0  # the last entry's, and the last training entry's
        self._times: list[str] = []  # the first and the last
        self._finished = False

    def summary(self) -> dict[str, Any]:
        for entry in self._folder.entries():
            self._add(entry)
        batches, fault = self._batches(), self._folder.fault()
        if not (self._curves or self._finished or batches or fault):
            why = " ".join(self._folder.remarks) or "Pass a run's output_dir, once it has logged a step."
            raise InputError(f"{self._folder.path} holds no log entry, completion or fault report. {why}")
        return {
            "step": self._step,
            "times": self._times,
            "finished": self._finished,
            "curves": {name: curve.summary() for name, curve in self._curves.items()},
            "stints": [stint.summary() for stint in self._stints],
            "batches": batches,
            "fault": fault,
            "remarks": self._folder.remarks,
        }

    def _add(self, entry: Entry) -> None:
        self._step = entry["step"]
        if "_time" in entry:
            self._times = [*(self._times[:1] or [entry["_time"]]), entry["_time"]]
        if "train_runtime" in entry:  # its figures are the whole run's, and belong to no curve
            self._finished = True
            return
        for name, value in entry.items():
            if name != "step" and not name.startswith("_") and isinstance(value, int | float | None):
                self._curves[name].add(self._step, value)
        if entry.get("_samples"):
            self._samples.add(entry)
        if entry.get("_seconds"):
            self._add_seconds(entry["_seconds"])

    def _add_seconds(self, seconds: dict[str, list[float]]) -> None:
        ranks = len(next(iter(seconds.values())))
        if not self._stints or self._stints[-1].ranks != ranks:
            self._stints.append(Stint(ranks, self._trained + 1))
        self._stints[-1].add(self._step, max(1, self._step - self._trained), seconds)
        self._trained = self._step

    def _batches(self) -> list[dict[str, Any]]:
        """The files of `log_completions` hold more of a batch than an entry does."""
        sampled = {(entry["step"], _is_evaluation(entry)): entry["_samples"] for entry in self._samples.kept()}
        files = self._folder.completion_files()
        batches = []
        for step, evaluation in sampled or Spread(_BATCHES, sorted(files)).kept():
            file = files.get((step, evaluation))
            rows = self._folder.lines(file, "format") if file else sampled[step, evaluation]
            completions = [_completion(row) for row in itertools.islice(rows, _COMPLETIONS)]
            batches.append({"step": step, "evaluation": evaluation, "completions": completions})
        return [batch for batch in batches if batch["completions"]]


def _is_evaluation(entry: Entry) -> bool:
    return any(name.endswith("_runtime") for name in entry)


def _completion(row: Entry) -> dict[str, Any]:
    return {
        "row": row.get("row"),
        **{name: shortened(row.get(name, ""), _LONGEST) for name in ("prompt", "completion")},
        "rewards": {name: _finite(reward) for name, reward in row.get("rewards", {}).items()},
        "advantage": _finite(row.get("advantage")),
        "extra": {name: shortened(value, _LONGEST // 10) for name, value in row.get("extra", {}).items()},
    }


def _finite(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
