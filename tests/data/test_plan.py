import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from abreast.data import packing, plan
from abreast.data.sample import Sample


def row(prompt, prompt_length, completion_length):
    tokens = np.concatenate([np.full(prompt_length, prompt), np.arange(completion_length)])
    return (Sample.of(tokens, np.arange(len(tokens)) >= prompt_length),)


batches = st.lists(st.builds(row, st.integers(0, 2), st.sampled_from([1, 9]), st.integers(0, 12)), max_size=20)
limits = st.builds(plan.Limit, rows=st.integers(1, 6)) | st.builds(plan.Limit, tokens=st.integers(5, 60))


@given(batches, limits, st.integers(1, 9), st.booleans())
def test_every_row_with_a_target_is_computed_once_within_the_limit(rows, limit, ranks, share):
    units = plan.spread(plan.cut(rows, limit, share=share), rows, limit, ranks, share=share)
    wanted = [number for number, (sequence,) in enumerate(rows) if len(sequence.targets)]
    hands = plan.deal(units, ranks)

    assert sorted(number for hand in hands for unit in hand for number in units[unit].rows) == wanted
    assert sum(map(bool, hands)) == min(ranks, len(wanted))
    for unit in units:
        sequences = [rows[number][0] for number in unit.rows]
        assert len({sequence.tokens[: unit.prefix].tobytes() for sequence in sequences}) == 1
        assert all(sequence.loss_positions[0] >= unit.prefix for sequence in sequences)
        assert all(len(batch) <= limit.rows for batch in unit.batches)
        if not share:
            assert all(len(b) == 1 or sum(len(rows[n][0]) for n in b) <= limit.tokens for b in unit.batches)


def test_a_group_that_spans_micro_batches_computes_its_prompt_once():
    rows = [row(prompt, 100, 10) for prompt in (1, 2) for _ in range(8)]
    units = plan.cut(rows, plan.Limit(rows=2))
    assert [(sorted(unit.rows), len(unit.batches), unit.prefix) for unit in units] == [
        (list(range(8)), 4, 99),
        (list(range(8, 16)), 4, 99),
    ]


def test_ranks_get_about_the_same_cost():
    lengths = np.random.default_rng(0).lognormal(5, 0.6, 256).astype(int)
    units = plan.cut([row(number, 5, length) for number, length in enumerate(lengths)], plan.Limit(rows=8))
    loads = [sum(units[number].cost for number in hand) for hand in plan.deal(units, 8)]
    assert max(loads) < 1.02 * min(loads)


@given(st.lists(st.integers(2, 30), max_size=40), st.integers(30, 64))
def test_packing_keeps_every_sequence_and_wastes_little(lengths, length):
    sequences = [Sample.of(np.arange(n), np.ones(n, bool)) for n in lengths]
    rows = packing.best_fit(sequences, length)
    filled = [sum(map(len, packed)) for packed in rows]
    assert sorted(id(sequence) for packed in rows for sequence in packed) == sorted(map(id, sequences))
    assert max(filled, default=0) <= length
    assert len(rows) <= math.ceil(11 / 9 * sum(lengths) / length) + len(lengths) // 4 + 1
    assert sum(tokens <= length / 2 for tokens in filled) <= 1


def test_wrapped_packing_joins_texts_and_keeps_their_masks():
    whole, answer = Sample.of([1, 2, 3], [1, 1, 1]), Sample.of([4, 5, 6], [0, 0, 1])
    rows = packing.wrapped([whole, answer, whole], 7)
    assert [(s.tokens.tolist(), s.targets.tolist()) for (s,) in rows] == [
        ([1, 2, 3, 4, 5, 6, 1], [2, 3, 6, 1]),
        ([2, 3], [3]),
    ]
