"""Rows that know where they came from."""

from collections.abc import Mapping
from typing import Any

from abreast.errors import InputError


class Located(dict[str, Any]):
    """A row, and its `place`, such as "train.csv, line 12". Errors give that in place of the row's number."""

    def __init__(self, place: str, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self.place = place


class BadRowError(InputError):
    """A fault of one row, which the message names. The rows after it can still be read."""
