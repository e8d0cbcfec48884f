"""Flat tokens, shared prefixes and the chunked head, against each model's own forward pass."""

import dataclasses

import numpy as np
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from abreast.data.sample import Sample
from abreast.model import causal, head, probe, products
from abreast.model.layout import lay_out
from tests import tiny

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
PREFIX = 7


def forest():
    """Sequences that share a prefix, and some of them more."""
    draw = np.random.default_rng(0)
    common = draw.integers(5, tiny.VOCABULARY, 30)
    texts = [
        np.concatenate([common[:n], draw.integers(5, tiny.VOCABULARY, m)])
        for n, m in [(30, 9), (30, 1), (24, 5), (PREFIX, 12)]
    ]
    return [
        Sample.of(text, (np.arange(len(text)) > PREFIX) & (np.arange(len(text)) % 5 != 2))
        for text in [*texts, texts[0]]
    ]


def small_tiles(monkeypatch):
    """Several tiles and a short last one. Some are kept for the backward pass, and some computed again."""
    monkeypatch.setattr(head, "TILE", dict.fromkeys(head.TILE, 0))
    monkeypatch.setattr(head, "NARROWEST", 70)
    monkeypatch.setattr(head, "KEPT", 4000)


def objective(log_probs, entropy):
    return (log_probs * torch.linspace(-1, 1, len(log_probs)).to(log_probs)).sum() + 0.3 * entropy.sum()


def gradients(model):
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    return found


def assert_like_plain(policy):
    sequences, model = forest(), policy.model
    rows = torch.cat([tiny.log_probs(model, s.tokens, policy.temperature)[s.loss_positions] for s in sequences])
    targets = torch.as_tensor(np.concatenate([s.targets for s in sequences]), device=rows.device).long()
    picked, entropy = rows.gather(1, targets[:, None])[:, 0], -(rows.exp() * rows).sum(-1)
    objective(picked, entropy).backward()
    expected = gradients(model)

    with policy.running(learn=True):
        prefix = policy.prefix(sequences[0].tokens[:PREFIX]) if policy.packed else None
        parts = [policy.score(batch, prefix) for batch in (sequences[:3], sequences[3:])]
        got = [torch.cat([getattr(part, name) for part in parts]) for name in ("log_probs", "entropy", "correct")]
        objective(*got[:2]).backward()
        if prefix:
            torch.autograd.backward(*prefix.reached())

    torch.testing.assert_close(got[:2], [picked, entropy], atol=5e-5, rtol=1e-5)
    assert got[2].tolist() == (rows.argmax(-1) == targets).tolist()
    largest = max(gradient.abs().max().item() for gradient in expected.values())
    torch.testing.assert_close(gradients(model), expected, atol=2e-5 * largest, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*tiny.FLAT, *tiny.PADDED])
def test_scores_and_gradients_are_those_of_a_plain_forward_pass(kind, device, monkeypatch, caplog):
    small_tiles(monkeypatch)
    monkeypatch.setattr(products, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(causal, "STRIPE", 4)
    with caplog.at_level("INFO", "abreast"):
        policy = probe.serve(tiny.model(kind).to(device))
    assert policy.head.linear is not None
    assert policy.packed == (kind in tiny.FLAT) == ("padded path" not in caplog.text)
    assert_like_plain(dataclasses.replace(policy, temperature=0.7))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_activation_checkpointing_computes_each_block_twice_and_changes_nothing(kind):
    policy = dataclasses.replace(probe.serve(tiny.model(kind)), recompute_every=1)
    assert_like_plain(policy)

    calls = []
    next(m for name, m in policy.model.named_modules() if name.endswith(".0.mlp")).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    with policy.running(learn=True):
        policy.score(forest()).log_probs.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("options", "chunked"),
    [({}, True), ({"modules_to_save": ["lm_head"]}, True), ({"target_modules": ["v_proj", "lm_head"]}, False)],
)
def test_adapters(options, chunked):
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    policy = probe.serve(peft.get_peft_model(tiny.model(), config))
    assert (policy.packed, policy.head.linear is not None) == (True, chunked)
    assert_like_plain(dataclasses.replace(policy, recompute_every=1))


