"""What a script brings to `PPOTrainer.step`, checked; and the statistics that it gets back."""

import math
from typing import Any

import numpy as np

from abreast.data import fields
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.ranks import world
from abreast.trainers.ppo.experience import Scored
from abreast.trainers.ppo.method import Round


def read_tokens(name: str, value: Any, vocabulary: int) -> np.ndarray:
    tokens = fields.integers(name, value.reshape(-1) if getattr(value, "ndim", 1) == 0 else value)
    if not len(tokens):
        raise InputError(f"{name} is empty, and needs at least one token.")
    fields.check_vocabulary(name, tokens, vocabulary)
    return tokens.astype(np.int32)


def read_samples(given: dict[str, Any], vocabulary: int, context: int | None) -> list[Scored]:
    """`given` holds this rank's queries, responses, rewards and, if any, response_masks."""
    try:
        if unsized := [
            name for name, values in given.items() if not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0
        ]:
            raise InputError(f"{unsized[0]} is not a list. Pass one entry for each query.")
        if len({len(values) for values in given.values()}) > 1:
            counts = ", ".join(f"{len(values)} {name}" for name, values in given.items())
            raise InputError(f"got {counts}. Pass one of each for every query.")
        return [
            _sample(number, *entry, vocabulary=vocabulary, context=context)
            for number, entry in enumerate(zip(*given.values(), strict=True))
        ]
    except InputError as error:
        raise InputError(f"step, on rank {world.rank()}: {error}") from None


def _sample(
    number: int, query: Any, response: Any, score: Any, mask: Any = None, *, vocabulary: int, context: int | None
) -> Scored:
    query, response = (
        read_tokens(f"queries[{number}]", query, vocabulary),
        read_tokens(f"responses[{number}]", response, vocabulary),
    )
    if context and len(query) + len(response) > context:
        raise InputError(f"queries[{number}] and its response pass the model's {context:,} positions. Shorten them.")
    trained = np.ones(len(response), bool)
    if mask is not None:
        trained = (
            fields.integers(
                f"response_masks[{number}]", mask.long() if hasattr(mask, "long") else mask, length=len(response)
            )
            != 0
        )
    if not trained.any():
        raise InputError(f"response_masks[{number}] masks the whole response. Leave the sample out.")
    try:
        value = math.nan if isinstance(score, str) else float(score)
    except (TypeError, ValueError, RuntimeError):
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"rewards[{number}] is {score!r:.60}, where one finite number is needed.")
    return Scored(
        Sample.of(np.concatenate([query, response]), np.concatenate([np.zeros(len(query), bool), trained])), value
    )


def arrays(finished: Round) -> dict[str, Any]:
    """The figures per sample and per token, for all ranks' samples, in the order in which they were given."""
    experience = [finished.experience[place] for place in finished.arrival]
    figures: dict[str, Any] = {
        "objective/kl_dist": np.array([one.kl.sum() for one in experience]),
        "objective/logprobs": np.concatenate([one.log_probs for one in experience]),
        "objective/ref_logprobs": np.concatenate([one.reference for one in experience]),
        "ppo/policy/advantages": np.concatenate([one.advantages for one in experience]),
        "ppo/policy/ratio": np.concatenate([finished.ratios[place] for place in finished.arrival]),
    }
    starts = np.array([one.sequence.loss_positions[0] + 1 for one in experience], float)
    for name, lengths in (
        ("queries", starts),
        ("responses", np.array([len(one.sequence) for one in experience]) - starts),
    ):
        figures |= {f"tokens/{name}_dist": lengths, f"tokens/{name}_len_mean": float(lengths.mean())}
        figures |= {f"tokens/{name}_len_std": float(lengths.std(ddof=1))} if len(lengths) > 1 else {}
    return figures
