"""Random prefix trees: what is packed, and that outputs and gradients are those of each sample alone."""

import functools
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.data.sample import Sample
from abreast.model.kernels import scan
from abreast.model.packing import pack
from abreast.model.probe import probe_policy
from tests import tiny
from tests.model.plain import assert_matches_plain

paths = st.lists(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=5), min_size=1, max_size=6)


@st.composite
def trees(draw):
    """Sequences of token ids. Each but the first starts with any part of an earlier one, and may end there."""
    rng = np.random.default_rng(draw(st.integers(0, 100)))
    sequences = [rng.integers(5, tiny.VOCABULARY, draw(st.integers(1, 24)))]
    for _ in range(draw(st.integers(1, 4))):
        parent = draw(st.sampled_from(sequences))
        shared = len(parent) - draw(st.integers(0, len(parent)))
        extra = draw(st.integers(0 if shared else 1, 12))
        sequences.append(np.concatenate([parent[:shared], rng.integers(5, tiny.VOCABULARY, extra)]))
    return sequences


@given(paths)
def test_each_shared_prefix_is_stored_once(paths):
    sequences = [np.repeat(np.array(path, np.int32), 16) for path in paths]
    tree = pack(sequences, start=3)
    assert len(tree.tokens) == 16 * len({tuple(path[: n + 1]) for path in paths for n in range(len(path))})
    for sequence, indices in zip(sequences, tree.indices, strict=True):
        assert tree.tokens[indices].tolist() == sequence.tolist()
        assert tree.positions[indices].tolist() == list(range(3, 3 + len(sequence)))


@given(trees())
def test_a_token_sees_exactly_the_tokens_before_it_in_its_sequence(sequences):
    tree = pack(sequences)
    spans = np.split(np.arange(len(tree.tokens)), np.cumsum([segment.length for segment in tree.segments])[:-1])
    visible = []
    for segment, span in zip(tree.segments, spans, strict=True):
        inherited = [index for ancestor in segment.ancestors for index in spans[ancestor]]
        visible += [[*inherited, *span[: offset + 1]] for offset in range(segment.length)]
    for sequence, indices in zip(sequences, tree.indices, strict=True):
        assert tree.tokens[indices].tolist() == sequence.tolist()
        assert [visible[index] for index in indices] == [list(indices[: n + 1]) for n in range(len(indices))]


@functools.cache
def policy_of(kind):
    return probe_policy(tiny.model(kind))


# Between them: fused blocks, learned positions, windows, soft-capping and sinks, and every kind of state.
@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gemma2", "gpt_oss", *tiny.HYBRID])
@settings(max_examples=8)
@given(sequences=trees(), lengths=st.sets(st.integers(1, 10), max_size=2), scored=st.booleans(), data=st.data())
def test_a_random_tree_after_nested_prefixes_gives_the_plain_outputs_and_gradients(
    kind, sequences, lengths, scored, data
):
    prefix_length = max(lengths, default=0)
    first_target = 1 if scored else prefix_length + 1
    rng = np.random.default_rng(0)
    samples = []
    for sequence in sequences:
        tokens = np.concatenate([np.arange(10, 11 + prefix_length), sequence])
        trained = (rng.random(len(tokens)) < 0.6) & (np.arange(len(tokens)) >= first_target)
        trained[data.draw(st.integers(prefix_length + 1, len(tokens) - 1))] = True
        samples.append(Sample.of(tokens, trained))
    split = data.draw(st.integers(1, len(samples)))
    micro_batches = [slice(split), slice(split, None)] if split < len(samples) else [slice(None)]
    prefixes = [(length, scored) for length in sorted(lengths)]
    # Weights of one sign: two equal samples could otherwise cancel, and leave a gradient of mere rounding.
    with mock.patch.multiple(scan, CHUNK=5, _CHANNEL_CHUNK=3):
        assert_matches_plain(policy_of(kind), samples, micro_batches, prefixes, min_weight=0.2)
