"""Rewards to advantages. Rewards are [group, completion, function], and NaN marks "no opinion"."""

import torch

_EPSILON = 1e-4
_ROUNDING = 2**-46  # of a mean in float64, as a share of its largest term


def weighted(rewards: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each completion's total reward: NaN where no function scored it."""
    return (rewards * weights).nansum(-1).masked_fill(rewards.isnan().all(-1), torch.nan)


def sum_then_normalize(rewards: torch.Tensor, weights: torch.Tensor, scale: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Centre total rewards on their group, and scale by the spread of the `"group"`, the `"batch"` or `"none"`.

    Returns the advantages and the spread that applies to each.
    """
    totals = weighted(rewards, weights)
    spread = _std(totals, (0, 1) if scale == "batch" else (1,)).expand_as(totals)
    centred = _centred(totals, (1,))
    return (centred if scale == "none" else centred / (spread + _EPSILON)).nan_to_num(0.0), spread


def normalize_then_sum(rewards: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Standardise each function within the group, then standardise their sum over the batch."""
    standard = _centred(rewards, (1,)) / (_std(rewards, (1,)) + _EPSILON)
    totals = weighted(standard, weights)
    spread = _std(totals, (0, 1)).expand_as(totals)
    return (_centred(totals, (0, 1)) / (spread + _EPSILON)).nan_to_num(0.0), spread


def leave_one_out(totals: torch.Tensor, *, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Compare each of the [group, completion] totals with the mean of the others in its group."""
    others = (~totals.isnan()).sum(1, keepdim=True) - 1
    lead = _centred(totals, (1,)) * (others + 1) / others
    if normalize:
        lead = _centred(lead, (0, 1)) / (_std(lead, (0, 1)) + _EPSILON)
    return lead.nan_to_num(0.0), _std(totals, (1,)).expand_as(totals)


def _centred(values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """A value that equals the mean gives exactly 0, however the mean was rounded, so that its row can be skipped."""
    gaps = values - values.nanmean(dims, keepdim=True)
    return gaps.masked_fill(gaps.abs() <= _ROUNDING * values.nan_to_num(0.0).abs().amax(dims, keepdim=True), 0.0)


def _std(values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """The sample standard deviation of the values that are there. A single one has no spread."""
    squares = (values - values.nanmean(dims, keepdim=True)).square().nansum(dims, keepdim=True)
    return (squares / ((~values.isnan()).sum(dims, keepdim=True) - 1).clamp(min=1)).sqrt()
