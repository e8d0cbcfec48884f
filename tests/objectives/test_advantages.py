import statistics

import pytest
import torch
from abreast.objectives.entropy import Bonus, Controller
from hypothesis import given
from hypothesis import strategies as st

from abreast.objectives import advantages

WEIGHTS = [1.0, -0.5]
opinions = st.lists(st.none() | st.integers(-9, 9), min_size=2, max_size=2)
batches = st.lists(st.lists(opinions, min_size=3, max_size=3), min_size=1, max_size=3)


def total(rewards):
    given = [reward * weight for reward, weight in zip(rewards, WEIGHTS, strict=True) if reward is not None]
    return sum(given) if given else None


def there(values):
    return [value for value in values if value is not None]


def spread(values):
    return (statistics.stdev(there(values)) if len(there(values)) > 1 else 0) + 1e-4


def standardised(values, by):
    return [None if value is None else (value - statistics.fmean(there(values))) / by for value in values]


def tensors(groups):
    filled = [[[torch.nan if r is None else r for r in rewards] for rewards in group] for group in groups]
    return torch.tensor(filled, dtype=torch.float64), torch.tensor(WEIGHTS, dtype=torch.float64)


@given(batches, st.sampled_from(["group", "batch", "none"]))
def test_sum_then_normalize(groups, scale):
    totals = [[total(rewards) for rewards in group] for group in groups]
    everything = [value for group in totals for value in group]
    scales = [{"group": spread(group), "batch": spread(everything), "none": 1}[scale] for group in totals]
    expected = [value or 0 for group, by in zip(totals, scales, strict=True) for value in standardised(group, by)]
    assert advantages.sum_then_normalize(*tensors(groups), scale)[0].flatten().tolist() == pytest.approx(
        expected, abs=1e-6
    )


@given(batches)
def test_normalize_then_sum(groups):
    totals = []
    for group in groups:
        columns = [standardised(column, spread(column)) for column in zip(*group, strict=True)]
        totals += [total(rewards) for rewards in zip(*columns, strict=True)]
    expected = [value or 0 for value in standardised(totals, spread(totals))]
    assert advantages.normalize_then_sum(*tensors(groups))[0].flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_the_adaptive_bonus_rises_below_the_target_and_rests_above_it():
    controller, bonus, seen = Controller(target=1.0, delta=0.25, least=0.0, most=0.5), Bonus(0.25), []
    for entropy in (0.5, 0.5, 2.0, 2.0, 2.0, 1.0):
        bonus = bonus.after(entropy, controller)
        seen.append((bonus.coefficient, bonus.applied(controller)))
    assert seen == [(0.5, 0.5), (0.5, 0.5), (0.25, 0), (0, 0), (0, 0), (0.25, 0.25)]
