"""A checkpoint with a vision tower trains on text, and keeps all of its weights."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import abreast
from abreast import InputError
from abreast.rollout.vllm_weights import export_weights
from tests import multimodal, runs, tiny
from tests.checkpoint.test_formats import rewrite_as_release_0_2
from tests.parallel.cases import ADAM

pytestmark = pytest.mark.slow

TOKENS = range(10, 30)
family = pytest.mark.parametrize("family", multimodal.FAMILIES)


def lora():
    return {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")}


def assert_same_model(actual, expected):
    torch.testing.assert_close(
        tiny.log_probs(actual.eval(), TOKENS), tiny.log_probs(expected, TOKENS), atol=1e-4, rtol=0
    )


@family
def test_the_saved_model_has_its_class_its_tower_and_its_processor(family):
    trainer = runs.sft(None, multimodal.saved(family, "base"), max_steps=1, save_strategy="steps")
    trainer.train()
    trainer.save_model("saved")
    assert load_file("saved/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    for folder in ("saved", "out/checkpoint-1"):
        assert json.loads(Path(folder, "preprocessor_config.json").read_text()) == multimodal.PROCESSOR
        assert runs.digest(runs.weights(multimodal.load(folder))) == runs.digest(runs.weights(trainer.model))
    before, after = runs.weights(multimodal.load("base")), runs.weights(trainer.model)
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and not any("vis" in name for name in changed)


@family
def test_an_adapter_acts_on_the_original_checkpoint_and_trains_on_from_its_folder(family):
    trainer = runs.grpo(
        None,
        multimodal.saved(family, "base"),
        lora(),
        beta=0.1,
        max_steps=1,
        learning_rate=1.0,
        router_aux_loss_coef=0.0,
    )
    assert runs.outcome(trainer).steps("kl") == [0]
    trainer.save_model("adapter")
    assert not torch.allclose(tiny.log_probs(trainer.model, TOKENS), tiny.log_probs(multimodal.load("base"), TOKENS))
    assert_same_model(peft.PeftModel.from_pretrained(multimodal.load("base"), "adapter"), trainer.model)
    assert_same_model(runs.sft(None, "adapter").model, trainer.model)

    state_dict = dict(export_weights(trainer.model, torch.float32))
    assert state_dict.keys() == load_file("base/model.safetensors").keys()
    served = type(multimodal.load("base")).from_pretrained(None, config=trainer.model.config, state_dict=state_dict)
    assert_same_model(served, trainer.model)


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_an_adapter_of_the_text_only_class_keeps_its_effect(family, caplog):
    text_only = transformers.AutoModelForCausalLM.from_pretrained(multimodal.saved(family, "base"))
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    text_only.name_or_path = "base"
    adapted = peft.get_peft_model(text_only, config).eval()
    adapted.save_pretrained("adapter")
    assert_same_model(runs.sft(None, "adapter").model, adapted)
    assert "adapts only the text-only class" in caplog.text


def test_an_adapter_that_does_not_fit_its_base_is_refused():
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny.saved(tiny.model(), "base"))
    peft.get_peft_model(base, lora()["peft_config"]).save_pretrained("adapter")
    tiny.saved(tiny.model(num_hidden_layers=3), "base")
    with pytest.raises(InputError, match=r"adapter does not fit LlamaForCausalLM.*layers\.2"):
        runs.sft(None, "adapter")


@family
def test_a_reference_and_a_value_head_take_the_whole_checkpoint(family):
    base = multimodal.saved(family, "base")
    dpo = runs.preferring("DPO", None, base, {"ref_model": Path(base)}, max_steps=1)
    assert type(dpo.ref_model) is type(multimodal.load(base))
    assert runs.outcome(dpo).steps("rewards/margins") == [pytest.approx(0, abs=1e-5)]

    ppo = runs.ppo(None, base, max_steps=1, learning_rate=0.01)
    ppo.train()
    ppo.save_model("ppo")
    assert_same_model(multimodal.load("ppo"), ppo.model.pretrained_model)
    again = abreast.AutoModelForCausalLMWithValueHead.from_pretrained("ppo")
    assert torch.equal(again.v_head.summary.weight, ppo.model.v_head.summary.weight)


def test_a_reward_model_keeps_every_weight_or_is_refused():
    trainer = runs.preferring("Reward", None, multimodal.saved("qwen3_5", "base"), max_steps=1)
    backbone, original = runs.weights(trainer.model.model), runs.weights(multimodal.load("base").model)
    assert runs.digest(backbone) == runs.digest(original)
    trainer.train()
    trainer.save_model("scorer")
    grpo = runs.grpo(None, None, {"reward_funcs": "scorer"}, max_steps=1)
    assert runs.outcome(grpo).steps("reward_std")[0] > 0
    with pytest.raises(InputError, match="no sequence classifier for qwen3_vl"):
        runs.preferring("Reward", None, multimodal.saved("qwen3_vl", "other"))


def test_a_template_that_only_the_processor_has_is_used_and_a_replaced_one_is_not_saved():
    base = multimodal.saved("qwen3_vl", "base")
    Path("base/chat_template.jinja").unlink()
    Path("base/chat_template.json").write_text(json.dumps({"chat_template": tiny.TEMPLATE}))
    runs.sft(None, base, {"processing_class": None}).save_model("kept")
    assert transformers.AutoTokenizer.from_pretrained("kept").chat_template == tiny.TEMPLATE
    assert Path("kept/chat_template.json").exists()

    Path("own.jinja").write_text(f"<|bos|>{tiny.TEMPLATE}")
    runs.sft(None, base, {"processing_class": None}, chat_template_path="own.jinja").save_model("replaced")
    assert not Path("replaced/chat_template.json").exists()


@pytest.mark.parametrize(("family", "kind"), [("qwen3_5", "full"), ("llama4", "synced"), ("qwen3_5", "lora")])
def test_a_checkpoint_of_the_text_only_class_resumes_under_the_whole_one(family, kind):
    def make(model, out):
        synced = {"sync_ref_model": True, "ref_model_sync_steps": 1} if kind == "synced" else {}
        options = {"max_steps": 3, "output_dir": out, "save_strategy": "steps", "save_steps": 2, **synced, **ADAM}
        return runs.preferring("DPO", None, model, lora() if kind == "lora" else None, **options)

    base = multimodal.saved(family, "base")
    earlier = make(transformers.AutoModelForCausalLM.from_pretrained(base), "earlier")
    expected, checkpoint = runs.outcome(earlier), rewrite_as_release_0_2(Path("earlier/checkpoint-2"))
    trainer = make(base, "later")
    actual = runs.outcome(trainer, resume_from_checkpoint=checkpoint)
    assert actual.steps("grad_norm") == pytest.approx(expected.steps("grad_norm"), rel=1e-4)
    assert_same_model(trainer.model, earlier.model)
    assert len(actual.end) > len(expected.end)
    if kind != "synced":
        with pytest.raises(InputError, match="belongs to another run"):
            make(multimodal.saved(family, "other", seed=1), "refused").train(resume_from_checkpoint=checkpoint)
