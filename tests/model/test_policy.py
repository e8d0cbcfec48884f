"""A policy's outputs and gradients, on every path, against the model's own forward pass."""

import dataclasses

import peft
import pytest
import torch

from abreast.model.kernels import attention, linear
from abreast.model.network import Outputs
from abreast.model.probe import probe_policy
from abreast.model.value_head import AutoModelForCausalLMWithValueHead
from tests import tiny
from tests.model.plain import (
    PREFIX_LENGTH,
    assert_policy_matches_plain,
    assert_same_gradients,
    branching_samples,
    pop_gradients,
    use_small_tiles,
)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [*tiny.PACKED, *tiny.PADDED])
def test_scores_and_gradients_are_those_of_a_plain_forward_pass(kind, device, monkeypatch, caplog):
    use_small_tiles(monkeypatch)
    monkeypatch.setattr(linear, "ONEDNN_MIN_ELEMENTS", 1)
    monkeypatch.setattr(attention, "QUERY_CHUNK", 4)
    with caplog.at_level("INFO", "abreast"):
        policy = probe_policy(tiny.model(kind).to(device))
    assert policy.head.linear is not None
    assert policy.packed == (kind in tiny.PACKED) == ("padded path" not in caplog.text)
    assert policy.fused == policy.packed
    assert_policy_matches_plain(dataclasses.replace(policy, temperature=0.7))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bloom"])
def test_activation_checkpointing_computes_each_block_twice_and_changes_nothing(kind):
    policy = dataclasses.replace(probe_policy(tiny.model(kind)), recompute_every=1)
    assert_policy_matches_plain(policy)

    calls = []
    first_mlp = next(module for name, module in policy.model.named_modules() if name.endswith(".0.mlp"))
    first_mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    with policy.running(learn=True):
        policy.score(branching_samples()).log_probs.sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("options", "tiled"),
    [({}, True), ({"modules_to_save": ["lm_head"]}, True), ({"target_modules": ["v_proj", "lm_head"]}, False)],
)
def test_an_adapter_keeps_the_packed_path_and_unless_it_adapts_the_head_the_tiles(options, tiled):
    config = peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options)
    policy = probe_policy(peft.get_peft_model(tiny.model(), config))
    assert (policy.packed, policy.head.linear is not None) == (True, tiled)
    assert_policy_matches_plain(dataclasses.replace(policy, recompute_every=1))


def test_a_model_that_transforms_its_logits_in_its_own_way_computes_them_whole():
    model = tiny.model()
    model.register_forward_hook(lambda _, __, output: setattr(output, "logits", output.logits.relu()))
    policy = probe_policy(model)
    assert policy.head.linear is None
    assert_policy_matches_plain(policy)


def test_a_model_that_mixes_tokens_outside_attention_is_padded():
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    policy = probe_policy(model)
    assert not policy.packed
    assert_policy_matches_plain(policy)


def test_the_model_is_restored_after_a_pass():
    model = tiny.model().train()
    policy = dataclasses.replace(probe_policy(model), recompute_every=1)
    with policy.running(learn=True):
        assert not model.training
    assert (model.training, model.config._attn_implementation) == (True, "eager")
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())


def test_logits_never_exist_whole(monkeypatch):
    use_small_tiles(monkeypatch)
    policy, samples = probe_policy(tiny.model()), branching_samples()
    with torch.profiler.profile(record_shapes=True) as profile, policy.running(learn=True):
        policy.score(samples).log_probs.sum().backward()
    num_targets = sum(len(sample.loss_positions) for sample in samples)
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes if num_targets in shape}
    assert max(shape[-1] for shape in shapes if shape[-1] != num_targets) == 70


