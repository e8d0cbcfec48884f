"""Column names: matching them in any spelling, renaming them, and suggesting a `--columns` flag."""

import functools
import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from abreast.errors import InputError, suggest

STANDARD_COLUMNS = frozenset(
    """
    text messages conversations prompt completion chosen rejected label margin tools chat_template_kwargs system
    instruction input output history input_ids labels completion_mask assistant_masks attention_mask seq_lengths
    chosen_ids rejected_ids chosen_input_ids rejected_input_ids preferred_output non_preferred_output
    """.split()  # noqa: SIM905
)

# Words in a column's name that suggest a standard column. They are used in error messages only, never to read data.
_KEYWORDS = {
    "prompt": "prompt question q query instruction input request problem task customer user human client source src",
    "completion": "completion answer a reply response output solution target tgt agent assistant bot summary",
    "chosen": "chosen preferred accepted good better best winner positive correct",
    "rejected": "rejected non dispreferred bad worse worst loser negative wrong incorrect",
    "label": "label good ok approved correct desirable thumbs vote liked helpful",
}
# A column whose name ends in one of these holds nothing to train on.
_METADATA = {"id", "uuid", "key", "no", "nr", "number", "index", "idx", "date", "time", "timestamp", "name", "url"}
_MAX_LISTED_COLUMNS = 12


@dataclass(frozen=True)
class ColumnMapper:
    """Renames a row's columns."""

    mapping: Mapping[str, str]  # the user's, from each new name to the old one
    canonical_names: frozenset[str]  # a column that is another spelling of one of these gets that name

    @functools.cached_property
    def _canonical_by_normalized(self) -> dict[str, str]:
        return {normalize_name(name): name for name in sorted(self.canonical_names)}

    def rename(self, row: Mapping[str, object]) -> dict[str, object]:
        sources = {new: find_column(old, row, f"--columns {new}={old}") for new, old in self.mapping.items()}
        renamed = {name: value for name, value in row.items() if name not in sources.values()}
        for name in [name for name in renamed if name not in self.canonical_names]:
            canonical = self._canonical_by_normalized.get(normalize_name(name))
            if canonical is not None and renamed.get(canonical) is None:
                renamed[canonical] = renamed.pop(name)
        for new, old in sources.items():
            # In a mixture, the rows of one part may have the new name already.
            renamed[new] = renamed.get(new) if row[old] is None else row[old]
        return renamed


@functools.lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Drop letter case, spaces, `_` and `-`, so that all spellings of a name compare equal."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold())


def split_words(name: str) -> list[str]:
    """Return `["ticket", "id"]` for `Ticket ID`, `ticket_id` or `ticketId`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def find_column(name: str, row: Mapping[str, object], needed_by: str) -> str:
    """Return the row's spelling of `name`, preferring a column that holds a value. `needed_by` starts the error."""
    matches = [column for column in row if normalize_name(column) == normalize_name(name)]
    if not matches:
        hint = suggest(repr(name), map(repr, row))
        raise InputError(f"{needed_by} needs the column {name!r}, but the columns are {describe_columns(row)}.{hint}")
    return min(matches, key=lambda column: (row[column] is None, column != name))


def describe_columns(row: Mapping[str, object]) -> str:
    names = [f"{name!r:.40} (empty)" if value is None else f"{name!r:.40}" for name, value in row.items()]
    if len(names) > _MAX_LISTED_COLUMNS:
        names[_MAX_LISTED_COLUMNS:] = ["..."]
    return ", ".join(names) or "none"


def suggest_mapping(row: Mapping[str, object], missing: list[str], *, exclude: Collection[str] = ()) -> str:
    """Return a shell-quoted value for `--columns` that gives the row its `missing` columns.

    Columns are matched by keywords in their names first. The rest get the longest texts, in the row's order.
    `COLUMN` stands in where nothing fits.
    """
    candidates = [name for name, value in row.items() if name not in exclude and _may_hold_content(name, value)]
    text_lengths = {name: len(str(row[name])) for name in candidates if _is_text(row[name])}
    scores = {(new, old): _count_keywords(new, old) for new in missing for old in candidates}

    mapping: dict[str, str] = {}
    for new, old in sorted(scores, key=lambda pair: (-scores[pair], -text_lengths.get(pair[1], 0))):
        if scores[new, old] and new not in mapping and old not in mapping.values():
            mapping[new] = old

    unmatched = [new for new in missing if new not in mapping and new != "label"]
    # The model's inputs are never suggested as answers.
    unavailable = {"system", "tools", *mapping.values()}
    if "prompt" not in missing:
        unavailable |= {"prompt", "question", "query"}
    available = [old for old in text_lengths if old not in unavailable]
    longest = sorted(available, key=lambda old: -text_lengths[old])[: len(unmatched)]
    mapping.update(zip(unmatched, sorted(longest, key=available.index), strict=False))
    return shlex.quote(",".join(f"{new}={mapping.get(new, 'COLUMN')}" for new in missing))


def _may_hold_content(name: str, value: object) -> bool:
    fits_in_flag = name.isprintable() and len(name) <= 60 and "," not in name
    return fits_in_flag and value is not None and _METADATA.isdisjoint(split_words(name)[-1:])


def _count_keywords(standard_name: str, name: str) -> int:
    keywords = _KEYWORDS.get(standard_name, "").split()
    return sum(word in keywords for word in split_words(name))


def _is_text(value: object) -> bool:
    """Whether `value` holds words or messages, and not a number or a date."""
    return isinstance(value, list | dict) or (isinstance(value, str) and any(map(str.isalpha, value)))
