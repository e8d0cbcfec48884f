import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from abreast.data import plan
from abreast.data.sample import Sample


def row(prompt, prompt_length, completion_length):
    tokens = np.concatenate([np.full(prompt_length, prompt), np.arange(completion_length)])
    return (Sample.of(tokens, np.arange(len(tokens)) >= prompt_length),)


batches = st.lists(st.builds(row, st.integers(0, 2), st.sampled_from([1, 9]), st.integers(0, 12)), max_size=20)
limits = st.builds(plan.Limit, rows=st.integers(1, 6)) | st.builds(plan.Limit, tokens=st.integers(5, 60))


@given(batches, limits, st.integers(1, 9), st.booleans())
def test_every_row_with_a_target_is_computed_once_within_the_limit(rows, limit, ranks, share):
    units = plan.split_units(plan.make_units(rows, limit, share=share), rows, limit, ranks, share=share)
    with_targets = [index for index, (sample,) in enumerate(rows) if len(sample.targets)]
    assignment = plan.assign_to_ranks(units, ranks)

    assert (
        sorted(index for rank_units in assignment for unit in rank_units for index in units[unit].indices)
        == with_targets
    )
    assert sum(map(bool, assignment)) == min(ranks, len(with_targets))
    for unit in units:
        samples = [rows[index][0] for index in unit.indices]
        assert len({sample.tokens[: unit.prefix_length].tobytes() for sample in samples}) == 1
        assert all(sample.loss_positions[0] >= unit.prefix_length for sample in samples)
        assert all(len(batch) <= limit.rows for batch in unit.micro_batches)
        if not share:
            assert all(len(b) == 1 or sum(len(rows[n][0]) for n in b) <= limit.tokens for b in unit.micro_batches)


def test_a_group_that_spans_micro_batches_computes_its_prompt_once():
    rows = [row(prompt, 100, 10) for prompt in (1, 2) for _ in range(8)]
    units = plan.make_units(rows, plan.Limit(rows=2))
    assert [(sorted(unit.indices), len(unit.micro_batches), unit.prefix_length) for unit in units] == [
        (list(range(8)), 4, 99),
        (list(range(8, 16)), 4, 99),
    ]


def test_ranks_get_about_the_same_cost():
    lengths = np.random.default_rng(0).lognormal(5, 0.6, 256).astype(int)
    units = plan.make_units([row(index, 5, length) for index, length in enumerate(lengths)], plan.Limit(rows=8))
    loads = [sum(units[index].cost for index in rank_units) for rank_units in plan.assign_to_ranks(units, 8)]
    assert max(loads) < 1.02 * min(loads)
