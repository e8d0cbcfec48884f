"""Turns a mismatched collective, or a rank that never joins one, into one report. Needs only torch.

docs/hangs.md is the manual, and says what each file here does.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from abreast.guard import config

if TYPE_CHECKING:
    from abreast.guard.runtime import Guard

__all__ = ["advance", "exchange", "install", "watch"]

_settings = config.Settings()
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
    if not config.is_enabled():
        return
    _settings.update(output_dir, timeout, strict)
    import torch  # noqa: F401  (first, since under `abreast guard` its import calls this function)

    from abreast.guard.runtime import Guard

    _guard = _guard or Guard(_settings)


def exchange(label: str) -> AbstractContextManager[None]:
    """Label the collectives inside. They are checked before any data moves, and the ranks' labels must be equal."""
    return _guard.exchange(label) if _guard else nullcontext()


def watch(label: str) -> AbstractContextManager[None]:
    """Put the code inside under the deadline, even if no rank waits for it."""
    return _guard.watch(label) if _guard else nullcontext()


def advance() -> None:
    """Record progress, which resets the deadline for this rank and for the ranks that wait for it."""
    if _guard:
        _guard.activity.progress += 1
