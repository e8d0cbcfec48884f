"""The decode attention kernel against its twin, and compiled for three GPUs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.model.attention import AttentionParams
from abreast.model.kernels.decode_attention import DecodeGrid, decode_attention
from tests.triton_kernels import assert_compiles, assert_matches_twin

pytestmark = pytest.mark.slow
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def arguments(groups, padding, params, dtype, heads, kv_heads, widths, room):
    """`groups` has each prompt's length and its rows' offsets. One more group is empty."""
    size = max(len(offsets) for _, offsets in groups) + 1
    rows = [
        (size * group + member, length, offset)
        for group, (length, offsets) in enumerate(groups)
        for member, offset in enumerate(offsets)
    ]
    table = torch.tensor(rows[::-1] + [(0, 0, 0)] * padding, device=DEVICE).T.contiguous()

    def random(*shape):
        return torch.randn(shape, dtype=dtype, device=DEVICE)

    def cache(slots):
        return tuple(random(slots, kv_heads, room + 3, width)[:, :, :room] for width in widths)

    query, grid = random(table.shape[1], heads, widths[0]), DecodeGrid(len(groups) + 1, size, *table)
    return query, cache(len(groups) + 1), cache(table.shape[1]), grid, params


@settings(max_examples=15, deadline=None)
@given(
    groups=st.lists(
        st.tuples(st.integers(0, 150), st.lists(st.integers(0, 149), min_size=1, max_size=3)), min_size=1, max_size=2
    ),
    padding=st.integers(0, 1),
    window=st.none() | st.integers(1, 200),
    softcap=st.sampled_from([None, 2.0, 1e6]),
    has_sinks=st.booleans(),
    heads=st.sampled_from([(1, 1), (6, 2)]),
    widths=st.sampled_from([(16, 16), (24, 8)]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    pieces=st.sampled_from([1, 2]),
)
def test_decode_attention_is_its_twin(groups, padding, window, softcap, has_sinks, heads, widths, dtype, pieces):
    torch.manual_seed(0)
    params = AttentionParams(0.3, window, softcap, torch.randn(heads[0], device=DEVICE) if has_sinks else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("abreast.model.kernels.decode_attention_triton._MAX_PIECES", pieces)
        assert_matches_twin(decode_attention, *arguments(groups, padding, params, dtype, *heads, widths, 150))


def test_a_group_may_have_more_queries_than_one_block():
    torch.manual_seed(0)
    groups = [(70, [*range(9)])]
    assert_matches_twin(
        decode_attention, *arguments(groups, 0, AttentionParams(0.1), torch.float32, 2, 1, (256,) * 2, 70)
    )


@pytest.mark.parametrize(("width", "plain"), [(64, True), (128, True), (256, False)])
def test_decode_attention_compiles(width, plain):
    def make_arguments(dtype):
        params = AttentionParams(0.1) if plain else AttentionParams(0.1, 512, 50.0, torch.zeros(16, device=DEVICE))
        return arguments([(100, [*range(16)])], 0, params, dtype, 16, 4, (width, width), 128)

    assert len(assert_compiles(decode_attention, make_arguments)) == 6
