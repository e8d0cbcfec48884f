"""Choosing the next token. Its noise is keyed by the completion and the position, never by the batch."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import transformers

from abreast.data.keys import uniform


@dataclass(frozen=True)
class SamplingParams:
    """All that shapes a completion. The settings saved with a model play no part."""

    max_new_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    suppress_tokens: tuple[int, ...] = ()
    do_sample: bool = True
    context: int | None = None

    @property
    def filters(self) -> bool:
        """Whether anything but the temperature stands between the logits and the choice."""
        return self != SamplingParams(self.max_new_tokens, self.stop_tokens, self.temperature, context=self.context)


class Request(NamedTuple):
    """A prompt, and a key for each completion that is wanted of it."""

    prompt: np.ndarray
    keys: list[int]
    max_new_tokens: int | None = None  # in place of the sampling's


@dataclass(eq=False)
class Sequence:
    """A completion as it grows.

    For each token that the policy wrote, `log_probs` has its log-prob, and `entropy` the built-in sampler's entropy.
    Both are after the temperature and before any filter or penalty, as the trainer computes them.
    """

    prompt: np.ndarray
    key: int
    tokens: list[int] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    max_new_tokens: int | None = None
    log_probs: list[float] = field(default_factory=list)
    inserted: list[slice] = field(default_factory=list)  # the tokens that tools put in

    @property
    def text(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, self.prompt.dtype)])

    @property
    def turn_length(self) -> int:
        """How many tokens the policy has written since the prompt, or since tools last spoke."""
        return len(self.tokens) - (self.inserted[-1].stop if self.inserted else 0)

    def insert(self, tokens: list[int]) -> None:
        self.inserted.append(slice(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens += tokens

    def room(self, sampling: SamplingParams) -> int:
        wanted = self.max_new_tokens or sampling.max_new_tokens
        return min(wanted, sampling.context - len(self.prompt)) if sampling.context else wanted

    def stopped(self, sampling: SamplingParams) -> bool:
        return self.turn_length > 0 and self.tokens[-1] in sampling.stop_tokens

    def finished(self, sampling: SamplingParams) -> bool:
        return self.stopped(sampling) or len(self.tokens) >= self.room(sampling)


def extend(drafts: list[Sequence], logits: torch.Tensor, sampling: SamplingParams) -> None:
    """Give each draft its next token, from its row of `logits`. The host waits for the device once."""
    top = logits.amax(-1, keepdim=True)
    gaps = logits - top
    if sampling.temperature != 1:
        gaps /= sampling.temperature
    weights = gaps.exp()  # probabilities but for a factor, which no choice depends on
    total = weights.sum(-1)
    log_total = total.log()
    entropy = log_total - gaps.mul_(weights).sum(-1) / total
    filtered = _filter(drafts, logits, sampling)
    if filtered is not None:
        weights = filtered.softmax(-1)
    tokens = _draw(drafts, weights) if sampling.do_sample else weights.argmax(-1)
    log_probs = (logits.gather(1, tokens[:, None]) - top)[:, 0] / sampling.temperature - log_total
    drawn = torch.stack([tokens.float(), entropy, log_probs], 1).tolist()
    for draft, (token, spread, log_prob) in zip(drafts, drawn, strict=True):
        if math.isnan(spread):
            raise FloatingPointError("The model's logits are not finite, so no token can be sampled.")
        draft.tokens.append(int(token))
        draft.entropy.append(spread)
        draft.log_probs.append(log_prob)


def _draw(drafts: list[Sequence], weights: torch.Tensor) -> torch.Tensor:
    """Gumbel-max in two levels, a block and then a token in it, which takes 2√V noise values.

    Rounding changes the choice only where the two best nearly tie. With a cumulative sum, any boundary could.
    """
    vocabulary = weights.shape[1]
    side = math.isqrt(vocabulary - 1) + 1
    keys, positions = np.array([(draft.key, len(draft.tokens)) for draft in drafts], np.int64).T[:, :, None]
    # The largest p / Exp(1) is the largest log p + Gumbel.
    waits = -np.log(uniform(keys, positions * 2 * side + np.arange(2 * side)))
    outer, inner = _beside(weights, waits.astype(np.float32)).split(side, 1)
    full = vocabulary // side * side
    blocks = torch.cat([weights[:, :full].unflatten(1, (-1, side)).sum(-1), weights[:, full:].sum(-1, keepdim=True)], 1)
    first = (blocks[:, :side] / outer[:, : blocks.shape[1]]).argmax(-1) * side
    members = first[:, None] + torch.arange(side, device=weights.device)
    within = weights.gather(1, members.clamp(max=vocabulary - 1)) * (members < vocabulary)
    return first + (within / inner).argmax(-1)


def _filter(drafts: list[Sequence], logits: torch.Tensor, sampling: SamplingParams) -> torch.Tensor | None:
    """The logits after penalties, temperature and cut-offs; or None where only the temperature applies."""
    cuts = []
    if sampling.top_k:
        cuts.append(transformers.TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        cuts.append(transformers.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        cuts.append(transformers.MinPLogitsWarper(sampling.min_p))
    young = [row for row, draft in enumerate(drafts) if draft.turn_length < sampling.min_new_tokens]
    if not (cuts or young or sampling.suppress_tokens or sampling.repetition_penalty != 1):
        return None

    logits = logits / sampling.temperature
    if sampling.repetition_penalty != 1:
        logits = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(
            _seen(drafts, logits), logits
        )
    if sampling.suppress_tokens:
        logits.index_fill_(1, _beside(logits, np.array(sampling.suppress_tokens, np.int64)), -torch.inf)
    # Scripts say "never stop" with a token that does not exist.
    stops = [token for token in sampling.stop_tokens if 0 <= token < logits.shape[1]]
    if young and stops:
        places = np.add.outer(np.array(young) * logits.shape[1], stops).ravel()
        logits = logits.flatten().index_fill_(0, _beside(logits, places), -torch.inf).view(logits.shape)
    for cut in cuts:
        logits = cut(None, logits)
    return logits


def _seen(drafts: list[Sequence], logits: torch.Tensor) -> torch.Tensor:
    """Each draft's tokens so far. Repeating them to fill the row adds none."""
    histories = [draft.text.astype(np.int64) for draft in drafts]
    longest = max(map(len, histories))
    return _beside(logits, np.stack([np.resize(history, longest) for history in histories]))


def _beside(tensor: torch.Tensor, array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).to(tensor.device, non_blocking=True)
