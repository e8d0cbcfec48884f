import json
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from abreast import InputError
from abreast.trained import export, exporting, merging
from tests import multimodal, runs, tiny

TOKENS = torch.arange(5, 45)[None]
ALL = {"target_modules": "all-linear"}


def adapter(kind="llama", model_options=None, base=None, **lora):
    """Save a base and a random adapter for it, and return peft's model."""
    if base is None:
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tiny.saved(tiny.model(kind, **model_options or {}), "base")
        )
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **lora))
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained("run", save_embedding_layers=False)
    return model.eval()


def assert_same_logits(model, folder="merged", auto=transformers.AutoModelForCausalLM, atol=1e-4):
    exported, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not (report["missing_keys"] or report["unexpected_keys"] or Path(folder, "adapter_config.json").exists())
    torch.testing.assert_close(exported(TOKENS).logits, model(TOKENS).logits, atol=atol, rtol=0)
    return exported


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("kind", "lora", "tied"),
    [
        ("qwen3", ALL, True),
        ("gpt2", {"target_modules": ["c_attn"], "bias": "all"}, True),
        ("llama", {**ALL, "use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head", "norm"]}, False),
        ("llama", {**ALL, "init_lora_weights": "pissa"}, False),
        ("qwen3", {"target_modules": ["q_proj", "lm_head"]}, False),
        ("qwen3", {"target_modules": ["q_proj"], "trainable_token_indices": [7, 8]}, True),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}, False),
        ("lfm2", ALL, True),
    ],
)
def test_a_merged_adapter_gives_the_same_logits_under_the_bases_names(kind, lora, tied):
    model = adapter(kind, **lora)
    assert export("run", "merged").kl < 1e-8
    exported = assert_same_logits(model)
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == tied
    assert load_file("merged/model.safetensors").keys() - {"lm_head.weight"} == load_file(
        "base/model.safetensors"
    ).keys() - {"lm_head.weight"}


def test_only_one_merged_block_is_in_memory(monkeypatch):
    adapter(model_options={"num_hidden_layers": 4}, target_modules=["q_proj"])
    storages, most, merge = [], [], merging._merge

    def record(layer):
        merged = merge(layer)
        storages.append(weakref.ref(merged.weight.untyped_storage()))
        most.append(sum(storage() is not None for storage in storages))
        return merged

    monkeypatch.setattr(merging, "_merge", record)
    export("run", "merged")
    assert len(most) == 4 and max(most) <= 2  # the writer still holds its last tensor


@pytest.mark.parametrize(
    ("bits", "atol"), [({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, 1e-3), ({"load_in_8bit": True}, 0.5)]
)
def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(bits, atol):
    pytest.importorskip("bitsandbytes")
    arguments = {"quantization_config": transformers.BitsAndBytesConfig(**bits), "peft_config": peft.LoraConfig(**ALL)}
    trainer = runs.sft(
        None, tiny.saved(tiny.model(hidden_size=64, intermediate_size=128), "base"), arguments, max_steps=1
    )
    trainer.train()
    trainer.save_model()
    export("out", "merged")
    assert_same_logits(trainer.model.eval(), atol=atol)
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    if "load_in_4bit" in bits:
        Path("out/abreast.json").unlink()
        export("out", "unquantized")
        with pytest.raises(AssertionError, match="not close"):
            assert_same_logits(trainer.model, "unquantized", atol=0.1)


def test_a_runs_newest_checkpoint_is_exported_in_the_original_format():
    trainer = runs.sft(
        None, tiny.saved(tiny.model("mixtral"), "base"), max_steps=2, save_strategy="steps", save_steps=1
    )
    trainer.train()
    export("out", "merged")
    assert_same_logits(trainer.model.eval())
    assert load_file("merged/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert not Path("merged/run.safetensors").exists()
    assert json.loads(Path("merged/abreast.json").read_text())["base_model"] == "base"


def test_weights_that_were_trained_beside_the_adapter_are_exported():
    trainer = runs.sft(None, tiny.saved(tiny.model(), "base"), {"peft_config": peft.LoraConfig(**ALL)}, max_steps=1)
    trainer.model.get_base_model().model.norm.weight.requires_grad_()
    trainer.train()
    trainer.save_model()
    export("out", "merged")
    assert_same_logits(trainer.model.eval())


@pytest.mark.parametrize("family", ["qwen3_5", "llama4"])
def test_a_multimodal_model_keeps_its_tower_and_its_processor(family):
    model = adapter(base=multimodal.load(multimodal.saved(family, "base")), target_modules=["q_proj", "o_proj"])
    export("run", "merged")
    assert_same_logits(model, auto=transformers.AutoModelForImageTextToText)
    assert json.loads(Path("merged/preprocessor_config.json").read_text()) == multimodal.PROCESSOR


def test_a_reward_models_adapter_is_merged():
    auto = transformers.AutoModelForSequenceClassification
    model = adapter(base=auto.from_pretrained(tiny.saved(tiny.model(), "base"), num_labels=1), task_type="SEQ_CLS")
    export("run", "merged")
    assert_same_logits(model, auto=auto)


def test_the_bases_dtype_is_kept_and_a_warning_says_if_that_loses_the_adapter(caplog):
    tiny.saved(tiny.model().bfloat16(), "base")
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained("base", dtype="float32"), peft.LoraConfig(**ALL)
    )
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained("run")
    export("run", "rounded")
    assert {weight.dtype for weight in load_file("rounded/model.safetensors").values()} == {torch.bfloat16}
    assert "export with the dtype float32" in caplog.text
    export("run", "merged", dtype="float32")
    assert_same_logits(model.eval())


def test_an_update_that_is_smaller_than_bfloat16s_steps_survives_on_average():
    model = tiny.model().bfloat16().float()
    start, embedding = model.lm_head.weight.detach().clone(), model.get_input_embeddings().weight
    model.lm_head.weight.data *= 1 + 2**-10
    export(tiny.saved(model, "run"), "merged", dtype="bfloat16")
    weights = load_file("merged/model.safetensors")
    assert (weights["lm_head.weight"] / start - 1).mean().item() == pytest.approx(2**-10, rel=0.1)
    assert torch.equal(weights["model.embed_tokens.weight"].float(), embedding)


def test_a_wrong_merge_fails_the_check_and_leaves_nothing(monkeypatch):
    adapter(**ALL)
    monkeypatch.setattr(merging, "_merge", lambda layer: layer.base_layer)
    with pytest.raises(InputError, match=r"was not kept: its predictions are .* nats"):
        export("run", "merged")
    assert not Path("merged").exists()
    assert export("run", "merged", check=False).kl is None


def test_an_interrupted_export_leaves_an_empty_folder_as_it_was(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    adapter(**ALL)
    Path("merged").mkdir()
    monkeypatch.setattr(exporting, "_kl", interrupt)
    with pytest.raises(KeyboardInterrupt):
        export("run", "merged")
    assert list(Path("merged").iterdir()) == []