@pytest.mark.parametrize("avx512", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_add_up_by_either_kernel_in_place_or_not(avx512, sharded, monkeypatch):
    monkeypatch.setattr(linear, "ONEDNN_MIN_ELEMENTS", 1)
    monkeypatch.setattr(linear, "HAS_AVX512", avx512)
    assert_policy_matches_plain(dataclasses.replace(probe_policy(tiny.model()), sharded=sharded))


def test_the_head_makes_no_second_gradient_of_a_tied_weight():
    policy = probe_policy(tiny.model(tie_word_embeddings=True))
    with policy.running(learn=True):
        policy.score(branching_samples()).log_probs.sum().backward()
        with pytest.MonkeyPatch.context() as patch, torch.profiler.profile(profile_memory=True) as profile:
            use_small_tiles(patch)
            policy.score(branching_samples()[3:4]).log_probs.sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < policy.head.linear.weight.nbytes


@pytest.mark.parametrize("tied", [False, True])
def test_a_hook_on_a_weights_gradient_still_applies(tied, monkeypatch):
    monkeypatch.setattr(linear, "ONEDNN_MIN_ELEMENTS", 1)
    policy = probe_policy(tiny.model(tie_word_embeddings=tied))
    weights = [weight for weight in policy.model.parameters() if weight.ndim == 2]
    for weight in weights:
        weight.register_hook(lambda gradient: gradient * (torch.arange(len(gradient)) % 2)[:, None])
    with policy.running(learn=True):
        policy.score(branching_samples()).log_probs.sum().backward()
    assert [(weight.grad[::2].any(), weight.grad[1::2].any()) for weight in weights] == [(False, True)] * len(weights)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_a_value_head_gives_the_values_of_the_models_own_forward_pass(kind):
    wrapper, samples = AutoModelForCausalLMWithValueHead(tiny.model(kind)), branching_samples()
    values = [wrapper(torch.tensor(s.tokens[None]).long())[2][0, s.loss_positions] for s in samples]
    expected = torch.cat(values)
    expected.square().sum().backward()
    expected_gradients = pop_gradients(wrapper)

    policy = dataclasses.replace(probe_policy(wrapper.pretrained_model), valued=True)
    with policy.running(learn=True):
        prefix = policy.prefix(samples[0].tokens[:PREFIX_LENGTH]) if policy.packed else None
        actual = policy.score(samples, prefix).values
        actual.square().sum().backward()
        if prefix:
            torch.autograd.backward(*prefix.gradients())
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-5)
    assert_same_gradients(pop_gradients(wrapper), expected_gradients)


@pytest.mark.parametrize("packed", [False, True])
def test_routing_counts_a_shared_token_for_each_sample_and_padding_for_none(packed):
    model, samples = tiny.model("mixtral"), branching_samples()
    outputs = [model(torch.tensor(s.tokens[None]).long(), output_router_logits=True) for s in samples]
    probabilities = torch.cat([logits for output in outputs for logits in output.router_logits]).softmax(-1)

    policy = dataclasses.replace(probe_policy(model), routed=True, packed=packed)
    with policy.running(learn=False):
        routing = policy.score(samples).routing
    assert routing.decisions == len(probabilities)
    assert routing.choices.tolist() == probabilities.topk(2).indices.flatten().bincount().tolist()
    torch.testing.assert_close(routing.probabilities, probabilities.sum(0))


def test_outputs_that_are_not_computed_are_empty():
    policy = probe_policy(tiny.model())
    with policy.running(learn=False):
        outputs = policy.score(branching_samples())
    assert (len(outputs.values), len(outputs.mean_logit), len(outputs.collision), outputs.routing) == (0, 0, 0, None)

    log_probs, entropy, *others, routing, rerouted = Outputs.of(outputs.log_probs, outputs.entropy)
    assert log_probs is outputs.log_probs and entropy is outputs.entropy
    assert ([len(tensor) for tensor in others], routing, rerouted) == ([0] * 5, None, None)


def test_a_users_hook_inside_a_fused_block_still_fires():
    policy = probe_policy(tiny.model())
    first, second = policy.model.model.layers
    for module in (first.mlp, second.input_layernorm, second.self_attn.v_proj):
        module.register_forward_hook(lambda _, __, output: 2 * output)
    assert policy.fused
    assert_policy_matches_plain(policy)
