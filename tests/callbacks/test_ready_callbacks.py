"""The callbacks that a script adds, on several processes and engines."""

import copy
import importlib.machinery
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, GenerationConfig

from abreast import (
    BEMACallback,
    InputError,
    LogCompletionsCallback,
    RichProgressCallback,
    SyncRefModelCallback,
    WeaveCallback,
)
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

SAVING = {"max_steps": 5, "save_strategy": "steps", "save_steps": 3}


def averaged(resume=None, arguments=None, **config):
    """Train with BEMA from step 1 on, and return the weights after each step."""
    history = []
    model = tiny.model(tie_word_embeddings=True)
    trainer = runs.sft(model=model, arguments=arguments, **SAVING, **config)
    trainer.add_callback(BEMACallback(update_freq=2, update_after=1, lag=3))
    if not config.get("fsdp"):
        trainer.add_callback(runs.On(step_end=lambda *_: history.append(runs.weights(trainer.model))))
    trainer.train(resume)
    return history


def bema_of(history):
    def of(name):
        start, third, fifth = (history[index][name] for index in (0, 2, 4))
        ema = start + 6**-0.5 * (third - start)
        return ema + 8**-0.5 * (fifth - ema) + 8**-0.2 * (fifth - start)

    return {name: of(name) for name in history[0]}


@pytest.mark.slow
def test_bema_follows_its_formula_also_when_resumed_on_shards():
    history = averaged()
    on_ranks(2, lambda: averaged("out/checkpoint-3", output_dir="sharded", fsdp=True))
    on_ranks(2, lambda: averaged(output_dir="whole", fsdp=True))
    averaged("whole/checkpoint-3", output_dir="back")
    for folder in ("out", "sharded", "whole", "back"):
        saved = runs.weights(AutoModelForCausalLM.from_pretrained(f"{folder}/bema"))
        runs.assert_same_weights(history[0], bema_of(history), saved)


@pytest.mark.slow
def test_bema_saves_an_adapter():
    lora = {"peft_config": peft.LoraConfig(r=2)}
    history = averaged(arguments=lora)
    on_ranks(2, lambda: averaged(arguments=lora, output_dir="sharded", fsdp=True))
    for folder in ("out", "sharded"):
        saved = peft.PeftModel.from_pretrained(tiny.model(tie_word_embeddings=True), f"{folder}/bema")
        runs.assert_same_weights(history[0], bema_of(history), runs.weights(saved))


def test_bema_serves_transformers_own_trainer_and_warns_if_it_never_updated(caplog):
    model, rows = tiny.model(), [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    start, args = runs.weights(model), transformers.TrainingArguments("out", max_steps=1, use_cpu=True)
    transformers.Trainer(model, args, train_dataset=rows, callbacks=[BEMACallback()]).train()
    assert runs.digest(runs.weights(AutoModelForCausalLM.from_pretrained("out/bema"))) == runs.digest(start)
    assert "BEMA starts at step 400" in caplog.text


@pytest.mark.slow
def test_the_sync_callback_gives_the_run_of_sync_ref_model():
    def losses(resume=None, **config):
        trainer = runs.preferring("DPO", ref_model_sync_steps=2, **SAVING, **config)
        if not config.get("sync_ref_model"):
            trainer.add_callback(SyncRefModelCallback(trainer.ref_model, trainer.accelerator))
        trainer.train(resume)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = pytest.approx(losses(sync_ref_model=True, output_dir="builtin"), rel=1e-4)
    assert on_ranks(2, lambda: losses(fsdp=True)) == [expected] * 2
    assert losses("out/checkpoint-3", output_dir="resumed") == expected


def test_the_sync_callback_is_refused_where_it_cannot_work():
    for trainer, message in [
        (runs.sft(), "no ref_model_sync_steps"),
        (runs.preferring("DPO", sync_ref_model=True), "Use one"),
    ]:
        trainer.add_callback(SyncRefModelCallback(copy.deepcopy(trainer.model)))
        with pytest.raises(InputError, match=message):
            trainer.train()


def test_rich_progress_prints_the_metrics_that_the_usual_line_hides(capsys):
    runs.grpo(arguments={"callbacks": [RichProgressCallback()]}, max_steps=1).train()
    output = capsys.readouterr().out
    assert all(text in output for text in ("Step 1", "completions/max_length", "100%"))


def evaluated(**config):
    return runs.sft(arguments={"eval_dataset": tiny.answers(5, seed=1)}, **{"max_steps": 4, **config})


@pytest.mark.slow
def test_logged_completions_are_the_same_on_shards_and_across_a_resume(capsys):
    def table(resume=None, **config):
        trainer = evaluated(**SAVING, **config)
        callback = LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=6, do_sample=True), 3, freq=2)
        trainer.add_callback(callback)
        trainer.train(resume)
        return callback.table

    expected = table()
    assert [row[0] for row in expected] == ["2"] * 3 + ["4"] * 3
    assert "Completions at step 4" in capsys.readouterr().out
    assert on_ranks(2, lambda: table("out/checkpoint-3", output_dir="sharded", fsdp=True)) == [expected] * 2


