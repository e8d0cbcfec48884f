"""An output folder that is taken or full, and runs that fail to learn."""

import errno
import fcntl
import io
import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from abreast import InputError, PPOConfig, PPOTrainer, ranks
from tests import runs, tiny
from tests.processes import Job, on_ranks, refusal_on_ranks


def at_each_step(act):
    return {"callbacks": [runs.On(step_end=lambda state, _: act(state.global_step))]}


def own_loop(**config):
    trainer = PPOTrainer(PPOConfig(**runs.CONFIG, batch_size=2, **config), tiny.model(), tokenizer=tiny.tokenizer())
    return trainer, lambda: trainer.step([[5, 6], [6, 5]], [[7, 8], [9, 8]], [1.0, 0.0])


def steps_in(folder):
    return [json.loads(line)["step"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(folder):
    Path("file").write_text("mine")
    trainer, (ppo, step) = runs.sft(output_dir=folder), own_loop()
    ppo.args.output_dir = folder
    for call in (trainer.train, step):
        with pytest.raises(InputError, match=f"output_dir {folder} cannot be written"):
            call()
    with pytest.raises(InputError, match=f"{folder} could not be written"):
        trainer.save_model()
    assert (trainer.state.global_step, ppo.state.global_step, Path("file").read_text()) == (0, 0, "mine")


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not_even_by_its_child():
    def fork_and_wait(step):
        if step == 2:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(120,))
            child.start()
            Path("starting").write_text(str(child.pid))
            Path("starting").rename("child")
            time.sleep(120)

    job = Job(1, lambda: runs.sft(arguments=at_each_step(fork_and_wait), save_strategy="steps", save_steps=1).train())
    try:
        while not Path("child").exists():
            assert job.ranks[0].is_alive(), job.output
            time.sleep(0.05)
        named = f"in use by another run, in process {job.ranks[0].pid} on"
        assert named in refusal_on_ranks(2, lambda: runs.sft(save_strategy="steps").train())
        with pytest.raises(InputError, match=named):
            own_loop()[1]()
        assert steps_in("out") == [1]
        os.kill(job.ranks[0].pid, signal.SIGKILL)
        while job.ranks[0].is_alive():
            time.sleep(0.05)
        assert runs.sft(save_strategy="steps").train(True).global_step == 9
    finally:
        if Path("child").exists():
            os.kill(int(Path("child").read_text()), signal.SIGKILL)
        job.kill()
    assert not list(Path("out").glob(".*"))


def test_a_run_inside_another_is_refused_and_one_after_it_is_not():
    second = runs.sft(max_steps=1)
    with pytest.raises(InputError, match="in use by another run"):
        runs.sft(arguments=at_each_step(lambda _: second.train())).train()
    assert second.train().global_step == 1


def test_a_file_system_without_locks_still_serves(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    trainer = runs.sft(max_steps=1, save_strategy="steps")
    trainer.train()
    trainer.save_model()
    assert Path("out/checkpoint-1/manifest.json").exists() and Path("out/model.safetensors").exists()


def test_a_loop_of_a_scripts_own_keeps_its_log_apart_from_a_later_runs():
    trainer, step = own_loop()
    trainer.log_stats(step(), {}, [1.0])
    runs.sft(max_steps=1).train()
    trainer.log_stats(step(), {}, [1.0])
    assert (steps_in("out/earlier-run-1"), steps_in("out")) == ([1, 2], [1, 1])


def test_logs_on_a_disk_that_is_full_for_a_while_lose_only_those_steps():
    def fill_or_free(step):
        room = 100 if step == 2 else Path("out/metrics.jsonl").stat().st_size + 50 if step == 3 else -1
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, -1))

    def work():
        sys.stderr = io.StringIO()
        runs.grpo(arguments=at_each_step(fill_or_free), log_completions=True, max_steps=4, disable_tqdm=False).train()
        return sys.stderr.getvalue()

    (said,) = on_ranks(1, work)
    assert (said.count("metrics.jsonl could not be written"), said.count("00002.jsonl could not be written")) == (1, 1)
    assert steps_in("out") == [1, 4, 4]
    files = sorted(Path("out/completions").iterdir())
    assert files[0].name == "completions_00001.jsonl" and files[-1].name == "completions_00004.jsonl"
    assert {len([*map(json.loads, file.read_text().splitlines())]) for file in files} <= {4, 8}


def spoiled(trainer, when=lambda step: True):
    weight = trainer.model.get_parameter(next(n for n, _ in trainer.model.named_parameters() if "model.norm" in n))
    weight.register_hook(lambda gradient: gradient * torch.nan if when(trainer.state.global_step + 1) else gradient)
    return trainer


@pytest.mark.parametrize(
    ("steps", "when", "said"),
    [
        (50, lambda step: step > 2, "not been finite for 10 steps in a row, up to step 12. At step 3, the loss was"),
        (3, lambda step: True, "made no update, because its gradient was never finite. At step 1, the loss was"),
    ],
)
def test_a_gradient_that_stays_not_finite_is_an_error_on_every_rank(steps, when, said):
    def work():
        spoiled(runs.sft(max_steps=steps), lambda step: ranks.rank() and when(step)).train()

    assert f"{said} finite, but the gradient of model.norm.weight was not" in refusal_on_ranks(2, work)


def test_steps_that_are_lost_now_and_then_are_no_error_and_a_resume_keeps_the_count():
    saving = {"max_steps": 20, "save_strategy": "steps", "save_steps": 15}
    assert spoiled(runs.sft(**saving), lambda step: step % 10).train().global_step == 20
    with pytest.raises(InputError, match=r"up to step 20\. At step 11"):
        spoiled(runs.sft(**saving)).train("out/checkpoint-15")


def test_a_loop_of_a_scripts_own_counts_steps_and_not_their_updates():
    trainer, step = own_loop(ppo_epochs=2)
    spoiled(trainer)
    for _ in range(9):
        step()
    with pytest.raises(InputError, match="10 steps in a row"):
        step()


def test_in_fp16_the_loss_scale_may_fall_first():
    assert spoiled(runs.sft(fp16=True, max_steps=15), lambda step: step < 15).train().global_step == 15
    with pytest.raises(InputError, match=r"up to step 26\. At step 17, .* fp16 may be too narrow"):
        spoiled(runs.sft(fp16=True, max_steps=30)).train()
    with pytest.raises(InputError, match="overflowed 2 times in fp16"):
        spoiled(runs.sft(fp16=True, max_steps=2)).train()


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_a_last_update_that_ruins_the_weights_is_an_error(strategy):
    trainer = runs.sft(max_steps=1, save_strategy=strategy, learning_rate=1e30, weight_decay=1e30)
    with pytest.raises(InputError, match=r"weight model\.embed_tokens\.weight (is )?not finite"):
        trainer.train()
    assert not list(Path("out").glob("checkpoint-*"))


def test_a_callbacks_exit_stands_and_is_told(caplog):
    with pytest.raises(SystemExit) as ended:
        runs.sft(arguments=at_each_step(lambda _: sys.exit(3))).train()
    assert ended.value.code == 3
    assert "A callback called exit() in on_step_end, after step 1" in caplog.text


def exit_on_rank_1(_):
    if ranks.rank() == 1:
        sys.exit()


def test_a_callbacks_exit_on_one_rank_fails_the_job():
    job = Job(2, lambda: runs.sft(arguments=at_each_step(exit_on_rank_1)).train())
    assert all(job.wait(60)), job.output
    report = Path("out/fault-report.txt").read_text()
    assert "Rank 1 exited" in report and "test_mishaps.py" in report
