"""The server as a writer of drafts. Each draft is a request of its own, with a seed of its own."""

import functools
import math
import queue
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from abreast import threads
from abreast.data.keys import key
from abreast.model.policy import Policy
from abreast.rollout.sampling import SamplingParams, Sequence
from abreast.rollout.vllm.client import Client
from abreast.rollout.writer import Ended, Write

_TOKENS_PER_EVENT = 16
_NEVER = -100  # the least bias that the API takes


@dataclass(frozen=True)
class Remote:
    """`version` gives the name of the weights that the server should hold."""

    client: Client
    sampling: SamplingParams
    most_rows: int
    advance: Callable[[], None]
    version: Callable[[], str]
    regex: str | None = None
    with_log_probs: bool = True

    @contextmanager
    def writing(self, policy: Policy, drafts: list[Sequence]) -> Iterator[Write]:
        if full := [len(draft.prompt) for draft in drafts if draft.room(self.sampling) < 1]:
            raise self.client.error(
                f"holds {self.sampling.context:,} tokens, and a prompt has {full[0]:,}. Raise its --max-model-len."
            )
        try:
            with closing(threads.Pool(self.most_rows)) as pool:
                yield functools.partial(self._write, pool)
        finally:
            self.client.hang_up()
        self.confirm()

    def confirm(self) -> None:
        if (found := self.client.call("/weight_info")["weight_version"]) != self.version():
            raise self.client.error(
                f"serves the weights {found!r}, not this run's {self.version()!r}. It has been restarted, or another "
                "run is using it. Give the run a server of its own, and resume."
            )

    def _write(self, pool: threads.Pool, groups: list[list[Sequence]], ended: Ended) -> None:
        """Threads only read the replies. Drafts change on this one."""
        events: queue.SimpleQueue[tuple[Sequence, Any]] = queue.SimpleQueue()
        running = {draft: None for group in groups for draft in group}
        for draft in running:
            pool.submit(functools.partial(self._listen, draft, self._request(draft), events))
        while running:
            try:
                draft, event = events.get(timeout=self.client.timeout)
            except queue.Empty:
                raise self.client.silence("while it generated") from None
            if isinstance(event, Exception):
                raise event
            self.advance()
            if self._extend(draft, event):
                del running[draft]
                ended(draft)

    def _listen(self, draft: Sequence, request: dict[str, Any], events: "queue.SimpleQueue[tuple[Sequence, Any]]") -> None:
        try:
            for event in self.client.stream("/v1/completions", request):
                events.put((draft, event))
        except Exception as error:
            events.put((draft, error))

    def _extend(self, draft: Sequence, event: dict[str, Any]) -> bool:
        """Whether the draft's turn has ended."""
        if not event.get("choices"):
            raise self.client.error(f"failed while it generated: {event!r:.400}.")
        choice = event["choices"][0]
        draft.tokens += choice["token_ids"] or []
        if self.with_log_probs and choice["token_ids"]:
            draft.log_probs += [math.nan if value is None else value for value in choice["logprobs"]["token_logprobs"]]
        reason = choice["finish_reason"]
        if reason and not (reason in ("stop", "length") and draft.turn_length):
            raise self.client.error(f"gave up a completion ({reason}). Another run may be using it.")
        return bool(reason)

    def _request(self, draft: Sequence) -> dict[str, Any]:
        """Every setting is given, since the server would take a missing one from the model's saved settings."""
        sampling, room = self.sampling, draft.room(self.sampling) - len(draft.tokens)
        return {
            "prompt": draft.text.tolist(),
            "seed": key(draft.key, len(draft.tokens)),
            "max_tokens": room,
            "min_tokens": min(sampling.min_new_tokens, room),
            "temperature": sampling.temperature if sampling.do_sample else 0.0,
            "top_k": sampling.top_k,
            "top_p": sampling.top_p,
            "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": dict.fromkeys(map(str, sampling.suppress_tokens), _NEVER) or None,
            "structured_outputs": self.regex and {"regex": self.regex},
            "stop_token_ids": sorted(sampling.stop_tokens),
            "ignore_eos": True,
            "cache_salt": self.version(),  # so that no prefix is reused that older weights computed
            "logprobs": 0 if self.with_log_probs else None,
            "return_token_ids": True,
            "stream": True,
            "stream_interval": _TOKENS_PER_EVENT,
        }
