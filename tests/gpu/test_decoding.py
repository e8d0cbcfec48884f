"""Decoding with CUDA graphs. On a CPU, a graph is stood in for by running the recorded work again."""

import dataclasses

import pytest
import torch

from abreast.model import probe, products
from abreast.rollout import decoder, graphs
from tests import tiny
from tests.gpu.test_attention import cuda, unsupported
from tests.rollout.test_sampler import SAMPLING, complete, one_at_a_time

LONG = dataclasses.replace(SAMPLING, max_new_tokens=150, stop_tokens=frozenset(range(3)))


def tokens(drafts):
    return [draft.tokens for draft in drafts]


def recording(monkeypatch, replay):
    """`replay(work, result)` is what the graph does. Returns a list that counts replays."""
    replays = []

    def record(work):
        result = torch.full_like(work(), torch.nan)  # recording runs nothing
        return lambda: replays.append(replay(work, result)), result

    monkeypatch.setattr(graphs, "available", lambda _: True)
    monkeypatch.setattr(graphs, "record", record)
    return replays


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
def test_coarse_shapes_change_no_token_and_most_steps_are_replayed(kind, monkeypatch):
    policy = probe.serve(tiny.model(kind))
    expected = complete(policy, LONG, most_rows=7)
    replays = recording(monkeypatch, lambda work, result: result.copy_(work()))
    assert tokens(complete(policy, LONG, most_rows=7)) == tokens(expected)
    assert len(replays) > 0.8 * sum(map(len, tokens(expected))) / 7


@pytest.mark.parametrize("replay", [lambda _, result: result.zero_(), unsupported])
def test_a_graph_that_is_wrong_is_found_out_before_it_picks_a_token(replay, monkeypatch, caplog):
    policy = probe.serve(tiny.model())
    expected = complete(policy, LONG)
    recording(monkeypatch, replay)
    assert [tokens(complete(policy, LONG)) for _ in range(2)] == [tokens(expected)] * 2
    assert caplog.text.count("CUDA graphs is off") == 1


def test_rows_wait_while_the_cache_would_outgrow_free_memory(monkeypatch):
    policy, batches = probe.serve(tiny.model()), []
    expected = complete(policy, most_rows=100)
    per_token = 2 * 2 * 16 * 4  # layers, keys and values, their width, bytes
    monkeypatch.setattr(decoder, "_free_bytes", lambda _: 130 * per_token / decoder._SHARE_OF_FREE_MEMORY)
    step = decoder.Decoder.step
    monkeypatch.setattr(decoder.Decoder, "step", lambda self: batches.append(len(self.rows)) or step(self))
    assert tokens(complete(policy, most_rows=100)) == tokens(expected)
    assert 4 < max(batches) <= 130 // SAMPLING.max_new_tokens < len(expected)


@pytest.mark.parametrize("device", [cuda])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
def test_real_graphs_pass_their_trial_and_change_no_token(kind, device):
    model = tiny.model(kind).to(device)
    assert tokens(complete(probe.serve(model), LONG)) == tokens(one_at_a_time(model, LONG))
    assert graphs._trials[model].passed


@pytest.mark.parametrize("device", [cuda])
def test_a_model_that_waits_for_the_device_decodes_without_graphs(device, caplog):
    model = tiny.model().to(device)
    model.model.norm.register_forward_hook(lambda _, __, output: output * (output.sum().item() * 0 + 1))
    assert tokens(complete(probe.serve(model), LONG)) == tokens(one_at_a_time(model, LONG))
    assert "waits for the device" in caplog.text
    assert torch.rand(1, device=device) < 1


@pytest.mark.parametrize("kind", ["llama", "phi"])
def test_in_bfloat16_each_matrix_is_cast_once_for_all_tokens(kind):
    policy, casts = probe.serve(tiny.model(kind), torch.bfloat16), []
    for most in (2, 9):
        with torch.profiler.profile(record_shapes=True) as profile:
            complete(policy, dataclasses.replace(SAMPLING, max_new_tokens=most))
        matrices = [list(weight.shape) for weight in policy.model.parameters() if weight.ndim == 2]
        casts.append(sum(e.name == "aten::_to_copy" and e.input_shapes[0] in matrices for e in profile.events()))
    assert 0 < casts[0] == casts[1] <= len(matrices)


@pytest.mark.parametrize("kind", ["qwen2", "phi"])
def test_packed_weights_change_no_token(kind, monkeypatch):
    monkeypatch.setattr(products, "LEAST_ELEMENTS", 1)
    model = tiny.model(kind)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
    assert tokens(complete(probe.serve(model))) == tokens(one_at_a_time(model))
