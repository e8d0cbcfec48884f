"""What extends drafts: the built-in sampler, or a server."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from abreast.model.policy import Policy
from abreast.rollout.sampling import Request, SamplingParams, Sequence

# Told of each draft whose turn has just ended. Says whether the draft may get another.
Ended = Callable[[Sequence], bool]
# Gives every draft one turn. The drafts of a group have the same tokens so far.
Write = Callable[[list[list[Sequence]], Ended], None]


class Writer(Protocol):
    @property
    def sampling(self) -> SamplingParams: ...

    @property
    def most_rows(self) -> int: ...

    def writing(self, policy: Policy, drafts: list[Sequence]) -> AbstractContextManager[Write]:
        """Get ready for any number of turns of these drafts."""


def one_turn(
    writer: Writer,
    policy: Policy,
    requests: list[Request],
    deliver: Callable[[int, list[Sequence]], None] = lambda number, group: None,
) -> list[list[Sequence]]:
    """Each request's completions. They are also delivered, with the request's number, as soon as all have ended."""
    groups = [[Sequence(prompt, key, max_new_tokens=most) for key in keys] for prompt, keys, most in requests]
    numbers = {draft: number for number, group in enumerate(groups) for draft in group}
    running = [len(group) for group in groups]

    def ended(draft: Sequence) -> bool:
        number = numbers[draft]
        running[number] -= 1
        if not running[number]:
            deliver(number, groups[number])
        return False

    with writer.writing(policy, list(numbers)) as write:
        write(groups, ended)
    return groups
