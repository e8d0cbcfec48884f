"""Reporting a user's mistake in one line, once, however many processes meet it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from abreast.errors import InputError
from abreast.log import escape_controls

_EXIT_STATUS = 2
_MAX_SUMMARY_CHARS = 400


def exit_with_error(error: InputError) -> NoReturn:
    if os.environ.get("ABREAST_TRACEBACK") == "1":
        raise error
    if _is_first_to_report():
        print_error(error)
    # Not `sys.exit`, which the guard would report as a fault of its own.
    raise SystemExit(_EXIT_STATUS)


def print_error(error: InputError) -> None:
    print(f"abreast: error: {escape_controls(' '.join(str(error).splitlines()))}", file=sys.stderr, flush=True)


@contextmanager
def as_input_error(prefix: str, *error_types: type[Exception]) -> Iterator[None]:
    """Turn the errors with which another library rejects a user's input into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except error_types as error:
        raise InputError(f"{prefix}: {summarize_error(error)}") from error


def summarize_error(error: BaseException) -> str:
    """Return the first paragraph of the error's message, on one line."""
    first_paragraph = str(error).strip().split("\n\n")[0]
    text = " ".join(first_paragraph.split()) or type(error).__name__
    return text if len(text) <= _MAX_SUMMARY_CHARS else f"{text[: _MAX_SUMMARY_CHARS - 3]}..."


def _is_first_to_report() -> bool:
    """Ranks race to create a file in the folder of torchrun's attempt, which all ranks on a machine share."""
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # ATTEMPT/RANK/error.json
    if error_file.name != "error.json":
        return True
    try:
        (error_file.parent.parent / "abreast-mistake").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
