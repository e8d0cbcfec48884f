"""Sampling the next token. Its noise is keyed by the sequence and the position, so the batch never affects it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from abreast.data.images import token_ids
from abreast.data.keys import uniform
from abreast.model.kernels.compiled import fused


@dataclass(frozen=True)
class StopStrings:
    """Ends a turn with the token that completes one of `strings`. That token stays, as in transformers."""

    strings: tuple[str, ...]
    tokenizer: transformers.PreTrainedTokenizerBase = field(compare=False, repr=False)

    def end(self, tokens: list[int], turn_length: int) -> bool:
        """Whether the last `turn_length` of `tokens` have just come to hold one."""
        # A token has at least one byte. One more, since decoding may strip the first token's leading space.
        reach = max(len(string.encode()) for string in self.strings) + 1
        text = self.tokenizer.decode(tokens[-min(reach, turn_length) :], clean_up_tokenization_spaces=False)
        return any(string in text for string in self.strings)


@dataclass(frozen=True)
class SamplingParams:
    """Every setting that affects a completion. A model's saved generation config is not used."""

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
    max_model_len: int | None = None  # of the prompt and the completion together
    stop_strings: StopStrings | None = None
    top_log_probs: int = 0  # how many of the likeliest tokens to record at each position

    @property
    def has_filters(self) -> bool:
        """Whether anything but the temperature changes the distribution that is sampled."""
        plain = SamplingParams(self.max_new_tokens, self.stop_tokens, self.temperature)
        return replace(self, max_model_len=None, stop_strings=None, top_log_probs=0) != plain


class Request(NamedTuple):
    """A prompt's tokens, and a key for each completion to generate."""

    prompt: np.ndarray
    keys: list[int]
    max_new_tokens: int | None = None  # overrides that of the SamplingParams


