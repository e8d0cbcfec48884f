"""Rewards for the right answer, which the data set's `solution` column holds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from abreast.rewards.arguments import Reward, answers_of, matches, require_whole, text_of
from abreast.rewards.grader import Grade, grade

LogExtra = Callable[[str, list[Any]], None]
_UNFINISHED = Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]")


def exact_match_reward(completions: list[Any], solution: list[Any], **_: Any) -> list[float | None]:
    """1 where the completion is the solution, apart from the white space around it."""
    return [matches(text_of(completion), right) for completion, right in zip(completions, solution, strict=True)]


def accuracy_reward(
    completions: list[Any], solution: list[Any], log_extra: LogExtra | None = None, **_: Any
) -> list[float | None]:
    r"""1 where the final answer, as in `\boxed{1/2}`, equals the solution mathematically. Needs `abreast[math]`."""
    return _graded([text_of(completion) for completion in completions], solution, log_extra)


def reasoning_accuracy_reward(
    completions: list[Any],
    solution: list[Any],
    reasoning_delimiters: list[str] | None = None,
    log_extra: LogExtra | None = None,
    **_: Any,
) -> list[float | None]:
    """As `accuracy_reward`, for the text after the reasoning. Reasoning that never ends gets 0."""
    given = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters
    delimiters = [given] if isinstance(given, str) else given
    return _graded([_after(text_of(completion), delimiters) for completion in completions], solution, log_extra)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Reward:
    """Accuracy, scaled by length: a right answer earns most when short, and a wrong one loses least when long."""
    require_whole("max_len", max_len, 1)
    return _CosineScaled(max_len, (max_value_correct, min_value_correct), (min_value_wrong, max_value_wrong))


@dataclass(frozen=True)
class _CosineScaled:
    """`right` and `wrong` hold the reward at no tokens, and at `longest` or more."""

    __name__ = "cosine_scaled_reward"

    longest: int
    right: tuple[float, float]
    wrong: tuple[float, float]

    def __call__(
        self, completions: list[Any], solution: list[Any], completion_ids: list[list[int]], **_: Any
    ) -> list[float | None]:
        scored = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if accuracy is None else self._scaled(accuracy, len(ids)) for accuracy, ids in scored]

    def _scaled(self, accuracy: float, length: int) -> float:
        short, long = self.right if accuracy else self.wrong
        brevity = (1 + math.cos(math.pi * min(length / self.longest, 1))) / 2
        return long + (short - long) * brevity


def _after(text: str, delimiters: list[str]) -> str | None:
    return next((text.rpartition(delimiter)[2] for delimiter in delimiters if delimiter in text), None)


def _graded(texts: list[str | None], solutions: list[Any], log_extra: LogExtra | None) -> list[float | None]:
    pairs = zip(texts, solutions, strict=True)
    grades = [_UNFINISHED if text is None else grade(text, answers_of(solution)) for text, solution in pairs]
    if log_extra:
        log_extra("solution", list(solutions))
        log_extra("gold_parsed", [one.solution for one in grades])
        log_extra("answer_parsed", [one.answer for one in grades])
    return [one.reward for one in grades]
