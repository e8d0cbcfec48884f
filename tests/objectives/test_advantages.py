import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast.objectives import advantages

WEIGHTS = [1.0, -0.5]
rewards_of_a_completion = st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=2)
batches = st.lists(st.lists(rewards_of_a_completion, min_size=3, max_size=3), min_size=1, max_size=3)


def total(rewards):
    weighted = [reward * weight for reward, weight in zip(rewards, WEIGHTS, strict=True) if reward is not None]
    return sum(weighted) if weighted else None


def scored(values):
    return [value for value in values if value is not None]


def std(values):
    return (statistics.stdev(scored(values)) if len(scored(values)) > 1 else 0) + 1e-4


def standardised(values, by):
    return [None if value is None else (value - statistics.fmean(scored(values))) / by for value in values]


def tensors(groups):
    filled = [[[torch.nan if r is None else r for r in rewards] for rewards in group] for group in groups]
    return torch.tensor(filled, dtype=torch.float64), torch.tensor(WEIGHTS, dtype=torch.float64)


@given(batches, st.sampled_from(["group", "batch", "none"]))
def test_sum_then_normalize(groups, scale):
    totals = [[total(rewards) for rewards in group] for group in groups]
    everything = [value for group in totals for value in group]
    scales = [{"group": std(group), "batch": std(everything), "none": 1}[scale] for group in totals]
    expected = [value or 0 for group, by in zip(totals, scales, strict=True) for value in standardised(group, by)]
    actual = advantages.group_advantages(advantages.weighted_sum(*tensors(groups)), scale=scale)
    assert actual.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@given(batches)
def test_normalize_then_sum(groups):
    totals = []
    for group in groups:
        columns = [standardised(column, std(column)) for column in zip(*group, strict=True)]
        totals += [total(rewards) for rewards in zip(*columns, strict=True)]
    expected = [value or 0 for value in standardised(totals, std(totals))]
    rewards, weights = tensors(groups)
    actual = advantages.batch_advantages(advantages.weighted_sum(advantages.standardize_in_groups(rewards), weights))
    assert actual.flatten().tolist() == pytest.approx(expected, abs=1e-6)
