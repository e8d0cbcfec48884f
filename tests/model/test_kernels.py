"""Each kernel that runs on a CPU against plain torch, and the check at first use. `tests/gpu` has the GPU's."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.glm4 import modeling_glm4
from transformers.models.llama import modeling_llama
from transformers.models.phi3 import modeling_phi3

from abreast.model.attention import AttentionParams
from abreast.model.kernels import attention, decoding, elementwise, linear
from abreast.model.kernels.check import KernelCheck, raise_if_fault
from abreast.model.kernels.elementwise import NormKind
from abreast.model.kernels.projections import Projection


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same_function(fast, plain, *inputs):
    """The same output, and the same gradient for each input. Without gradients, the same bits as with them."""
    inputs = [tensor.requires_grad_() for tensor in inputs]
    actual, expected = fast(*inputs), plain(*inputs)
    grad_output = torch.randn_like(expected)
    torch.testing.assert_close(
        [actual, *torch.autograd.grad(actual, inputs, grad_output)],
        [expected, *torch.autograd.grad(expected, inputs, grad_output)],
        atol=1e-5,
        rtol=1e-5,
    )
    with torch.no_grad():
        assert torch.equal(fast(*inputs), actual)


def dense_attention(query, key, value, scale, window, softcap, sinks):
    """With the whole matrix of scores."""
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    positions = torch.arange(key.shape[2])
    distances = positions[-query.shape[2] :, None] - positions
    weights = scores.exp() * ((distances >= 0) & (distances < (window or len(positions))))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return weights / total @ value


@given(
    num_queries=st.integers(1, 20),
    num_past=st.integers(0, 9),
    kv_heads=st.sampled_from([1, 2, 4]),
    window=st.none() | st.integers(1, 12),
    softcap=st.sampled_from([None, 0.5]),
    has_sinks=st.booleans(),
    chunk=st.sampled_from([3, 256]),
)
def test_causal_attention_is_dense_attention(num_queries, num_past, kv_heads, window, softcap, has_sinks, chunk):
    def fast(query, key, value, sinks=None):
        return attention.causal_attention(query, key, value, AttentionParams(0.4, window, softcap, sinks))

    def plain(query, key, value, sinks=None):
        return dense_attention(query, key, value, 0.4, window, softcap, sinks)

    torch.manual_seed(0)
    query = torch.randn(1, 4, num_queries, 8)
    key, value = torch.randn(2, 1, kv_heads, num_past + num_queries, 8)
    with mock.patch.object(attention, "QUERY_CHUNK", chunk):
        assert_same_function(fast, plain, query, key, value, *([torch.randn(4)] if has_sinks else []))


@pytest.mark.parametrize("options", [{"window": 100}, {"softcap": 5.0}], ids=str)
def test_what_attention_saves_for_the_backward_pass_is_linear_in_the_length(options, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 16)
    query, key, value = torch.randn(3, 1, 1, 256, 2, requires_grad=True)
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = attention.causal_attention(query, key, value, AttentionParams(1.0, **options))
    assert output.requires_grad and sum(storages.values()) <= 4 * query.nbytes


@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_rms_norm_is_torchs(offset):
    assert_same_function(
        lambda inputs, weight: elementwise.rms_norm(inputs, weight, NormKind(0.1, offset), torch.float32),
        lambda inputs, weight: nn.functional.rms_norm(inputs, [8], weight + offset, 0.1),
        torch.randn(5, 3, 8),
        torch.randn(8),
    )


@pytest.mark.parametrize(("family", "width"), [(modeling_llama, 8), (modeling_phi3, 4), (modeling_glm4, 4)])
def test_the_rotary_embedding_after_a_norm_is_transformers(family, width):
    angles = torch.randn(5, 1, width // 2).repeat(1, 1, 2)
    cos, sin, interleaved = angles.cos(), angles.sin(), family is modeling_glm4

    def plain(heads, weight):
        heads = nn.functional.rms_norm(heads, [8], weight, 0.1)
        return family.apply_rotary_pos_emb(heads, heads, cos[:, 0], sin[:, 0])[0]

    def fast(heads, weight):
        return elementwise.apply_rotary(heads, cos, sin, interleaved=interleaved, norm=(weight, NormKind(0.1)))

    assert_same_function(fast, plain, torch.randn(5, 3, 8), torch.randn(8))


@pytest.mark.parametrize("rows", [0, 1, 130])
def test_linear_is_torchs_whatever_the_strides(rows):
    matrix, bias, inputs = torch.randn(400, 400), torch.randn(400), torch.randn(400, rows).T
    for weight in (matrix, matrix.T, torch.randn(400, 800)[:, ::2]):
        torch.testing.assert_close(linear.linear(inputs, weight, bias), inputs @ weight.T + bias, atol=2e-4, rtol=0)


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_copy_for_decoding_gives_each_layers_output(rows, dtype):
    layers, inputs = [nn.Linear(200, 150), nn.Linear(200, 50, bias=False)], torch.randn(1, rows, 200)
    product = decoding.DecodingWeights().product([*map(Projection, layers)], dtype)
    torch.testing.assert_close(product(inputs), [copy.deepcopy(layer).to(dtype)(inputs.to(dtype)) for layer in layers])


def test_an_adapter_that_is_far_below_a_rounding_survives_its_merge_in_bf16():
    base, down, up = nn.Linear(512, 256, bias=False).bfloat16(), nn.Linear(512, 1), nn.Linear(1, 256)
    layer, unit = Projection(base, (down, up), scale=0.003), torch.eye(512)
    (merged,) = decoding.DecodingWeights().product([layer], torch.bfloat16)(unit)
    wanted, got = layer.scale * (up.weight @ down.weight).T, merged.float() - base.weight.T
    assert (wanted.abs().median() < 2**-9 * base.weight.abs().median()).item()
    assert ((got * wanted).sum() / wanted.square().sum()).item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_a_product_of_16_bit_operands_is_not_rounded(batch):
    left, right = (torch.randn(*batch, *shape).bfloat16().requires_grad_() for shape in [(5, 8), (8, 7)])
    with torch.autocast("cpu", torch.bfloat16):
        product = linear.matmul_float32(left, right)
    torch.testing.assert_close(product, left.float() @ right.float())
    grad_output = torch.randn_like(product).bfloat16()
    torch.testing.assert_close(
        torch.autograd.grad(product, [left, right], grad_output.float()),
        torch.autograd.grad(left @ right, [left, right], grad_output),
    )


@pytest.mark.parametrize("padding_idx", [None, 0])
def test_the_in_place_embedding_adds_torchs_gradient(padding_idx):
    embedding = nn.Embedding(6, 4, padding_idx)
    ids, grad_output = torch.tensor([[0, 3, 3, 5, 0]]), torch.randn(1, 5, 4)
    embedding(ids).backward(grad_output)
    expected = 2 * embedding.weight.grad
    forward = linear.embedding_forwards(mock.Mock(get_input_embeddings=lambda: embedding))[embedding]
    forward(ids).backward(grad_output)
    assert torch.equal(forward(ids), embedding(ids))
    torch.testing.assert_close(embedding.weight.grad, expected)


def unsupported():
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize(
    ("fast", "dtype", "warning"),
    [
        (lambda: [torch.ones(3), torch.ones(3) * 1.01], torch.bfloat16, None),
        (lambda: [torch.ones(3), torch.ones(3) * 1.01], torch.float32, "differ from the plain path's by 1.0e-02"),
        (lambda: [torch.ones(3), torch.tensor([1, 1, torch.nan])], torch.bfloat16, "differ"),
        (unsupported, torch.float32, "no such kernel"),
    ],
)
def test_a_kernel_passes_its_check_only_within_rounding(fast, dtype, warning, caplog):
    check = KernelCheck("The kernel")
    assert check.run(fast, lambda: [torch.ones(3)] * 2, dtype) == check.passed == (warning is None)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_fault_behind_another_error_is_raised():
    error = ValueError("the layer failed")
    raise_if_fault(error)
    error.__cause__ = RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED")
    raise_if_fault(error, unless="NOT_SUPPORTED")
    with pytest.raises(RuntimeError, match="CUDA error"):
        raise_if_fault(error)
