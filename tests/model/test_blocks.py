"""Which modules get a fused forward, and that it changes nothing: with adapters, 4-bit weights, hooks and tiles."""

import dataclasses
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers

from abreast.data.sample import Sample
from abreast.model.kernels import anatomy, projections, tiles
from abreast.model.probe import probe_policy
from tests import tiny
from tests.model.plain import assert_policy_matches_plain, assert_same_gradients, branching_samples, pop_gradients

WHOLE = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "glm4", "olmo2", "smollm3"]
PARTS = {"granite": "attention mlp norm", "mixtral": "block attention norm", "cohere": "mlp"}


def with_lora(model, **options):
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


def gradients(policy, samples=None):
    torch.manual_seed(0)
    with policy.running(learn=True):
        policy.score(samples or branching_samples()).log_probs.sum().backward()
    return pop_gradients(policy.model)


@pytest.mark.parametrize("kind", [*WHOLE, *PARTS])
def test_a_family_is_served_by_what_its_blocks_are_made_of(kind):
    block = tiny.model(kind).model.layers[0]
    found = {
        "block": anatomy.block_layout(block),
        "attention": anatomy.is_rotary_attention(block.self_attn),
        "mlp": anatomy.is_gated_mlp(block.mlp),
        "norm": any(map(anatomy.norm_kind, block.children())),
    }
    assert " ".join(part for part in found if found[part]) == PARTS.get(kind, "block attention mlp norm")


def test_a_forward_that_does_anything_more_is_left_alone():
    olmo = transformers.models.olmo.modeling_olmo
    assert not anatomy.is_rotary_attention(olmo.OlmoAttention(olmo.OlmoConfig(hidden_size=32, clip_qkv=1e9), 0))

    class Halved(type(tiny.model().model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x)) / 2

    assert not anatomy.is_gated_mlp(Halved(tiny.model().config))


@pytest.mark.parametrize("kind", ["qwen2", "gemma3_text", "phi3", "glm4", "olmo2"])
def test_lora_is_fused_and_gives_pefts_gradients(kind):
    policy = probe_policy(with_lora(tiny.model(kind)))
    assert_policy_matches_plain(policy)
    with mock.patch.object(peft.tuners.lora.Linear, "forward", side_effect=AssertionError):
        assert gradients(policy)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"target_modules": ["q_proj"]}], ids=str)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_other_adapters_give_pefts_gradients(options):
    assert_policy_matches_plain(probe_policy(with_lora(tiny.model(), **options)))


def test_lora_dropout_draws_what_peft_draws():
    policy = dataclasses.replace(probe_policy(with_lora(tiny.model(), lora_dropout=0.3)), dropout=True)
    samples = [Sample.of(np.arange(5, 25), np.arange(20) > 0)]  # so that the last block skips no token
    assert_same_gradients(gradients(policy, samples), gradients(dataclasses.replace(policy, fused=False), samples))


def test_4_bit_weights_give_bitsandbytes_gradients(tmp_path):
    tiny.model(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path)
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantization)
    for module in model.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # or it would round the plain pass to bf16
    policy = probe_policy(with_lora(model))
    assert projections.Projection.of(model.model.layers[0].mlp.up_proj, torch.float32).is_4bit and policy.fused
    assert_policy_matches_plain(policy)


@pytest.mark.parametrize("kind", ["qwen3", "olmo2", "phi3"])
def test_a_hook_on_any_module_fires_and_takes_effect(kind):
    policy = probe_policy(with_lora(tiny.model(kind)))
    names = [name for name, _ in policy.model.named_modules() if ".layers.1" in name]

    def scale(_, __, output):
        return (1.5 * output[0], *output[1:]) if isinstance(output, tuple) else 1.5 * output

    for name in names:
        with policy.model.get_submodule(name).register_forward_hook(scale):
            assert_policy_matches_plain(policy)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("recompute_every", [0, 1])
def test_the_mlp_in_tiles_gives_the_same_gradients(lora, recompute_every, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_TILE_TOKENS", 7)
    policy = probe_policy(with_lora(tiny.model()) if lora else tiny.model())
    policy, lengths = dataclasses.replace(policy, small_tiles=True, recompute_every=recompute_every), []
    assert_policy_matches_plain(policy)

    mlp = next(module for name, module in policy.model.named_modules() if name.endswith("0.mlp"))
    mlp.down_proj.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    whole = gradients(dataclasses.replace(policy, small_tiles=False, recompute_every=0))
    (tokens,) = lengths
    assert_same_gradients(gradients(policy), whole)
    assert (max(lengths[1:]), sum(lengths[1:])) == (7, 2 * tokens)


def test_dropout_in_a_tile_repeats_in_the_backward_pass(monkeypatch):
    monkeypatch.setattr(tiles, "MIN_TILE_TOKENS", 3)
    inputs, dropout = torch.ones(10, 20, requires_grad=True), torch.nn.Dropout(0.5)
    output = tiles.in_tiles(dropout, dropout, inputs)
    output.sum().backward()
    assert torch.equal(inputs.grad, output) and not torch.equal(output[:3], output[3:6])
