"""What TRL's users expect of a run's log, evaluation and saved model."""

import dataclasses
import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import abreast
from abreast import InputError
from abreast.model.dtypes import dithered
from tests import runs, tiny
from tests.processes import on_ranks


def test_the_closing_entry_has_the_steps_after_the_last_log():
    trainer, every_step = runs.grpo(logging_steps=2), runs.outcome(runs.grpo())
    assert trainer.train().metrics["reward"] == pytest.approx(every_step.steps("reward")[-1])
    assert [(entry["step"], "loss" in entry) for entry in trainer.state.log_history if "reward" in entry] == [
        (2, True),
        (3, False),
    ]


@pytest.mark.parametrize(("config", "calls"), [({}, [8, 8, 4]), ({"per_device_eval_batch_size": 12}, [12, 8])])
def test_evaluation_generates_by_its_own_batch_size_and_logs_every_completion(config, calls, monkeypatch):
    seen = []

    def reward(completions, **_):
        seen.append(len(completions))
        return runs.varied_reward(completions)

    monkeypatch.setattr("abreast.trainers.base._EVALUATED_AT_ONCE", 6 if config else 4)
    arguments = {"reward_funcs": reward}
    runs.grpo(arguments=arguments, num_generations_eval=2, log_completions=True, **config).evaluate(tiny.prompts(10))
    lines = [json.loads(line) for line in Path("out/completions/eval_completions_00000.jsonl").read_text().splitlines()]
    assert seen == calls and [line["row"] for line in lines] == sorted([*range(10)] * 2)
    assert all(line["advantage"] is not None for line in lines)


def _stopped_by_a_callbacks_metric():
    class Mine(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            if state.is_world_process_zero:
                metrics["eval_mine"] = torch.tensor(-abs(state.global_step - 2.0))

    arguments = {"callbacks": [transformers.EarlyStoppingCallback(1), Mine()], "eval_dataset": tiny.answers(3)}
    config = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "mine", "max_steps": 9}
    trainer = runs.sft(arguments=arguments, **config)
    return runs.outcome(trainer).steps("eval_mine"), trainer.state.best_global_step


@pytest.mark.slow
def test_a_metric_that_a_callback_adds_is_logged_and_stops_the_run():
    assert on_ranks(2, _stopped_by_a_callbacks_metric) == [([-1, 0, -1], 2)] * 2
    assert Path("out/metrics.jsonl").read_text().count("eval_mine") == 3


def _saved_dtypes(folder):
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    return {tensor.dtype for tensor in tensors.values()}, json.loads(Path(folder, "config.json").read_text())["dtype"]


def _train_in_bf16(**config):
    saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 1}
    trainer = runs.sft(model="base", model_init_kwargs={"dtype": "bfloat16"}, **saving, **config)
    trainer.train()
    trainer.save_model("final")


@pytest.mark.parametrize("fsdp", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_model_is_saved_in_the_dtype_it_was_loaded_in_and_a_checkpoint_in_float32(fsdp):
    tiny.saved(tiny.model(tie_word_embeddings=True), "base")
    on_ranks(2, lambda: _train_in_bf16(fsdp=True)) if fsdp else _train_in_bf16()
    assert _saved_dtypes("final") == ({torch.bfloat16}, "bfloat16")
    assert _saved_dtypes("out/checkpoint-1") == ({torch.float32}, "float32")
    final, exact = (safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("final", "out/checkpoint-1"))
    assert final.keys() == exact.keys()
    assert all(torch.equal(final[name], dithered(exact[name], torch.bfloat16)) for name in exact)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_narrow_save_holds_the_model_that_was_trained(bf16):
    tiny.saved(tiny.model().bfloat16(), "base")
    _train_in_bf16(learning_rate=1e-3, bf16=bf16)
    files = [safetensors.torch.load_file(f"{name}/model.safetensors") for name in ("base", "final", "out/checkpoint-1")]
    start, final, exact = (torch.cat([file[name].float().flatten() for name in files[0]]) for file in files)

    def kept(weights):
        return ((weights - start) @ (exact - start) / (exact - start).square().sum()).item()

    assert kept(exact.bfloat16()) < 0.7
    assert torch.equal(final, exact.bfloat16().float()) if bf16 else kept(final) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("loss_type", "warns"), [("dapo", True), ("grpo", False)])
def test_sequence_level_ratios_warn_where_they_are_not_gspo(loss_type, warns, caplog):
    runs.grpo(importance_sampling_level="sequence", loss_type=loss_type)
    assert ("is not GSPO" in caplog.text) == warns


def test_settings_that_only_save_padding_or_place_data_have_no_effect(caplog):
    config = {
        "train_sampling_strategy": "group_by_length",
        "accelerator_config": {"dispatch_batches": False},
        "dataloader_num_workers": 2,
        "model_init_kwargs": {"device_map": "auto"},
    }
    runs.assert_same(runs.outcome(runs.sft()), runs.outcome(runs.sft(model=tiny.saved(tiny.model(), "base"), **config)))
    for name in ("'group_by_length'", "dispatch_batches", "dataloader_num_workers", "device_map='auto'"):
        assert f"{name} has no effect" in caplog.text


