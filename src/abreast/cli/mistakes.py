"""A user's mistake gets one line, once, however many processes meet it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from abreast.errors import InputError
from abreast.log import inert

STATUS = 2


def end(error: InputError) -> NoReturn:
    if os.environ.get("ABREAST_TRACEBACK") == "1":
        raise error
    if _first_to_say():
        print(f"abreast: error: {inert(' '.join(str(error).splitlines()))}", file=sys.stderr, flush=True)
    # Not `sys.exit`, which the guard would report as a fault of its own.
    raise SystemExit(STATUS)


@contextmanager
def blamed_on(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Other libraries have errors of their own for what a user got wrong."""
    try:
        yield
    except InputError:
        raise
    except kinds as error:
        raise InputError(f"{what}: {summary(error)}") from error


def summary(error: BaseException) -> str:
    text = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:397]}..."


def _first_to_say() -> bool:
    """torchrun gives each rank a folder, inside one for the attempt that all on this machine share."""
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if own.name != "error.json":
        return True
    try:
        (own.parent.parent / "abreast-mistake").touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True
