"""Penalties that look only at a completion's tokens."""

from dataclasses import dataclass
from typing import Any

from abreast.errors import InputError
from abreast.rewards.arguments import Reward, require_whole


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Reward:
    """`max_penalty`, times the share of the completion's token n-grams that repeat an earlier one."""
    require_whole("ngram_size", ngram_size, 1)
    if not max_penalty <= 0:
        raise InputError(f"max_penalty={max_penalty} would reward repetition. Use a negative number, or 0.")
    return _Repetition(ngram_size, max_penalty)


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Reward:
    """0, then falling evenly to -1 over the last `soft_punish_cache` tokens up to `max_completion_len`."""
    require_whole("max_completion_len", max_completion_len, 1)
    require_whole("soft_punish_cache", soft_punish_cache, 0)
    return _Overlong(max_completion_len - soft_punish_cache, soft_punish_cache)


@dataclass(frozen=True)
class _Repetition:
    __name__ = "repetition_penalty_reward"

    size: int
    worst: float

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [self._penalty(tuple(ids)) for ids in completion_ids]

    def _penalty(self, ids: tuple[int, ...]) -> float:
        grams = [ids[end - self.size : end] for end in range(self.size, len(ids) + 1)]
        repeats = len(grams) - len(set(grams))
        return self.worst * repeats / len(grams) if repeats else 0.0


@dataclass(frozen=True)
class _Overlong:
    __name__ = "soft_overlong_punishment_reward"

    free: int
    ramp: int

    def __call__(self, completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [max(-1.0, min(0, self.free - len(ids)) / max(self.ramp, 1)) for ids in completion_ids]
