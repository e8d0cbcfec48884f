import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast import InputError, ranks
from abreast.metrics import exact_quantile
from abreast.ranks.collectives import INLINE_BYTES, all_reduce, any_rank, broadcast, gather_bytes
from abreast.ranks.sync import require_same
from tests.processes import on_ranks, refusal_on_ranks


@pytest.mark.slow
def test_gather_takes_uneven_empty_and_scalar_tensors():
    def work():
        rank = ranks.rank()
        return [
            ranks.gather([torch.arange(3), torch.tensor([]), torch.tensor(7)][rank]),
            ranks.gather(torch.full((rank, 2), rank, dtype=torch.bfloat16)),
            ranks.gather(torch.tensor(rank == 1)),
            ranks.gather(torch.tensor([1.5] if rank else [2])),
            ranks.gather(torch.zeros(0)),
        ]

    for mixed, wide, flags, promoted, nothing in on_ranks(3, work):
        assert (mixed.tolist(), mixed.dtype) == ([0, 1, 2, 7], torch.int64)
        assert (wide.tolist(), wide.dtype) == ([[1, 1], [2, 2], [2, 2]], torch.bfloat16)
        assert flags.tolist() == [False, True, False]
        assert promoted.tolist() == [2, 1.5, 1.5]
        assert nothing.tolist() == []


@pytest.mark.slow
def test_payloads_of_any_lengths_arrive_whole_and_one_long_one_pads_no_other():
    cases = [(0, 0, 0), (1, INLINE_BYTES, 0), (INLINE_BYTES + 1, 0, 5), (500, 400, 600), (0, 70_000, 300)]
    sent = [[random.Random(length).randbytes(length) for length in lengths] for lengths in cases]

    def work():
        with torch.profiler.profile() as profile:
            received = [gather_bytes(payloads[ranks.rank()]) for payloads in sent]
        return received, [event.name.removeprefix("gloo:") for event in profile.events() if "gloo:" in event.name]

    header, even, uneven = ["all_gather"], ["all_gather"] * 2, ["all_gather", "all_reduce"]
    assert on_ranks(3, work) == [(sent, header + header + uneven + even + uneven)] * 3


@pytest.mark.slow
def test_a_flag_on_any_rank_is_seen_by_all():
    assert on_ranks(3, lambda: any_rank([False, ranks.rank() == 1, True], label="a")) == [[False, True, True]] * 3


@pytest.mark.slow
def test_facts_are_compared_by_value_and_the_first_rank_that_differs_is_named():
    def work():
        require_same("equal", {"a": 1, "b": 2} if ranks.rank() else {"b": 2.0, "a": 1}, "")
        require_same("unequal", {"a": [1, 1.0, 3, 3][ranks.rank()]}, "Mend it.")

    assert refusal_on_ranks(4, work) == "The ranks disagree about a: 1 on rank 0, 3 on rank 2. Mend it."


@pytest.mark.slow
def test_reduce_counts_only_the_ranks_that_reach_an_index():
    def work():
        local = [torch.tensor([1.0, 2.0, 3.0]), torch.tensor([]), torch.tensor(5.0)][ranks.rank()]
        scalar = torch.tensor(ranks.rank()) if ranks.rank() else torch.tensor([])
        return ranks.reduce(local).tolist(), ranks.reduce(local, "mean").tolist(), ranks.reduce(scalar).tolist()

    assert on_ranks(3, work) == [([6, 2, 3], [3, 2, 3], 3)] * 3


@pytest.mark.slow
def test_other_dimensions_that_differ_are_named_on_every_rank():
    message = refusal_on_ranks(2, lambda: ranks.gather(torch.ones(2, 5 + ranks.rank())))
    assert "[2, 5] on rank 0, [2, 6] on rank 1" in message


@pytest.mark.slow
def test_quantile_spans_the_ranks():
    def work():
        return ranks.quantile(torch.arange(10.0)[: 10 * ranks.rank()], 0.25), ranks.quantile(torch.zeros(0), 0.5)

    assert on_ranks(2, work) == [(2.25, None)] * 2


@pytest.mark.slow
def test_buckets_write_back_to_every_tensor():
    def work():
        def tensors():
            values = [
                torch.arange(6.0).view(2, 3).T,
                torch.arange(3.0),
                torch.arange(40.0).view(5, 8).T,
                torch.tensor(4),
            ]
            return [tensor * (ranks.rank() + 1) for tensor in values]

        summed, copied = tensors(), tensors()
        all_reduce(summed, label="sum", bucket_bytes=64)
        broadcast(copied, label="copy", bucket_bytes=64)
        tripled = all(torch.equal(total, 3 * first) for total, first in zip(summed, copied, strict=True))
        return tripled, copied[1].tolist()

    assert on_ranks(2, work) == [(True, [0, 1, 2])] * 2


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3])
def test_broadcast_takes_a_column_of_a_matrix(rows):
    def work():
        matrix = torch.full((rows, 2), float(ranks.rank()))
        broadcast([matrix[:, 1]], label="copy")
        return matrix.tolist()

    assert on_ranks(2, work) == [[[0, 0]] * rows, [[1, 0]] * rows]


@given(st.lists(st.floats(-1e6, 1e6), min_size=1), st.floats(0, 1))
def test_exact_quantile_agrees_with_numpy(values, q):
    got = exact_quantile(torch.tensor(values, dtype=torch.float64), q)
    assert got.item() == pytest.approx(np.quantile(values, q), abs=1e-6)


@pytest.mark.slow
def test_exact_quantile_goes_past_sixteen_million_values():
    count = 2**24 + 5
    assert exact_quantile(torch.arange(count, dtype=torch.float64).flip(0), 0.8).item() == 0.8 * (count - 1)


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="between 0 and 1"):
        ranks.quantile(torch.ones(2), 80)
    with pytest.raises(InputError, match="'max' is unknown"):
        ranks.reduce(torch.ones(2), "max")
