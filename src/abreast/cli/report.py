"""`abreast report`: summarising runs' folders, and writing them as one self-contained HTML page.

A run may still be writing, or may have been killed while it wrote. A log of any length gives a page of bounded size.
The scripts that draw the page are in `assets/`.
"""

import base64
import hashlib
import html
import itertools
import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import resources
from operator import itemgetter
from pathlib import Path
from string import Template
from typing import Any, Generic, TypedDict, TypeVar

from abreast.errors import InputError
from abreast.guard.records import from_json
from abreast.guard.report import Report, format_report
from abreast.log import count, logger, shorten

T = TypeVar("T")

_LOG_FORMAT = 1  # the newest version of `metrics.jsonl`, the completion logs and evaluations that this can read
_MAX_CURVE_POINTS = 240
_MAX_BATCHES = 40
_MAX_COMPLETIONS_PER_BATCH = 8
_MAX_EVALUATIONS = 8
_MAX_TEXT_CHARS = 4000
_SCRIPTS = ("elements", "chart", "curves", "times", "completions", "evaluations", "bad_steps", "page")
_OF_THE_WHOLE_RUN = ("train_", "total_flos", "epoch", "num_input_tokens_seen")


class RunSummary(TypedDict):
    """The data from which the page's scripts draw one run."""

    name: str
    step: int
    times: list[str]  # of the first and the last entry
    finished: bool
    curves: dict[str, dict[str, object]]
    segments: list[dict[str, object]]
    batches: list[dict[str, object]]
    evaluations: list[dict[str, object]]
    bad_steps: list[dict[str, object]]
    fault: dict[str, str] | None
    warnings: list[str]


def write_report(folders: list[Path], output: Path | None = None) -> Path:
    """Write the page on the runs in `folders`, and return its path."""
    runs = summarize_runs(folders)
    for run in runs:
        for warning in run["warnings"]:
            logger.warning(warning)
    if output is None:
        output = folders[0] if len(folders) == 1 else Path()
    if output.is_dir():
        output /= "report.html"
    if output.suffix not in (".html", ".htm"):
        raise InputError(f"--output {output} is refused. Name a folder, or a file that ends in .html.")
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(_render_page(runs), encoding="utf-8")
    return output


