"""Rewards for the form of a completion."""

import re
from dataclasses import dataclass
from typing import Any

from abreast.errors import InputError
from abreast.rewards.arguments import Reward, matches, text_of


def think_format_reward(completions: list[Any], **_: Any) -> list[float]:
    """1 where the completion opens with its only `<think>`, and closes it."""
    texts = map(text_of, completions)
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]


def get_regex_reward(pattern: str | re.Pattern[str], column: str | None = None, name: str = "regex_reward") -> Reward:
    """1 where `pattern` is found. With `column`, its last match, or that match's first group, must equal the column."""
    try:
        return _Regex(re.compile(pattern), column, name)
    except (re.error, TypeError) as error:
        raise InputError(f"pattern={pattern!r} is not a regular expression: {error}.") from None


@dataclass(frozen=True)
class _Regex:
    pattern: re.Pattern[str]
    column: str | None
    __name__: str

    def __call__(self, completions: list[Any], **columns: Any) -> list[float | None]:
        texts = map(text_of, completions)
        if self.column is None:
            return [float(self.pattern.search(text) is not None) for text in texts]
        if self.column not in columns:
            raise InputError(f"{self.__name__} needs the column {self.column!r}, but got only {', '.join(columns)}.")
        return [matches(self._answer(text), right) for text, right in zip(texts, columns[self.column], strict=True)]

    def _answer(self, text: str) -> str:
        found = list(self.pattern.finditer(text))
        return (found[-1][min(self.pattern.groups, 1)] or "") if found else ""
