import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from abreast.data.sample import Sample

ids = st.integers(0, 5) | st.sampled_from([2**16 - 1, 2**16, 2**31 - 1])


@given(st.lists(st.tuples(ids, st.booleans(), ids), max_size=6), st.booleans())
def test_a_sequence_reaches_another_rank_as_it_was(entries, relabelled):
    tokens, trained, labels = np.array(entries, np.int32).reshape(-1, 3).T
    sent = Sample.of(tokens, trained, labels if relabelled else None)
    got = pickle.loads(pickle.dumps(sent))
    for name in ("tokens", "loss_positions", "targets"):
        array = getattr(got, name)
        assert (array.tolist(), array.dtype, array.flags.writeable) == (getattr(sent, name).tolist(), np.int32, True)


def test_a_scored_last_token_keeps_its_target():
    sent = Sample(*(np.array(numbers, np.int32) for numbers in ([7, 8], [1], [0])))
    assert pickle.loads(pickle.dumps(sent)).targets.tolist() == [0]


def test_a_plain_example_costs_two_bytes_a_token():
    assert len(pickle.dumps(Sample.of(range(1000), np.arange(1000) > 300))) < 2100
