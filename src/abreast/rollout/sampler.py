"""Continuous batching on the training weights: finished rows leave the batch, and waiting groups join."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from abreast.model.policy import Policy
from abreast.model.tree import Prefix
from abreast.rollout.decoder import Decoder
from abreast.rollout.plain import complete_plainly
from abreast.rollout.sampling import Request, SamplingParams, Sequence, extend
from abreast.rollout.writer import Ended, Write, one_turn


def complete(
    policy: Policy, requests: list[Request], sampling: SamplingParams, most_rows: int, advance: Callable[[], None]
) -> list[list[Sequence]]:
    """Each request's completions."""
    return one_turn(Sampler(sampling, most_rows, advance), policy, requests)


@dataclass(frozen=True)
class Sampler:
    """`advance` is called after every token."""

    sampling: SamplingParams
    most_rows: int
    advance: Callable[[], None]

    @contextmanager
    def writing(self, policy: Policy, drafts: list[Sequence]) -> Iterator[Write]:
        # One autocast around it all, so that weights are cast once and not for every token.
        with policy.running(learn=False, decode=True), policy.autocast():
            if policy.packed:
                longest = max((draft.room(self.sampling) for draft in drafts), default=0)
                yield functools.partial(self._decode, Decoder(policy, self.most_rows, longest), {})
            else:
                yield functools.partial(self._generate, policy)

    def _decode(
        self, decoder: Decoder, pasts: dict[Sequence, Prefix], groups: list[list[Sequence]], ended: Ended
    ) -> None:
        """`pasts` holds the keys and values of drafts from one turn to the next."""
        waiting = deque((group, pasts.pop(group[0], None)) for group in self._cut(groups))
        pasts.clear()
        while waiting or decoder.rows:
            while waiting and decoder.has_room(waiting[0][0]):
                decoder.admit(*waiting.popleft())
                self.advance()
            extend(decoder.rows, decoder.step(), self.sampling)
            if finished := [draft for draft in decoder.rows if draft.finished(self.sampling)]:
                pasts |= {draft: decoder.past(draft) for draft in finished if ended(draft)}
                decoder.retire(set(finished).__contains__)
            self.advance()

    def _generate(self, policy: Policy, groups: list[list[Sequence]], ended: Ended) -> None:
        for group in self._cut(groups):
            complete_plainly(policy, group, self.sampling, self.advance)
            for draft in group:
                ended(draft)

    def _cut(self, groups: list[list[Sequence]]) -> list[list[Sequence]]:
        most = self.most_rows
        return [group[start : start + most] for group in groups for start in range(0, len(group), most)]
