"""Prints, saves and exits, from whichever thread is still able to."""

import json
import sys
import tempfile
import threading
import uuid
from contextlib import suppress
from os import _exit  # the original: `exits` wraps the one in `os`
from pathlib import Path
from typing import NoReturn

from . import text, wire
from .report import Report


def say(message: str) -> None:
    # Not through `sys.stderr`: torch's excepthook swaps it for a buffer, and a stuck thread may hold its lock.
    with suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(f"\n{message}\n".encode())


def publish(report: Report, folder: Path, *, partial: bool = False) -> None:
    """A `partial` report, from a host that is cut off, leaves another host's in a folder that they share."""
    page = text.report(report)
    if partial and _saved_run(folder) == report.run:
        return say(f"{page}\nAnother host's report is saved as {folder / 'fault-report.txt'}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _replace(folder / "fault-report.json", wire.encode(report, indent=2) + "\n")
        _replace(folder / "fault-report.txt", page)
        say(f"{page}\nSaved as {folder / 'fault-report.txt'}")
    except OSError as error:
        say(f"{page}\nThis report could not be saved: {error}")


def first_on_this_machine(run: str) -> bool:
    """Chooses one rank to report when there is no store to choose by."""
    try:
        Path(tempfile.gettempdir(), f"abreast-guard-{run}").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def end(status: int = 1) -> NoReturn:
    """End the process now, whatever its main thread is doing."""
    with suppress(RuntimeError):  # no thread can start once the interpreter is ending
        flusher = threading.Thread(target=_flush, daemon=True)
        flusher.start()
        flusher.join(0.5)
    _exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def _saved_run(folder: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads((folder / "fault-report.json").read_bytes())["run"]
    return None


def _replace(path: Path, content: str) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    partial.write_text(content, encoding="utf-8")
    partial.replace(path)
