"""The names of columns: whatever their letter case, and as the user maps them."""

import functools
import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from abreast.errors import InputError, suggest

STANDARD = frozenset(
    """
    text messages conversations prompt completion chosen rejected label margin tools chat_template_kwargs system
    instruction input output history input_ids labels completion_mask assistant_masks attention_mask seq_lengths
    chosen_ids rejected_ids chosen_input_ids rejected_input_ids preferred_output non_preferred_output
    """.split()  # noqa: SIM905
)

# Words in the name of a column that speak for its being the standard one. Only a hint rests on them.
_CLUES = {
    "prompt": "prompt question q query instruction input request problem task customer user human client source src",
    "completion": "completion answer a reply response output solution target tgt agent assistant bot summary",
    "chosen": "chosen preferred accepted good better best winner positive correct",
    "rejected": "rejected non dispreferred bad worse worst loser negative wrong incorrect",
    "label": "label good ok approved correct desirable thumbs vote liked helpful",
}
_NO_CONTENT = {"id", "uuid", "key", "no", "nr", "number", "index", "idx", "date", "time", "timestamp", "name", "url"}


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


def words_of(name: str) -> list[str]:
    """`ticket` and `id`, for `Ticket ID`, `ticket_id` or `ticketId`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def propose(row: Mapping[str, Any], missing: list[str], *, taken: Collection[str] = ()) -> str:
    """A value for `--columns` that gives the row its `missing` columns, fit to paste into a shell.

    Columns whose names are clues go first, and then the longest texts, in their order. `COLUMN` stands for none.
    """
    spare = {
        name: value
        for name, value in row.items()
        if name not in taken and name.isprintable() and len(name) <= 60 and "," not in name and value is not None
        if not _NO_CONTENT.intersection(words_of(name)[-1:])
    }
    texts = {name: len(str(value)) for name, value in spare.items() if _is_text(value)}
    clues = {
        (new, old): sum(word in _CLUES.get(new, "").split() for word in words_of(old))
        for new in missing
        for old in spare
    }
    found: dict[str, str] = {}
    for new, old in sorted(filter(clues.get, clues), key=lambda pair: (-clues[pair], -texts.get(pair[1], 0))):
        if new not in found and old not in found.values():
            found[new] = old
    open_names = [new for new in missing if new not in found and new != "label"]
    # What the model is given is no answer.
    given = {"system", "tools", *(() if "prompt" in missing else ("prompt", "question", "query"))}
    longest = sorted((old for old in texts if old not in {*found.values(), *given}), key=lambda old: -texts[old])
    found |= zip(open_names, (old for old in texts if old in longest[: len(open_names)]), strict=False)
    return shlex.quote(",".join(f"{new}={found.get(new, 'COLUMN')}" for new in missing))


def _is_text(value: Any) -> bool:
    """Whether it holds words or messages. A number or a date in a table's cell is no prompt."""
    return isinstance(value, list | dict) or (isinstance(value, str) and any(map(str.isalpha, value)))


def listed(row: Mapping[str, Any], most: int = 12) -> str:
    names = [f"{name!r:.40}" + " (empty)" * (value is None) for name, value in row.items()]
    return ", ".join(names[:most] + ["..."] * (len(names) > most)) or "none"
