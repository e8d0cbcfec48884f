"""`metrics.jsonl`: the log of the run in the output folder, an entry to a line. See docs/logs.md."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from abreast.log import logger
from abreast.loop.checkpoints import folder

FORMAT = 1
NAME = "metrics.jsonl"
_RECORDS = (NAME, "completions", "fault-report.json", "fault-report.txt")  # all that a run leaves besides weights


class Journal(TrainerCallback):
    """Rank 0 writes. Until training begins it is not known whose a file in the folder is, so entries wait."""

    def __init__(self, args: Any) -> None:
        self._args = args
        self._early: list[str] | None = []  # the lines from before training
        self._owns = self._failed = False
        self._file: os.stat_result | None = None  # as last written

    @property
    def _path(self) -> Path:
        return Path(self._args.output_dir, NAME)

    def write(self, entry: Mapping[str, Any], notes: Mapping[str, Any]) -> None:
        with self._writing():
            line = _line({**entry, "_time": datetime.now(UTC).isoformat(timespec="seconds"), **notes})
            if self._early is not None:
                self._early.append(line)
                self._owns = self._owns or not self._path.exists()
            if self._owns:
                self._append([line])

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.is_world_process_zero:
            return
        early, self._early, self._file = self._early or [], None, None
        with self._writing():
            if early and self._owns:
                self._path.unlink(missing_ok=True)
            elif state.global_step and (end := self._own_part(state)) is not None:
                self._go_back(end)
            else:
                self._make_way(_RECORDS[: 1 if state.global_step else None])
            self._owns = True
            if not self._path.exists():
                self._append([*map(_line, state.log_history)] if state.global_step else early)

    def _own_part(self, state: Any) -> int | None:
        """A checkpoint from before the first entry shows whose the file is only by lying beside it."""
        known = state.log_history or folder.path_for(self._path.parent, state.global_step).exists()
        return _end_of(state.log_history, self._path) if known else None

    def _go_back(self, end: int) -> None:
        """The steps after the checkpoint will be made again. If their checkpoints were kept, so is their log."""
        if end < self._path.stat().st_size:
            if shelf := self._shelf_of_its_checkpoints():
                shutil.copy(self._path, shelf)
            os.truncate(self._path, end)

    def _make_way(self, names: tuple[str, ...]) -> None:
        if others := [path for name in names if (path := self._path.with_name(name)).exists()]:
            shelf = self._shelf_of_its_checkpoints() or folder.new_shelf(self._path.parent)
            for path in others:
                path.rename(shelf / path.name)
            logger.info(f"The log of an earlier run in {self._path.parent} is now in {shelf}.")

    def _shelf_of_its_checkpoints(self) -> Path | None:
        """Where the checkpoints of the run that wrote the file were set aside, if they were."""
        for shelf in folder.shelves(self._path.parent)[-1:]:
            with suppress(IndexError, KeyError, ValueError, FileNotFoundError):
                newest = list(folder.found(shelf).values())[-1]
                history = json.loads((newest / "trainer_state.json").read_text())["log_history"]
                free = not any((shelf / name).exists() for name in _RECORDS)
                if free and (not self._path.exists() or _end_of(history, self._path) is not None):
                    return shelf
        return None

    def _append(self, lines: list[str]) -> None:
        """Write all of the lines or none, so that no later one is joined to a torn one."""
        if not lines:
            return
        path = self._own_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        end = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a+b") as file:
                self._file = os.fstat(file.fileno())
                torn = end and os.pread(file.fileno(), 1, end - 1) != b"\n"
                file.write("".join(["\n", *lines] if torn else lines).encode())
        except OSError:
            with suppress(OSError):
                os.truncate(path, end)
            raise

    def _own_path(self) -> Path:
        """A later run may have set the file aside while this trainer still logs, as a PPO loop of a script's does."""

        def is_own(path: Path) -> bool:
            return self._file is not None and path.exists() and os.path.samestat(self._file, path.stat())

        if self._file is None or is_own(self._path):
            return self._path
        return next(filter(is_own, (shelf / NAME for shelf in folder.shelves(self._path.parent))), self._path)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A run is worth more than its log."""
        try:
            yield
        except (OSError, ValueError, RecursionError) as error:
            if not self._failed:
                logger.warning(f"{self._path} could not be written, and will lack entries: {error}.")
            self._failed = True


def _end_of(history: list[dict[str, Any]], path: Path) -> int | None:
    """The bytes of the file up to the last entry of `history`. None if it is the log of another run."""
    if not path.exists():
        return None
    last, end = _strict(history[-1]).items() if history else None, 0
    with path.open("rb") as file:
        for line in file:
            found = _parse(line)
            if last is None and found.get("step") != 0:
                return end
            end += len(line)
            if last is not None and last <= found.items():
                return end
    return end if last is None else None


def _parse(line: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if line.endswith(b"\n") and isinstance(found := json.loads(line), dict):
            return found
    return {}


def _line(entry: Mapping[str, Any]) -> str:
    return json.dumps(_strict({"_format": FORMAT, "step": entry["step"], **entry}), allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    """Users may log anything, and JSON has no NaN."""
    if isinstance(value, Mapping):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    return _strict(value.tolist()) if hasattr(value, "tolist") else str(value)
