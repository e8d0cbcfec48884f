"""Checkpoint folders. One that has the name `checkpoint-N` is whole: it is filled under another, then renamed."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from abreast import guard
from abreast.errors import InputError
from abreast.log import count, logger

FORMAT = 1
MANIFEST = "manifest.json"
_UNFINISHED = ".unfinished-checkpoint"
_SHELF = "earlier-run"


def path_for(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def found(output_dir: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    return _numbered(output_dir, "checkpoint")


def write(path: Path, fill: Callable[[Path], None]) -> None:
    staging = path.with_name(_UNFINISHED)
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        fill(staging)
        files = sorted(file for file in staging.rglob("*") if file.is_file())
        listing = {file.relative_to(staging).as_posix(): _describe(file) for file in files}
        (staging / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": listing}, indent=1))
        for written in (*staging.rglob("*"), staging):
            _sync(written)
        staging.rename(path)
        _sync(path.parent)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path} could not be written: {error}. Earlier checkpoints are intact. Make room, and resume."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def verify(path: Path) -> None:
    """Refuse a checkpoint that is not as it was written."""
    remedy = "Restore the file, or resume from an earlier checkpoint."
    if not path.is_dir():
        raise InputError(f"resume_from_checkpoint: there is no folder {path}.")
    if not (path / MANIFEST).exists():
        raise InputError(
            f"{path / MANIFEST} is missing, so this is not a whole abreast checkpoint. {remedy} "
            "To start a new run from another trainer's weights, pass its folder as the model."
        )
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise InputError(f"{path} has format {manifest['format']}, and this abreast reads {FORMAT}. Upgrade it.")
        listing = dict(manifest["files"])
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
        raise InputError(f"{path / MANIFEST} is damaged. {remedy}") from None
    for name, description in listing.items():
        if not (path / name).is_file():
            raise InputError(f"{path / name} is missing. {remedy}")
        if _describe(path / name) != description:
            raise InputError(f"{path / name} is damaged: it is not as it was written. {remedy}")


def prune(output_dir: Path, limit: int | None, best: str | None) -> None:
    """Remove the oldest checkpoints beyond `limit`, but never the newest or the best."""
    paths = list(found(output_dir).values())
    spare = [path for path in paths[:-1] if best is None or path.name != Path(best).name]
    for path in spare[: max(0, len(paths) - limit) if limit and limit > 0 else 0]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
        shutil.rmtree(path.rename(output_dir / _UNFINISHED))


def set_aside(output_dir: Path, after: int) -> None:
    """Move checkpoints past step `after`, which another run wrote, out of this run's way."""
    if others := [path for step, path in found(output_dir).items() if step > after]:
        shelf = new_shelf(output_dir)
        for path in others:
            path.rename(shelf / path.name)
        logger.warning(
            f"{output_dir} held {count(len(others), 'checkpoint')} of an earlier run, now moved to {shelf}. "
            f"To go on with that run instead, call train(resume_from_checkpoint={str(shelf / others[-1].name)!r})."
        )


def shelves(output_dir: Path) -> list[Path]:
    """The folders that hold earlier runs, oldest first."""
    return list(_numbered(output_dir, _SHELF).values())


def new_shelf(output_dir: Path) -> Path:
    shelf = output_dir / f"{_SHELF}-{max(_numbered(output_dir, _SHELF), default=0) + 1}"
    shelf.mkdir()
    return shelf


def _numbered(output_dir: Path, stem: str) -> dict[int, Path]:
    names = (re.fullmatch(rf"{stem}-(\d+)", path.name) for path in output_dir.glob(f"{stem}-*"))
    return dict(sorted((int(name[1]), output_dir / name[0]) for name in names if name))


def _describe(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            checksum = zlib.crc32(block, checksum)
            guard.advance()
    return {"bytes": file.stat().st_size, "crc32": checksum}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    guard.advance()
