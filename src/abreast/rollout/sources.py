"""Finished completions, and two of their sources: one turn of the policy, and a user's `rollout_func`."""

import copy
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from abreast import user_code
from abreast.data import fields
from abreast.data.fields import Messages
from abreast.data.images import Picture
from abreast.data.keys import key
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.model.introspection import base_model, vocab_size
from abreast.model.network import Policy
from abreast.model.routing import FREE
from abreast.rollout.generator import Generator, generate
from abreast.rollout.sampling import Request, SamplingParams, Sequence
from abreast.rollout.user_calls import Watch

_ID_KEYS = ("prompt_ids", "completion_ids")
_REQUIRED_KEYS = (*_ID_KEYS, "logprobs")


@dataclass
class Dialogue:
    """A completion with tools, as messages. `prompt` includes what the environment added on reset."""

    prompt: Messages
    messages: Messages = field(default_factory=list)
    calls: int = 0
    failures: int = 0
    pictures: list[Picture] = field(default_factory=list)  # that tools returned. Their pixels travel with them.


@dataclass(frozen=True, eq=False)
class Completion:
    """A prompt's tokens and those that follow it.

    `generated`, `entropy`, `log_probs` and `experts` have an entry for each of `tokens`. `generated` is false where a
    tool or an environment inserted the token. `extra` holds further arguments for the reward functions.
    """

    prompt: np.ndarray
    tokens: np.ndarray
    generated: np.ndarray
    truncated: bool
    entropy: np.ndarray | None = None
    log_probs: np.ndarray | None = None
    extra: dict[str, object] = field(default_factory=dict)
    dialogue: Dialogue | None = None
    experts: np.ndarray | None = None
    top: np.ndarray | None = None  # [generated token, k, 2]: the likeliest tokens there, and their log-probs

    @classmethod
    def from_sequence(cls, sequence: Sequence, params: SamplingParams, dialogue: Dialogue | None = None) -> Self:
        generated = np.ones(len(sequence.tokens), bool)
        for span in sequence.tool_spans:
            generated[span] = False
        experts = None
        if sequence.experts:
            experts = np.full((len(generated), *sequence.experts[0].shape), FREE, np.int16)
            experts[generated] = sequence.experts
        return cls(
            prompt=sequence.prompt,
            tokens=np.array(sequence.tokens, np.int32),
            generated=generated,
            truncated=not sequence.is_stopped(params),
            entropy=_scatter(sequence.entropy, generated),
            log_probs=_scatter(sequence.log_probs, generated),
            dialogue=dialogue,
            experts=experts,
            top=np.array(sequence.top, np.float32) if sequence.top else None,
        )

    def to_sample(self, loss_mask: np.ndarray) -> Sample:
        """A training sample whose targets are those of `tokens` where `loss_mask` is true."""
        mask = np.concatenate([np.zeros(len(self.prompt), bool), loss_mask])
        arrays = {"sampler_log_probs": self.log_probs, "entropy": self.entropy, "experts": self.experts}
        known = {name: values[loss_mask] for name, values in arrays.items() if values is not None}
        if self.top is not None:
            tokens, log_probs = np.moveaxis(self.top[loss_mask[self.generated]], -1, 0)
            known |= {"sampler_top_tokens": tokens.astype(np.int32), "sampler_top_log_probs": log_probs.copy()}
        return Sample.of(np.concatenate([self.prompt, self.tokens]), mask).with_values(**known)


def _scatter(values: list[float], mask: np.ndarray) -> np.ndarray | None:
    """An array with `values` where `mask` is true and NaN elsewhere, or None if there are no values."""
    if not values:
        return None
    scattered = np.full(len(mask), np.nan, np.float32)
    scattered[mask] = values
    return scattered


# Called with a prompt's index and all its completions.
OnGroup = Callable[[int, list[Completion]], None]


class Source(Protocol):
    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], num_generations: int, on_group: OnGroup
    ) -> None:
        """Complete each prompt under its key, and call `on_group` for it as soon as its group is complete."""


