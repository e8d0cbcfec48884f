"""Running the calls that the model wrote."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from abreast import threads, user_code
from abreast.data.fields import Messages
from abreast.errors import InputError
from abreast.rollout import background
from abreast.rollout.tools.toolbox import Tool

_WRONG_THREAD = re.compile("only works in main thread|can only be used in that same thread")


class Outcome(NamedTuple):
    value: Any
    failed: bool


class Pending(NamedTuple):
    name: str
    outcome: Callable[[], Outcome]


class Caller:
    """One turn's calls run in the order written, and up to `most` turns' at a time.

    With `most` at 1 there are no threads: a call runs when its result is asked for.
    """

    def __init__(self, most: int, watch: background.Watch) -> None:
        self._pool, self._watch = threads.Pool(most) if most > 1 else None, watch

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def start(self, tools: dict[str, Tool], calls: list[dict[str, Any]]) -> list[Pending]:
        started: list[Pending] = []
        for call in (call["function"] for call in calls):
            earlier = started[-1].outcome if started and self._pool else None
            work = functools.partial(_run, tools, call["name"], copy.deepcopy(call["arguments"]), earlier)
            started.append(Pending(call["name"], self._pool.submit(work).result if self._pool else work))
        return started

    def finish(self, call: Pending) -> tuple[dict[str, Any], bool]:
        """The tool's message, and whether it failed. Ask in the order of `start`, so that the one named is running."""
        with self._watch(f"tool {call.name}"):
            value, failed = call.outcome()
        return {"role": "tool", "name": call.name, "content": as_text(f"The tool {call.name}", value)}, failed


def as_text(author: str, value: Any) -> str:
    """What the model is shown of a value. A list of content blocks gives their text."""
    blocks = value if isinstance(value, list) and all(isinstance(block, dict) for block in value) else []
    kinds = [block.get("type") for block in blocks]
    if "image" in kinds and "image" in blocks[kinds.index("image")]:
        raise InputError(f"{author} returned an image, and abreast trains on text only. Return text.")
    spoken = blocks and all(kind == "text" for kind in kinds)
    text = "".join(str(block.get("text", "")) for block in blocks) if spoken else str(value)
    return text.encode(errors="replace").decode()  # a tokenizer refuses broken characters


def needs_main_thread(messages: Messages) -> str | None:
    """The name of a tool whose result is what `signal` or `sqlite3` say on another thread."""
    results = (message for message in messages if message["role"] == "tool")
    return next((result["name"] for result in results if _WRONG_THREAD.search(result["content"])), None)


def call_now(who: str, function: Tool, arguments: dict[str, Any]) -> Any:
    """What a plain or async function returns."""
    value = user_code.call(who, function, **arguments)
    return background.start(who, value).result() if inspect.isawaitable(value) else value


def _run(tools: dict[str, Tool], name: str, arguments: dict[str, Any], earlier: Callable[[], Any] | None) -> Outcome:
    if earlier:
        earlier()
    if name not in tools:
        return Outcome({"error": f"Tool {name} not found."}, True)
    try:
        return Outcome(call_now(f"The tool {name}", tools[name], arguments), False)
    except Exception as error:  # the model is shown it, and it is counted in tools/failure_frequency
        if isinstance(exited := error.__cause__, SystemExit):  # code that a model wrote may well do so
            return Outcome({"error": f"Tool {name} exited with status {exited.code or 0}."}, True)
        return Outcome({"error": str(error) or type(error).__name__}, True)
