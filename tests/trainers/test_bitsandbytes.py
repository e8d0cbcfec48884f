"""8-bit and paged optimizers, and QLoRA, on bitsandbytes' CPU backend."""

import functools

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests import runs, tiny
from tests.marks import usually
from tests.processes import on_ranks, refusal_on_ranks

bitsandbytes = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers are not supported on cpu")

SAVING = {"save_strategy": "steps", "save_steps": 2}


def wide_model():
    """bitsandbytes quantises only the moments of weights with 4,096 elements or more."""
    return tiny.model(hidden_size=64, intermediate_size=128)


def sft(optim, **config):
    return runs.sft(None, wide_model(), optim=optim, learning_rate=1e-3, max_steps=4, **SAVING, **config)


@pytest.mark.parametrize(
    "optim",
    ["adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "paged_lion_8bit", "paged_ademamix_8bit"],
)
def test_an_optimizer_keeps_its_moments_in_its_dtype_and_resumes_to_the_same_bits(optim):
    expected = runs.outcome(sft(optim))
    trainer = sft(optim)
    got = runs.outcome(trainer, resume_from_checkpoint="out/checkpoint-2")
    assert runs.digest(got.end) == runs.digest(expected.end) != runs.digest(expected.start)
    state, model = trainer.optimizer.state, trainer.model
    assert state[model.lm_head.weight]["state1"].dtype == (torch.uint8 if "8bit" in optim else torch.float32)
    assert state[model.get_input_embeddings().weight]["state1"].dtype == torch.float32


@pytest.mark.parametrize("optim", ["adamw_8bit", "paged_adamw_32bit"])
def test_an_optimizer_learns_as_torchs_adamw_does(optim):
    def gain(optim):
        trainer = runs.sft(tiny.answers(8), wide_model(), optim=optim, learning_rate=1e-3, max_steps=10)
        losses = runs.outcome(trainer).steps("loss")
        return losses[0] - losses[-1]

    assert gain(optim) == pytest.approx(gain("adamw_torch"), rel=0.02)


def test_a_resume_puts_the_moments_in_the_optimizers_own_buffers(monkeypatch):
    """On a GPU those are the paged ones."""
    sft("paged_adamw_8bit").train()
    buffers, allocate = [], bitsandbytes.optim.AdamW.get_state_buffer

    def record(*args, **kwargs):
        buffers.append(allocate(*args, **kwargs))
        return buffers[-1]

    monkeypatch.setattr(bitsandbytes.optim.AdamW, "get_state_buffer", record)
    trainer = sft("paged_adamw_8bit")
    trainer.train("out/checkpoint-2")
    moments = [state[name] for state in trainer.optimizer.state.values() for name in ("state1", "state2")]
    assert set(map(id, moments)) == set(map(id, buffers))


@pytest.mark.slow
def test_an_8_bit_run_resumes_on_other_processes_and_is_refused_with_sharding():
    def work(resume=None):
        trainer = sft("adamw_8bit", full_determinism=True)
        return runs.digest(runs.outcome(trainer, resume_from_checkpoint=resume).end)

    expected = work()
    assert on_ranks(2, lambda: work("out/checkpoint-2")) == [expected] * 2
    assert "AdamW of bitsandbytes is refused" in refusal_on_ranks(2, lambda: sft("adamw_8bit", fsdp=True).train())


def share_of_even_tokens(completion_ids, **_):
    return [sum(token % 2 == 0 for token in tokens) / len(tokens) for tokens in completion_ids]


def grpo(model, arguments, **config):
    sizes = {"global_batch_size": 128, "per_device_train_batch_size": 128, "num_generations": 128}
    arguments = {**arguments, "reward_funcs": share_of_even_tokens}
    return runs.grpo(tiny.prompts(1), model, arguments, beta=0.01, max_completion_length=2, **sizes, **config)


METHODS = {
    "sft": functools.partial(runs.sft, tiny.answers(8)),
    "dpo": functools.partial(runs.preferring, "DPO", tiny.pairs(8)),
    "grpo": grpo,
}
QUANTIZATIONS = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "nf4-bf16": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "bfloat16",
        "bnb_4bit_use_double_quant": True,
    },
    "int8": {"load_in_8bit": True},
}


def qlora(method, quantization, **config):
    arguments = {
        "quantization_config": BitsAndBytesConfig(**QUANTIZATIONS[quantization]),
        "peft_config": peft.LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    }
    config = {"optim": "adamw_torch", "learning_rate": 0.01, "bf16": "bf16" in quantization, **config}
    return METHODS[method](tiny.saved(wide_model().bfloat16(), "base"), arguments, **config)


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
@pytest.mark.parametrize("method", usually(METHODS, "sft", "grpo"))
def test_qlora_learns_on_the_fast_path(method, quantization):
    trainer = qlora(method, quantization, max_steps=12)
    got = runs.outcome(trainer)
    assert trainer._policy.packed and trainer._policy.fused and trainer._policy.head.linear is not None
    changed = {name for name in got.start if not torch.equal(got.start[name], got.end[name])}
    assert changed == {name for name in got.start if "lora_" in name}
    assert got.end["base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"].element_size() == 1
    if method == "grpo":
        rewards = got.steps("reward")
        assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.3
    else:
        assert got.steps("loss")[-1] < 0.8 * got.steps("loss")[0]


def test_qlora_has_the_gradient_of_lora_on_the_dequantised_base():
    trainer = qlora("sft", "nf4", optim="sgd", learning_rate=0.1, max_steps=2)
    plain = AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    for name, layer in trainer.model.get_base_model().named_modules():
        if isinstance(layer, bitsandbytes.nn.Linear4bit):
            values = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain.get_submodule(name.removesuffix(".base_layer")).weight.data = values.float()
    plain = peft.get_peft_model(plain, trainer.model.peft_config["default"])
    adapter = {name: weight for name, weight in runs.weights(trainer.model).items() if "lora_" in name}
    plain.load_state_dict(adapter, strict=False)
    expected = runs.outcome(runs.sft(tiny.answers(8), plain, max_steps=2))
    runs.assert_same_weights(adapter, expected.end, runs.outcome(trainer).end)


def test_qlora_with_a_paged_optimizer_resumes_to_the_same_bits():
    def work(resume=None):
        trainer = qlora("dpo", "nf4-bf16", optim="paged_adamw_8bit", max_steps=4, **SAVING)
        return runs.digest(runs.outcome(trainer, resume_from_checkpoint=resume).end)

    assert work() == work("out/checkpoint-2")
