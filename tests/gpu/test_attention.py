"""The variable-length kernel's path."""

import pytest
import torch

from abreast.model.kernels import attention
from abreast.model.probe import probe_policy
from tests import runs, tiny
from tests.gpu.kernels import KERNELS
from tests.gpu.models import quantised
from tests.gpu.watching import cuda, distance, warnings_from_now
from tests.model.plain import PREFIX_LENGTH, branching_samples

pytestmark = pytest.mark.slow

VARLEN = torch.ops.torch_attn._varlen_attn.default
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
BACKWARD = torch.ops.torch_attn._varlen_attn_backward.default


def sft(kind="llama", **config):
    """Rows with a long common prefix, which two micro-batches share."""
    rows = [{"input_ids": sample.tokens.tolist()} for sample in branching_samples()]
    config = {"max_steps": 1, "per_device_train_batch_size": 3, "activation_checkpointing": False, **config}
    return runs.sft(rows, tiny.model(kind, **(NO_DROPOUT if kind == "gpt2" else {})), **config)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gpt2"])
def test_a_pass_takes_one_call_a_layer_and_gives_the_plain_results(kind, gpu):
    def work(device):
        warnings, trainer, passes = warnings_from_now(), sft(kind, use_cpu=False, fp16=True), []
        trainer.model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
        device.launches.clear()
        return runs.outcome(trainer), len(device.launched("_varlen_attn")) / len(passes), warnings

    actual, calls, warnings = gpu(work)
    assert (calls, warnings) == (2, [])
    assert distance(runs.outcome(sft(kind)), actual) < 0.01


def aligned_at_the_start(kernel, query, key, value, cu_seq_q, cu_seq_k, max_q, _, *options):
    first = torch.cat([torch.arange(start, start + n) for start, n in zip(cu_seq_k, cu_seq_q.diff(), strict=False)])
    return kernel(query, key[first], value[first], cu_seq_q, cu_seq_q, max_q, max_q, *options)


def without_key_gradients(kernel, *args):
    grad_query, grad_key, grad_value = kernel(*args)
    return grad_query, grad_key * 0, grad_value


def unsupported(*_):
    raise RuntimeError("This build has no such kernel.")


def out_of_memory(*_):
    raise torch.OutOfMemoryError("Tried to take 2 GiB.")


def replace_kernel(backward, faulty):
    operator = BACKWARD if backward else VARLEN
    kernel = KERNELS[operator]
    KERNELS[operator] = lambda *args: faulty(kernel, *args)


@pytest.mark.parametrize("faulty", [aligned_at_the_start, without_key_gradients, unsupported])
def test_a_kernel_that_is_wrong_is_turned_off_with_one_warning(faulty, gpu):
    def work(_):
        replace_kernel(faulty is without_key_gradients, faulty)
        warnings = warnings_from_now()
        return runs.outcome(sft(use_cpu=False, fp16=True)), warnings

    actual, (warning,) = gpu(work)
    assert "variable-length attention kernel is off" in warning
    assert distance(runs.outcome(sft()), actual) < 0.01


def test_running_out_of_memory_in_a_kernels_check_is_raised(gpu):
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
def test_the_real_kernel_passes_its_check_and_agrees_with_float32(kind, device, monkeypatch):
    monkeypatch.setattr(attention, "_varlen_checks", {})
    model, gradients = tiny.model(kind, initializer_range=0.05).to(device), []
    for dtype in (torch.float32, torch.bfloat16):
        policy = probe_policy(model, dtype)
        with policy.running(learn=True):
            prefix = policy.prefix(branching_samples()[0].tokens[:PREFIX_LENGTH])
            policy.score(branching_samples(), prefix).log_probs.sum().backward()
            torch.autograd.backward(*prefix.gradients())
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        model.zero_grad()
    assert {check.passed for check in attention._varlen_checks.values()} == {True}
    assert (gradients[1] - gradients[0]).norm() < 0.03 * gradients[0].norm()
