"""Prompts that are prefilled together get the keys and values of each alone."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from abreast.model.probe import probe_policy
from abreast.rollout.prefill import Prefiller
from tests import tiny
from tests.model.test_packing import trees


@functools.cache
def policy_of(kind):
    return probe_policy(tiny.model(kind))


def compute(policy, prompts, budget):
    """The prefixes, and the number of tokens in each pass."""
    passes = []
    hook = policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel()))
    with hook, policy.running(learn=False), mock.patch.object(Prefiller, "_budget", budget):
        return Prefiller(policy).compute(prompts), passes


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gemma2", "qwen4_moe_text"])
@settings(max_examples=15)
@given(prompts=trees(), budget=st.sampled_from([7, 30, 1000]), data=st.data())
def test_packed_prompts_get_the_keys_values_and_states_of_each_alone(kind, prompts, budget, data):
    policy = policy_of(kind)
    known = [data.draw(st.none() | st.integers(1, len(tokens))) for tokens in prompts]
    with policy.running(learn=False):
        expected = [policy.prefix(tokens) for tokens in prompts]
        pasts = [length and policy.prefix(tokens[:length]) for length, tokens in zip(known, prompts, strict=True)]
    actual, passes = compute(policy, list(zip(prompts, pasts, strict=True)), budget)
    assert max(passes, default=0) <= budget
    for got, want in zip(actual, expected, strict=True):
        assert got.length == want.length
        torch.testing.assert_close(list(got.layers.values()), list(want.layers.values()), atol=2e-5, rtol=1e-5)
        torch.testing.assert_close(list(got.states.values()), list(want.states.values()), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(("budget", "num_passes"), [(1000, 1), (200, 2), (30, 13)])
def test_a_system_prompt_is_computed_once_in_any_number_of_passes(budget, num_passes):
    prompts = [(np.concatenate([np.arange(5, 45), np.full(10, 50 + number)]), None) for number in range(32)]
    _, passes = compute(policy_of("qwen2"), prompts, budget)
    assert (len(passes), sum(passes)) == (num_passes, 40 + 32 * 10)
