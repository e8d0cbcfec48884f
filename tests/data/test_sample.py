import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from abreast import InputError
from abreast.data.sample import Sample

ids = st.integers(0, 5) | st.sampled_from([2**16 - 1, 2**16, 2**31 - 1])


@given(st.lists(st.tuples(ids, st.booleans(), ids), max_size=6), st.booleans())
def test_a_sample_survives_pickling(entries, relabelled):
    tokens, trained, labels = np.array(entries, np.int32).reshape(-1, 3).T
    sent = Sample.of(tokens, trained, labels if relabelled else None)
    received = pickle.loads(pickle.dumps(sent))
    for name in ("tokens", "loss_positions", "targets"):
        array = getattr(received, name)
        assert (array.tolist(), array.dtype, array.flags.writeable) == (getattr(sent, name).tolist(), np.int32, True)


def test_a_scored_last_token_keeps_its_target():
    sent = Sample(*(np.array(numbers, np.int32) for numbers in ([7, 8], [1], [0])))
    assert pickle.loads(pickle.dumps(sent)).targets.tolist() == [0]


def test_a_plain_example_costs_two_bytes_a_token():
    assert len(pickle.dumps(Sample.of(range(1000), np.arange(1000) > 300))) < 2100


def test_the_output_before_each_trained_token_is_scored():
    sample = Sample.of([11, 12, 13, 14], [True, False, True, True])
    assert (sample.loss_positions.tolist(), sample.targets.tolist()) == ([1, 2], [13, 14])


def test_per_token_values_are_added_to_a_copy_and_survive_pickling():
    sample = Sample.of([11, 12, 13], [0, 1, 1])
    copy = sample.with_values(a=np.array([1, 2]), b=np.array([3, 4])).with_values(a=np.array([5, 6]))
    received = pickle.loads(pickle.dumps(copy))
    assert {name: values.tolist() for name, values in received.per_token.items()} == {"a": [5, 6], "b": [3, 4]}
    assert not sample.per_token


def test_per_token_values_need_one_entry_for_each_target():
    with pytest.raises(InputError, match="advantages has 3 values for a sample of 2 targets"):
        Sample.of([11, 12, 13], [0, 1, 1]).with_values(advantages=np.zeros(3))


@pytest.mark.parametrize(("keep_end", "expected"), [(False, [12, 13]), (True, [13, 14])])
def test_truncation_keeps_the_values_of_the_remaining_targets(keep_end, expected):
    sample = Sample.of([11, 12, 13, 14], [0, 1, 1, 1]).with_values(ids=np.array([12, 13, 14]))
    truncated = sample.truncate(3, keep_end=keep_end)
    assert truncated.per_token["ids"].tolist() == truncated.targets.tolist() == expected
