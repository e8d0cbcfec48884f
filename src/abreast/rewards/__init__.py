"""Ready reward functions. A name that starts with `get_` makes one from its settings. See docs/rewards.md."""

from abreast.rewards.accuracy_rewards import (
    accuracy_reward,
    exact_match_reward,
    get_cosine_scaled_reward,
    reasoning_accuracy_reward,
)
from abreast.rewards.format_rewards import get_regex_reward, think_format_reward
from abreast.rewards.other_rewards import get_repetition_penalty_reward, get_soft_overlong_punishment

__all__ = [
    "accuracy_reward",
    "exact_match_reward",
    "get_cosine_scaled_reward",
    "get_regex_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
