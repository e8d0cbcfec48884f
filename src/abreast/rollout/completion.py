"""A finished completion, from the sampler or from a user's `rollout_func`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from abreast.data import fields
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.rollout.sampling import SamplingParams, Sequence

_REQUIRED = ("prompt_ids", "completion_ids", "logprobs")


@dataclass
class Dialogue:
    """A completion with tools, as messages. The `prompt` includes what its environment added."""

    prompt: fields.Messages
    messages: fields.Messages = field(default_factory=list)
    calls: int = 0
    failures: int = 0


@dataclass(frozen=True, eq=False)
class Completion:
    """`written` is false for tokens that an environment put in. The optional arrays have an entry per token."""

    prompt: np.ndarray
    tokens: np.ndarray
    written: np.ndarray
    truncated: bool
    entropy: np.ndarray | None = None
    log_probs: np.ndarray | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    dialogue: Dialogue | None = None

    @classmethod
    def sampled(cls, draft: Sequence, sampling: SamplingParams, **more: Any) -> Self:
        tokens, written = np.array(draft.tokens, np.int32), np.ones(len(draft.tokens), bool)
        for span in draft.inserted:
            written[span] = False
        entropy, log_probs = (_spread(values, written) for values in (draft.entropy, draft.log_probs))
        return cls(draft.prompt, tokens, written, not draft.stopped(sampling), entropy, log_probs, **more)

    def sampled_at(self, trained: np.ndarray) -> np.ndarray | None:
        return None if self.log_probs is None else self.log_probs[trained]

    def sequence(self, trained: np.ndarray) -> Sample:
        mask = np.concatenate([np.zeros(len(self.prompt), bool), trained])
        return Sample.of(np.concatenate([self.prompt, self.tokens]), mask)


def _spread(values: list[float], written: np.ndarray) -> np.ndarray | None:
    """From an entry for each written token, to one for each token."""
    if not values:
        return None
    spread = np.full(len(written), np.nan, np.float32)
    spread[written] = values
    return spread


def from_rollout_func(output: Any, rows: list[int], endings: Collection[int], vocabulary: int) -> list[Completion]:
    """Check what `rollout_func` returned for prompts from the data set's `rows`."""
    if not isinstance(output, Mapping) or any(name not in output for name in _REQUIRED):
        found = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise InputError(f"rollout_func returned {found}. It must return a dict with the keys {list(_REQUIRED)}.")
    columns = {name: values for name, values in output.items() if values is not None or name in _REQUIRED[:2]}
    for name, values in columns.items():
        if name not in (*_REQUIRED, "env_mask") and not isinstance(values, list):
            columns[name] = [values] * len(rows)
        elif not hasattr(values, "__len__") or len(values) != len(rows):
            raise InputError(f"rollout_func's {name!r} must have one entry for each of the {len(rows)} prompts it got.")
    completions = []
    for number, row in enumerate(rows):
        try:
            completions.append(_read({name: values[number] for name, values in columns.items()}, endings, vocabulary))
        except InputError as error:
            raise InputError(f"rollout_func, for row {row}: {error}") from None
    return completions


def _read(entry: dict[str, Any], endings: Collection[int], vocabulary: int) -> Completion:
    prompt, tokens = (fields.integers(name, entry.pop(name)) for name in _REQUIRED[:2])
    if not len(prompt):
        raise InputError("field 'prompt_ids' is empty. A completion needs a token to follow.")
    fields.check_vocabulary("prompt_ids", prompt, vocabulary)
    fields.check_vocabulary("completion_ids", tokens, vocabulary)
    written = fields.integers("env_mask", entry.pop("env_mask", np.ones_like(tokens)), length=len(tokens)) != 0
    log_probs = entry.pop("logprobs", None)
    if log_probs is not None:
        log_probs = np.array([np.nan if value is None else float(value) for value in log_probs], np.float32)
        if len(log_probs) != len(tokens):
            raise InputError(
                f"field 'logprobs' has {len(log_probs)} entries for {len(tokens)} tokens. Give one for each."
            )
    truncated = bool(len(tokens)) and int(tokens[-1]) not in endings
    return Completion(prompt.astype(np.int32), tokens.astype(np.int32), written, truncated, None, log_probs, entry)
