"""Rewards to advantages. Rewards are [group, completion], and NaN marks a completion that was not scored."""

import torch
from torch import Tensor

from abreast.errors import InputError

_EPSILON = 1e-4
_ROUNDING = 2**-46  # the error of a mean in float64, relative to its largest term
_GROUP, _BATCH = (1,), (0, 1)


def group_advantages(rewards: Tensor, *, scale: str = "group") -> Tensor:
    """GRPO's: each reward less its group's mean, over the standard deviation of the "group", the "batch" or "none"."""
    if scale not in ("group", "batch", "none"):
        raise InputError(f"scale={scale!r} is refused. Use 'group', 'batch' or 'none'.")
    centered = _center(rewards, _GROUP)
    if scale != "none":
        centered = centered / (reward_std(rewards, scale) + _EPSILON)
    return centered.nan_to_num(0.0)


def leave_one_out_advantages(rewards: Tensor, *, normalize: bool = False) -> Tensor:
    """RLOO's: each reward less the mean of the others in its group. `normalize` standardises them over the batch."""
    others = (~rewards.isnan()).sum(1, keepdim=True) - 1
    advantages = _center(rewards, _GROUP) * (others + 1) / others
    return batch_advantages(advantages) if normalize else advantages.nan_to_num(0.0)


def batch_advantages(rewards: Tensor) -> Tensor:
    """Rewards standardised over the whole batch."""
    return _standardize(rewards, _BATCH).nan_to_num(0.0)


def standardize_in_groups(rewards: Tensor) -> Tensor:
    """Standardise each function's rewards, [group, completion, function], within each group."""
    return _standardize(rewards, _GROUP)


def weighted_sum(rewards: Tensor, weights: Tensor) -> Tensor:
    """[group, completion, function] to [group, completion]. The sum is NaN where every function's reward is."""
    return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), torch.nan)


def reward_std(rewards: Tensor, scope: str = "group") -> Tensor:
    """For each reward, the standard deviation of its group, or with the scope "batch" of all."""
    return _std(rewards, _BATCH if scope == "batch" else _GROUP).expand_as(rewards)


def _standardize(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    return _center(values, dims) / (_std(values, dims) + _EPSILON)


def _center(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """A value that equals the mean gives exactly 0, however the mean was rounded, so that its row can be skipped."""
    centered = values - values.nanmean(dims, keepdim=True)
    largest = values.nan_to_num(0.0).abs().amax(dims, keepdim=True)
    return centered.masked_fill(centered.abs() <= _ROUNDING * largest, 0.0)


def _std(values: Tensor, dims: tuple[int, ...]) -> Tensor:
    """The sample standard deviation of the values that are not NaN. That of a single value is 0."""
    squares = (values - values.nanmean(dims, keepdim=True)).square().nansum(dims, keepdim=True)
    return (squares / ((~values.isnan()).sum(dims, keepdim=True) - 1).clamp(min=1)).sqrt()
