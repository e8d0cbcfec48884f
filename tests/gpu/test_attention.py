"""The variable-length kernel's path."""

import pytest
import torch

from abreast.model import probe, varlen
from tests import runs, tiny
from tests.gpu.kernels import KERNELS
from tests.gpu.models import quantised
from tests.gpu.watching import cuda, distance, warnings_from_now
from tests.model.test_policy import PREFIX, forest

VARLEN = torch.ops.torch_attn._varlen_attn.default
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
BACKWARD = torch.ops.torch_attn._varlen_attn_backward.default


def sft(kind="llama", **config):
    """Rows with a long start in common, which two micro-batches share."""
    rows = [{"input_ids": sequence.tokens.tolist()} for sequence in forest()]
    config = {"max_steps": 1, "per_device_train_batch_size": 3, "activation_checkpointing": False, **config}
    return runs.sft(rows, tiny.model(kind, **(NO_DROPOUT if kind == "gpt2" else {})), **config)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_a_pass_takes_one_call_a_layer_and_gives_the_plain_results(kind, gpu):
    def work(device):
        warnings, trainer, passes = warnings_from_now(), sft(kind, use_cpu=False, fp16=True), []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
        device.launches.clear()
        return runs.outcome(trainer), len(device.launched("_varlen_attn")) / len(passes), warnings

    got, calls, warnings = gpu(work)
    assert (calls, warnings) == (2, [])
    assert distance(runs.outcome(sft(kind)), got) < 0.01


def aligned_at_the_start(kernel, query, key, value, rows, columns, most_rows, _, *options):
    own = torch.cat([torch.arange(start, start + n) for start, n in zip(columns, rows.diff(), strict=False)])
    return kernel(query, key[own], value[own], rows, rows, most_rows, most_rows, *options)


def without_key_gradients(kernel, *given):
    grad_query, grad_key, grad_value = kernel(*given)
    return grad_query, grad_key * 0, grad_value


def unsupported(*_):
    raise RuntimeError("This build has no such kernel.")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("Tried to take 2 GiB.")


def replace_kernel(backward, faulty):
    operator = BACKWARD if backward else VARLEN
    kernel = KERNELS[operator]
    KERNELS[operator] = lambda *given: faulty(kernel, *given)


@pytest.mark.parametrize("faulty", [aligned_at_the_start, without_key_gradients, unsupported])
def test_a_kernel_that_is_wrong_is_found_out_once_and_left(faulty, gpu):
    def work(_):
        replace_kernel(faulty is without_key_gradients, faulty)
        warnings = warnings_from_now()
        return runs.outcome(sft(use_cpu=False, fp16=True)), warnings

    got, (warning,) = gpu(work)
    assert "variable-length attention kernel is off" in warning
    assert distance(runs.outcome(sft()), got) < 0.01


def test_running_out_of_memory_in_a_kernels_trial_is_raised(gpu):
    def work(_):
        replace_kernel(False, out_of_memory)
        sft(use_cpu=False)

    with pytest.raises(AssertionError, match="OutOfMemoryError: Tried to take 2 GiB"):
        gpu(work)


def test_quantised_layers_reach_the_kernel_and_fill_a_16_bit_cache(gpu):
    def work(device):
        warnings, trainer = warnings_from_now(), runs.grpo(model=quantised(tiny.model()), use_cpu=False, max_steps=1)
        device.launches.clear()
        trainer.train()
        attended = {launch.dtypes[:3] for launch in device.launched("_varlen_attn")}
        cached = {launch.dtypes[0] for launch in device.launched("index_put_") if len(launch.shapes[0]) == 4}
        return warnings, attended, cached

    assert gpu(work) == ([], {(torch.bfloat16,) * 3}, {torch.bfloat16})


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
