"""Reading the arguments of the ready rewards: completions, solutions and settings."""

from collections.abc import Callable, Sequence
from typing import Any

from abreast.errors import InputError

# Plain text, or a conversation.
Completion = str | Sequence[dict[str, Any]]
RewardFunction = Callable[..., Sequence[float | None]]


def completion_text(completion: Completion) -> str:
    """The text, or the assistant's last message. A tool's output never counts as the answer."""
    if isinstance(completion, str):
        return completion
    contents = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (contents[-1] if contents else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def accepted_answers(solution: object) -> list[str]:
    """The right answers in a row's solution: a text, a number, a conversation, a list of answers, or nothing."""
    if isinstance(solution, list | tuple):
        if solution and isinstance(solution[0], dict):
            return accepted_answers(completion_text(solution))
        return [answer for item in solution for answer in accepted_answers(item)]
    if solution is None or solution != solution:  # NaN is an empty cell
        return []
    if isinstance(solution, float) and solution.is_integer():
        solution = int(solution)  # one fraction in a column turns all its whole numbers into floats
    text = str(solution).strip()
    return [text] if text else []


def exact_match(answer: str, solution: object) -> float | None:
    """1 or 0, or None where there is no solution to compare with."""
    accepted = accepted_answers(solution)
    return float(answer.strip() in accepted) if accepted else None


def require_int(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{name}={value!r} is refused. Use a whole number of at least {minimum}.")
