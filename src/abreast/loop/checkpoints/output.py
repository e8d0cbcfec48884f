"""The output folder: it can be written, and one live run has it."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from abreast import folders
from abreast.errors import InputError
from abreast.log import inert, logger
from abreast.ranks.together import on_first

_LOCK = ".abreast-run.lock"


@contextmanager
def locked(output_dir: Path) -> Iterator[None]:
    """Keep other runs out of the folder. All ranks enter together, and rank 0 holds the lock."""
    with ExitStack() as held:
        on_first("lock the output folder", lambda: _lock(output_dir, held))
        yield


def _lock(output_dir: Path, held: ExitStack) -> None:
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        lock = folders.Lock(output_dir / _LOCK)
        held.callback(lock.release)
        # It names the holder to a run that is refused, and shows that the disk takes data.
        os.ftruncate(lock.descriptor, 0)
        os.write(lock.descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
    except BlockingIOError:
        raise InputError(
            f"output_dir {output_dir} is in use by another run{_holder(output_dir)}. "
            "Give each run a folder of its own, or wait for that one to end."
        ) from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"output_dir {output_dir} cannot be written: {error}. Choose a folder that you may write to."
        ) from None
    if not lock.enforced:
        logger.info(f"The file system of {output_dir} has no locks, so a second run in it would go unnoticed.")


def _holder(output_dir: Path) -> str:
    with suppress(OSError):
        if name := (output_dir / _LOCK).read_text(errors="replace")[:100]:
            return f", in {inert(name)}"
    return ""
