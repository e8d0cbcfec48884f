"""Decoding with CUDA graphs: their shapes, their check at first use, and the weights that they read."""

import dataclasses
import warnings
from unittest import mock

import pytest
import torch

from abreast.model import probe
from abreast.model.kernels import blocks, linear
from abreast.rollout import decoder, graphs, scheduler
from abreast.rollout.generator import LocalGenerator, generate
from tests import tiny
from tests.gpu.watching import cuda, warnings_from_now
from tests.marks import usually
from tests.model.test_blocks import with_lora
from tests.model.test_experts import sample, score, with_adapted_experts
from tests.rollout.test_sampler import PARAMS, complete, complete_without_cache, requests

LONG = dataclasses.replace(PARAMS, max_new_tokens=150, stop_tokens=frozenset(range(3)))
SHORT = dataclasses.replace(LONG, max_new_tokens=6)


def tokens(sequences):
    return [sequence.tokens for sequence in sequences]


def decode(device, prepare=lambda _: None):
    """The tokens, twice over, and the warnings."""
    logged, model = warnings_from_now(), tiny.model().to(device.name)
    policy = probe.probe_policy(model)
    prepare(model)
    return [tokens(complete(policy, SHORT, max_num_seqs=7)) for _ in range(2)], logged


def after_last_norm(model, act):
    """As a model's own code. A hook would turn graphs off."""
    forward = model.model.norm.forward
    model.model.norm.forward = lambda hidden: (output := forward(hidden), act(output))[0]


def on_cpu():
    return [tokens(complete(probe.probe_policy(tiny.model()), SHORT, max_num_seqs=7))] * 2


@pytest.mark.parametrize(
    "kind", usually(["llama", "qwen2", "gemma2", "qwen3_5_text", "falcon_h1"], "gemma2", "qwen3_5_text")
)
@pytest.mark.slow
def test_graphs_at_padded_shapes_change_no_token_and_serve_most_steps(kind, gpu):
    def work(device):
        logged, policy = warnings_from_now(), probe.probe_policy(tiny.model(kind).to(device.name))
        return tokens(complete(policy, LONG, max_num_seqs=7)), logged, device.replays

    got, logged, replays = gpu(work)
    assert (got, logged) == (tokens(complete(probe.probe_policy(tiny.model(kind)), LONG, max_num_seqs=7)), [])
    assert replays > 0.8 * sum(map(len, got)) / 7


@pytest.mark.slow
def test_a_wrong_graph_is_detected_before_it_picks_a_token(gpu):
    def work(device):
        torch.cuda.CUDAGraph.replay = lambda graph: None
        return decode(device)

    got, (warning,) = gpu(work)
    assert got == on_cpu()
    assert "CUDA graphs is off" in warning


@pytest.mark.slow
def test_a_users_hook_fires_for_every_token(gpu):
    def work(device):
        calls = []
        got, _ = decode(device, lambda model: model.model.norm.register_forward_hook(lambda *_: calls.append(1)))
        return got, len(calls), device.recordings

    got, calls, recordings = gpu(work)
    assert (got, recordings) == (on_cpu(), 0) and calls > 2 * SHORT.max_new_tokens


