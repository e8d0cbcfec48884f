"""Checkpoint folders. One that has the name `checkpoint-N` is whole: it is filled under another, then renamed."""

import json
import re
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from abreast import folders, guard
from abreast.errors import InputError
from abreast.log import count, logger

FORMAT = 1
MANIFEST = "manifest.json"
_UNFINISHED = ".unfinished-checkpoint"
_SHELF = "earlier-run"
_REMEDY = "Restore the file, or resume from an earlier checkpoint."
RUN_FILES = frozenset({"identity.json", "run.json", "run.safetensors"})  # what save_only_model leaves out


def path_for(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def found(output_dir: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    return _numbered(output_dir, "checkpoint")


def write(path: Path, fill: Callable[[Path], None]) -> None:
    """Make a checkpoint of what `fill` writes into an empty folder."""

    def fill_and_list(staging: Path) -> None:
        fill(staging)
        listing = {name: _describe(staging / name) for name in folders.files_in(staging)}
        (staging / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": listing}, indent=1))

    staging = path.with_name(_UNFINISHED)
    folders.publish(path, fill_and_list, staging=staging, markers=(MANIFEST,), advance=guard.advance)


def listed(path: Path) -> dict[str, object]:
    """The checkpoint's files, with the size and checksum of each. Whatever else lies in its folder is never read."""
    if not (path / MANIFEST).is_file():
        raise InputError(
            f"{path / MANIFEST} is missing, so this is not a whole abreast checkpoint. {_REMEDY} "
            "To start a new run from another trainer's weights, pass its folder as the model."
        )
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (ValueError, RecursionError):
        manifest = None
    match manifest:
        case {"format": int(version)} if version > FORMAT:
            raise InputError(f"{path} has format {version!s:.20}, and this abreast reads {FORMAT}. Upgrade it.")
        case {"format": int(version), "files": dict(files)} if version > 0 and _is_listing(files):
            return files
    raise InputError(f"{path / MANIFEST} is damaged. {_REMEDY}")


def verify(path: Path) -> None:
    """Refuse a checkpoint that is not as it was written."""
    try:
        if not path.is_dir():
            raise InputError(f"resume_from_checkpoint: there is no folder {path}.")
        for name, description in listed(path).items():
            if not (path / name).is_file():
                raise InputError(f"{path / name} is missing. {_REMEDY}")
            if _describe(path / name) != description:
                raise InputError(f"{path / name} is damaged: it is not as it was written. {_REMEDY}")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. {_REMEDY}") from None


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


def _is_listing(files: dict[str, object]) -> bool:
    """Whether these can be a checkpoint's files: all within its folder, and none that is needed left out."""
    inside = all(
        name.isprintable() and len(name) < 256 and not {"/", "//", ".."} & set(PurePosixPath(name).parts)
        for name in files
    )
    return inside and "trainer_state.json" in files and len(RUN_FILES & files.keys()) in (0, len(RUN_FILES))


def _describe(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            checksum = zlib.crc32(block, checksum)
            guard.advance()
    return {"bytes": file.stat().st_size, "crc32": checksum}
