"""The `abreast` logger, and text for people. What it says holds for the whole run, so only rank 0 logs."""

import json
import logging
import re
import sys
from contextlib import suppress

# Control characters, those that reorder or hide text, and halves of a character.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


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


def escape_controls(text: str, *, keep: str = "") -> str:
    """The text with an escape, as in `\\x1b` or `\\n`, for each control character that is not in `keep`."""
    return _UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else m[0].encode("unicode_escape").decode(), text)


def transcript(content: object) -> str:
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


def shorten(content: object, max_length: int) -> str:
    """A transcript without its middle, since a question or an answer is at the end."""
    text, half = transcript(content), max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}[… {len(text) - 2 * half:,} characters …]{text[-half:]}"
