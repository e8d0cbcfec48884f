"""Captures stacks and exceptions, and finds the user's own code in them."""

import gc
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Literal

from abreast.guard.records import Error, Frame, Stack

_PACKAGES = ("abreast", "accelerate", "datasets", "deepspeed", "peft", "torch", "transformers", "typing_extensions")
_LIBRARIES = frozenset({"", *_PACKAGES, *sys.stdlib_module_names})
# The modules of torch that only pass a user's call on.
_WRAPPERS = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.utils._contextlib")
_MAX_FRAMES = 60
_MAX_STACKS = 6
_MAX_CAUSES = 5
_MAX_MESSAGE = 20_000
_gc_lock = threading.RLock()
# Or a child that is forked during a walk would never collect garbage.
os.register_at_fork(before=_gc_lock.acquire, after_in_parent=_gc_lock.release, after_in_child=_gc_lock.release)


@contextmanager
def reading_other_threads() -> Iterator[None]:
    """A context in which another thread's frames may be walked.

    On Python 3.11, making a frame's object can start a garbage collection. If a finalizer then lets the other thread
    return from that frame, the walk reads freed memory, and the process crashes.
    """
    with _gc_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


def find_user_line() -> tuple[str, bool]:
    """The caller's innermost line of user code as `path:number`, and whether no internals of torch lie below it."""
    line, direct = _search_stack(sys._getframe())
    if line:
        return line, direct
    # On an accelerator, backward hooks run on a thread of torch's while the main thread waits in `backward()`.
    with reading_other_threads():
        return _search_stack(sys._current_frames().get(threading.main_thread().ident or 0))[0], False


@reading_other_threads()
def capture_stacks() -> list[Stack]:
    """The main thread's stack, then those of the other threads and the asyncio tasks that are in user code."""
    top_frames = sys._current_frames()
    stacks: list[Stack] = []
    for thread in sorted(threading.enumerate(), key=lambda thread: thread is not threading.main_thread()):
        top = top_frames.get(thread.ident or 0)
        walk = list(traceback.walk_stack(top))[::-1] if top else []
        for stack in (Stack(f"thread {thread.name}", _summarize(walk)), *_task_stacks(walk)):
            in_user_code = any(frame.user for frame in stack.frames)
            if not stacks or (in_user_code and all(stack.frames != other.frames for other in stacks)):
                stacks.append(stack)
    return stacks[:_MAX_STACKS]


def capture_error(error: BaseException, max_causes: int = _MAX_CAUSES) -> Error:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    message = "".join(traceback.format_exception_only(error)).rstrip()
    if isinstance(error, BaseExceptionGroup):
        message += "".join(f"\n- {capture_error(part, 0).message}" for part in error.exceptions)
    return Error(
        message[:_MAX_MESSAGE],
        _summarize(traceback.walk_tb(error.__traceback__)),
        classify_transport_error(error),
        capture_error(cause, max_causes - 1) if cause and max_causes else None,
    )


def classify_transport_error(error: BaseException) -> Literal["broken", "timeout"] | None:
    """Whether this is torch's error for a peer that is gone or late. Gloo has no exception types of its own."""
    if not isinstance(error, RuntimeError):
        return None
    text = f"{type(error).__name__} {error}"
    if not re.search(r"gloo/|NCCL|Dist(Network|Store)Error", text):
        return None
    if re.search(r"timed out|timeout", text, re.IGNORECASE):
        return "timeout"
    return "broken" if re.search(r"closed|reset|Read error|Broken pipe|remote process|aborted", text) else None


def _module_name(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__") or ""
    return (frame.f_globals.get("__package__") or name) if name == "__main__" else name


@cache
def _classify_module(module: str | None) -> Literal["user", "torch", "wrapper"]:
    package = (module or "").partition(".")[0]
    if package not in _LIBRARIES:
        return "user"
    return "torch" if package == "torch" and module not in _WRAPPERS else "wrapper"


def _search_stack(frame: FrameType | None) -> tuple[str, bool]:
    direct = True
    while frame:
        name = frame.f_globals.get("__name__")  # inlined, since this loop runs for every collective
        kind = _classify_module(_module_name(frame) if name == "__main__" else name)
        if kind == "user":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}", direct
        direct = direct and kind == "wrapper"
        frame = frame.f_back
    return "", False


def _summarize(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """The innermost frames of a walk that starts at the outermost, without the guard's own."""
    frames = []
    for frame, lineno in list(walk)[-_MAX_FRAMES:]:
        module = _module_name(frame)
        if not module.startswith("abreast.guard"):
            file, line = frame.f_code.co_filename, lineno or 0
            code = linecache.getline(file, line).strip()
            frames.append(Frame(file, line, frame.f_code.co_name, code, _classify_module(module) == "user"))
    return frames


def _task_stacks(walk: list[tuple[FrameType, int]]) -> Iterator[Stack]:
    """A coroutine that awaits is on no thread's stack, so ask the event loop that this thread runs, if it runs one."""
    for frame, _ in walk:
        if frame.f_code.co_name == "run_forever" and _module_name(frame) == "asyncio.base_events":
            for task in sys.modules["asyncio"].all_tasks(frame.f_locals["self"]):
                yield Stack("an asyncio task", _summarize(_walk_awaits(task.get_coro())))


def _walk_awaits(awaitable: object) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(awaitable, "cr_frame", None):
        yield frame, frame.f_lineno
        awaitable = getattr(awaitable, "cr_await", None)
