"""Saving checkpoints during a run, and resuming from them."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from abreast import InputError, ranks
from abreast.checkpoint import serialization
from tests import runs, tiny
from tests.processes import on_ranks, refusal_on_ranks

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5, "optim": "adamw_torch", "learning_rate": 0.01}


def listing(folder="out"):
    return sorted({path.name for path in Path(folder).iterdir()} - {"metrics.jsonl", ".abreast-run.json"})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "qwen3", "mixtral"])
def test_a_checkpoint_loads_with_from_pretrained_and_resumes(kind):
    uninterrupted = runs.outcome(runs.sft(model=tiny.model(kind), **SAVING))
    assert listing() == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out/checkpoint-5")
    assert runs.digest(runs.weights(loaded)) == runs.digest(uninterrupted.end)
    assert {path.suffix for path in Path("out/checkpoint-5").iterdir()} == {".json", ".safetensors", ".jinja"}
    assert transformers.TrainerState.load_from_json("out/checkpoint-4/trainer_state.json").global_step == 4

    resumed = runs.outcome(
        runs.sft(model=tiny.model(kind, seed=1), **SAVING), resume_from_checkpoint="out/checkpoint-2"
    )
    assert (runs.digest(resumed.end), resumed.history) == (runs.digest(uninterrupted.end), uninterrupted.history)


@pytest.mark.slow
def test_an_adapters_checkpoint_loads_with_peft():
    trainer = runs.sft(arguments={"peft_config": peft.LoraConfig(r=2)}, **SAVING)
    trainer.train()
    loaded = peft.PeftModel.from_pretrained(tiny.model(), "out/checkpoint-5")
    assert runs.digest(runs.weights(loaded)) == runs.digest(runs.weights(trainer.model))


def lora_with_trained_norm(seed):
    model = tiny.model()
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2))
    model.base_model.model.model.norm.requires_grad_(True)
    return model


def with_transformers_adapter(seed):
    model = tiny.model()
    torch.manual_seed(seed)
    model.add_adapter(peft.LoraConfig(r=2))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("make", [lora_with_trained_norm, with_transformers_adapter])
def test_an_unseeded_adapter_resumes_with_every_trained_weight(make):
    uninterrupted = runs.outcome(runs.preferring("DPO", None, make(1), **SAVING))
    resumed = runs.outcome(runs.preferring("DPO", None, make(2), **SAVING), resume_from_checkpoint="out/checkpoint-2")
    assert (runs.digest(resumed.end), resumed.history) == (runs.digest(uninterrupted.end), uninterrupted.history)


@pytest.mark.slow
def test_a_resume_on_more_processes_keeps_the_global_batch():
    def make():
        return runs.grpo(
            tiny.prompts(12),
            global_batch_size=None,
            per_device_train_batch_size=8,
            max_steps=4,
            save_steps=2,
            save_strategy="steps",
        )

    uninterrupted = runs.outcome(make())
    runs.assert_same(
        uninterrupted, on_ranks(3, lambda: runs.outcome(make(), resume_from_checkpoint="out/checkpoint-2"))[2]
    )


@pytest.mark.slow
def test_unused_rollouts_without_a_trained_token_are_saved_and_resumed():
    def make():
        return runs.grpo(mask_truncated_completions=True, num_iterations=2, **{**SAVING, "save_steps": 3})

    uninterrupted = runs.outcome(make())
    assert max(uninterrupted.steps("completions/clipped_ratio")) == 1
    assert runs.outcome(make(), resume_from_checkpoint="out/checkpoint-3").history == uninterrupted.history


@pytest.mark.slow
def test_the_best_model_is_kept_and_loaded_at_the_end():
    # Evaluation on other text gets worse as the model learns one row by heart.
    arguments = {"eval_dataset": [{"text": "seven green hills"}]}
    options = {
        **SAVING,
        "max_steps": 8,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_total_limit": 1,
        "learning_rate": 0.05,
    }
    trainer = runs.sft([{"text": "a a a a"}], None, arguments, load_best_model_at_end=True, **options)
    losses = runs.outcome(trainer).steps("eval_loss")
    assert min(losses) == losses[0] == trainer.state.best_metric == trainer.evaluate()["eval_loss"]
    assert listing() == ["checkpoint-2", "checkpoint-8"]


@pytest.mark.slow
def test_early_stopping_keeps_its_count_across_a_resume():
    def run(**resume):
        stopper = transformers.EarlyStoppingCallback(3, early_stopping_threshold=99.0)
        options = {**SAVING, "max_steps": 20, "eval_strategy": "steps", "metric_for_best_model": "loss"}
        return runs.sft(arguments={"eval_dataset": tiny.answers(2), "callbacks": [stopper]}, **options).train(**resume)

    assert run().global_step == run(resume_from_checkpoint="out/checkpoint-2").global_step == 4


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "expected"), [("epoch", [3, 6]), ("best", [3, 6]), ("no", [])])
def test_save_strategies(strategy, expected):
    options = {"eval_strategy": "epoch", "metric_for_best_model": "loss", "num_train_epochs": 2}
    runs.sft(arguments={"eval_dataset": tiny.answers(19)}, save_strategy=strategy, **options).train()
    assert sorted(int(path.name[11:]) for path in Path().glob("out/checkpoint-*")) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"learning_rate": 0.5}, "learning_rate was 0.01 and is now 0.5"),
        ({"temperature": 0.5, "seed": 1}, "seed was 42 and is now 1; temperature was 1.0"),
        ({"global_batch_size": 4}, "global_batch_size was 8 and is now 4"),
        ({"data": tiny.prompts(5, seed=1)}, "train_dataset was '5 rows"),
        ({"model": tiny.model(seed=1)}, "the reference"),
        ({"arguments": {"reward_funcs": len}}, r"reward_funcs was \['varied_reward'\]"),
    ],
)
def test_a_resume_refuses_and_names_a_changed_setting(change, message):
    runs.grpo(beta=0.1, **{**SAVING, "max_steps": 2}).train()
    with pytest.raises(InputError, match=message):
        runs.grpo(beta=0.1, **{**SAVING, "max_steps": 2, **change}).train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_a_resume_refuses_a_stream_that_changed_after_its_first_row():
    rows = tiny.answers(40)
    runs.sft(iter(rows), **SAVING).train()
    with pytest.raises(InputError, match="train_dataset has changed"):
        runs.sft(iter(rows[:5] + rows[6:]), **SAVING).train(resume_from_checkpoint="out/checkpoint-2")


def test_a_run_can_be_made_longer(caplog):
    runs.sft(**{**SAVING, "max_steps": 2}).train()
    longer = runs.outcome(runs.sft(**{**SAVING, "max_steps": 4}), resume_from_checkpoint=True)
    assert longer.steps("learning_rate") == pytest.approx([0.01, 0.005, 0.005, 0.0025])
    assert "max_steps was 2 and is now 4" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "run.safetensors", "run.json", "manifest.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_a_damaged_checkpoint_is_refused_by_file_name(name, damage):
    runs.sft(**{**SAVING, "max_steps": 1}).train()
    file = Path("out/checkpoint-1", name)
    content = file.read_bytes()
    file.write_bytes(content[:-9] + (bytes([content[-9] ^ 0x80]) + content[-8:] if damage == "flipped" else b""))
    if damage == "removed":
        file.unlink()
    with pytest.raises(InputError, match=f"checkpoint-1/{name} is (damaged|missing)"):
        runs.sft(**SAVING).train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_a_newer_format_and_a_model_only_checkpoint_are_refused():
    runs.sft(save_only_model=True, **SAVING).train()
    with pytest.raises(InputError, match="save_only_model"):
        runs.sft(**SAVING).train(resume_from_checkpoint=True)
    Path("out/checkpoint-5/manifest.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="has format 99"):
        runs.sft(**SAVING).train(resume_from_checkpoint=True)


@pytest.mark.slow
def test_a_full_disk_stops_every_rank_and_spares_the_last_checkpoint():
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_disk(state, _):
        if state.global_step == 3 and ranks.rank() == 0:
            serialization.write = fail

    def work():
        runs.sft(arguments={"callbacks": [runs.On(step_end=fill_disk)]}, save_total_limit=1, **SAVING).train()

    assert "checkpoint-4 could not be written: [Errno 28] No space" in refusal_on_ranks(2, work)
    assert listing() == ["checkpoint-2"]
    assert runs.sft(**SAVING).train(resume_from_checkpoint=True).global_step == 5


def test_a_fresh_run_moves_another_runs_checkpoints_to_an_archive(caplog):
    first = runs.outcome(runs.sft(**SAVING))
    runs.sft(**{**SAVING, "max_steps": 2, "seed": 1}, save_total_limit=1).train()
    assert (listing(), listing("out/earlier-run-1")) == (
        ["checkpoint-2", "earlier-run-1"],
        ["checkpoint-2", "checkpoint-4", "checkpoint-5"],
    )
    assert "held 3 checkpoints of an earlier run, now moved to out/earlier-run-1" in caplog.text
    resumed = runs.outcome(runs.sft(**SAVING), resume_from_checkpoint="out/earlier-run-1/checkpoint-2")
    assert runs.digest(resumed.end) == runs.digest(first.end)


RESTARTING = """
import os, signal, sys
from tests import runs

def die(state, _):
    if (state.global_step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (3, "1", "0"):
        os.kill(os.getpid(), signal.SIGKILL)

trainer = runs.sft(arguments={"callbacks": [runs.On(step_end=die)]}, full_determinism=True, **%r)
trainer.train()
trainer.save_model("final")
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_torchrun_restarts_a_run_that_lost_a_process_from_its_checkpoint(monkeypatch):
    Path("script.py").write_text(RESTARTING % SAVING)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    with subprocess.Popen([*launch, "script.py"], stderr=subprocess.PIPE, text=True) as job:
        try:
            _, stderr = job.communicate(timeout=180)
        finally:
            job.terminate()  # and not kill, so that torchrun takes its workers along
    assert job.returncode == 0, stderr
    assert "Resumed from out/checkpoint-" in stderr
    assert "ank 1" in Path("out/fault-report.txt").read_text()
    final = transformers.AutoModelForCausalLM.from_pretrained("final")
    assert runs.digest(runs.weights(final)) == runs.digest(runs.outcome(runs.sft(full_determinism=True, **SAVING)).end)