def change_weights(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.mul_(1.5)


def change_a_constant(model):
    for module in model.modules():
        if hasattr(module, "layer_idx"):
            module.scaling *= 3


def move_weights(model):
    for weight in model.parameters():
        weight.data = 1.5 * weight.data


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("change", [change_weights, change_a_constant, move_weights])
@pytest.mark.slow
def test_graphs_serve_the_next_batch_unless_they_are_stale(change, lora, gpu):
    def two_batches(name, count_recordings=lambda: 0):
        model = with_lora(tiny.model()) if lora else tiny.model()
        policy = dataclasses.replace(probe.probe_policy(model.to(name)), recompute_every=None)
        generator = LocalGenerator(dataclasses.replace(SHORT, max_new_tokens=12), 100, lambda: None)
        generate(generator, policy, 2 * requests())
        change(model)
        before = count_recordings()
        return [tokens(group) for group in generate(generator, policy, requests())], before, count_recordings() - before

    got, first, second = gpu(lambda device: two_batches(device.name, lambda: device.recordings))
    assert got == two_batches("cpu")[0]
    assert first and bool(second) == (change is not change_weights)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_an_adapter_is_merged_where_memory_allows_and_that_changes_no_token(kind, monkeypatch):
    policy, results = probe.probe_policy(with_lora(tiny.model(kind))), []
    for memory in (0, 2**30):
        monkeypatch.setattr(decoder, "total_memory", lambda _, memory=memory: memory)
        with mock.patch.object(blocks, "project", wraps=blocks.project) as project:
            assert tokens(complete(policy)) == tokens(complete_without_cache(policy.model))
        results.append(any(layer.lora for call in project.call_args_list for layer in call.args[0]))
    assert results == [True, False]


WAITS = {
    "item": lambda output: output.sum().item(),
    "tolist": lambda output: output.tolist(),
    "mask": lambda output: output[output > 0],
    "copy": lambda output: torch.ones(2).to(output.device),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.slow
def test_a_model_that_waits_for_the_device_is_never_captured(wait, gpu):
    def prepare(model):
        torch.cuda.graph = None
        after_last_norm(model, WAITS[wait])

    got, (warning,) = gpu(lambda device: decode(device, prepare=prepare))
    assert got == on_cpu()
    assert "waits for the device" in warning


def while_capturing(act):
    return lambda model: after_last_norm(model, lambda output: torch.cuda.is_current_stream_capturing() and act(output))


@pytest.mark.slow
def test_work_that_a_graph_cannot_hold_runs_eagerly(gpu):
    got, (warning,) = gpu(lambda device: decode(device, prepare=while_capturing(torch.Tensor.cpu)))
    assert got == on_cpu()
    assert "when stream is capturing" in warning


@pytest.mark.parametrize("fault", [torch.OutOfMemoryError, torch.AcceleratorError])
@pytest.mark.slow
def test_a_fault_in_a_capture_is_raised(fault, gpu):
    def fail(_):
        raise fault("The device has had enough.")

    with pytest.raises(AssertionError, match=f"{fault.__name__}: The device has had enough"):
        gpu(lambda device: decode(device, prepare=while_capturing(fail)))


@pytest.mark.slow
def test_recording_leaves_the_warning_filters_alone(gpu):
    def work(device):
        before, same = (list(warnings.filters), warnings._showwarnmsg_impl), set()
        torch.cuda.set_sync_debug_mode = None

        def record_filters(*_):
            same.add((warnings.filters, warnings._showwarnmsg_impl) == before)

        return decode(device, prepare=lambda model: after_last_norm(model, record_filters))[1], same

    assert gpu(work) == ([], {True})


def test_rows_wait_while_the_cache_would_outgrow_free_memory(monkeypatch):
    policy, batches = probe.probe_policy(tiny.model()), []
    expected = complete(policy, max_num_seqs=100)
    per_token = 2 * 2 * 16 * 4  # layers, keys and values, their width, bytes
    monkeypatch.setattr(scheduler, "_free_bytes", lambda _: 130 * per_token / scheduler._CACHE_MEMORY_FRACTION)
    decode_step = scheduler.Scheduler.decode
    monkeypatch.setattr(
        scheduler.Scheduler, "decode", lambda self: batches.append(len(self.running)) or decode_step(self)
    )
    assert tokens(complete(policy, max_num_seqs=100)) == tokens(expected)
    assert 4 < max(batches) <= 130 // PARAMS.max_new_tokens < len(expected)


@pytest.mark.parametrize("device", [cuda])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2"])
def test_real_graphs_pass_their_check_and_change_no_token(kind, device):
    model = tiny.model(kind).to(device)
    assert tokens(complete(probe.probe_policy(model), LONG)) == tokens(complete_without_cache(model, LONG))
    assert graphs._trials[model].passed


@pytest.mark.parametrize("device", [cuda])
def test_a_model_that_waits_for_the_device_decodes_without_graphs(device, caplog):
    model = tiny.model().to(device)
    after_last_norm(model, WAITS["item"])
    assert tokens(complete(probe.probe_policy(model), LONG)) == tokens(complete_without_cache(model, LONG))
    assert "waits for the device" in caplog.text
    assert torch.rand(1, device=device) < 1


@pytest.mark.parametrize("kind", ["llama", "phi"])
@pytest.mark.slow
def test_in_bfloat16_each_matrix_is_cast_once_for_all_tokens(kind):
    policy, casts = probe.probe_policy(tiny.model(kind), torch.bfloat16), []
    for length in (2, 9):
        with torch.profiler.profile(record_shapes=True) as profile:
            complete(policy, dataclasses.replace(PARAMS, max_new_tokens=length))
        matrices = [list(weight.shape) for weight in policy.model.parameters() if weight.ndim == 2]
        casts.append(sum(e.name == "aten::copy_" and e.input_shapes[0] in matrices for e in profile.events()))
    assert 0 < casts[0] == casts[1] <= len(matrices)


@pytest.mark.parametrize("kind", ["qwen2", "phi"])
@pytest.mark.slow
def test_packed_weights_change_no_token(kind, monkeypatch):
    monkeypatch.setattr(linear, "ONEDNN_MIN_ELEMENTS", 1)
    model = tiny.model(kind)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.2)
    assert tokens(complete(probe.probe_policy(model))) == tokens(complete_without_cache(model))


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text"])
@pytest.mark.slow
def test_graphs_serve_adapted_experts_and_record_their_routing(kind, gpu):
    def work(device):
        logged, policy = (
            warnings_from_now(),
            probe.probe_policy(with_adapted_experts(kind).to(device.name), torch.bfloat16),
        )
        policy = dataclasses.replace(policy, sampler_routing="compare")
        return score(policy, sample(policy))[0].rerouted.mean().item(), device.replays, logged

    rerouted, replays, logged = gpu(work)
    assert logged == []
    assert rerouted < 0.1 and replays