@dataclass(frozen=True)
class SingleTurnSource:
    generator: Generator
    runs_the_model: bool = True  # a server does not, so the model may train meanwhile

    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], num_generations: int, on_group: OnGroup
    ) -> None:
        requests = [
            Request(prompt.tokens, [key(prompt_key, generation) for generation in range(num_generations)])
            for prompt, prompt_key in zip(prompts, keys, strict=True)
        ]

        def finish_group(index: int, group: list[Sequence]) -> None:
            on_group(index, [Completion.from_sequence(sequence, self.generator.params) for sequence in group])

        with _lock_model(policy) if self.runs_the_model else nullcontext():
            generate(self.generator, policy, requests, finish_group)


@contextmanager
def _lock_model(policy: Policy) -> Iterator[None]:
    """Make forward passes on other threads wait. An async reward function may run the model that is generating."""
    owner = threading.get_ident()
    released = threading.Event()

    def wait(*_: object) -> None:
        if threading.get_ident() != owner:
            released.wait()

    model = policy.model
    with ExitStack() as stack:
        stack.callback(released.set)
        for module in {model, base_model(model)}:
            stack.enter_context(module.register_forward_pre_hook(wait))
        yield


@dataclass(frozen=True)
class RolloutFuncSource:
    """A user's `rollout_func`. A completion is truncated unless its last token is one of `end_tokens`."""

    function: Callable[[list[str | Messages]], object]
    end_tokens: Collection[int]
    watch: Watch

    def __call__(
        self, policy: Policy, prompts: list[Prompt], keys: list[int], num_generations: int, on_group: OnGroup
    ) -> None:
        records = [prompt.record for prompt in prompts for _ in range(num_generations)]
        copies = [copy.deepcopy(record.fields["prompt"]) for record in records]
        with self.watch("rollout_func"):
            output = user_code.call("rollout_func", self.function, copies)
        rows = [record.number for record in records]
        completions = parse_rollouts(output, rows, self.end_tokens, vocab_size(policy.model))
        for index in range(len(prompts)):
            on_group(index, completions[index * num_generations : (index + 1) * num_generations])


def parse_rollouts(output: object, rows: list[int], end_tokens: Collection[int], vocab_size: int) -> list[Completion]:
    """Validate what `rollout_func` returned. `rows` has the data set's row number for each prompt that it got."""
    if not isinstance(output, Mapping) or any(name not in output for name in _REQUIRED_KEYS):
        got = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise InputError(f"rollout_func returned {got}. It must return a dict with the keys {list(_REQUIRED_KEYS)}.")

    columns = {name: values for name, values in output.items() if values is not None or name in _ID_KEYS}
    for name, values in columns.items():
        if name not in (*_REQUIRED_KEYS, "env_mask") and not isinstance(values, list):
            columns[name] = [values] * len(rows)
        elif not hasattr(values, "__len__") or len(values) != len(rows):
            raise InputError(f"rollout_func's {name!r} must have one entry for each of the {len(rows)} prompts it got.")

    completions = []
    for index, row in enumerate(rows):
        entry = {name: values[index] for name, values in columns.items()}
        try:
            completions.append(_parse_rollout(entry, end_tokens, vocab_size))
        except InputError as error:
            raise InputError(f"rollout_func, for row {row}: {error}") from None
    return completions


def _parse_rollout(entry: dict[str, Any], end_tokens: Collection[int], vocab_size: int) -> Completion:
    prompt, tokens = (fields.parse_integers(name, entry.pop(name)) for name in _ID_KEYS)
    if not len(prompt):
        raise InputError("field 'prompt_ids' is empty. A completion needs a token to follow.")
    fields.check_vocabulary("prompt_ids", prompt, vocab_size)
    fields.check_vocabulary("completion_ids", tokens, vocab_size)
    env_mask = fields.parse_integers("env_mask", entry.pop("env_mask", np.ones_like(tokens)), length=len(tokens))
    log_probs = entry.pop("logprobs", None)
    if log_probs is not None:
        log_probs = np.array([np.nan if value is None else float(value) for value in log_probs], np.float32)
        if len(log_probs) != len(tokens):
            raise InputError(
                f"field 'logprobs' has {len(log_probs)} entries for {len(tokens)} tokens. Give one for each."
            )
    return Completion(
        prompt=prompt.astype(np.int32),
        tokens=tokens.astype(np.int32),
        generated=env_mask != 0,
        truncated=len(tokens) > 0 and int(tokens[-1]) not in end_tokens,
        log_probs=log_probs,
        extra=entry,
    )
