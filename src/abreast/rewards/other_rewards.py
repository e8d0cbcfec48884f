"""Penalties that look only at a completion's tokens."""

from dataclasses import dataclass

from abreast.errors import InputError
from abreast.rewards.arguments import RewardFunction, require_int


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> RewardFunction:
    """`max_penalty`, times the share of the completion's token n-grams that repeat an earlier one."""
    require_int("ngram_size", ngram_size, 1)
    if not max_penalty <= 0:
        raise InputError(f"max_penalty={max_penalty} would reward repetition. Use a negative number, or 0.")
    return _RepetitionPenalty(ngram_size, max_penalty)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> RewardFunction:
    """0, then falling evenly to -1 over the last `soft_punish_cache` tokens up to `max_completion_len`."""
    require_int("max_completion_len", max_completion_len, 1)
    require_int("soft_punish_cache", soft_punish_cache, 0)
    return _OverlongPenalty(max_completion_len - soft_punish_cache, soft_punish_cache)


@dataclass(frozen=True)
class _RepetitionPenalty:
    __name__ = "repetition_penalty_reward"

    ngram_size: int
    max_penalty: float

    def __call__(self, completion_ids: list[list[int]], **_: object) -> list[float]:
        return [self._penalty(tuple(ids)) for ids in completion_ids]

    def _penalty(self, ids: tuple[int, ...]) -> float:
        ngrams = [ids[end - self.ngram_size : end] for end in range(self.ngram_size, len(ids) + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        return self.max_penalty * repeats / len(ngrams) if repeats else 0.0


@dataclass(frozen=True)
class _OverlongPenalty:
    __name__ = "soft_overlong_punishment_reward"

    free_tokens: int
    ramp_tokens: int

    def __call__(self, completion_ids: list[list[int]], **_: object) -> list[float]:
        return [max(-1.0, min(0, self.free_tokens - len(ids)) / max(self.ramp_tokens, 1)) for ids in completion_ids]
