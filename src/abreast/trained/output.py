"""Folders for results. One that holds anything is never written to."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from abreast import folders
from abreast.errors import InputError


def require_unused(folder: Path) -> None:
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists already, and nothing is overwritten. Give a new or empty output_dir.")


def next_evaluation_dir(model: str) -> Path:
    """The first free `eval-N` in the run's folder, or for a model from the hub in the working folder."""
    parent = Path(model) if Path(model).is_dir() else Path()
    if parent.name.startswith("checkpoint-"):  # which its run may remove
        parent = parent.parent
    return next(path for number in itertools.count(1) if not os.path.lexists(path := parent / f"eval-{number}"))


@contextmanager
def new_folder(folder: Path, markers: tuple[str, ...]) -> Iterator[Path]:
    """Claim `folder`, and yield a scratch folder whose files move into it if the block ends well.

    The `markers` arrive last. Unlike the work inside `folders.publish`, the block can be interrupted.
    """
    require_unused(folder)
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=folder) as name:
            (scratch := Path(name, "files")).mkdir()
            yield scratch

            def move(staging: Path) -> None:
                scratch.replace(staging)

            folders.publish(folder, move, staging=Path(name, "staging"), markers=markers)
    except (OSError, SafetensorError) as error:
        if isinstance(error, OSError) and not error.errno:  # how transformers refuses a model
            raise
        raise InputError(f"{folder} could not be written: {error}. Make room, or give another output_dir.") from error
    finally:
        if not existed:
            with suppress(OSError):
                folder.rmdir()  # only if it is empty
