"""Experts by grouped products, and the sampler's routing in training."""

import dataclasses

import peft
import pytest
import torch

from abreast.model.probe import probe_policy
from abreast.model.routing import find_routers
from abreast.rollout.sources import Completion
from tests import tiny
from tests.model.plain import assert_policy_matches_plain, assert_same_gradients, branching_samples, pop_gradients
from tests.rollout.test_sampler import PARAMS, complete

KINDS = ["mixtral", "gpt_oss", "llama4_text"]


def with_adapted_experts(kind):
    model = tiny.model(kind)
    if kind != "llama4_text":
        model.set_experts_implementation("grouped_mm")
    weights = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=3, target_modules=[], target_parameters=weights, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def operators(policy):
    with torch.profiler.profile(record_shapes=True) as profile, policy.running(learn=True):
        policy.score(branching_samples()).log_probs.sum().backward()
    policy.model.zero_grad()
    return profile.events()


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_on_the_experts_is_never_added_to_their_weights(kind, caplog):
    policy = probe_policy(with_adapted_experts(kind))
    assert policy.fused, caplog.text
    assert_policy_matches_plain(dataclasses.replace(policy, recompute_every=1))
    fused, plain = ({event.name for event in operators(dataclasses.replace(policy, fused=on))} for on in (True, False))
    assert "aten::_grouped_mm" in fused and "aten::baddbmm" in plain - fused


def test_llama_4_runs_only_the_chosen_experts():
    assert "aten::_grouped_mm" in {event.name for event in operators(probe_policy(tiny.model("llama4_text")))}


def sample(policy):
    completions = [Completion.from_sequence(sequence, PARAMS) for sequence in complete(policy)]
    return [completion.to_sample(completion.generated) for completion in completions]


def score(policy, samples):
    with policy.running(learn=True):
        outputs = policy.score(samples)
        outputs.log_probs.sum().backward()
    return outputs, pop_gradients(policy.model)


@pytest.mark.parametrize("kind", [*KINDS, "qwen4_moe_text"])
def test_replaying_the_routers_own_choices_changes_nothing(kind):
    plain = probe_policy(tiny.model(kind))
    policy = dataclasses.replace(plain, sampler_routing="replay", recompute_every=1)
    samples = sample(policy)
    (replayed, gradients), (expected, expected_gradients) = score(policy, samples), score(plain, samples)
    assert replayed.rerouted.tolist() == [0] * len(replayed.log_probs) and expected.rerouted is None
    torch.testing.assert_close(replayed.log_probs, expected.log_probs)
    assert_same_gradients(gradients, expected_gradients)


def test_replay_holds_to_the_samplers_experts_after_the_router_has_changed():
    """One layer, so that a token's output depends on its own experts alone."""
    policy = dataclasses.replace(probe_policy(tiny.model("mixtral", num_hidden_layers=1)), sampler_routing="replay")
    samples, ((router, _),) = sample(policy), find_routers(policy.model).items()
    router.weight.data.neg_()  # now it prefers the other two of its four experts
    (replayed, gradients), (compared, _) = (
        score(dataclasses.replace(policy, sampler_routing=mode, recompute_every=1), samples)
        for mode in ("replay", "compare")
    )
    assert replayed.rerouted.min() == compared.rerouted.min() == 1
    assert not torch.allclose(replayed.log_probs, compared.log_probs, atol=0.1)

    def force(positions, experts):
        def hook(_, __, output):
            logits, _, own = output
            chosen = own.index_put((torch.as_tensor(positions).long(),), torch.as_tensor(experts[:, 0]).long())
            return logits, logits.gather(1, chosen).softmax(-1), chosen

        return router.register_forward_hook(hook)

    expected = []
    for one in samples:
        with force(one.loss_positions, one.per_token["experts"]):
            expected.append(tiny.log_probs(policy.model, one.tokens)[one.loss_positions, one.targets])
    torch.cat(expected).sum().backward()
    torch.testing.assert_close(replayed.log_probs, torch.cat(expected), atol=5e-5, rtol=1e-5)
    assert_same_gradients(gradients, pop_gradients(policy.model))
