"""An output folder that cannot be written, is in use by another run, or is on a full disk."""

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

from abreast import InputError, PPOConfig, PPOTrainer
from tests import runs, tiny
from tests.processes import Job, on_ranks, refusal_on_ranks


def at_each_step(act):
    return {"callbacks": [runs.On(step_end=lambda state, _: act(state.global_step))]}


def manual_ppo_loop(**config):
    trainer = PPOTrainer(PPOConfig(**runs.CONFIG, batch_size=2, **config), tiny.model(), tokenizer=tiny.tokenizer())
    return trainer, lambda: trainer.step([[5, 6], [6, 5]], [[7, 8], [9, 8]], [1.0, 0.0])


def steps_in(folder):
    return [json.loads(line)["step"] for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("folder", ["file", "file/below"])
def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(folder):
    Path("file").write_text("mine")
    trainer, (ppo, step) = runs.sft(output_dir=folder), manual_ppo_loop()
    ppo.args.output_dir = folder
    for call in (trainer.train, step):
        with pytest.raises(InputError, match=f"output_dir {folder} cannot be written"):
            call()
    with pytest.raises(InputError, match=f"{folder} could not be written"):
        trainer.save_model()
    assert (trainer.state.global_step, ppo.state.global_step, Path("file").read_text()) == (0, 0, "mine")


@pytest.mark.slow
def test_the_lock_keeps_other_runs_out_and_ends_with_its_process_even_if_a_child_lives():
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
        message = f"in use by another run, in process {job.ranks[0].pid} on"
        assert message in refusal_on_ranks(2, lambda: runs.sft(save_strategy="steps").train())
        with pytest.raises(InputError, match=message):
            manual_ppo_loop()[1]()
        assert steps_in("out") == [1]
        os.kill(job.ranks[0].pid, signal.SIGKILL)
        while job.ranks[0].is_alive():
            time.sleep(0.05)
        assert runs.sft(save_strategy="steps").train(True).global_step == 9
    finally:
        if Path("child").exists():
            os.kill(int(Path("child").read_text()), signal.SIGKILL)
        job.kill()
    assert [path.name for path in Path("out").glob(".*")] == [".abreast-run.json"]


def test_a_run_inside_another_is_refused_and_one_after_it_is_not():
    second = runs.sft(max_steps=1)
    with pytest.raises(InputError, match="in use by another run"):
        runs.sft(arguments=at_each_step(lambda _: second.train())).train()
    assert second.train().global_step == 1


def test_a_run_works_on_a_file_system_without_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    trainer = runs.sft(max_steps=1, save_strategy="steps")
    trainer.train()
    trainer.save_model()
    assert Path("out/checkpoint-1/manifest.json").exists() and Path("out/model.safetensors").exists()


@pytest.mark.slow
def test_a_manual_ppo_loop_keeps_its_log_apart_from_a_later_runs():
    trainer, step = manual_ppo_loop()
    trainer.log_stats(step(), {}, [1.0])
    runs.sft(max_steps=1).train()
    trainer.log_stats(step(), {}, [1.0])
    assert (steps_in("out/earlier-run-1"), steps_in("out")) == ([1, 2], [1, 1])


@pytest.mark.slow
def test_logs_on_a_disk_that_is_full_for_a_while_lose_only_those_steps():
    def fill_or_free(step):
        limit = -1
        if step == 2:
            limit = 100
        elif step == 3:
            limit = Path("out/metrics.jsonl").stat().st_size + 50
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))

    def work():
        sys.stderr = io.StringIO()
        runs.grpo(arguments=at_each_step(fill_or_free), log_completions=True, max_steps=4, disable_tqdm=False).train()
        return sys.stderr.getvalue()

    (stderr,) = on_ranks(1, work)
    assert stderr.count("metrics.jsonl could not be written") == 1
    assert stderr.count("00002.jsonl could not be written") == 1
    assert steps_in("out") == [1, 4, 4]
    files = sorted(Path("out/completions").iterdir())
    assert files[0].name == "completions_00001.jsonl" and files[-1].name == "completions_00004.jsonl"
    assert {len([*map(json.loads, file.read_text().splitlines())]) for file in files} <= {4, 8}
