"""Local work, then one exchange: the shape of every phase of a step."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

from abreast.errors import InputError
from abreast.ranks import interrupts, world
from abreast.ranks.collectives import gather_objects

T = TypeVar("T")
A = TypeVar("A")


def together(label: str, work: Callable[[], T], *, interruptible: bool = True, plan: int = 0) -> list[T]:
    """Run `work` on each rank, and return every rank's result.

    A rank that meets bad input or a stop signal still comes to the exchange, and then all ranks raise the same error.
    `plan` is a digest of how the ranks divided the work, which each found out for itself. It must be the same on all.
    """
    outcome: Any
    try:
        with interrupts.allowed() if interruptible else nullcontext():
            outcome = work()
    except (InputError, interrupts.Interrupted) as error:
        outcome = error
    plans, outcomes = zip(*gather_objects((plan, outcome), label=label), strict=True)
    for other in outcomes:
        if isinstance(other, BaseException):
            raise other
    if differing := [rank for rank, theirs in enumerate(plans) if theirs != plans[0]]:
        raise InputError(
            f"Rank {differing[0]} divided the step's rows differently from rank 0, so some would be trained twice and "
            "others never. Make any change to the config, the model or the rows on every rank alike."
        )
    return list(outcomes)


def on_first(label: str, work: Callable[[], T]) -> T:
    """Run `work` on rank 0 to its end, and give every rank its result or its error."""
    outcomes: list[Any] = together(label, work if world.rank() == 0 else lambda: None, interruptible=False)
    return outcomes[0]


def on_first_asking(label: str, answer: Callable[[str], A], work: Callable[[Callable[[str], A]], T]) -> T:
    """`on_first`, for work that needs the other ranks: when it calls `ask(name)`, all of them call `answer(name)`."""

    def ask(name: str) -> A:
        gather_objects(name, label=label)
        return answer(name)

    def lead() -> T | InputError:
        outcome: T | InputError
        try:
            outcome = work(ask)
        except InputError as error:
            outcome = error
        gather_objects(None, label=label)
        return outcome

    def follow() -> None:
        while (name := gather_objects(None, label=label)[0]) is not None:
            answer(name)

    outcomes: list[Any] = together(label, lead if world.rank() == 0 else follow, interruptible=False)
    return outcomes[0]


def require_same(label: str, facts: Mapping[str, Any], remedy: str) -> None:
    """Raise on every rank unless all hold the same `facts`."""
    digests = gather_objects(hashlib.blake2b(pickle.dumps(facts), digest_size=16).digest(), label=label)
    if len(set(digests)) == 1:
        return
    # Equal facts can be pickled differently, so the first rank with each digest shows its own.
    shows = digests.index(digests[world.rank()]) == world.rank()
    shown = {rank: held for rank, held in enumerate(gather_objects([facts] * shows, label=label)) if held}
    (first,) = shown[0]
    for rank, (theirs,) in list(shown.items())[1:]:
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise InputError(
                    f"The ranks disagree about {name}: {first.get(name)!r} on rank 0, "
                    f"{theirs.get(name)!r} on rank {rank}. {remedy}"
                )
