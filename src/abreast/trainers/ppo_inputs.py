"""What passes between `PPOTrainer` and a script's own loop: batches, responses, scored samples and statistics."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import PreTrainedModel

from abreast import guard
from abreast.algorithms.interface import concatenate
from abreast.algorithms.ppo import Experience, ScoredSample
from abreast.configs.ppo import PPOConfig
from abreast.data import fields
from abreast.data.keys import key, permutation
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.model.introspection import context_limit, vocab_size
from abreast.model.network import Policy
from abreast.ranks import world
from abreast.ranks.sync import require_same
from abreast.rollout import sampling
from abreast.rollout.generator import Generator, LocalGenerator, generate
from abreast.rollout.sampling import Request, SamplingParams

if TYPE_CHECKING:
    from abreast.weight_sync import WeightSync

TokenIds = Tensor | np.ndarray | Sequence[int]

_USED_COLUMNS = ("input_ids", "attention_mask", "label", "query", "response")  # what remove_unused_columns keeps


class PPODataLoader:
    """Each rank's share of each global batch. None is empty: a short tail joins the batch before it."""

    def __init__(
        self, dataset: object, collate: Callable[[list[Any]], object] | None, args: PPOConfig, device: torch.device
    ) -> None:
        if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise InputError("dataset has no length, which the dataloader needs. A stream works with train().")
        # Only the length: scripts often truncate their rows at random before they seed.
        require_same("compare the data sets", {"the length of dataset": len(dataset)}, "Give every rank as many rows.")
        self._size = args.sizes().step
        if (smallest := min(len(dataset), self._size)) < world.size():
            raise InputError(f"A batch of {smallest} rows leaves some of {world.size()} processes none. Use fewer.")
        self.dataset, self._collate, self._args, self._device = dataset, collate or _as_columns, args, device
        self._epoch = 0

    def __len__(self) -> int:
        return max(1, len(self.dataset) // self._size)

    def __iter__(self) -> Iterator[Any]:
        total, seed = len(self.dataset), key(self._args.order_seed, "order", self._epoch)
        self._epoch += 1
        for batch in range(len(self)):
            span = range(batch * self._size, total if batch == len(self) - 1 else (batch + 1) * self._size)
            own = span[world.share(len(span))]
            indices = permutation(own, total, seed) if self._args.shuffle_dataset else own
            yield send_to_device(self._collate([self._row(index) for index in indices]), self._device)

    def _row(self, index: int) -> object:
        row = self.dataset[index]
        if self._args.remove_unused_columns and isinstance(row, Mapping):
            return {name: value for name, value in row.items() if name in _USED_COLUMNS}
        return row


def _as_columns(rows: list[Any]) -> object:
    return {name: [row[name] for row in rows] for name in rows[0]} if isinstance(rows[0], Mapping) else rows


class SamplerLogProbs:
    """The log-probs of the responses that this rank has generated, kept until the script brings those to `step`."""

    def __init__(self) -> None:
        self._by_tokens: dict[bytes, np.ndarray] = {}

    def record(self, sequence: sampling.Sequence) -> None:
        if sequence.log_probs:
            prompt = np.full(len(sequence.prompt) - 1, np.nan)
            self._by_tokens[sequence.all_tokens.tobytes()] = np.concatenate(
                [prompt, sequence.log_probs], dtype=np.float32
            )

    def attach(self, samples: list[ScoredSample]) -> list[ScoredSample]:
        """A response that the script has edited, or got elsewhere, has NaN: it is not compared or corrected."""
        known, self._by_tokens = self._by_tokens, {}
        attached = []
        for sample, score in samples:
            log_probs = known.get(sample.tokens.tobytes(), np.full(len(sample), np.nan, np.float32))
            attached.append(ScoredSample(sample.with_values(sampler_log_probs=log_probs[sample.loss_positions]), score))
        return attached


@dataclass(frozen=True)
class Responder:
    """The arguments of transformers' `generate`, on the built-in sampler or on a server."""

    policy: Policy
    sampling_params: Callable[..., SamplingParams]  # the config's, with its keyword arguments in their place
    max_num_seqs: int
    server: "WeightSync | None" = None
    log_probs: SamplerLogProbs | None = None

    def respond(
        self,
        queries: Sequence[object],
        lengths: list[int | None],
        return_prompt: bool,
        max_length: int | None = None,
        min_length: int | None = None,
        **options: object,
    ) -> list[Tensor]:
        """`max_length` and `min_length` count the query, and `do_sample` is the model's own, as in transformers."""
        prompts = [self._read_query(query) for query in queries]
        options.setdefault("do_sample", bool(self.policy.model.generation_config.do_sample))
        # Scripts seed every rank alike, and a query that two ranks hold must not get the same response twice.
        seed = key(int(torch.randint(2**62, ())), world.rank())
        by_min_tokens: dict[int, dict[int, Request]] = {}
        for index, (prompt, length) in enumerate(zip(prompts, lengths, strict=True)):
            if length is None and max_length and "max_new_tokens" not in options:
                length = max(1, max_length - len(prompt))
            min_tokens = max(0, (min_length or 0) - len(prompt))
            by_min_tokens.setdefault(min_tokens, {})[index] = Request(prompt, [key(seed, index)], length)

        responses = {}
        for min_tokens, requests in by_min_tokens.items():
            generator = self._generator(self.sampling_params(**{"min_new_tokens": min_tokens, **options}))
            comparable = self.server or generator.params.temperature == self.policy.temperature
            for index, (sequence,) in zip(
                requests, generate(generator, self.policy, [*requests.values()]), strict=True
            ):
                if self.log_probs and comparable:
                    self.log_probs.record(sequence)
                responses[index] = sequence.all_tokens.tolist() if return_prompt else sequence.tokens
        return [torch.tensor(responses[index], device=self.policy.device) for index in range(len(prompts))]

    def _generator(self, params: SamplingParams) -> Generator:
        if self.server:
            return self.server.generator(params, self.max_num_seqs)
        return LocalGenerator(params, self.max_num_seqs, guard.advance)

    def _read_query(self, query: object) -> np.ndarray:
        tokens = _read_tokens("A query", query, self.policy.model)
        if (positions := context_limit(self.policy.model)) and len(tokens) >= positions:
            raise InputError(f"A query leaves no room in the model's {positions:,} positions. Shorten it.")
        return tokens


def read_samples(columns: Mapping[str, Any], model: PreTrainedModel) -> list[ScoredSample]:
    """Check this rank's arguments to `step`: queries, responses, rewards and, if any, response_masks."""
    try:
        for name, values in columns.items():
            if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
                raise InputError(f"{name} is not a list. Pass one entry for each query.")
        if len({len(values) for values in columns.values()}) > 1:
            counts = ", ".join(f"{len(values)} {name}" for name, values in columns.items())
            raise InputError(f"got {counts}. Pass one of each for every query.")
        return [_read_sample(model, index, *entry) for index, entry in enumerate(zip(*columns.values(), strict=True))]
    except InputError as error:
        raise InputError(f"step, on rank {world.rank()}: {error}") from None


def _read_sample(
    model: PreTrainedModel, index: int, query: object, response: object, score: Any, mask: object = None
) -> ScoredSample:
    prompt = _read_tokens(f"queries[{index}]", query, model)
    tokens = _read_tokens(f"responses[{index}]", response, model)
    if (positions := context_limit(model)) and len(prompt) + len(tokens) > positions:
        raise InputError(f"queries[{index}] and its response pass the model's {positions:,} positions. Shorten them.")
    loss_mask = np.ones(len(tokens), bool)
    if mask is not None:
        mask = mask.long() if isinstance(mask, Tensor) else mask
        loss_mask = fields.parse_integers(f"response_masks[{index}]", mask, length=len(tokens)) != 0
    if not loss_mask.any():
        raise InputError(f"response_masks[{index}] masks the whole response. Leave the sample out.")
    try:
        reward = math.nan if isinstance(score, str) else float(score)
    except (TypeError, ValueError, RuntimeError):
        reward = math.nan
    if not math.isfinite(reward):
        raise InputError(f"rewards[{index}] is {score!r:.60}, where one finite number is needed.")
    sample = Sample.of(np.concatenate([prompt, tokens]), np.concatenate([np.zeros(len(prompt), bool), loss_mask]))
    return ScoredSample(sample, reward)


def _read_tokens(name: str, value: object, model: PreTrainedModel) -> np.ndarray:
    is_scalar = isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0
    tokens = fields.parse_integers(name, [value.item()] if is_scalar else value)  # type: ignore[attr-defined]
    if not len(tokens):
        raise InputError(f"{name} is empty, and needs at least one token.")
    fields.check_vocabulary(name, tokens, vocab_size(model))
    return tokens.astype(np.int32)


def array_stats(experience: Experience) -> dict[str, np.ndarray | float]:
    """The statistics per sample and per token, for all ranks' samples, in the order in which they were given."""
    samples = [experience.samples[index] for index in experience.original_order]
    stats: dict[str, np.ndarray | float] = {
        "objective/kl_dist": np.array([sample.per_token["kl"].sum() for sample in samples]),
        "objective/logprobs": concatenate(samples, "old_log_probs"),
        "objective/ref_logprobs": concatenate(samples, "ref_log_probs"),
        "ppo/policy/advantages": concatenate(samples, "advantages"),
        "ppo/policy/ratio": np.concatenate([experience.ratios[index] for index in experience.original_order]),
    }
    query_lengths = np.array([sample.loss_positions[0] + 1 for sample in samples], float)
    response_lengths = np.array([len(sample) for sample in samples]) - query_lengths
    for name, lengths in (("queries", query_lengths), ("responses", response_lengths)):
        stats[f"tokens/{name}_dist"], stats[f"tokens/{name}_len_mean"] = lengths, float(lengths.mean())
        if len(lengths) > 1:
            stats[f"tokens/{name}_len_std"] = float(lengths.std(ddof=1))
    return stats
