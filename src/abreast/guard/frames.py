"""Finds the user's own code in stacks and exceptions."""

import linecache
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import Any, Literal

from .records import Error, Frame, Stack

_PACKAGES = ("abreast", "accelerate", "datasets", "deepspeed", "peft", "torch", "transformers", "typing_extensions")
_LIBRARIES = frozenset({"", *_PACKAGES, *sys.stdlib_module_names})
# The modules of torch that only pass a call on.
_CONDUITS = ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger", "torch.utils._contextlib")
_MAX_FRAMES, _MAX_STACKS, _MAX_CAUSES, _MAX_MESSAGE = 60, 6, 5, 20_000


def user_line() -> tuple[str, bool]:
    """The innermost line of the user's, and whether it is reached without going through torch's own machinery."""
    line, direct = _search(sys._getframe())
    if line:
        return line, direct
    # On an accelerator, backward hooks run on a thread of torch's while the main thread waits in `backward()`.
    return _search(sys._current_frames().get(threading.main_thread().ident or 0))[0], False


def live_stacks() -> list[Stack]:
    """The main thread's stack, then those of the other threads and the asyncio tasks that are in the user's code."""
    tops = sys._current_frames()
    stacks: list[Stack] = []
    for thread in sorted(threading.enumerate(), key=lambda thread: thread is not threading.main_thread()):
        walk = list(traceback.walk_stack(top))[::-1] if (top := tops.get(thread.ident or 0)) else []
        for stack in (Stack(f"thread {thread.name}", _frames(walk)), *_task_stacks(walk)):
            users = any(frame.user for frame in stack.frames)
            if not stacks or (users and all(stack.frames != other.frames for other in stacks)):
                stacks.append(stack)
    return stacks[:_MAX_STACKS]


def capture(error: BaseException, causes: int = _MAX_CAUSES) -> Error:
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    message = "".join(traceback.format_exception_only(error)).rstrip()
    if isinstance(error, BaseExceptionGroup):
        message += "".join(f"\n- {capture(part, 0).message}" for part in error.exceptions)
    return Error(
        message[:_MAX_MESSAGE],
        _frames(traceback.walk_tb(error.__traceback__)),
        transport(error),
        capture(cause, causes - 1) if cause and causes else None,
    )


def transport(error: BaseException) -> Literal["broken", "timeout"] | None:
    """Whether this is how torch says that a peer is gone or late. Gloo has no exception types of its own."""
    if not isinstance(error, RuntimeError):
        return None
    text = f"{type(error).__name__} {error}"
    if not re.search(r"gloo/|NCCL|Dist(Network|Store)Error", text):
        return None
    if re.search(r"timed out|timeout", text, re.IGNORECASE):
        return "timeout"
    return "broken" if re.search(r"closed|reset|Read error|Broken pipe|remote process|aborted", text) else None


def _module(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__") or ""
    return (frame.f_globals.get("__package__") or name) if name == "__main__" else name


def _is_users(frame: FrameType) -> bool:
    return _role(_module(frame)) == "user"


@cache
def _role(module: str | None) -> Literal["user", "machinery", "conduit"]:
    package = (module or "").partition(".")[0]
    if package not in _LIBRARIES:
        return "user"
    return "machinery" if package == "torch" and module not in _CONDUITS else "conduit"


def _search(frame: FrameType | None) -> tuple[str, bool]:
    direct = True
    while frame:
        name = frame.f_globals.get("__name__")
        role = _role(_module(frame) if name == "__main__" else name)
        if role == "user":
            return f"{frame.f_code.co_filename}:{frame.f_lineno}", direct
        direct = direct and role == "conduit"
        frame = frame.f_back
    return "", False


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    frames = []
    for frame, number in list(walk)[-_MAX_FRAMES:]:
        if not _module(frame).startswith(__package__):
            file, line = frame.f_code.co_filename, number or 0
            frames.append(
                Frame(file, line, frame.f_code.co_name, linecache.getline(file, line).strip(), _is_users(frame))
            )
    return frames


def _task_stacks(walk: list[tuple[FrameType, int]]) -> Iterator[Stack]:
    """A coroutine that awaits is on no thread's stack, so ask the event loop that this thread runs, if it runs one."""
    for frame, _ in walk:
        if frame.f_code.co_name == "run_forever" and _module(frame) == "asyncio.base_events":
            for task in sys.modules["asyncio"].all_tasks(frame.f_locals["self"]):
                yield Stack("an asyncio task", _frames(_awaiting(task.get_coro())))


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await
