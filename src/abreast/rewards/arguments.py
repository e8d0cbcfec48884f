"""What the ready rewards are given, in all its forms."""

from collections.abc import Callable
from typing import Any

from abreast.errors import InputError

Reward = Callable[..., list[Any]]


def text_of(completion: Any) -> str:
    """A plain text, or what the assistant said last. A tool's output never counts as the answer."""
    if isinstance(completion, str):
        return completion
    said = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (said[-1] if said else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def answers_of(solution: Any) -> list[str]:
    """The answers that a cell accepts. It may hold a text, a number, a conversation, a list of answers, or nothing."""
    if not isinstance(solution, list | tuple):
        text = "" if solution is None or solution != solution else _written(solution).strip()
        return [text] if text else []
    if solution and isinstance(solution[0], dict):
        return answers_of(text_of(solution))
    return [answer for one in solution for answer in answers_of(one)]


def matches(answer: str, solution: Any) -> float | None:
    """None where there is no solution to compare with."""
    accepted = answers_of(solution)
    return float(answer.strip() in accepted) if accepted else None


def require_whole(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{name}={value!r} is refused. Use a whole number of at least {least}.")


def _written(value: Any) -> str:
    """One fraction in a column turns all its whole numbers into floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
