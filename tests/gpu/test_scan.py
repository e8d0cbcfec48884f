"""The recurrence's kernels against a token-by-token loop: the chunks, the decoding step, and flash-linear-attention."""

import importlib.util
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import normalize

from abreast.model.kernels import scan
from tests.gpu.watching import cuda, warnings_from_now

KINDS = ["delta", "channel decay", "state space"]
LENGTHS = [3, 150, 1, 64, 65]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def arguments(kind, tokens, states, dtype=torch.float32, device="cpu", widths=(12, 40)):
    """`ScanInputs` with grouped heads, and states."""
    generator, (key_dim, value_dim) = torch.Generator().manual_seed(0), widths

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device)

    query, key, value = (random(tokens, *shape).to(dtype) for shape in ((2, key_dim), (2, key_dim), (4, value_dim)))
    log_decay = -(random(tokens, 4, key_dim if kind == "channel decay" else 1) * 2 - 3).exp()
    beta = None if kind == "state space" else random(tokens, 4, 1).sigmoid().to(dtype)
    return scan.ScanInputs(query, key, value, log_decay, beta), random(states, 4, key_dim, value_dim)


def token_by_token(query, key, value, log_decay, beta, initial, lengths):
    query, key = (part.float().repeat_interleave(value.shape[1] // key.shape[1], 1) for part in (query, key))
    if beta is not None:
        query, key = normalize(query, dim=-1) * key.shape[-1] ** -0.5, normalize(key, dim=-1)
    outputs, finals, tokens = [], [], itertools.count()
    for state, length in zip(initial, lengths, strict=True):
        for token in itertools.islice(tokens, length):
            state = state * log_decay[token].exp()[..., None]
            recalled = (key[token][..., None] * state).sum(1)
            update = value[token] if beta is None else beta[token] * (value[token] - recalled)
            state = state + key[token][..., None] * update[:, None]
            outputs.append((query[token][..., None] * state).sum(1))
        finals.append(state)
    return torch.stack(outputs).to(value.dtype), torch.stack(finals)


def with_gradients(function, inputs, initial):
    leaves = [tensor.requires_grad_() for tensor in (*inputs, initial) if tensor is not None]
    outputs = function(inputs, initial)
    return [*outputs, *torch.autograd.grad(sum(output.float().square().sum() for output in outputs), leaves)]


def error_of_scan(kind, dtype=torch.float32, device="cpu", **options):
    """The largest relative error among the outputs, the states and all gradients."""
    given, sequences = (
        arguments(kind, sum(LENGTHS), len(LENGTHS), dtype, device, **options),
        scan.Sequences(LENGTHS, device),
    )
    actual = with_gradients(lambda inputs, initial: scan.scan(inputs, initial, sequences), *given)
    expected = with_gradients(lambda inputs, initial: token_by_token(*inputs, initial, LENGTHS), *given)
    return max(((a - e).float().norm() / e.float().norm()).item() for a, e in zip(actual, expected, strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_chunks_give_the_recurrence_and_its_gradients(kind):
    assert error_of_scan(kind) < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_advances_only_the_rows_that_commit(kind):
    inputs, state = arguments(kind, 3, 3)
    expected, advanced = token_by_token(*inputs, state, [1] * 3)
    advanced[1] = state[1]
    torch.testing.assert_close(scan.scan_step(*inputs, state, torch.tensor([1, 0, 1])), expected, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(state, advanced)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_steps_triton_kernel_is_its_twin_and_compiles(kind):
    from tests.triton_kernels import assert_compiles, assert_matches_twin

    def make_arguments(dtype, **options):
        inputs, state = arguments(kind, 3, 3, dtype, DEVICE, **options)
        return *inputs, state, torch.tensor([1, 0, 1], device=DEVICE)

    assert_matches_twin(scan.scan_step, *make_arguments(torch.float32))
    assert_compiles(scan.scan_step, lambda dtype: make_arguments(dtype, widths=(128, 128)))


def install_stand_in(calls, error=1.0):
    """The three functions of flash-linear-attention 0.6, with those of its arguments and shapes that are used."""

    def run(name, q, k, v, g, beta, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu):
        assert output_final_state and len(q) == 1 and q.dtype == k.dtype == v.dtype
        assert g.shape == (k.shape if name == "chunk_kda" else v.shape[:3]) and initial_state.dtype == torch.float32
        assert cu_seqlens.is_cuda and cu_seqlens_cpu.is_cpu and (beta is None or beta.shape == v.shape[:3])
        calls.append(name)
        log_decay, beta = g[0].reshape(*v.shape[1:3], -1), None if beta is None else beta[0, ..., None]
        sequences = scan.Sequences(cu_seqlens_cpu.diff().tolist(), v.device)
        initial_state = error * initial_state + (1 - error) * initial_state.detach()
        output, final = scan.chunked_scan(q[0], k[0], v[0], log_decay, beta, initial_state, sequences)
        return output[None], final

    def delta_rule(name):
        return lambda *, use_qk_l2norm_in_kernel, **given: use_qk_l2norm_in_kernel and run(name, **given)

    ops = {name: delta_rule(name) for name in ("chunk_gated_delta_rule", "chunk_kda")}
    ops["chunk_simple_gla"] = lambda *, scale, **given: scale == 1 and run("chunk_simple_gla", beta=None, **given)
    sys.modules["fla"] = SimpleNamespace(ops=SimpleNamespace(**ops), __spec__=object())


@pytest.mark.parametrize("error", [1.0, 0.0], ids=["right", "no gradient for the state"])
@pytest.mark.slow
def test_flash_linear_attention_is_used_where_it_passes_its_check(error, gpu):
    def work(device):
        calls, logged = [], warnings_from_now()
        install_stand_in(calls, error)
        return max(error_of_scan(kind, torch.bfloat16, device.name) for kind in KINDS), calls, logged

    worst, calls, logged = gpu(work)
    assert worst < 0.02
    if error == 1:
        assert (calls, logged) == (2 * ["chunk_gated_delta_rule"] + 2 * ["chunk_kda"] + 2 * ["chunk_simple_gla"], [])
    else:
        assert calls == ["chunk_gated_delta_rule"] and "flash-linear-attention is off" in logged[0]


@pytest.mark.parametrize("device", [cuda])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs flash-linear-attention")
def test_the_real_flash_linear_attention_passes_its_check(kind, device, caplog):
    assert error_of_scan(kind, torch.bfloat16, "cuda", widths=(128, 128)) < 0.03
    assert "is off" not in caplog.text