@dataclass(eq=False)
class Sequence:
    """A prompt and the completion so far. `key` seeds its noise.

    `log_probs` and `entropy` have an entry for each generated token. Both are taken after the temperature and before
    any filter or penalty, as in training. Only the built-in sampler fills `entropy`, and if asked `experts`: for each
    generated token, [layer, k], those that the routers chose in the step that predicted it.
    """

    prompt: np.ndarray
    key: int
    tokens: list[int] = field(default_factory=list)
    max_new_tokens: int | None = None  # overrides that of the SamplingParams
    log_probs: list[float] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)
    top: list[list[tuple[int, float]]] = field(default_factory=list)  # the likeliest tokens and their log-probs
    tool_spans: list[slice] = field(default_factory=list)  # where `tokens` holds the results of tools

    @property
    def all_tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.tokens, self.prompt.dtype)])

    @property
    def turn_length(self) -> int:
        """The number of tokens generated since the prompt, or since the last tool result."""
        return len(self.tokens) - (self.tool_spans[-1].stop if self.tool_spans else 0)

    def append_tool_result(self, tokens: list[int]) -> None:
        self.tool_spans.append(slice(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens += tokens

    def rewind(self, num_tokens: int, num_generated: int) -> None:
        """Go back to when it had this many tokens, and had generated this many of them."""
        del self.tokens[num_tokens:]
        for values in (self.log_probs, self.entropy, self.experts, self.top):
            del values[num_generated:]

    def max_tokens(self, params: SamplingParams) -> int:
        """The length at which the completion is cut off."""
        limit = self.max_new_tokens or params.max_new_tokens
        return min(limit, params.max_model_len - len(self.prompt)) if params.max_model_len else limit

    def is_stopped(self, params: SamplingParams) -> bool:
        if not self.turn_length:
            return False
        strings = params.stop_strings
        return self.tokens[-1] in params.stop_tokens or bool(strings and strings.end(self.tokens, self.turn_length))

    def is_finished(self, params: SamplingParams) -> bool:
        return self.is_stopped(params) or len(self.tokens) >= self.max_tokens(params)


def sample_tokens(sequences: list[Sequence], logits: Tensor, params: SamplingParams) -> None:
    """Append a token to each sequence, from `logits` [sequence, vocabulary]. Synchronises with the device once."""
    weights, max_logits, log_total, entropies = _softmax(logits, params.temperature)
    filtered = _filter_logits(sequences, logits, params)
    if filtered is not None:
        weights = filtered.softmax(-1)
    tokens = _gumbel_max(sequences, weights) if params.do_sample else weights.argmax(-1)
    log_probs = (logits.gather(1, tokens[:, None])[:, 0] - max_logits) / params.temperature - log_total

    results = torch.stack([tokens.float(), entropies, log_probs], 1).tolist()
    for sequence, (token, entropy, log_prob) in zip(sequences, results, strict=True):
        if math.isnan(entropy):
            raise FloatingPointError("The model's logits are not finite, so no token can be sampled.")
        sequence.tokens.append(int(token))
        sequence.entropy.append(entropy)
        sequence.log_probs.append(log_prob)
    if params.top_log_probs:
        top_logits, top_tokens = logits.topk(min(params.top_log_probs, logits.shape[1]))
        top_log_probs = (top_logits - max_logits[:, None]) / params.temperature - log_total[:, None]
        for sequence, ids, values in zip(sequences, top_tokens.tolist(), top_log_probs.tolist(), strict=True):
            sequence.top.append(list(zip(ids, values, strict=True)))


@fused
def _softmax(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Unnormalised probabilities, which suffice for sampling. Then a row's greatest logit, log-sum and entropy."""
    logits = logits.float()
    max_logits = logits.amax(-1)
    shifted = logits - max_logits[:, None]
    if temperature != 1:
        shifted /= temperature
    weights = shifted.exp()
    total = weights.sum(-1)
    return weights, max_logits, total.log(), total.log() - shifted.mul_(weights).sum(-1) / total


def _gumbel_max(sequences: list[Sequence], weights: Tensor) -> Tensor:
    """Draw a token [sequence] in proportion to `weights` [sequence, vocabulary].

    It draws a block of √V tokens and then a token in that block, which takes 2√V noise values. Rounding changes the
    result only where the best two nearly tie, whereas with a cumulative sum it could at any boundary.
    """
    vocab_size = weights.shape[1]
    block_size = math.isqrt(vocab_size - 1) + 1
    streams = np.array([(sequence.key, len(sequence.tokens) * 2 * block_size) for sequence in sequences], np.int64)
    columns = torch.arange(2 * block_size, device=weights.device)
    # The largest p / Exp(1) is the largest log p + Gumbel.
    block_noise, token_noise = _exponential_noise(_to_device(streams, weights.device), columns).split(block_size, 1)

    split = vocab_size // block_size * block_size
    full_blocks = weights[:, :split].unflatten(1, (-1, block_size)).sum(-1)
    last_block = weights[:, split:].sum(-1, keepdim=True)
    block_weights = torch.cat([full_blocks, last_block], 1)[:, :block_size]
    block_start = (block_weights / block_noise[:, : block_weights.shape[1]]).argmax(-1) * block_size

    candidates = block_start[:, None] + columns[:block_size]
    token_weights = weights.gather(1, candidates.clamp(max=vocab_size - 1)) * (candidates < vocab_size)
    return block_start + (token_weights / token_noise).argmax(-1)


@fused
def _exponential_noise(streams: Tensor, columns: Tensor) -> Tensor:
    """[sequence, column], from each sequence's key and its first counter."""
    return -uniform(streams[:, :1], streams[:, 1:] + columns).log().float()


def _filter_logits(sequences: list[Sequence], logits: Tensor, params: SamplingParams) -> Tensor | None:
    """The logits after the temperature, penalties and cut-offs, or None if only the temperature applies."""
    warpers: list[Callable[..., Tensor]] = []
    if params.top_k:
        warpers.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        warpers.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p:
        warpers.append(transformers.MinPLogitsWarper(params.min_p))
    too_short = [row for row, sequence in enumerate(sequences) if sequence.turn_length < params.min_new_tokens]
    if not (warpers or too_short or params.suppress_tokens or params.repetition_penalty != 1):
        return None

    device, vocab_size = logits.device, logits.shape[1]
    logits = logits.float() / params.temperature
    if params.repetition_penalty != 1:
        penalize: Callable[..., Tensor] = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
        logits = penalize(_to_device(_stack_histories(sequences), device), logits)
    if params.suppress_tokens:
        logits.index_fill_(1, _to_device(np.array(params.suppress_tokens, np.int64), device), -torch.inf)
    # Scripts say "never stop" with a token that does not exist.
    stop_tokens = [token for token in params.stop_tokens if 0 <= token < vocab_size]
    if too_short and stop_tokens:
        indices = np.add.outer(np.array(too_short) * vocab_size, stop_tokens).ravel()
        logits = logits.flatten().index_fill_(0, _to_device(indices, device), -torch.inf).view(logits.shape)
    for warp in warpers:
        logits = warp(None, logits)
    return logits


def _stack_histories(sequences: list[Sequence]) -> np.ndarray:
    """All tokens so far, [sequence, token]. Short rows are padded by repetition, which penalises no other token."""
    histories = [token_ids(sequence.all_tokens).astype(np.int64) for sequence in sequences]
    length = max(map(len, histories))
    return np.stack([np.resize(history, length) for history in histories])


def _to_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)
