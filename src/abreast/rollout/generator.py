"""What generates tokens: the `Generator` protocol, and its implementation on the model that trains."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
import transformers
from torch import Tensor

from abreast.data.images import has_images
from abreast.model.introspection import base_model
from abreast.model.network import Policy
from abreast.rollout.decoder import Decoder
from abreast.rollout.sampling import Request, SamplingParams, Sequence, sample_tokens
from abreast.rollout.scheduler import Scheduler

# Called with each sequence whose turn has just ended. Returns whether the sequence may get another turn.
OnTurnEnd = Callable[[Sequence], bool]
# Generates one turn of every sequence, in place. The sequences of a group have the same tokens so far.
RunTurn = Callable[[list[list[Sequence]], OnTurnEnd], None]


class Generator(Protocol):
    """The built-in sampler, or a vLLM server."""

    @property
    def params(self) -> SamplingParams: ...

    @property
    def max_num_seqs(self) -> int:
        """The most sequences that are generated at a time."""

    def session(self, policy: Policy, sequences: list[Sequence]) -> AbstractContextManager[RunTurn]:
        """Prepare for any number of turns of these sequences."""


def generate(
    generator: Generator,
    policy: Policy,
    requests: list[Request],
    on_group: Callable[[int, list[Sequence]], None] | None = None,
) -> list[list[Sequence]]:
    """One turn for each request. `on_group` gets a request's index and sequences as soon as they have all ended."""
    groups = [[Sequence(prompt, key, max_new_tokens=limit) for key in keys] for prompt, keys, limit in requests]
    group_index = {sequence: index for index, group in enumerate(groups) for sequence in group}
    unfinished = [len(group) for group in groups]

    def on_turn_end(sequence: Sequence) -> bool:
        index = group_index[sequence]
        unfinished[index] -= 1
        if on_group and not unfinished[index]:
            on_group(index, groups[index])
        return False

    with generator.session(policy, list(group_index)) as run_turn:
        run_turn(groups, on_turn_end)
    return groups


@dataclass(frozen=True)
class LocalGenerator:
    """The built-in sampler. `on_progress` is called after every token."""

    params: SamplingParams
    max_num_seqs: int
    on_progress: Callable[[], None]
    kept: list[Decoder] = field(default_factory=list)  # the last batch's, if it may serve the next

    @contextmanager
    def session(self, policy: Policy, sequences: list[Sequence]) -> Iterator[RunTurn]:
        decoder = self.kept[0] if self.kept and self.kept[0].resume(policy) else Decoder(policy)
        self.kept.clear()
        params = suppress_media(self.params, policy)
        # One autocast around the session, so that the weights are cast once and not for every token.
        with policy.running(learn=False, decode=decoder.weights), policy.autocast():
            run_turn: RunTurn
            if policy.packed:
                max_tokens = max((sequence.max_tokens(params) for sequence in sequences), default=0)
                run_turn = Scheduler(decoder, params, self.max_num_seqs, max_tokens, self.on_progress).run
            else:
                run_turn = functools.partial(self._run_unpacked, policy, params)
            yield lambda groups, on_turn_end: run_turn(self._split_large(groups), on_turn_end)
        if decoder.is_worth_keeping():
            self.kept.append(decoder)

    def _split_large(self, groups: list[list[Sequence]]) -> list[list[Sequence]]:
        size = self.max_num_seqs
        return [group[start : start + size] for group in groups for start in range(0, len(group), size)]

    def _run_unpacked(
        self, policy: Policy, params: SamplingParams, groups: list[list[Sequence]], on_turn_end: OnTurnEnd
    ) -> None:
        """For a model that cannot take packed tokens: one group at a time, so that nothing needs padding."""
        for group in groups:
            self._call_generate(policy, params, group)
            for sequence in group:
                on_turn_end(sequence)

    def _call_generate(self, policy: Policy, params: SamplingParams, group: list[Sequence]) -> None:
        """The model's own `generate` computes the logits, and is made to take the tokens that the keys pick."""

        def pick_tokens(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, sequence in enumerate(group) if not sequence.is_finished(params)]
            if rows:
                sample_tokens([group[row] for row in rows], logits[rows].clamp(min=-1e30), params)
            self.on_progress()
            tokens = torch.tensor([sequence.tokens[-1] for sequence in group], device=logits.device)
            return torch.nn.functional.one_hot(tokens, logits.shape[1]).to(logits.dtype)

        def is_finished(input_ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([sequence.is_finished(params) for sequence in group], device=input_ids.device)

        first = group[0]
        input_ids = torch.as_tensor(first.all_tokens, dtype=torch.long, device=policy.device).repeat(len(group), 1)
        inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        if policy.vision and has_images(first.all_tokens):
            inputs |= policy.vision.padded_inputs(policy.model, input_ids.cpu().numpy(), policy.device)
        remaining = first.max_tokens(params) - len(first.tokens)
        config = transformers.GenerationConfig(max_new_tokens=remaining, use_cache=True)
        # `generate` takes every unset option from the model's saved config, so that is swapped out.
        model = base_model(policy.model)
        saved_config, model.generation_config = model.generation_config, config
        try:
            # Through peft's wrapper, which adds an adapter's virtual tokens.
            policy.model.generate(  # type: ignore[operator]
                **inputs,
                generation_config=config,
                logits_processor=transformers.LogitsProcessorList([pick_tokens]),
                stopping_criteria=transformers.StoppingCriteriaList([is_finished]),
                synced_gpus=False,
            )
        finally:
            model.generation_config = saved_config


def suppress_media(params: SamplingParams, policy: Policy) -> SamplingParams:
    """In a run with images, the tokens that stand for one are never sampled."""
    media = policy.vision.never_sampled(policy.model) if policy.vision else ()
    return replace(params, suppress_tokens=(*params.suppress_tokens, *media)) if media else params
