import math
import statistics

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast import InputError, ranks
from abreast.metrics import combine, report
from abreast.ranks import Max, Mean, Min, Moments, Sum, Values
from tests.processes import on_ranks


@given(st.lists(st.lists(st.floats(-100, 100), max_size=5), min_size=1, max_size=5))
def test_merged_parts_give_the_metric_of_the_whole(parts):
    kinds = {"mean": Mean, "min": Min, "max": Max, "std": Moments}
    tensors = [torch.tensor(part, dtype=torch.float64) for part in parts]
    got = report(combine({name: kind.of(tensor) for name, kind in kinds.items()} for tensor in tensors))

    whole = [value for part in parts for value in part]
    expected = {"mean": statistics.fmean(whole), "min": min(whole), "max": max(whole)} if whole else {}
    expected |= {"std": statistics.stdev(whole)} if len(whole) > 1 else {}
    assert got == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_ranks_may_hold_different_names_or_none():
    def work():
        metrics = [
            {"mean": Mean(6, 3), "values": Values(torch.tensor([1, 2]))},
            {},
            {"mean": Mean(torch.tensor(10.0), 1), "values": Values(torch.tensor(3)), "rare": Sum(2)},
        ]
        merged = ranks.merge(metrics[ranks.rank()])
        return merged["mean"].value, merged["values"].value.tolist(), merged["rare"].value

    assert on_ranks(3, work) == [(4, [1, 2, 3], 2)] * 3


@pytest.mark.parametrize("kind", [Min, Max])
@pytest.mark.parametrize("values", [[1, math.nan], [math.nan, 1]])
def test_an_extreme_never_hides_a_nan(kind, values):
    assert math.isnan(combine({"x": kind(value)} for value in values)["x"].value)


def test_one_name_for_two_kinds_is_refused():
    with pytest.raises(InputError, match="'x' is both a Sum and a Mean"):
        combine([{"x": Sum(1)}, {"x": Mean(1)}])
