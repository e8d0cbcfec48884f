"""Continuous batching on the training weights: finished rows leave the batch, and waiting groups join."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from abreast.model.policy import Policy
from abreast.rollout.cache import DecodeView, Shelf
from abreast.rollout.plain import complete_plainly
from abreast.rollout.sampling import Draft, Request, Sampling, extend

T = TypeVar("T")


def complete(
    policy: Policy, requests: list[Request], sampling: Sampling, most_rows: int, advance: Callable[[], None]
) -> list[list[Draft]]:
    """Each request's completions. `advance` is called after every token."""
    groups = [[Draft(prompt, key, max_new_tokens=most) for key in keys] for prompt, keys, most in requests]
    waiting = deque(group[start : start + most_rows] for group in groups for start in range(0, len(group), most_rows))
    # One autocast around it all, so that weights are cast once and not for every token.
    with policy.running(learn=False), policy.autocast():
        while waiting and not policy.flat:
            complete_plainly(policy, waiting.popleft(), sampling, advance)
        batch = _Batch(policy)
        while waiting or batch.rows:
            while waiting and len(batch.rows) + len(waiting[0]) <= most_rows:
                batch.admit(waiting.popleft())
                advance()
            batch.decode(sampling)
            batch.retire(sampling)
            advance()
    return groups


class _Batch:
    """The rows in flight. Their order is that of the slots on the shelves."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.rows: list[Draft] = []
        self._groups: list[list[Draft]] = []
        self._prompts, self._own = Shelf(), Shelf()

    def admit(self, group: list[Draft]) -> None:
        """Store the prompt but for its last token, which each row then decodes like any other."""
        self._groups.append(group)
        self.rows += group
        if len(stored := group[0].prompt[:-1]):
            for layer, computed in self._policy.prefix(stored).layers.items():
                shelved = self._prompts.view(layer, computed, len(self._groups), len(stored))
                for target, source in zip(shelved, computed, strict=True):
                    target[-1] = source[0]

    def decode(self, sampling: Sampling) -> None:
        slot = {row: number for number, group in enumerate(self._groups) for row in group}
        groups = np.array([slot[row] for row in self.rows])
        stored = np.array([len(group[0].prompt) - 1 for group in self._groups])
        ages = np.array([len(row.tokens) for row in self.rows])
        last = np.array([row.tokens[-1] if row.tokens else row.prompt[-1] for row in self.rows])
        view = DecodeView(self._prompts, self._own, stored, groups, ages, self._policy.device)
        extend(self.rows, self._policy.next_logits(last, stored[groups] + ages, view), sampling)

    def retire(self, sampling: Sampling) -> None:
        _compact(self.rows, self._own, lambda row: row.finished(sampling))
        _compact(self._groups, self._prompts, lambda group: all(row.finished(sampling) for row in group))


def _compact(items: list[T], shelf: Shelf, leaves: Callable[[T], bool]) -> None:
    """Fill the slots of those that leave from the end, so that the rest stay where they are."""
    leaving = [leaves(item) for item in items]
    kept = leaving.count(False)
    holes = [slot for slot in range(kept) if leaving[slot]]
    movers = [slot for slot in range(kept, len(items)) if not leaving[slot]]
    if holes:
        shelf.move(movers, holes)
    for hole, mover in zip(holes, movers, strict=True):
        items[hole] = items[mover]
    del items[kept:]
