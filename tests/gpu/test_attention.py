"""The variable-length kernel's path. On a CPU, a plain function with the kernel's contract stands in for it."""

import dataclasses
import itertools

import pytest
import torch

from abreast.model import probe, varlen
from tests import tiny
from tests.model.test_policy import PREFIX, assert_like_plain, forest

cuda = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def stand_in(query, key, value, rows, columns, most_rows, most_columns, *, scale, window_size, enable_gqa=False):
    assert (rows.dtype, rows.diff().max(), columns.diff().max()) == (torch.int32, most_rows, most_columns)
    assert window_size[1] == 0 and (enable_gqa or key.shape[1] == query.shape[1])
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(rows.tolist()), itertools.pairwise(columns.tolist()), strict=True):
        back = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
        seen = (back >= 0) & ((back <= window_size[0]) | (window_size[0] < 0))
        heads = (part.transpose(0, 1) for part in (query[a:b], key[c:d], value[c:d]))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, seen, scale=scale, enable_gqa=True)
        outputs.append(attended.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def kernel(monkeypatch):
    def install(function):
        monkeypatch.setattr(varlen, "has_kernel", lambda _: True)
        monkeypatch.setattr(varlen.varlen, "varlen_attn", function)

    monkeypatch.setattr(varlen, "_trials", {})
    return install


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_a_layout_takes_one_call_a_layer_and_gives_the_plain_results(kind, kernel):
    # The first use, with its trial, comes inside a block that will be computed again.
    policy, calls = dataclasses.replace(probe.serve(tiny.model(kind)), recompute_every=1), []
    kernel(lambda *given, **options: calls.append(1) or stand_in(*given, **options))
    assert_like_plain(policy)
    assert {trial.passed for trial in varlen._trials.values()} == {True}

    calls.clear()
    with policy.running(learn=False):
        policy.score(forest())
    assert len(calls) == 2


def aligned_at_the_start(query, key, value, rows, columns, *given, **options):
    own = torch.cat([torch.arange(start, start + n) for start, n in zip(columns, rows.diff(), strict=False)])
    return stand_in(query, key[own], value[own], rows, rows, given[0], given[0], **options)


def without_key_gradients(query, key, *given, **options):
    return stand_in(query, key.detach() + 0 * key, *given, **options)


def unsupported(*_, **__):
    raise RuntimeError("This build has no such kernel.")


@pytest.mark.parametrize("faulty", [aligned_at_the_start, without_key_gradients, unsupported])
def test_a_kernel_that_is_wrong_is_found_out_once_and_left(faulty, kernel, caplog):
    policy = probe.serve(tiny.model())
    kernel(faulty)
    assert_like_plain(policy)
    assert caplog.text.count("variable-length attention kernel is off") == 1


@pytest.mark.parametrize("device", [cuda])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_the_real_kernel_passes_its_trial_and_agrees_with_float32(kind, device, monkeypatch):
    monkeypatch.setattr(varlen, "_trials", {})
    model, found = tiny.model(kind, initializer_range=0.05).to(device), []
    for dtype in (torch.float32, torch.bfloat16):
        policy = probe.serve(model, dtype)
        with policy.running(learn=True):
            prefix = policy.prefix(forest()[0].tokens[:PREFIX])
            policy.score(forest(), prefix).log_probs.sum().backward()
            torch.autograd.backward(*prefix.reached())
        found.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        model.zero_grad()
    assert {trial.passed for trial in varlen._trials.values()} == {True}
    assert (found[1] - found[0]).norm() < 0.03 * found[0].norm()