def test_a_config_of_trls_class_is_read_as_abreasts():
    @dataclasses.dataclass
    class GRPOConfig(transformers.TrainingArguments):
        __module__ = "trl.trainer.grpo_config"
        num_generations: int = 8
        steps_per_generation: int | None = None
        generation_batch_size: int | None = None
        disable_dropout: bool = False
        unheard_of: int = 0

    def make(**fields):
        args = GRPOConfig(**runs.CONFIG, num_generations=2, steps_per_generation=3, generation_batch_size=6, **fields)
        return abreast.GRPOTrainer(tiny.model(), runs.varied_reward, args, processing_class=tiny.tokenizer())

    args = make().args
    assert type(args) is abreast.GRPOConfig and args.sizes() == (2, 3, 6) and args.disable_dropout
    with pytest.raises(InputError, match="unheard_of is refused"):
        make(unheard_of=1)


@pytest.mark.parametrize("tied", [False, True])
def test_lora_trains_the_tokens_that_a_borrowed_template_adds(tied):
    source = tiny.tokenizer()
    source.add_special_tokens({"eos_token": "<|stop|>"})
    source.chat_template = tiny.TEMPLATE.replace("<|end|>", "<|stop|>")
    source.save_pretrained("source")
    base = tiny.saved(tiny.model(vocab_size=len(source) - 1, tie_word_embeddings=tied), "base")
    arguments = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM")}
    trainer = runs.sft(model=base, arguments=arguments, chat_template_path="source", learning_rate=1.0)
    ids = torch.tensor([trainer.train_dataset[0]["input_ids"]])

    def stopping(model):
        return model(ids).logits[0, -2].log_softmax(-1)[source.eos_token_id].item()

    before = stopping(trainer.model)
    trainer.train()
    trainer.save_model("adapter")
    assert stopping(trainer.model) > before + 0.5 and arguments["peft_config"].trainable_token_indices is None
    loaded = runs.sft(model="adapter", arguments={"processing_class": None}).model
    assert torch.allclose(loaded(ids).logits, trainer.model(ids).logits, atol=1e-5)


@pytest.mark.parametrize("kind", ["DPO", "KTO"])
def test_new_data_is_evaluated_under_precomputed_log_probs_while_a_reference_exists(kind):
    new = tiny.pairs(3, seed=5)

    def losses(arguments, **config):
        trainer = runs.preferring(kind, arguments=arguments(), **config)
        before = trainer.evaluate(new)["eval_loss"]
        trainer.train()
        return before, trainer.evaluate(new)["eval_loss"]

    for arguments in (lambda: {"ref_model": tiny.model(seed=1)}, lambda: {"peft_config": peft.LoraConfig(r=2)}):
        assert losses(arguments, precompute_ref_log_probs=True) == pytest.approx(losses(arguments), rel=1e-4)
    with pytest.raises(InputError, match="these rows are new to it"):
        losses(dict, precompute_ref_log_probs=True)
    untrained = runs.preferring(kind, precompute_ref_log_probs=True).evaluate(new)["eval_loss"]
    assert untrained == pytest.approx(runs.preferring(kind).evaluate(new)["eval_loss"])


def test_neftunes_noise_has_the_papers_size_and_stays_out_of_evaluation():
    rows = [{"input_ids": list(range(10 + index, 60 + index))} for index in range(8)]
    trainer, noises = runs.sft(rows, neftune_noise_alpha=8, max_steps=2, learning_rate=0.0), []
    table, layer = trainer.model.get_input_embeddings(), trainer.model.model.layers[0]
    seen = {}
    table.register_forward_pre_hook(lambda _, args: seen.update(clean=table.weight[args[0]]))
    layer.register_forward_pre_hook(lambda _, args: noises.append((args[0] - seen["clean"]).detach().flatten()))
    trainer.train()
    noise, bound = torch.cat(noises), 8 / (50 * 32) ** 0.5
    assert 0.99 * bound < noise.abs().max() <= bound and noise.mean().abs() < 0.02 * bound
    assert noise.std().item() == pytest.approx(bound / 3**0.5, rel=0.02)
    assert len(noise.unique()) > 0.7 * len(noise)  # no step repeats another's
    noises.clear()
    trainer.evaluate(rows)
    assert not torch.cat(noises).any()


@pytest.mark.slow
def test_neftune_is_the_same_however_the_rows_are_cut():
    alone = runs.outcome(runs.sft(neftune_noise_alpha=20, per_device_train_batch_size=8))
    assert runs.digest(alone.end) != runs.digest(runs.outcome(runs.sft(per_device_train_batch_size=8)).end)
    runs.assert_same(alone, on_ranks(2, lambda: runs.outcome(runs.sft(neftune_noise_alpha=20)))[1])


def test_a_reward_model_refuses_a_language_models_adapter():
    with pytest.raises(InputError, match='Set task_type="SEQ_CLS"'):
        runs.preferring("Reward", tiny.pairs(2), arguments={"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")})
