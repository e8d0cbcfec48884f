"""Writing to a folder safely: a file lock, and a way to publish a set of files only once all are on disk."""

import errno
import fcntl
import filecmp
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError

from abreast.errors import InputError

_MAX_COMPARED_BYTES = 2**26  # a larger file is taken to differ from the one it replaces
_lock_descriptors: set[int] = set()  # of the locks that this process holds


class Lock:
    """An exclusive lock on a file, which the system releases if the process dies.

    Raises `BlockingIOError` if another has it, unless told to `wait`. `enforced` is false where the file system has no
    locks.
    """

    def __init__(self, path: Path, *, wait: bool = False) -> None:
        self.path, self.enforced = path.absolute(), True
        while True:
            self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            _lock_descriptors.add(self.descriptor)
            self._pid = os.getpid()
            try:
                fcntl.flock(self.descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                self._close()
                raise
            except OSError:
                self.enforced = False
            if self._holds_current_file() or not self.enforced:
                return
            self._close()  # its last holder removed the file meanwhile

    def release(self) -> None:
        """Remove the file, and unlock it. In a forked child, this does nothing."""
        if self._pid != os.getpid():
            return
        if self._holds_current_file():
            with suppress(OSError):
                self.path.unlink()
        self._close()

    def _holds_current_file(self) -> bool:
        """Whether the open file is still the one at `path`."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self.descriptor), self.path.stat())
        return False

    def _close(self) -> None:
        _lock_descriptors.discard(self.descriptor)
        with suppress(OSError):
            os.close(self.descriptor)


def _close_locks_in_child() -> None:
    """A forked child shares its parent's locks, and could outlive it."""
    while _lock_descriptors:
        os.close(_lock_descriptors.pop())


os.register_at_fork(after_in_child=_close_locks_in_child)


class Replaced(NamedTuple):
    """What `publish` does with the target's old files."""

    stale: Iterable[str] = ()  # files to remove, besides those that are overwritten
    keep_in: Path | None = None  # a new folder for the removed and overwritten files, which are otherwise deleted


def publish(
    target: Path,
    fill: Callable[[Path], None],
    *,
    staging: Path,
    markers: tuple[str, ...],
    replaces: Callable[[Path], Replaced] = lambda _: Replaced(),
    advance: Callable[[], None] = lambda: None,
) -> None:
    """Let `fill` write into an empty folder, flush that to disk, and only then move it to `target`.

    If anything fails, `target` is as it was. SIGTERM and Ctrl-C take effect afterwards.

    Args:
        staging: A scratch folder on the target's file system.
        markers: The files that tell a reader that the folder is complete. If `target` exists, files are moved one by
            one, and it has no marker while it holds both old and new ones.
        replaces: Given the filled folder, says what else must leave `target`.
        advance: Called after each file is flushed, to show the guard that the work goes on.
    """
    with _defer_signals(), publishing(target, staging, markers, replaces, advance) as folder:
        fill(folder)


@contextmanager
def publishing(
    target: Path,
    staging: Path,
    markers: tuple[str, ...],
    replaces: Callable[[Path], Replaced] = lambda _: Replaced(),
    advance: Callable[[], None] = lambda: None,
) -> Iterator[Path]:
    """`publish` as a context, which gives the empty folder. It leaves signals alone, so another thread may end it."""
    new, old = staging / "new", staging / "old"
    try:
        staging.parent.mkdir(parents=True, exist_ok=True)
        with _scratch_folder(staging):
            new.mkdir()
            yield new
            for path in (*new.rglob("*"), new):
                _fsync(path)
                advance()
            if target.exists():
                _merge_into(new, target, old, markers, replaces(new))
            else:
                new.rename(target)
                _fsync(target.parent)
    except Exception as error:
        # tokenizers reports the system's errors as a bare `Exception`.
        if not (isinstance(error, OSError | SafetensorError) or "(os error " in str(error)):
            raise
        raise InputError(
            f"{target} could not be written: {error}. What was saved before is intact. "
            "Make room, or choose another folder."
        ) from None


def files_in(folder: Path) -> list[str]:
    """The files at any depth, by their paths within the folder."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _merge_into(new: Path, target: Path, old: Path, markers: tuple[str, ...], replaced: Replaced) -> None:
    """Move the files in `new` into `target`, and those that they replace into `old`."""
    names, stale = files_in(new), set(replaced.stale)
    for name in names:
        if (target / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(target / name))
    changed = [name for name in names if not _is_unchanged(new / name, target / name)]
    if len(changed) == 1 and not stale and (target / changed[0]).exists():
        # Usually only the weights differ. One rename then keeps the folder complete at all times.
        (new / changed[0]).replace(target / changed[0])
    else:
        # The markers leave first, and arrive last.
        leaving = stale | {name for name in names if os.path.lexists(target / name)}
        moves = [(target / name, old / name) for name in sorted(leaving, key=lambda name: name not in markers)]
        moves += [(new / name, target / name) for name in sorted(names, key=lambda name: name in markers)]
        if replaced.keep_in:
            moves.append((old, replaced.keep_in))
        _move_all(moves)
    _fsync(target)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the moves, or none."""
    done = []
    try:
        for source, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            source.rename(destination)
            done.append((source, destination))
    except OSError:
        for source, destination in reversed(done):
            destination.rename(source)
        raise


def _is_unchanged(new: Path, old: Path) -> bool:
    return new.stat().st_size <= _MAX_COMPARED_BYTES and old.is_file() and filecmp.cmp(new, old, shallow=False)


@contextmanager
def _scratch_folder(folder: Path) -> Iterator[None]:
    """An empty folder, for one process at a time: a script may save the same model on every rank."""
    lock = Lock(folder.with_name(f"{folder.name}.lock"), wait=True)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Hold SIGINT and SIGTERM back, and raise the first of them at the end."""
    received: list[int] = []

    def record(number: int, _: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so a second Ctrl-C ends the process at once

    handlers = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        for number, handler in handlers.items():
            # Ctrl-C has its default action only when it is the second.
            if handler != signal.SIG_IGN and (number, handler) != (signal.SIGINT, signal.SIG_DFL):
                signal.signal(number, record)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if received:
            signal.raise_signal(received[0])


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
