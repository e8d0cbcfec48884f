"""Continuous batching on the training weights: finished rows leave the batch, and waiting groups join."""

from collections import deque
from collections.abc import Callable

from abreast.model.policy import Policy
from abreast.rollout.decoder import Decoder
from abreast.rollout.plain import complete_plainly
from abreast.rollout.sampling import Draft, Request, Sampling, extend


def complete(
    policy: Policy, requests: list[Request], sampling: Sampling, most_rows: int, advance: Callable[[], None]
) -> list[list[Draft]]:
    """Each request's completions. `advance` is called after every token."""
    groups = [[Draft(prompt, key, max_new_tokens=most) for key in keys] for prompt, keys, most in requests]
    waiting = deque(group[start : start + most_rows] for group in groups for start in range(0, len(group), most_rows))
    # One autocast around it all, so that weights are cast once and not for every token.
    with policy.running(learn=False, decode=True), policy.autocast():
        while waiting and not policy.flat:
            complete_plainly(policy, waiting.popleft(), sampling, advance)
        longest = max((draft.room(sampling) for group in groups for draft in group), default=0)
        decoder = Decoder(policy, most_rows, longest)
        while waiting or decoder.rows:
            while waiting and decoder.has_room(waiting[0]):
                decoder.admit(waiting.popleft())
                advance()
            extend(decoder.rows, decoder.step(), sampling)
            decoder.retire(lambda draft: draft.finished(sampling))
            advance()
    return groups
