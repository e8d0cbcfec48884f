"""Rewards for the right answer, which the data set's `solution` column holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from abreast.rewards.arguments import (
    Completion,
    RewardFunction,
    accepted_answers,
    completion_text,
    exact_match,
    require_int,
)
from abreast.rewards.grader import Grade, grade

LogExtra = Callable[[str, list[object]], None]
_INCOMPLETE = Grade(0.0, "[incomplete reasoning]", "[incomplete reasoning]")


def exact_match_reward(
    completions: Sequence[Completion], solution: Sequence[object], **_: object
) -> list[float | None]:
    """1 where the completion is the solution, apart from the white space around it."""
    texts = map(completion_text, completions)
    return [exact_match(text, expected) for text, expected in zip(texts, solution, strict=True)]


def accuracy_reward(
    completions: Sequence[Completion], solution: Sequence[object], log_extra: LogExtra | None = None, **_: object
) -> list[float | None]:
    r"""1 where the final answer, as in `\boxed{1/2}`, equals the solution mathematically. Needs `abreast[math]`."""
    return _grade_all([completion_text(completion) for completion in completions], solution, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Completion],
    solution: Sequence[object],
    reasoning_delimiters: list[str] | str | None = None,
    log_extra: LogExtra | None = None,
    **_: object,
) -> list[float | None]:
    """As `accuracy_reward`, for the text after the reasoning. Reasoning that never ends gets 0."""
    if reasoning_delimiters is None:
        reasoning_delimiters = ["</think>"]
    elif isinstance(reasoning_delimiters, str):
        reasoning_delimiters = [reasoning_delimiters]
    answers = [_text_after(completion_text(completion), reasoning_delimiters) for completion in completions]
    return _grade_all(answers, solution, log_extra)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> RewardFunction:
    """Accuracy, scaled by length: a right answer earns most when short, and a wrong one loses least when long."""
    require_int("max_len", max_len, 1)
    return _CosineScaledReward(max_len, (max_value_correct, min_value_correct), (min_value_wrong, max_value_wrong))


@dataclass(frozen=True)
class _CosineScaledReward:
    """`correct` and `wrong` each hold the reward at no tokens, and at `max_len` or more."""

    __name__ = "cosine_scaled_reward"

    max_len: int
    correct: tuple[float, float]
    wrong: tuple[float, float]

    def __call__(
        self,
        completions: Sequence[Completion],
        solution: Sequence[object],
        completion_ids: list[list[int]],
        **_: object,
    ) -> list[float | None]:
        pairs = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
        return [None if accuracy is None else self._scale(accuracy, len(ids)) for accuracy, ids in pairs]

    def _scale(self, accuracy: float, length: int) -> float:
        short, long = self.correct if accuracy else self.wrong
        brevity = (1 + math.cos(math.pi * min(length / self.max_len, 1))) / 2
        return long + (short - long) * brevity


def _text_after(text: str, delimiters: list[str]) -> str | None:
    return next((text.rpartition(delimiter)[2] for delimiter in delimiters if delimiter in text), None)


def _grade_all(texts: list[str | None], solutions: Sequence[object], log_extra: LogExtra | None) -> list[float | None]:
    pairs = zip(texts, solutions, strict=True)
    grades = [_INCOMPLETE if text is None else grade(text, accepted_answers(solution)) for text, solution in pairs]
    if log_extra:
        log_extra("solution", list(solutions))
        log_extra("gold_parsed", [result.solution for result in grades])
        log_extra("answer_parsed", [result.answer for result in grades])
    return [result.reward for result in grades]
