"""Reading what a run left in its folder. The run may still be writing, or may have been killed while it wrote."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from abreast.errors import InputError
from abreast.guard import report, text, wire
from abreast.log import count

FORMAT = 1  # the newest of `metrics.jsonl` and of the completions that this reads

Entry = dict[str, Any]


class Folder:
    """`remarks` collects what could not be read."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise InputError(f"{path} is not a folder. Pass a run's output_dir.")
        self.path, self.remarks = path, list[str]()

    def entries(self) -> Iterator[Entry]:
        """Without a `metrics.jsonl`, they are in a trainer's state: the longest history is the latest."""
        if (log := self.path / "metrics.jsonl").exists():
            return self.lines(log, "_format")
        saved = {int(name[1]): path for name, path in _named(self.path, r"checkpoint-(\d+)")}
        folders = [self.path, saved[max(saved)]] if saved else [self.path]
        states = [path for folder in folders if (path := folder / "trainer_state.json").exists()]
        longest: list[Entry] = max(map(self._history, states), key=len, default=[])
        return iter(longest)

    def completion_files(self) -> dict[tuple[int, bool], Path]:
        """By their step, and whether they are an evaluation's."""
        found = _named(self.path / "completions", r"(eval_)?completions_(\d+)\.jsonl")
        return {(int(name[2]), bool(name[1])): path for name, path in found}

    def fault(self) -> dict[str, str] | None:
        """The guard's report as it printed it, and its time."""
        printed, record = self.path / "fault-report.txt", self.path / "fault-report.json"
        found = {"text": printed.read_text("utf-8", "replace")} if printed.exists() else {}
        if record.exists():
            try:
                found["time"] = str(json.loads(record.read_bytes())["time"])
                found["text"] = found.get("text") or text.report(wire.decode(report.Report, record.read_bytes()))
            except (ValueError, TypeError, KeyError, AttributeError):
                self.remarks.append(f"{record} is damaged, and was left out.")
        return found if "text" in found else None

    def lines(self, path: Path, version: str) -> Iterator[Entry]:
        damaged = []
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if entry := _entry(line):
                    if (found := entry.get(version, FORMAT)) not in range(FORMAT + 1):
                        raise InputError(f"{path} has format {found!r}, and this abreast reads {FORMAT}. Upgrade it.")
                    yield entry
                elif line.strip() and line.endswith(b"\n"):  # a last line without its end is still being written
                    damaged.append(number)
        if damaged:
            self.remarks.append(f"{path}: left out {count(len(damaged), 'damaged line')}, from line {damaged[0]}.")

    def _history(self, path: Path) -> list[Entry]:
        try:
            return [entry for entry in json.loads(path.read_bytes())["log_history"] if _has_step(entry)]
        except (ValueError, TypeError, KeyError):
            self.remarks.append(f"{path} is damaged, and was left out.")
            return []


def _entry(line: bytes) -> Entry | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return entry if _has_step(entry) else None


def _has_step(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("step"), int)


def _named(folder: Path, pattern: str) -> list[tuple[re.Match[str], Path]]:
    return [(name, path) for path in folder.glob("*") if (name := re.fullmatch(pattern, path.name))]
