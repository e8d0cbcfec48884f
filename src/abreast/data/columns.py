"""The names of columns: whatever their letter case, and as the user maps them."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from abreast.errors import InputError, suggest

STANDARD = frozenset(
    """
    text messages conversations prompt completion chosen rejected label margin tools chat_template_kwargs system
    instruction input output history input_ids labels completion_mask assistant_masks attention_mask seq_lengths
    chosen_ids rejected_ids chosen_input_ids rejected_input_ids
    """.split()  # noqa: SIM905
)


@functools.lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """What all spellings of a name have in common."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


@dataclass(frozen=True)
class Columns:
    """`mapping` gives, for a new name, the column that takes it. `wanted` names are found however they are spelled."""

    mapping: Mapping[str, str]
    wanted: frozenset[str] = STANDARD

    @functools.cached_property
    def expected(self) -> frozenset[str]:
        return self.wanted.union(self.mapping.values())

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        return {folded(name): name for name in sorted(self.wanted)}

    def named(self, row: Mapping[str, Any]) -> dict[str, Any]:
        sources = {new: find(old, row, f"--columns {new}={old}") for new, old in self.mapping.items()}
        named = {name: value for name, value in row.items() if name not in sources.values()}
        for name in [name for name in named if name not in self.wanted and folded(name) in self._spellings]:
            if named.get(standard := self._spellings[folded(name)]) is None:
                named[standard] = named.pop(name)
        # In a mixture, the rows of one part may have the new name already.
        return named | {new: named.get(new) if row[old] is None else row[old] for new, old in sources.items()}


def find(name: str, row: Mapping[str, Any], asker: str) -> str:
    """The row's own spelling of `name`."""
    spellings = [column for column in row if folded(column) == folded(name)]
    if not spellings:
        hint = suggest(repr(name), map(repr, row))
        raise InputError(f"{asker} needs the column {name!r}, but the columns are {listed(row)}.{hint}")
    return min(spellings, key=lambda column: (row[column] is None, column != name))


def listed(row: Mapping[str, Any], most: int = 12) -> str:
    names = [f"{name!r:.40}" + " (empty)" * (value is None) for name, value in row.items()]
    return ", ".join(names[:most] + ["..."] * (len(names) > most)) or "none"
