"""Which path a trainer takes, as its log says: the fast one at any precision, unless that one is wrong."""

import contextlib

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from abreast.model.packing import Prefix
from abreast.model.probe import probe_policy
from tests import runs, tiny
from tests.gpu.models import quantised, with_large_biases


class Tf32(TorchDispatchMode):
    """Products keep 10 bits of their inputs, with no flag that says so."""

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        if operator in (torch.ops.aten.mm.default, torch.ops.aten.bmm.default):
            args = [operand.half().float() for operand in args]
        return operator(*args, **(kwargs or {}))


PRECISIONS = {
    "float32": (lambda model: model, contextlib.nullcontext),
    "bfloat16": (lambda model: model.bfloat16(), contextlib.nullcontext),
    "float16": (lambda model: model.half(), contextlib.nullcontext),
    "quantised": (quantised, contextlib.nullcontext),
    "tf32": (lambda model: model, Tf32),
}


def create_trainer(precision, model):
    """A trainer whose only trained weight is the last norm, so that the rest keep their type."""
    convert, context = PRECISIONS[precision]
    model = convert(model).requires_grad_(False)
    model.model.norm.requires_grad_()
    with context():
        return runs.sft(model=model)


def hook_packed_passes(model, transform):
    """`transform(output)` takes the place of the last norm's output, in packed passes only."""
    model.model.norm.register_forward_hook(
        lambda _, __, output: transform(output) if model.config._attn_implementation == "abreast" else None
    )
    return model


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_rounding_does_not_cost_the_fast_path(precision, caplog):
    create_trainer(precision, tiny.model(num_hidden_layers=6))
    assert "takes the fast path" in caplog.text
    assert not warnings(caplog)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_that_ignores_the_positions_it_is_given_is_padded(precision, caplog):
    model = tiny.model(initializer_range=0.12)
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, __: ((args[0], torch.arange(args[0].shape[1])[None]), {}), with_kwargs=True
    )
    create_trainer(precision, model)
    (warning,) = warnings(caplog)
    assert "padded path" in warning and "scores that are off by" in warning


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_large_attention_biases_do_not_cost_the_fast_path(precision, caplog):
    create_trainer(precision, with_large_biases())
    assert not warnings(caplog)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_wrong_gradient_behind_right_scores_is_found(precision, caplog):
    model = tiny.model(initializer_range=0.05)
    create_trainer(precision, hook_packed_passes(model, lambda out: 2 * out - out.detach()))
    (warning,) = warnings(caplog)
    assert "padded path" in warning and "a gradient that is off by" in warning


def test_a_gradient_that_does_not_go_back_through_a_prefixs_state_is_found(caplog, monkeypatch):
    monkeypatch.setattr(
        Prefix, "store_state", lambda prefix, layer, state: prefix.states.update({layer: state.detach()})
    )
    assert not probe_policy(tiny.model("qwen3_5_text")).packed
    assert "a gradient that is off by" in caplog.text


def test_the_probe_leaves_no_gradient_and_freezes_nothing():
    model = tiny.model("qwen3_5_text")
    probe_policy(model)
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("kind", tiny.HYBRID)
@pytest.mark.slow
def test_rounding_does_not_cost_a_hybrid_model_the_fast_path(kind):
    assert probe_policy(tiny.model(kind).bfloat16()).fused


def test_a_recurrent_layer_whose_forward_was_replaced_is_padded(caplog):
    model = tiny.model("qwen3_5_text")
    layer = model.model.layers[0].linear_attn
    layer.forward = layer.forward
    assert not probe_policy(model).packed
    assert "Qwen3_5GatedDeltaNet layers mix tokens in a way of their own" in caplog.text


def test_a_single_nan_that_the_plain_path_lacks_fails(caplog):
    runs.sft(model=hook_packed_passes(tiny.model(), lambda out: out.index_fill(1, torch.tensor([1]), torch.nan)))
    (warning,) = warnings(caplog)
    assert "padded path" in warning and "not finite" in warning


def test_a_model_that_gives_nan_on_either_path_stays_on_the_fast_one(caplog):
    model = tiny.model()
    model.model.norm.weight.data[0] = torch.nan
    runs.sft(model=model)
    assert "takes the fast path" in caplog.text


def raiser(error):
    def transform(_):
        raise error

    return transform


@pytest.mark.parametrize("error", [TypeError("an unexpected mask"), RuntimeError("shapes cannot be multiplied")])
def test_a_model_that_refuses_packed_tokens_takes_the_padded_path_with_a_warning(error, caplog):
    runs.sft(model=hook_packed_passes(tiny.model(), raiser(error)), max_steps=1).train()
    (warning,) = warnings(caplog)
    assert "padded path" in warning and str(error) in warning


FAULTS = [
    torch.OutOfMemoryError("Tried to take 2 GiB"),
    torch.AcceleratorError("an illegal memory access was encountered"),
    torch.distributed.DistBackendError("the peer has gone"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    MemoryError(),
]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_probe_is_raised(fault):
    with pytest.raises(type(fault)) as raised:
        runs.sft(model=hook_packed_passes(tiny.model(), raiser(fault)))
    assert raised.value is fault


def test_running_out_of_host_memory_in_the_probe_is_raised():
    with pytest.raises(RuntimeError, match="allocate"):
        runs.sft(model=hook_packed_passes(tiny.model(), lambda _: torch.empty(2**60, dtype=torch.uint8)))


def test_the_log_names_the_attention_that_is_replaced(caplog):
    runs.sft()
    assert "in place of attn_implementation='eager'" in caplog.text


def test_convolutions_that_text_never_reaches_are_no_reason_to_pad(caplog):
    model = tiny.model()
    model.audio_tower = nn.Conv1d(2, 2, 3)
    runs.sft(model=model)
    assert "takes the fast path" in caplog.text