def _render_page(runs: list[RunSummary]) -> str:
    def read_asset(name: str) -> str:
        return resources.files("abreast.cli").joinpath("assets", name).read_text(encoding="utf-8")

    script = "\n".join(read_asset(f"{name}.js") for name in _SCRIPTS)
    return Template(read_asset("page.html")).substitute(
        title=html.escape(", ".join(run["name"] for run in runs)),
        style=read_asset("page.css"),
        script=script,
        # The browser runs no script but the one with this digest.
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # With no `<`, nothing that a model wrote can end the element.
        runs=json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


# Summarising a run


def summarize_runs(folders: list[Path]) -> list[RunSummary]:
    """Each run is named by the part of its path that the others do not share."""
    by_resolved = {folder.resolve(): folder for folder in folders}
    root = os.path.commonpath([resolved.parent for resolved in by_resolved])
    return [_summarize_run(str(path.relative_to(root)), _RunFolder(folder)) for path, folder in by_resolved.items()]


def _summarize_run(name: str, folder: "_RunFolder") -> RunSummary:
    curves: dict[str, Curve] = defaultdict(Curve)
    segments: list[_Segment] = []
    sampled: EvenSample[tuple[tuple[int, bool], list[dict[str, object]]]] = EvenSample(_MAX_BATCHES)
    bad_steps: EvenSample[dict[str, object]] = EvenSample(_MAX_BATCHES)
    step, finished = 0, False
    times: list[str] = []
    for entry in folder.read_metrics():
        step = entry["step"]
        if "_time" in entry:
            times = [times[0] if times else entry["_time"], entry["_time"]]
        for bad_step in entry.get("_bad_steps", ()):
            bad_steps.add(bad_step)
        if "train_runtime" in entry:
            finished = True
            # Those of the whole run belong to no curve. The others are of the steps since the last entry.
            entry = {name: value for name, value in entry.items() if not name.startswith(_OF_THE_WHOLE_RUN)}
        for metric, value in entry.items():
            if metric != "step" and not metric.startswith("_") and isinstance(value, int | float | None):
                curves[metric].add(step, value)
        if entry.get("_samples"):
            is_evaluation = any(metric.endswith("_runtime") for metric in entry)
            sampled.add(((step, is_evaluation), entry["_samples"]))
        if entry.get("_seconds"):
            _add_timing(segments, step, entry["_seconds"])

    batches = _summarize_batches(folder, dict(sampled.items()))
    evaluations = [summary for path in folder.find_evaluations() if (summary := _summarize_evaluation(folder, path))]
    fault = folder.read_fault()
    if not (curves or finished or batches or evaluations or fault):
        reason = " ".join(folder.warnings) or "Pass a run's output_dir, once it has logged a step."
        raise InputError(f"{folder.path} holds no log entry, completion or fault report. {reason}")
    return {
        "name": name,
        "step": step,
        "times": times,
        "finished": finished,
        "curves": {metric: curve.summarize() for metric, curve in curves.items()},
        "segments": [segment.summarize() for segment in segments],
        "batches": batches,
        "evaluations": evaluations,
        "bad_steps": bad_steps.items(),
        "fault": fault,
        "warnings": folder.warnings,
    }


def _summarize_batches(
    folder: "_RunFolder", logged: dict[tuple[int, bool], list[dict[str, object]]]
) -> list[dict[str, object]]:
    """`logged` has the samples in `metrics.jsonl`, by step and whether they are an evaluation's.

    The files of `log_completions` hold more of a batch, so they are read instead where they exist.
    """
    files = folder.find_completion_files()
    batches: list[dict[str, object]] = []
    for step, is_evaluation in logged or EvenSample(_MAX_BATCHES, sorted(files)).items():
        file = files.get((step, is_evaluation))
        rows = folder.read_jsonl(file, version_key="format") if file else logged[step, is_evaluation]
        completions = [_summarize_completion(row) for row in itertools.islice(rows, _MAX_COMPLETIONS_PER_BATCH)]
        if completions:
            batches.append({"step": step, "evaluation": is_evaluation, "completions": completions})
    return batches


def _summarize_evaluation(folder: "_RunFolder", path: Path) -> dict[str, object] | None:
    """The scores that `abreast eval` left in `path`, and the first completions of prompts from all over its data."""
    try:
        summary = json.loads((path / "evaluation.json").read_bytes(), parse_constant=lambda _: None)
        version, scores = summary["format"], [{**score, "name": name} for name, score in summary["scores"].items()]
        names = {"name": path.name, "model": summary["model"], "base_model": summary["base_model"]}
    except (ValueError, TypeError, KeyError, AttributeError):
        folder.warnings.append(f"{path / 'evaluation.json'} is damaged, and was left out.")
        return None
    _require_known_format(path, version)
    file = path / "samples.jsonl"
    rows = folder.read_jsonl(file, version_key="format", index_key="row") if file.exists() else ()
    prompts = []
    for group in EvenSample(_MAX_BATCHES, (list(g) for _, g in itertools.groupby(rows, itemgetter("row")))).items():
        completions = []
        for model, samples in itertools.groupby(group, lambda row: row.get("model")):
            for row in itertools.islice(samples, _MAX_COMPLETIONS_PER_BATCH // 2):
                label = names["base_model" if model == "base" else "model"]
                completions.append(_summarize_completion(row) | {"model": label})
        prompts.append({"completions": completions})
    return {**names, "scores": scores, "prompts": prompts}


def _summarize_completion(row: dict[str, Any]) -> dict[str, object]:
    return {
        "row": row.get("row"),
        "prompt": shorten(row.get("prompt", ""), _MAX_TEXT_CHARS),
        "images": [url for url in row.get("images", ()) if str(url).startswith("data:image/jpeg;base64,")],
        "completion": shorten(row.get("completion", ""), _MAX_TEXT_CHARS),
        "rewards": {name: finite_or_none(reward) for name, reward in row.get("rewards", {}).items()},
        "advantage": finite_or_none(row.get("advantage")),
        "extra": {name: shorten(value, _MAX_TEXT_CHARS // 10) for name, value in row.get("extra", {}).items()},
    }


class Curve:
    """One metric's value at each step."""

    def __init__(self) -> None:
        self._steps = array("d")
        self._values = array("d")

    def add(self, step: int, value: float | None) -> None:
        self._steps.append(step)
        self._values.append(math.nan if value is None else value)

    def summarize(self) -> dict[str, object]:
        """Downsample it. A point is [step, mean, min, max], so a spike survives. `gaps` are steps without a number."""
        size = len(self._steps)
        edges = sorted({size * index // _MAX_CURVE_POINTS for index in range(_MAX_CURVE_POINTS + 1)})
        points, gaps = [], []
        for start, stop in itertools.pairwise(edges):
            finite = list(filter(math.isfinite, self._values[start:stop]))
            if finite:
                mean = math.fsum(value / len(finite) for value in finite)
                values = [mean, min(finite), max(finite)] if len(finite) > 1 else finite
                points.append([int(self._steps[(start + stop) // 2]), *map(_round, values)])
            if len(finite) < stop - start:
                first_gap = next(index for index in range(start, stop) if not math.isfinite(self._values[index]))
                gaps.append(int(self._steps[first_gap]))
        return {"points": points, "gaps": gaps, "last": finite_or_none(_round(self._values[-1]))}


@dataclass
class _Segment:
    """Consecutive steps on one number of ranks. `seconds` has each phase's total on each rank."""

    num_ranks: int
    first_step: int
    last_step: int = 0
    num_steps: int = 0
    seconds: dict[str, list[float]] = field(default_factory=dict)

    def summarize(self) -> dict[str, object]:
        means = {phase: [_round(total / self.num_steps) for total in totals] for phase, totals in self.seconds.items()}
        return {"ranks": self.num_ranks, "first": self.first_step, "last": self.last_step, "seconds": means}


def _add_timing(segments: list[_Segment], step: int, mean_seconds: dict[str, list[float]]) -> None:
    """Add an entry's seconds by phase and rank, which are means over the steps since the entry before it."""
    previous_step = segments[-1].last_step if segments else 0
    num_steps = max(1, step - previous_step)
    num_ranks = len(next(iter(mean_seconds.values())))
    if not segments or segments[-1].num_ranks != num_ranks:
        segments.append(_Segment(num_ranks, first_step=previous_step + 1))
    segment = segments[-1]
    segment.last_step = step
    segment.num_steps += num_steps
    for phase, means in mean_seconds.items():
        totals = segment.seconds.get(phase, [0.0] * num_ranks)
        segment.seconds[phase] = [total + mean * num_steps for total, mean in zip(totals, means, strict=True)]


class EvenSample(Generic[T]):
    """Keeps at most `capacity` items of a stream: evenly spaced, with the first and the last."""

    def __init__(self, capacity: int, items: Iterable[T] = ()) -> None:
        self._capacity = capacity
        self._stride = 1
        self._num_seen = 0
        self._items: list[T] = []
        self._latest: T | None = None
        for item in items:
            self.add(item)

    def add(self, item: T) -> None:
        self._latest = item
        if self._num_seen % self._stride == 0:
            self._items.append(item)
            if len(self._items) == self._capacity:
                self._items = self._items[::2]
                self._stride *= 2
        self._num_seen += 1

    def items(self) -> list[T]:
        if self._latest is None or self._latest is self._items[-1]:
            return list(self._items)
        return [*self._items, self._latest]


def _round(value: float) -> float:
    return float(f"{value:.6g}")


def finite_or_none(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None


# Reading a run's folder


class _RunFolder:
    """Reads a run's logs. What is damaged is skipped, and named in `warnings`."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Pass a run's output_dir.")
        self.path = path
        self.warnings: list[str] = []

    def read_metrics(self) -> Iterable[dict[str, Any]]:
        """Return the entries of `metrics.jsonl`, or else of the trainer state with the longest history."""
        log = self.path / "metrics.jsonl"
        if log.exists():
            return self.read_jsonl(log, version_key="_format")
        checkpoints = {int(match[1]): path for match, path in _match_names(self.path, r"checkpoint-(\d+)")}
        folders = [self.path, checkpoints[max(checkpoints)]] if checkpoints else [self.path]
        states = [path for folder in folders if (path := folder / "trainer_state.json").exists()]
        longest: list[dict[str, object]] = max(map(self._read_history, states), key=len, default=[])
        return longest

    def find_completion_files(self) -> dict[tuple[int, bool], Path]:
        """Return the files by their step, and whether they are an evaluation's."""
        matches = _match_names(self.path / "completions", r"(eval_)?completions_(\d+)\.jsonl")
        return {(int(match[2]), bool(match[1])): path for match, path in matches}

    def find_evaluations(self) -> list[Path]:
        """Return the latest folders that `abreast eval` wrote: this one, or those in it. The newest is first."""
        files = [*self.path.glob("evaluation.json"), *self.path.glob("*/evaluation.json")]
        return [file.parent for file in sorted(files, key=os.path.getmtime, reverse=True)[:_MAX_EVALUATIONS]]

    def read_fault(self) -> dict[str, str] | None:
        """Return the `text` of the guard's report, and its `time` if that is known."""
        text_file, json_file = self.path / "fault-report.txt", self.path / "fault-report.json"
        fault = {"text": text_file.read_text("utf-8", "replace")} if text_file.exists() else {}
        if json_file.exists():
            try:
                content = json_file.read_bytes()
                fault["time"] = str(json.loads(content)["time"])
                fault["text"] = fault.get("text") or format_report(from_json(Report, content))
            except (ValueError, TypeError, KeyError, AttributeError):
                self.warnings.append(f"{json_file} is damaged, and was left out.")
        return fault if "text" in fault else None

    def read_jsonl(self, path: Path, version_key: str, index_key: str = "step") -> Iterator[dict[str, object]]:
        damaged_lines = []
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if entry := _parse_entry(line, index_key):
                    _require_known_format(path, entry.get(version_key, _LOG_FORMAT))
                    yield entry
                elif line.strip() and line.endswith(b"\n"):  # a last line without its end is still being written
                    damaged_lines.append(number)
        if damaged_lines:
            left_out = count(len(damaged_lines), "damaged line")
            self.warnings.append(f"{path}: left out {left_out}, from line {damaged_lines[0]}.")

    def _read_history(self, path: Path) -> list[dict[str, object]]:
        try:
            return list(filter(_is_entry, json.loads(path.read_bytes())["log_history"]))
        except (ValueError, TypeError, KeyError):
            self.warnings.append(f"{path} is damaged, and was left out.")
            return []


def _require_known_format(path: Path, version: object) -> None:
    if version not in range(_LOG_FORMAT + 1):
        raise InputError(f"{path} has format {version!r}, and this abreast reads {_LOG_FORMAT}. Upgrade it.")


def _parse_entry(line: bytes, index_key: str) -> dict[str, object] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if _is_entry(entry, index_key) else None


def _is_entry(value: object, index_key: str = "step") -> bool:
    return isinstance(value, dict) and isinstance(value.get(index_key), int)


def _match_names(folder: Path, pattern: str) -> list[tuple[re.Match[str], Path]]:
    return [(match, path) for path in folder.glob("*") if (match := re.fullmatch(pattern, path.name))]
