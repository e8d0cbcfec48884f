"""Local work, then one exchange: the shape of every phase of a step."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

from abreast.errors import InputError
from abreast.ranks import interrupts, world
from abreast.ranks.collectives import gather_objects

T = TypeVar("T")


def together(label: str, work: Callable[[], T], *, interruptible: bool = True) -> list[T]:
    """Run `work` on each rank, and return every rank's result.

    A rank that meets bad input or a stop signal still comes to the exchange, and then all ranks raise the same error.
    """
    outcome: Any
    try:
        with interrupts.allowed() if interruptible else nullcontext():
            outcome = work()
    except (InputError, interrupts.Interrupted) as error:
        outcome = error
    outcomes = gather_objects(outcome, label=label)
    for other in outcomes:
        if isinstance(other, BaseException):
            raise other
    return outcomes


def on_first(label: str, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 to its end, and give every rank its result or its error."""
    outcomes: list[Any] = together(label, work if world.rank() == 0 else lambda: None, interruptible=False)
    return outcomes[0]


def require_same(label: str, facts: Mapping[str, Any], remedy: str) -> None:
    """Raise on every rank unless all hold the same `facts`."""
    first, *others = gather_objects(facts, label=label)
    for rank, theirs in enumerate(others, start=1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise InputError(
                    f"The ranks disagree about {name}: {first.get(name)!r} on rank 0, "
                    f"{theirs.get(name)!r} on rank {rank}. {remedy}"
                )
