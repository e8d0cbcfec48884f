"""Where completions come from."""

import copy
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

from abreast import user_code
from abreast.data.keys import key
from abreast.data.prompts import Prompt
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.rollout.background import Watch
from abreast.rollout.completion import Completion, from_rollout_func
from abreast.rollout.sampling import Request, Sequence
from abreast.rollout.writer import Writer, one_turn

Deliver = Callable[[int, list[Completion]], None]


class Source(Protocol):
    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], generations: int, deliver: Deliver
    ) -> None:
        """Deliver each prompt's number and its completions, as soon as it has them all."""


@dataclass(frozen=True)
class Sampled:
    """One turn of the policy."""

    writer: Writer

    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], generations: int, deliver: Deliver
    ) -> None:
        requests = [
            Request(prompt.tokens, [key(prompt_key, sample) for sample in range(generations)])
            for prompt, prompt_key in zip(prompts, keys, strict=True)
        ]

        def finish(number: int, group: list[Sequence]) -> None:
            deliver(number, [Completion.sampled(draft, self.writer.sampling) for draft in group])

        with _reserved(policy.model):
            one_turn(self.writer, policy, requests, finish)


@contextmanager
def _reserved(model: Any) -> Iterator[None]:
    """An async reward may run the model too. It then waits until the sampler has handed the model back."""
    owner, free = threading.get_ident(), threading.Event()

    def wait(*_: Any) -> None:
        if threading.get_ident() != owner:
            free.wait()

    with ExitStack() as stack:
        stack.callback(free.set)
        for module in {model, model.get_base_model() if loading.has_adapter(model) else model}:
            stack.enter_context(module.register_forward_pre_hook(wait))
        yield


@dataclass(frozen=True)
class Custom:
    """A user's `rollout_func`. A completion is whole if its last token is among the `endings`."""

    function: Callable[[list[Any]], Any]
    endings: Collection[int]
    watch: Watch

    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], generations: int, deliver: Deliver
    ) -> None:
        records = [prompt.record for prompt in prompts for _ in range(generations)]
        copies = [copy.deepcopy(record.fields["prompt"]) for record in records]
        with self.watch("rollout_func"):
            output = user_code.call("rollout_func", self.function, copies)
        rows = [record.number for record in records]
        completions = from_rollout_func(output, rows, self.endings, loading.vocabulary(policy.model))
        for number in range(len(prompts)):
            deliver(number, completions[number * generations : (number + 1) * generations])
