"""The `abreast` logger, and text for people. What it says holds for the whole run, so only rank 0 speaks."""

import json
import logging
import re
import sys
from contextlib import suppress
from typing import Any

# Control characters, those that reorder or hide text, and halves of a character.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


class _Terminal(logging.Handler):
    """Writes to standard error, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            kind = "warning: " if record.levelno >= logging.WARNING else ""
            with suppress(OSError):  # it may be a file on a full disk, and a run is worth more than its log
                print(f"abreast: {kind}{record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("abreast")
logger.addHandler(_Terminal())


def count(number: int, noun: str, plural: str = "") -> str:
    """`1 row`, `2,000 rows`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def inert(text: str, *, keep: str = "") -> str:
    """With an escape, as in `\\x1b` or `\\n`, for each character that a terminal would obey and not show."""
    return _ACTIVE.sub(lambda found: found[0] if found[0] in keep else found[0].encode("unicode_escape").decode(), text)


def transcript(content: Any) -> str:
    """A text, or a conversation with its tool calls, for people to read."""
    if isinstance(content, list):
        return "\n".join(map(transcript, content))
    if not isinstance(content, dict):
        return str(content)
    if "role" not in content:
        with suppress(TypeError):  # JSON takes few kinds of keys
            return str(content["text"]) if "text" in content else json.dumps(content, ensure_ascii=False, default=str)
        return str(content)
    parts = (transcript(content[name]) for name in ("reasoning_content", "content", "tool_calls") if content.get(name))
    return f"{content['role']}: " + "\n".join(parts)


def shortened(content: Any, longest: int) -> str:
    """A transcript without its middle, since a question or an answer is at the end."""
    text, half = transcript(content), longest // 2
    return text if len(text) <= longest else f"{text[:half]}[… {len(text) - 2 * half:,} characters …]{text[-half:]}"