def test_logged_completions_are_greedy_by_default_and_reach_the_tracker(monkeypatch):
    trainer, wandb = evaluated(eval_strategy="steps", eval_steps=4), mock.Mock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    trainer.args.report_to = ["wandb"]
    trainer.add_callback(LogCompletionsCallback(trainer, GenerationConfig(max_new_tokens=5), num_prompts=1))
    trainer.train()
    prompt = tiny.answers(1, seed=1)[0]["prompt"]
    ids = trainer.processing_class.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    tokens = trainer.model.generate(**ids, max_new_tokens=5)[0, ids["input_ids"].shape[1] :]
    text = trainer.processing_class.decode(tokens, skip_special_tokens=True)
    assert wandb.Table.call_args.kwargs["data"] == [["4", f"user: {prompt[0]['content']}", text]]
    wandb.log.assert_called_once_with({"completions": wandb.Table.return_value})


def test_what_the_sampler_cannot_honour_is_refused():
    with pytest.raises(InputError, match="num_beams is refused"):
        LogCompletionsCallback(evaluated(), GenerationConfig(num_beams=2))
    with pytest.raises(InputError, match="prompts of eval_dataset"):
        LogCompletionsCallback(runs.sft())
    with pytest.raises(InputError, match="row 0: it has no 'prompt'"):
        LogCompletionsCallback(runs.sft(arguments={"eval_dataset": [{"text": "a cat"}]}))


def with_weave(**options):
    """Train with a stand-in for the package, and return it."""
    weave = mock.Mock(__spec__=importlib.machinery.ModuleSpec("weave", None), **{"get_client.return_value": None})
    trainer = evaluated(eval_strategy="steps", eval_steps=4)
    trainer.add_callback(WeaveCallback(trainer, generation_config=GenerationConfig(max_new_tokens=4), **options))
    with mock.patch.dict(sys.modules, weave=weave):
        trainer.train()
    return weave


def test_weave_gets_each_prediction_and_the_mean_scores(caplog):
    scorers = {"length": lambda prompt, completion: len(completion), "broken": lambda *_: 1 / 0}
    weave = with_weave(project_name="team/project", scorers=scorers, num_prompts=3)
    weave.init.assert_called_with("team/project")
    log = weave.EvaluationLogger.return_value
    lengths = torch.tensor([len(call.kwargs["output"]) for call in log.log_prediction.call_args_list]).float()
    log.log_summary.assert_called_once_with(
        {"total_predictions": 3, "avg_length": pytest.approx(lengths.mean().item())}
    )
    assert "The scorer broken gave no score" in caplog.text


@pytest.mark.slow
def test_weave_without_a_project_is_one_error_on_every_rank():
    assert "Pass project_name" in refusal_on_ranks(2, with_weave)
