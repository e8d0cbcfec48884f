import collections

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast.data.keys import key, permutation, uniform


@given(st.integers(1, 3000), st.integers(0, 2**32), st.data())
def test_a_shuffle_is_a_permutation_that_can_be_read_from_anywhere(total, seed, data):
    order = permutation(range(total), total, seed)
    start = data.draw(st.integers(0, total))
    assert sorted(order) == list(range(total))
    assert permutation(range(start, total), total, seed) == order[start:]


@pytest.mark.slow
def test_every_order_of_a_small_set_is_about_as_likely():
    orders = collections.Counter(tuple(permutation(range(3), 3, seed)) for seed in range(1200))
    assert len(orders) == 6
    assert all(150 < count < 250 for count in orders.values())


def test_keyed_numbers_never_change():
    """Checkpoints depend on them: a resumed run must meet the same order and the same noise."""
    assert key(42, "order", 0) == 6974187527090028977
    assert permutation(range(4), 300_000_000, 42) == [110150942, 127864507, 152018216, 172165404]
    assert uniform(torch.tensor([7]), torch.tensor([3])).tolist() == [0.5829302930280781]
