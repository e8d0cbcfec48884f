"""Turns a mismatched collective, or a rank that cannot come, into one report. See docs/hangs.md."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from . import activity
from .activity import advance

__all__ = ["advance", "exchange", "install", "watch"]


def install(
    *, output_dir: str | os.PathLike[str] | None = None, timeout: float | None = None, strict: bool | None = None
) -> None:
    """Turn the guard on. The checks arrive in the next commits."""


@contextmanager
def exchange(label: str) -> Iterator[None]:
    """Name the collectives inside."""
    outer, activity.thread.exchange = activity.thread.exchange, label
    try:
        yield
    finally:
        activity.thread.exchange = outer


@contextmanager
def watch(label: str) -> Iterator[None]:
    """Put the code inside under the deadline."""
    activity.watches.append(label)
    try:
        yield
    finally:
        activity.watches.pop()
