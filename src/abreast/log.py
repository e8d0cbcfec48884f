"""The `abreast` logger. What it says holds for the whole run, so trainers let only rank 0 speak."""

import logging
import sys


class _Terminal(logging.Handler):
    """Writes to standard error, unless the program has set up logging of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            kind = "warning: " if record.levelno >= logging.WARNING else ""
            print(f"abreast: {kind}{record.getMessage()}", file=sys.stderr, flush=True)


logger = logging.getLogger("abreast")
logger.addHandler(_Terminal())


def count(number: int, noun: str, plural: str = "") -> str:
    """`1 row`, `2,000 rows`."""
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
