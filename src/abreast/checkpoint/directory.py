"""The output folder: its lock, its checkpoints with their manifests, and its archives of earlier runs.

A folder named `checkpoint-N` is always complete: it is filled under another name, and then renamed.
"""

import json
import os
import re
import shutil
import socket
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from abreast import folders, guard
from abreast.errors import InputError
from abreast.log import count, escape_controls, logger
from abreast.ranks.sync import run_on_rank_zero

FORMAT = 2
MANIFEST = "manifest.json"
TRAINER_STATE = "trainer_state.json"
IDENTITY = "identity.json"
RUN_RECORD = ".abreast-run.json"  # in the output folder: what a replay needs to know of the run
RUN_STATE = "run.json"  # its tensors are in run.safetensors

_RESUME_FILES = frozenset({IDENTITY, RUN_STATE, "run.safetensors"})  # what save_only_model leaves out
_LOCK = ".abreast-run.lock"
_STAGING = ".unfinished-checkpoint"
_ARCHIVE = "earlier-run"
_REMEDY = "Restore the file, or resume from an earlier checkpoint."


@contextmanager
def lock_output_dir(output_dir: Path) -> Iterator[None]:
    """Check that the folder can be written, and keep other runs out. All ranks enter, and rank 0 holds the lock."""
    with ExitStack() as stack:
        run_on_rank_zero("lock the output folder", lambda: _acquire_lock(output_dir, stack))
        yield


def _acquire_lock(output_dir: Path, stack: ExitStack) -> None:
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        lock = folders.Lock(output_dir / _LOCK)
        stack.callback(lock.release)
        # This names the holder to a run that is refused, and shows that the disk takes data.
        os.ftruncate(lock.descriptor, 0)
        os.write(lock.descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    except BlockingIOError:
        holder = ""
        with suppress(OSError):
            holder = (output_dir / _LOCK).read_text(errors="replace")[:100]
        where = f", in {escape_controls(holder)}" if holder else ""
        raise InputError(
            f"output_dir {output_dir} is in use by another run{where}. "
            "Give each run a folder of its own, or wait for that one to end."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"output_dir {output_dir} cannot be written: {error}. Choose a folder that you may write to."
        ) from None
    if not lock.enforced:
        logger.info(f"The file system of {output_dir} has no locks, so a second run in it would go unnoticed.")


def checkpoint_path(output_dir: Path, step: int) -> Path:
    return output_dir / f"checkpoint-{step}"


def list_checkpoints(output_dir: Path) -> dict[int, Path]:
    """The checkpoints by step, oldest first."""
    return _list_numbered(output_dir, "checkpoint")


@contextmanager
def writing_checkpoint(path: Path, staging: str = _STAGING) -> Iterator[Path]:
    """Gives an empty folder, and makes a checkpoint of the files that are then in it."""
    with folders.publishing(path, path.with_name(staging), (MANIFEST,), advance=guard.advance) as folder:
        yield folder
        files = {name: _size_and_checksum(folder / name) for name in folders.files_in(folder)}
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "files": files}, indent=1))


def prune_checkpoints(output_dir: Path, limit: int | None, best: str | None) -> None:
    """Remove the oldest checkpoints beyond `limit`, but never the newest or the `best`."""
    paths = list(list_checkpoints(output_dir).values())
    if limit is None or not 0 < limit < len(paths):
        return
    removable = [path for path in paths[:-1] if best is None or path.name != Path(best).name]
    for path in removable[: len(paths) - limit]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
        shutil.rmtree(path.rename(output_dir / _STAGING))


class Manifest(NamedTuple):
    """A checkpoint's format, and the size and checksum of each of its files. No other file in it is ever read."""

    format: int
    files: dict[str, object]


def read_manifest(path: Path) -> Manifest:
    file = path / MANIFEST
    if not file.is_file():
        raise InputError(
            f"{file} is missing, so this is not a whole abreast checkpoint. {_REMEDY} "
            "To start a new run from another trainer's weights, pass its folder as the model."
        )
    try:
        content = json.loads(file.read_bytes())
    except (ValueError, RecursionError):
        content = None
    match content:
        case {"format": int(version)} if version > FORMAT:
            raise InputError(f"{path} has format {version!s:.20}, and this abreast reads {FORMAT}. Upgrade it.")
        case {"format": int(version), "files": dict(files)} if version > 0 and _are_valid_names(files):
            return Manifest(version, files)
    raise InputError(f"{file} is damaged. {_REMEDY}")


def verify_checkpoint(path: Path) -> None:
    """Raise unless every file in the manifest is as it was written."""
    try:
        if not path.is_dir():
            raise InputError(f"resume_from_checkpoint: there is no folder {path}.")
        for name, expected in read_manifest(path).files.items():
            if not (path / name).is_file():
                raise InputError(f"{path / name} is missing. {_REMEDY}")
            if _size_and_checksum(path / name) != expected:
                raise InputError(f"{path / name} is damaged: it is not as it was written. {_REMEDY}")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error}. {_REMEDY}") from None


def _are_valid_names(names: Collection[str]) -> bool:
    """Whether these can be a checkpoint's files: all lie within its folder, and none that is needed is left out."""
    for name in names:
        if not name.isprintable() or len(name) > 255 or {"/", "//", ".."} & set(PurePosixPath(name).parts):
            return False
    return TRAINER_STATE in names and (_RESUME_FILES.issubset(names) or _RESUME_FILES.isdisjoint(names))


def _size_and_checksum(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            checksum = zlib.crc32(block, checksum)
            guard.advance()
    return {"bytes": file.stat().st_size, "crc32": checksum}


def archive_checkpoints(output_dir: Path, after_step: int) -> None:
    """Move the checkpoints past `after_step`, which another run wrote, to a new archive."""
    paths = [path for step, path in list_checkpoints(output_dir).items() if step > after_step]
    if not paths:
        return
    archive = create_archive(output_dir)
    for path in paths:
        path.rename(archive / path.name)
    logger.warning(
        f"{output_dir} held {count(len(paths), 'checkpoint')} of an earlier run, now moved to {archive}. "
        f"To go on with that run instead, call train(resume_from_checkpoint={str(archive / paths[-1].name)!r})."
    )


def list_archives(output_dir: Path) -> list[Path]:
    """The `earlier-run-N` folders, oldest first."""
    return list(_list_numbered(output_dir, _ARCHIVE).values())


def create_archive(output_dir: Path) -> Path:
    number = max(_list_numbered(output_dir, _ARCHIVE), default=0) + 1
    archive = output_dir / f"{_ARCHIVE}-{number}"
    archive.mkdir()
    return archive


def _list_numbered(output_dir: Path, prefix: str) -> dict[int, Path]:
    """The paths named `prefix-N`, by N in ascending order."""
    matches = (re.fullmatch(rf"{prefix}-(\d+)", path.name) for path in output_dir.glob(f"{prefix}-*"))
    return dict(sorted((int(match[1]), output_dir / match[0]) for match in matches if match))
