"""Configs: their defaults, and what they and the trainers refuse."""

import dataclasses
import math

import peft
import pytest
import torch
import transformers

import abreast
from abreast import GRPOConfig, InputError, SFTConfig
from abreast.configs.options import INHERITED
from tests import runs, tiny


@pytest.mark.parametrize(
    ("config_class", "options", "message"),
    [
        (SFTConfig, {"debug": "underflow_overflow"}, "debug=.* is refused"),
        (SFTConfig, {"accelerator_config": {"split_batches": True}}, "split_batches is refused"),
        (SFTConfig, {"optim": "lomo"}, "optim='lomo'"),
        (SFTConfig, {"loss_type": "mse"}, "loss_type='mse'.*'nll', 'dft'"),
        (SFTConfig, {"global_batch_size": 0}, "global_batch_size=0"),
        (SFTConfig, {"global_batch_size": 8, "gradient_accumulation_steps": 3}, "would make it 24"),
        (SFTConfig, {"packing": True, "max_length": None}, "packing needs max_length"),
        (SFTConfig, {"dataset_kwargs": {"add_special_tokens": False}}, "add_special_tokens"),
        (SFTConfig, {"gradient_checkpointing": True, "activation_checkpointing": False}, "name one setting"),
        (SFTConfig, {"gradient_checkpointing_kwargs": {"selective": True}}, "selective"),
        (SFTConfig, {"learning_rate": float("1e400")}, "learning_rate=inf is refused. Use a finite number"),
        (SFTConfig, {"save_steps": math.inf}, "save_steps=inf"),
        (SFTConfig, {"num_train_epochs": math.inf}, "num_train_epochs=inf"),
        (SFTConfig, {"max_grad_norm": math.nan}, "max_grad_norm=nan"),
        (SFTConfig, {"max_length": 10**400}, "max_length=1000"),
        (SFTConfig, {"lr_scheduler_kwargs": {"min_lr": math.inf}}, "lr_scheduler_kwargs="),
        (SFTConfig, {"lr_scheduler_kwargs": '{"min_lr": 1e400}'}, "lr_scheduler_kwargs="),
        (GRPOConfig, {"reward_weights": [1, -math.inf]}, r"reward_weights=\[1, -inf\]"),
        (GRPOConfig, {"generation_kwargs": {"temperature": math.inf}}, "generation_kwargs="),
        (GRPOConfig, {"num_generations": 1}, "num_generations=1"),
        (GRPOConfig, {"temperature": 0}, "temperature=0"),
        (GRPOConfig, {"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        (GRPOConfig, {"generation_kwargs": "top_k=1"}, "generation_kwargs='top_k=1'"),
        (GRPOConfig, {"sync_ref_model": True}, "beta=0"),
        (GRPOConfig, {"top_entropy_quantile": 20}, "from 0 to 1"),
    ],
)
def test_a_config_refuses_a_bad_value_by_name(config_class, options, message):
    with pytest.raises(InputError, match=message):
        config_class(**options)


@pytest.mark.slow
def test_a_bound_may_be_infinite():
    unclipped = runs.outcome(runs.grpo(max_steps=1, num_train_epochs=math.inf, max_grad_norm=math.inf, delta=math.inf))
    runs.assert_same(runs.outcome(runs.grpo(max_steps=1, max_grad_norm=0)), unclipped)


@pytest.mark.parametrize(
    ("native", "options", "description"),
    [
        (True, {}, "bf16."),
        (False, {}, "fp16 with loss scaling, since this GPU has no bf16. For float32, set fp16=False."),
        (False, {"fp16": False}, "float32."),
        (False, {"bf16": False}, "float32."),
        (False, {"bf16": True}, "bf16."),
        (True, {"fp16": True}, "fp16 with loss scaling. For float32, set fp16=False."),
    ],
)
def test_the_default_precision_follows_the_gpu(monkeypatch, native, options, description):
    monkeypatch.setattr(SFTConfig, "_on_cuda", lambda _: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert SFTConfig(**options).describe_precision() == f"Precision: {description}"


@pytest.mark.slow
def test_a_float32_checkpoint_resumes_on_a_gpu_without_bf16_once_fp16_is_off(monkeypatch):
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    runs.sft(**options).train()
    monkeypatch.setattr(SFTConfig, "_on_cuda", lambda _: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    with pytest.raises(InputError, match="fp16 was False and is now True"):
        runs.sft(**options).train("out/checkpoint-1")
    assert runs.sft(fp16=False, **options).train("out/checkpoint-1").global_step == 2


def test_a_field_that_a_later_transformers_adds_is_refused_once_set(monkeypatch):
    # A copy, since `delitem` would put the key back last, and the page of fields follows this order.
    monkeypatch.setattr("abreast.configs.options.INHERITED", {k: v for k, v in INHERITED.items() if k != "run_name"})
    assert SFTConfig().run_name is None
    with pytest.raises(InputError, match="run_name='a' is refused"):
        SFTConfig(run_name="a")


def test_a_script_may_add_fields_of_its_own():
    @dataclasses.dataclass
    class Config(GRPOConfig):
        system_prompt: str | None = None

    assert Config(system_prompt="be brief").system_prompt == "be brief"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["label_smoothing_factor", "temperature", "beta"])
def test_a_field_that_is_set_too_late_is_refused(name):
    trainer = runs.grpo()
    trainer.args.max_steps = 1
    assert trainer.train().global_step == 1
    setattr(trainer.args, name, 0.1)
    with pytest.raises(InputError, match=name):
        trainer.train()


def test_an_optimizer_that_misses_the_trained_weights_is_refused():
    model = tiny.model()
    arguments = {"optimizers": (torch.optim.AdamW(model.parameters()), None), "peft_config": peft.LoraConfig(r=2)}
    with pytest.raises(InputError, match="holds none of the weights that train"):
        runs.sft(None, model, arguments).train()


def test_the_log_names_fields_that_have_no_effect(caplog):
    runs.sft(dataloader_num_workers=2, padding_free=True)
    messages = [record.message for record in caplog.records if "has no effect" in record.message]
    assert [message.partition(" ")[0] for message in messages] == ["dataloader_num_workers", "padding_free"]


@pytest.mark.parametrize(
    "config_class", [getattr(abreast, name).config_class for name in abreast.__all__ if name.endswith("Trainer")]
)
def test_a_config_needs_no_flag_and_survives_copying_and_parsing(config_class):
    config = config_class(use_cpu=True)
    assert config.bf16 is False
    assert config.activation_checkpointing is config.gradient_checkpointing is None
    assert dataclasses.replace(config, seed=1).seed == 1
    flags = ["--global_batch_size=6", "--gradient_checkpointing=false", '--model_init_kwargs={"dtype": "auto"}']
    (parsed,) = transformers.HfArgumentParser(config_class).parse_args_into_dataclasses(flags)
    assert (parsed.global_batch_size, parsed.activation_checkpointing) == (6, False)
    assert parsed.model_init_kwargs == {"dtype": "auto"}


def test_the_launchers_precision_is_the_default(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert (GRPOConfig().bf16, GRPOConfig(bf16=False).bf16) == (True, False)


def test_sft_accepts_plain_training_arguments():
    args = transformers.TrainingArguments(**runs.CONFIG, max_steps=1)
    trainer = abreast.SFTTrainer(tiny.model(), args, None, tiny.answers(3), processing_class=tiny.tokenizer())
    assert trainer.train().global_step == 1


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: runs.sft(arguments={"compute_metrics": 1}), "compute_metrics is a int"),
        (lambda: runs.sft(model_init_kwargs={"dtype": "bfloat16"}), "loaded already"),
        (lambda: runs.sft(eval_strategy="epoch"), "eval_dataset is missing"),
        (lambda: runs.sft(eos_token="<|none|>"), "eos_token='<|none|>'"),
        (lambda: runs.sft({"train": tiny.answers(2)}), r"mapping with the keys \['train'\]"),
        (lambda: runs.sft([]), "train_dataset has no rows"),
        (lambda: runs.sft(["a text"]), "row 0 is a str"),
        (
            lambda: runs.grpo(
                arguments={"reward_funcs": lambda number, log_metric: log_metric("entropy", 1) or number}
            ).train(),
            "log_metric.'entropy'",
        ),
        (lambda: runs.grpo(reward_weights=[1, 2]), "2 entries for 1 reward"),
        (
            lambda: runs.grpo([{"question": "a", "answer": "b"}]),
            "found the columns 'question', 'answer', but a row needs 'prompt'",
        ),
        (lambda: runs.grpo([{"prompt": "a"}, {"prompt": ""}]), "row 1: field 'prompt' is empty"),
        (lambda: runs.grpo([{"prompt": "cat " * 200}], tiny.model("gpt2")), "no room in the model's 128 positions"),
    ],
)
def test_a_trainer_refuses_bad_input_by_name(create, message):
    with pytest.raises(InputError, match=message):
        create()


def test_an_override_that_would_never_be_called_is_refused():
    class Custom(abreast.PPOTrainer):
        def compute_loss(self, model, inputs):
            raise NotImplementedError

    with pytest.raises(InputError, match=r"Custom\.compute_loss is refused"):
        Custom(model=tiny.model())
