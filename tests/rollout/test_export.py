"""What a server is sent must load as a plain checkpoint, and compute what the policy does."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from abreast import InputError
from abreast.rollout.vllm.export import exported
from tests import runs, tiny

LORA = {"r": 2, "init_lora_weights": False}


@pytest.mark.parametrize(
    ("kind", "adapter"),
    [
        ("mixtral", None),
        ("qwen3", peft.LoraConfig(**LORA, target_modules="all-linear")),
        ("gpt2", peft.LoraConfig(**LORA, fan_in_fan_out=True)),
        ("llama", peft.LoraConfig(**LORA, use_dora=True, target_modules=["q_proj"], modules_to_save=["lm_head"])),
        ("llama", peft.LoraConfig(**LORA, target_modules=["embed_tokens", "v_proj"])),
        ("llama", peft.IA3Config(init_ia3_weights=False)),
    ],
)
def test_the_export_is_the_model_and_leaves_it_alone(kind, adapter, tmp_path):
    tiny.model(kind).save_pretrained(tmp_path / "plain")
    model = peft.get_peft_model(tiny.model(kind), adapter).eval() if adapter else tiny.model(kind)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * weight.requires_grad * torch.randn_like(weight)
    before, sent = runs.digest(runs.weights(model)), dict(exported(model, torch.float32))

    assert runs.digest(runs.weights(model)) == before
    assert sent.keys() == load_file(tmp_path / "plain/model.safetensors").keys()
    save_file({name: tensor.contiguous() for name, tensor in sent.items()}, "plain/model.safetensors")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    torch.testing.assert_close(tiny.log_probs(loaded, range(20)), tiny.log_probs(model, range(20)), atol=1e-4, rtol=0)


def test_an_adapter_that_unties_the_head_is_refused():
    model = peft.get_peft_model(tiny.model("qwen3"), peft.LoraConfig(**LORA, target_modules=["lm_head"]))
    with pytest.raises(InputError, match="trains them apart"):
        dict(exported(model, torch.float32))