def test_a_model_that_bends_its_logits_in_its_own_way_keeps_them_whole():
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.relu()))
    policy = probe.serve(model)
    assert policy.head.linear is None
    assert_like_plain(policy)


def test_a_model_that_mixes_tokens_outside_attention_is_found_out():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    policy = probe.serve(model)
    assert not policy.packed
    assert_like_plain(policy)


def test_the_model_is_handed_back_as_it_was():
    model = tiny.model().train()
    policy = dataclasses.replace(probe.serve(model), recompute_every=1)
    with policy.running(learn=True):
        assert not model.training
    assert (model.training, model.config._attn_implementation) == (True, "eager")
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def test_logits_never_exist_whole(monkeypatch):
    small_tiles(monkeypatch)
    policy, sequences = probe.serve(tiny.model()), forest()
    with torch.profiler.profile(record_shapes=True) as profile, policy.running(learn=True):
        policy.score(sequences).log_probs.sum().backward()
    places = sum(len(sequence.loss_positions) for sequence in sequences)
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if places in shape}
    assert max(shape[-1] for shape in shapes if shape[-1] != places) == 70


@given(st.lists(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=5), min_size=1, max_size=6))
def test_a_layout_holds_each_shared_start_once(words):
    sequences = [np.repeat(np.array(word, np.int32), 16) for word in words]
    layout = lay_out(sequences, start=3)
    assert len(layout.tokens) == 16 * len({tuple(word[: n + 1]) for word in words for n in range(len(word))})
    for sequence, path in zip(sequences, layout.paths, strict=True):
        assert layout.tokens[path].tolist() == sequence.tolist()
        assert layout.positions[path].tolist() == list(range(3, 3 + len(sequence)))


@pytest.mark.parametrize("kind", tiny.FLAT)
def test_llama_and_its_kin_take_the_lean_block(kind):
    assert probe.serve(tiny.model(kind)).fused == (kind in ("llama", "mistral", "qwen2", "qwen3"))


@pytest.mark.parametrize("rows", [0, 1, 130])
def test_products_are_torchs_whatever_the_strides(rows):
    matrix, bias, inputs = torch.randn(400, 400), torch.randn(400), torch.randn(400, rows).T
    for weights in (matrix, matrix.T, torch.randn(400, 800)[:, ::2]):
        torch.testing.assert_close(
            products.product(inputs, weights, bias), inputs @ weights.T + bias, atol=2e-4, rtol=0
        )


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_add_up_by_either_kernel_in_place_or_not(wide, sharded, monkeypatch):
    monkeypatch.setattr(products, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(products, "WIDE_VECTORS", wide)
    assert_like_plain(dataclasses.replace(probe.serve(tiny.model()), sharded=sharded))


def test_the_head_makes_no_second_gradient_of_a_tied_weight():
    policy = probe.serve(tiny.model(tie_word_embeddings=True))
    with policy.running(learn=True):
        policy.score(forest()).log_probs.sum().backward()
        with pytest.MonkeyPatch.context() as patch, torch.profiler.profile(profile_memory=True) as profile:
            small_tiles(patch)
            policy.score(forest()[3:4]).log_probs.sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < policy.head.linear.weight.nbytes


@pytest.mark.parametrize("tied", [False, True])
def test_a_hook_on_a_weights_gradient_still_decides_it(tied, monkeypatch):
    monkeypatch.setattr(products, "LEAST_ELEMENTS", 1)
    policy = probe.serve(tiny.model(tie_word_embeddings=tied))
    weights = [weight for weight in policy.model.parameters() if weight.ndim == 2]
    for weight in weights:
        weight.register_hook(lambda gradient: gradient * (torch.arange(len(gradient)) % 2)[:, None])
    with policy.running(learn=True):
        policy.score(forest()).log_probs.sum().backward()
    assert [(weight.grad[::2].any(), weight.grad[1::2].any()) for weight in weights] == [(False, True)] * len(weights)
