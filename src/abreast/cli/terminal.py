"""Users' text, made harmless to print."""

import re

# Control characters, those that reorder or hide text, and halves of a character.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069\ufeff\ud800-\udfff]")


def inert(text: str) -> str:
    """With an escape, as in `\\x1b` or `\\n`, for each character that a terminal would obey and not show."""
    return _ACTIVE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
