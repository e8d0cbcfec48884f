"""`PPOTrainer.generate`: the arguments of transformers' `generate`, on our own sampler or a server."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from abreast import guard
from abreast.data.keys import key
from abreast.errors import InputError
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.ranks import world
from abreast.rollout.sampler import Sampler
from abreast.rollout.sampling import Request, SamplingParams, Sequence
from abreast.rollout.writer import Writer, one_turn
from abreast.trainers.online.serving import Serving
from abreast.trainers.ppo.brought import read_tokens


@dataclass(frozen=True)
class Responder:
    """`sampling` gives the config's settings, with those passed to it in their place.

    With `serving`, the server writes the responses. `note` is told of each whose log-probs the trainer can compare.
    """

    policy: Policy
    sampling: Callable[..., SamplingParams]
    most_rows: int
    with_query: bool
    serving: Serving | None = None
    note: Callable[[Sequence], None] = lambda _: None

    def respond(
        self,
        given: list[Any],
        lengths: list[int | None],
        max_length: int | None = None,
        min_length: int | None = None,
        **options: Any,
    ) -> list[torch.Tensor]:
        """`max_length` and `min_length` count the query, and `do_sample` is the model's own, as in transformers."""
        queries = [self._read(query) for query in given]
        options.setdefault("do_sample", bool(self.policy.model.generation_config.do_sample))
        # Scripts seed every rank alike, and a query that two ranks hold must not get the same response twice.
        stream = key(int(torch.randint(2**62, ())), world.rank())
        by_least: dict[int, dict[int, Request]] = {}
        for number, (query, length) in enumerate(zip(queries, lengths, strict=True)):
            if length is None and max_length and "max_new_tokens" not in options:
                length = max(1, max_length - len(query))
            least = max(0, (min_length or 0) - len(query))
            by_least.setdefault(least, {})[number] = Request(query, [key(stream, number)], length)
        texts = {}
        for least, requests in by_least.items():
            writer = self._writer(self.sampling(**{"min_new_tokens": least, **options}))
            groups = one_turn(writer, self.policy, list(requests.values()))
            for number, (draft,) in zip(requests, groups, strict=True):
                if self.serving or writer.sampling.temperature == self.policy.temperature:
                    self.note(draft)
                texts[number] = draft.prompt.tolist() * self.with_query + draft.tokens
        return [torch.tensor(texts[number], device=self.policy.device) for number in range(len(queries))]

    def _writer(self, sampling: SamplingParams) -> Writer:
        if self.serving:
            return dataclasses.replace(self.serving.writer(sampling), most_rows=self.most_rows)
        return Sampler(sampling, self.most_rows, guard.advance)

    def _read(self, query: Any) -> np.ndarray:
        tokens = read_tokens("A query", query, loading.vocabulary(self.policy.model))
        if (context := loading.context_limit(self.policy.model)) and len(tokens) >= context:
            raise InputError(f"A query leaves no room in the model's {context:,} positions. Shorten it.")
        return tokens
