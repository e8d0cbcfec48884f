"""Prints, saves and exits, from whichever thread is still able to."""

import os
import sys
import tempfile
import threading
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


def publish(report: Report, folder: Path) -> None:
    page = text.report(report)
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


def _replace(path: Path, content: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(content, encoding="utf-8")
    partial.replace(path)
