"""Local work followed by one exchange, after which all ranks have the same results or raise the same error."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TypeVar

from abreast.errors import InputError
from abreast.ranks import interrupts, world
from abreast.ranks.collectives import gather_objects

T = TypeVar("T")
R = TypeVar("R")


def run_on_all_ranks(label: str, work: Callable[[], T], *, interruptible: bool = True, plan: int = 0) -> list[T]:
    """Run `work` on each rank, and return every rank's result.

    A rank that meets bad input or a stop signal still comes to the exchange, and then all ranks raise the same error.
    `plan` is a digest of how the work was divided, which each rank computed for itself. It must be the same on all.
    """
    outcome: T | BaseException
    try:
        with interrupts.allow() if interruptible else nullcontext():
            outcome = work()
    except (InputError, interrupts.Interrupted) as error:
        outcome = error
    gathered = gather_objects((plan, outcome), label=label)
    results: list[T] = []
    for _, outcome in gathered:
        if isinstance(outcome, BaseException):
            raise outcome
        results.append(outcome)
    for rank, (rank_plan, _) in enumerate(gathered):
        if rank_plan != gathered[0][0]:
            raise InputError(
                f"Rank {rank} divided the step's rows differently from rank 0, so some would be trained twice and "
                "others never. Make any change to the config, the model or the rows on every rank alike."
            )
    return results


def run_on_rank_zero(label: str, work: Callable[[], T]) -> T:
    """Run `work` on rank 0, uninterrupted, and give every rank its result or its error."""
    results = run_on_all_ranks(label, lambda: [work()] if world.rank() == 0 else [], interruptible=False)
    return results[0][0]


def run_on_rank_zero_with_requests(
    label: str, respond: Callable[[str], R], work: Callable[[Callable[[str], R]], T]
) -> T:
    """`run_on_rank_zero` for work that needs collectives.

    `work` gets a function `request`. Whenever it calls `request(name)`, all ranks call `respond(name)`.
    """

    def request(name: str) -> R:
        gather_objects(name, label=label)
        return respond(name)

    outcome: T | InputError
    if world.rank() == 0:
        try:
            outcome = work(request)
        except InputError as error:
            outcome = error
        gather_objects(None, label=label)  # no more requests
    else:
        while (name := gather_objects(None, label=label)[0]) is not None:
            respond(name)

    def result() -> T:
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    return run_on_rank_zero(label, result)


def require_same(label: str, facts: Mapping[str, object], remedy: str) -> None:
    """Raise on every rank unless all hold equal `facts`. The message names the first that differs."""
    digests = gather_objects(hashlib.blake2b(pickle.dumps(facts), digest_size=16).digest(), label=label)
    if len(set(digests)) == 1:
        return
    # Equal facts can be pickled differently, so the first rank with each digest sends the facts themselves.
    is_first = digests.index(digests[world.rank()]) == world.rank()
    gathered = gather_objects(facts if is_first else None, label=label)
    (_, expected), *others = [(rank, rank_facts) for rank, rank_facts in enumerate(gathered) if rank_facts is not None]
    for rank, actual in others:
        for name in {**expected, **actual}:
            if expected.get(name) != actual.get(name):
                raise InputError(
                    f"The ranks disagree about {name}: {expected.get(name)!r} on rank 0, "
                    f"{actual.get(name)!r} on rank {rank}. {remedy}"
                )
