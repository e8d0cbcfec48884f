"""Rewards for the form of a completion."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from abreast.errors import InputError
from abreast.rewards.arguments import Completion, RewardFunction, completion_text, exact_match


def think_format_reward(completions: Sequence[Completion], **_: object) -> list[float]:
    """1 where the completion opens with its only `<think>`, and closes it."""
    texts = map(completion_text, completions)
    return [float(text.rfind("<think>") == 0 and "</think>" in text) for text in texts]


def get_regex_reward(
    pattern: str | re.Pattern[str], column: str | None = None, name: str = "regex_reward"
) -> RewardFunction:
    """1 where `pattern` is found. With `column`, its last match, or that match's first group, must equal the column."""
    try:
        return _RegexReward(re.compile(pattern), column, name)
    except (re.error, TypeError) as error:
        raise InputError(f"pattern={pattern!r} is not a regular expression: {error}.") from None


@dataclass(frozen=True)
class _RegexReward:
    pattern: re.Pattern[str]
    column: str | None
    __name__: str

    def __call__(self, completions: Sequence[Completion], **columns: Sequence[object]) -> list[float | None]:
        texts = map(completion_text, completions)
        if self.column is None:
            return [float(self.pattern.search(text) is not None) for text in texts]
        if self.column not in columns:
            raise InputError(f"{self.__name__} needs the column {self.column!r}, but got only {', '.join(columns)}.")
        answers = map(self._extract_answer, texts)
        return [exact_match(answer, solution) for answer, solution in zip(answers, columns[self.column], strict=True)]

    def _extract_answer(self, text: str) -> str:
        matches = list(self.pattern.finditer(text))
        if not matches:
            return ""
        return matches[-1][1 if self.pattern.groups else 0] or ""
