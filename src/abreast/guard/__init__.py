"""Turns a mismatched collective, or a rank that cannot come, into one report. Needs only torch.

See docs/hangs.md, which also says how the files here fit together.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from .settings import Settings as _Settings
from .settings import enabled as _enabled

if TYPE_CHECKING:
    from .runtime import Guard

__all__ = ["advance", "exchange", "install", "watch"]

_settings = _Settings()
_guard: "Guard | None" = None


def install(
    *, output_dir: str | os.PathLike[str] | None = None, timeout: float | None = None, strict: bool | None = None
) -> None:
    """Turn the guard on, unless `ABREAST_GUARD=0`. A later call only changes the settings that it gives.

    Call it on every rank, and before `init_process_group` if you can.

    Args:
        output_dir: Where a report is saved. The default is the working folder.
        timeout: The seconds without progress that end the run. The default is the process group's timeout.
        strict: Whether it is a fault, rather than a warning, for ranks to join a reduction from different lines.
    """
    global _guard
    if not _enabled():
        return
    _settings.update(output_dir, timeout, strict)
    import torch  # noqa: F401  (first, since under `abreast guard` its import calls this function)

    from .runtime import Guard

    _guard = _guard or Guard(_settings)


def exchange(label: str) -> AbstractContextManager[None]:
    """Name the collectives inside. They are checked before any data moves, and the ranks' labels must be equal."""
    return _guard.exchange(label) if _guard else nullcontext()


def watch(label: str) -> AbstractContextManager[None]:
    """Put the code inside under the deadline, even if no rank waits for it."""
    return _guard.watch(label) if _guard else nullcontext()


def advance() -> None:
    """Say that this rank's work is advancing, which resets the deadline for it and for the ranks that wait on it."""
    if _guard:
        _guard.activity.progress += 1
