"""The error for a mistake that the user can mend."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad data, a bad setting or a bad reward. Every rank raises it, with the same message."""


def suggest(word: str, known: Iterable[str], otherwise: str = "") -> str:
    """A sentence, with a space before it, that names what `word` may be a slip for."""
    known = list(known)
    longer = [name for name in known if len(word.strip("-")) > 2 and name.startswith(word)]
    close = difflib.get_close_matches(word, known, 1, 0.8) or longer or difflib.get_close_matches(word, known, 1, 0.7)
    return f" Did you mean {close[0]}?" if close else otherwise and f" {otherwise}"
