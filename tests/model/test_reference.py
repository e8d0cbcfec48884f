"""The reference model: what it copies, what it shares, and how it follows the policy."""

import peft
import pytest
import torch

from abreast import InputError, create_reference_model
from abreast.model.network import Reference
from abreast.model.probe import probe_policy
from tests import tiny
from tests.model.plain import branching_samples


def log_probs(policy):
    with policy.running(learn=False):
        return policy.score(branching_samples()).log_probs


def shared_names(model, other):
    return {name for name, weight in model.named_parameters() if weight is other.get_parameter(name)}


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_shares_frozen_weights_and_moves_only_when_synced(lora):
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(r=2)) if lora else tiny.model()
    policy = probe_policy(model)
    reference, before = Reference(policy), log_probs(policy)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    initial = {name: weight.detach().clone() for name, weight in trained.items()}
    assert shared_names(model, reference.policy.model) == dict(model.named_parameters()).keys() - trained.keys()

    for weight in trained.values():
        weight.data += 0.1
    assert not torch.allclose(log_probs(policy), before)
    assert torch.equal(log_probs(reference.policy), before)

    reference.sync(0.25)
    torch.testing.assert_close(reference.state_dict(), {name: weight + 0.025 for name, weight in initial.items()})
    reference.load_state_dict(initial)
    assert torch.equal(log_probs(reference.policy), before)


@pytest.mark.parametrize("pattern", [None, "model.layers.{layer}"])
def test_shared_layers_are_frozen_in_the_policy_too(pattern):
    model = tiny.model()
    reference = create_reference_model(model, 1, pattern)
    expected = {name for name, _ in model.named_parameters() if "embed_tokens" in name or "layers.0." in name}
    assert shared_names(model, reference) == expected
    assert {name for name, weight in model.named_parameters() if not weight.requires_grad} == expected
    assert not any(weight.requires_grad for weight in reference.parameters())
    with pytest.raises(InputError, match="no such layer"):
        create_reference_model(model, 2, pattern)
