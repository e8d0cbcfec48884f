"""When a rank is lost, another saves the last complete step."""

import os
import signal
import time
from pathlib import Path

import peft
import pytest
import torch

from abreast import ranks
from abreast.callbacks.metrics_log import read_entries
from tests import runs, tiny
from tests.processes import Job

pytestmark = pytest.mark.slow

EXACT = {"full_determinism": True, "optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 4, "ddp_timeout": 6}
FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "sleep": lambda: time.sleep(600),
    "raise": lambda: 1 / 0,
}


def sft(**config):
    return runs.sft(**EXACT | config)


def lora(**config):
    return sft(arguments={"peft_config": peft.LoraConfig(r=2)}, **config)


def grpo(**config):
    return runs.grpo(num_iterations=3, beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, **EXACT | config)


def lose(make, rank, event, step, fault, count=2):
    def work():
        trainer = make()
        hit = {event: lambda state, _: FAULTS[fault]() if (ranks.rank(), state.global_step) == (rank, step) else None}
        trainer.add_callback(runs.On(**hit))
        trainer.train()

    job = Job(count, work)
    assert all(job.wait())
    return job.output


@pytest.mark.parametrize(
    ("make", "rank", "event", "step", "fault", "count", "saved"),
    [
        (sft, 0, "step_begin", 2, "kill", 3, 2),
        (sft, 0, "log", 2, "kill", 2, 2),  # before rank 0 has written that entry to metrics.jsonl
        (lora, 0, "step_end", 2, "stop", 2, 2),
        (grpo, 1, "optimizer_step", 1, "raise", 2, 2),  # the rank that raises has half a step, and the other a whole
        (sft, 1, "pre_optimizer_step", 2, "sleep", 2, None),  # either rank may save, and they are a step apart
    ],
)
def test_a_survivor_saves_a_checkpoint_that_resumes_to_the_same_run(make, rank, event, step, fault, count, saved):
    output = lose(make, rank, event, step, fault, count)
    steps = [int(path.name.removeprefix("checkpoint-")) for path in Path("out").glob("checkpoint-*")]
    assert steps == [saved] if saved else max(steps) == 3, output
    assert output.count("has saved the last complete step") == len(steps)
    resumed, whole = runs.outcome(make(), resume_from_checkpoint=True), runs.outcome(make(output_dir="whole"))
    assert runs.digest(resumed.end) == runs.digest(whole.end) and resumed.history == whole.history
    assert not list(Path("out").glob("earlier-run-*"))
    assert [entry["step"] for entry in read_entries(Path("out")) if "loss" in entry] == [1, 2, 3, 4]


def test_another_runs_checkpoint_of_that_step_is_moved_aside():
    sft(seed=1, max_steps=2, save_strategy="steps").train()
    lose(sft, 0, "step_begin", 2, "kill", 3)
    assert len(list(Path("out").glob("earlier-run-*/checkpoint-2"))) == 1
    sft().train(resume_from_checkpoint=True)


def test_a_lost_shard_leaves_the_earlier_checkpoints_as_they_were():
    lose(lambda: runs.sft(fsdp=True, save_strategy="steps", save_steps=2, max_steps=5), 1, "step_begin", 3, "kill")
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]


def test_shards_are_saved_in_float32_while_a_pass_in_bf16_is_stuck():
    def make(**config):
        return runs.sft(fsdp=True, bf16=True, max_steps=3, **config)

    def work():
        make(output_dir="planned", save_strategy="steps", save_steps=2).train()
        trainer = make()
        layer = trainer.model.model.layers[0]
        layer.mlp.register_forward_hook(lambda *_: 1 / 0 if ranks.rank() and trainer.state.global_step == 2 else None)
        trainer.train()

    job = Job(2, work)
    assert all(job.wait())
    planned, rescued = (tiny.model().from_pretrained(f"{name}/checkpoint-2") for name in ("planned", "out"))
    assert all(torch.equal(weight, planned.get_parameter(name)) for name, weight in rescued.named_parameters())
