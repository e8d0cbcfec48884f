"""`metrics.jsonl`: the run's log in the output folder, one entry a line. docs/logs.md has the format."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from abreast.checkpoint import directory
from abreast.configs.base import Config
from abreast.log import logger

FORMAT = 1
FILE_NAME = "metrics.jsonl"
_RUN_LOGS = (FILE_NAME, "completions", "fault-report.json", "fault-report.txt")  # all a run leaves besides weights

Entry = Mapping[str, object]


class MetricsLog(TrainerCallback):
    """Writes the file, on rank 0.

    Until training begins, it is not known whether a file in the folder is this run's or another's. Entries from
    before then are kept, and are written at once only if there is no such file.
    """

    def __init__(self, args: Config) -> None:
        self._args = args
        self._early_lines: list[str] | None = []  # None once training has begun
        self._owns_file = self._warned = False
        self.is_muted = False
        self._file_stat: os.stat_result | None = None  # finds the file again if it is moved

    @property
    def _output_dir(self) -> Path:
        return Path(self._args.output_dir)

    @property
    def _path(self) -> Path:
        return self._output_dir / FILE_NAME

    def write(self, entry: Entry, notes: Mapping[str, object]) -> None:
        """Append an entry of `log_history`, with the `notes` that only this file gets."""
        if self.is_muted:
            return
        with self._warning_on_failure():
            line = _format_line({**entry, "_time": datetime.now(UTC).isoformat(timespec="seconds"), **notes})
            if self._early_lines is not None:
                self._early_lines.append(line)
                self._owns_file = self._owns_file or not self._path.exists()
            if self._owns_file:
                self._append([line])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        if not state.is_world_process_zero:
            return
        early_lines, resumed = self._early_lines or [], state.global_step > 0
        self._early_lines = self._file_stat = None
        with self._warning_on_failure():
            if early_lines and self._owns_file:
                self._path.unlink(missing_ok=True)
            elif resumed and (found := self._resume_offset(state)):
                offset, missing = found
                self._truncate(offset)
                self._append([_format_line(entry) for entry in missing])
            else:
                self._archive((FILE_NAME,) if resumed else _RUN_LOGS)
            self._owns_file = True
            if not self._path.exists():
                self._append([_format_line(entry) for entry in state.log_history] if resumed else early_lines)

    def _resume_offset(self, state: TrainerState) -> tuple[int, Sequence[Entry]] | None:
        """Where the file stood at the checkpoint, and the entries that it lacks. None if it is another run's.

        Rank 0 may have been lost before it wrote a step's entries, which another rank then saved.
        """
        history = state.log_history
        # A checkpoint from before the first entry is tied to the file only by lying beside it.
        if history or directory.checkpoint_path(self._output_dir, state.global_step).exists():
            before_last_step = sum(entry["step"] < state.global_step for entry in history)
            for length in range(len(history), max(before_last_step, bool(history)) - 1, -1):
                if (offset := _offset_after(history[:length], self._path)) is not None:
                    return offset, history[length:]
        return None

    def _truncate(self, offset: int) -> None:
        """Drop the steps after the checkpoint, which will be run again. If their checkpoints were kept, keep a copy."""
        if offset < self._path.stat().st_size:
            if archive := self._matching_archive():
                shutil.copy(self._path, archive)
            os.truncate(self._path, offset)

    def _archive(self, names: tuple[str, ...]) -> None:
        """Move an earlier run's logs out of the way."""
        if paths := [self._output_dir / name for name in names if (self._output_dir / name).exists()]:
            archive = self._matching_archive() or directory.create_archive(self._output_dir)
            for path in paths:
                path.rename(archive / path.name)
            logger.info(f"The log of an earlier run in {self._output_dir} is now in {archive}.")

    def _matching_archive(self) -> Path | None:
        """The newest archive, if it holds the checkpoints of the run that wrote the file, and no logs yet."""
        with suppress(IndexError, KeyError, ValueError, FileNotFoundError):
            archive = directory.list_archives(self._output_dir)[-1]
            checkpoint = list(directory.list_checkpoints(archive).values())[-1]
            history = json.loads((checkpoint / directory.TRAINER_STATE).read_text())["log_history"]
            has_logs = any((archive / name).exists() for name in _RUN_LOGS)
            if not has_logs and (not self._path.exists() or _offset_after(history, self._path) is not None):
                return archive
        return None

    def _append(self, lines: list[str]) -> None:
        """Write all the lines or none, and never join one to a line that a kill has cut short."""
        if not lines:
            return
        path = self._current_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("a+b") as file:
                self._file_stat = os.fstat(file.fileno())
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                    lines = ["\n", *lines]
                file.write("".join(lines).encode())
        except OSError:
            with suppress(OSError):
                os.truncate(path, size)
            raise

    def _current_path(self) -> Path:
        """Where the file is now. A later run may archive it while a script's own PPO loop still logs."""
        if self._file_stat is None or self._is_own_file(self._path):
            return self._path
        archived = (archive / FILE_NAME for archive in directory.list_archives(self._output_dir))
        return next(filter(self._is_own_file, archived), self._path)

    def _is_own_file(self, path: Path) -> bool:
        return self._file_stat is not None and path.exists() and os.path.samestat(self._file_stat, path.stat())

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        """A log that cannot be written must not end the run."""
        try:
            yield
        except (OSError, ValueError, RecursionError) as error:
            if not self._warned:
                logger.warning(f"{self._path} could not be written, and will lack entries: {error}.")
            self._warned = True


def _offset_after(history: Sequence[Entry], path: Path) -> int | None:
    """The file's length in bytes up to the last entry of `history`, or None if that entry is not in it.

    With no history, it is the length of the entries from before the first step.
    """
    if not path.exists():
        return None
    # Times differ between ranks, and any rank may have saved the history.
    last_entry = (
        {name: value for name, value in _strict_entry(history[-1]).items() if not _is_time(name)} if history else None
    )
    offset = 0
    with path.open("rb") as file:
        for line in file:
            entry = _parse_line(line)
            if last_entry is None and entry.get("step") != 0:
                return offset
            offset += len(line)
            if last_entry is not None and last_entry.items() <= entry.items():
                return offset
    return offset if last_entry is None else None


def read_entries(output_dir: Path) -> list[Entry]:
    """Those that are whole. None if there is no file."""
    with suppress(FileNotFoundError), (output_dir / FILE_NAME).open("rb") as file:
        return [*filter(None, map(_parse_line, file))]
    return []


def _is_time(name: str) -> bool:
    return "time" in name or "second" in name


def _parse_line(line: bytes) -> Entry:
    """Empty for a line that is damaged or cut short."""
    with suppress(ValueError):
        if line.endswith(b"\n") and isinstance(entry := json.loads(line), dict):
            return entry
    return {}


def _format_line(entry: Entry) -> str:
    return json.dumps(_strict_entry({"_format": FORMAT, "step": entry["step"], **entry}), allow_nan=False) + "\n"


def _strict_entry(entry: Entry) -> Entry:
    return {str(name): _strict_json(value) for name, value in entry.items()}


def _strict_json(value: object) -> object:
    """Anything that a user may log, as strict JSON, which has no NaN or infinity."""
    if isinstance(value, Mapping):
        return _strict_entry(value)
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int | None):
        return value
    return _strict_json(value.tolist()) if hasattr(value, "tolist") else str(value)
