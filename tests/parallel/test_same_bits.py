"""Under `full_determinism`, neither the number of processes nor a resume changes a bit."""

import itertools
import os
import random
import signal
import time
from pathlib import Path

import peft
import pytest
import torch

from abreast import ranks
from abreast.parallel.replicated import FixedPointSum
from tests import runs, tiny
from tests.marks import usually
from tests.processes import Job, on_ranks

EXACT = {
    "full_determinism": True,
    "optim": "adamw_torch_fused",
    "learning_rate": 0.01,
    "max_steps": 7,
    "logging_steps": 3,
}


def noisy_reward(completions, **_):
    return [reward + random.random() for reward in runs.varied_reward(completions)]


def sft(**config):
    return runs.sft(
        tiny.answers(37),
        tiny.model("gpt2"),
        {"eval_dataset": tiny.answers(5)},
        **{**EXACT, "eval_strategy": "steps", **config},
    )


def grpo(**config):
    options = {"beta": 0.05, "sync_ref_model": True, "ref_model_sync_steps": 2, "disable_dropout": False}
    options |= {
        "generation_batch_size": 24,
        "global_batch_size": 8,
        "top_entropy_quantile": 0.5,
        "use_adaptive_entropy": True,
        "entropy_target": 9.0,
    }
    return runs.grpo(
        tiny.prompts(15), tiny.model("gpt2"), {"reward_funcs": noisy_reward}, **{**EXACT, **options, **config}
    )


def lora():
    return {"peft_config": peft.LoraConfig(r=4, lora_dropout=0.1)}


def lora_stream(**config):
    return runs.sft(iter(tiny.answers(90)), None, lora(), **{**EXACT, "shuffle_dataset": True, **config})


def ppo(**config):
    return runs.ppo(None, None, lora(), mini_batch_size=4, use_score_scaling=True, horizon=50.0, **EXACT, **config)


CASES = {
    "sft": sft,
    "sft-bf16": lambda **config: sft(bf16=True, **config),
    "grpo": grpo,
    "grpo-bf16": lambda **config: grpo(bf16=True, **config),
    "lora-stream": lora_stream,
    "rloo": lambda **config: runs.grpo(tiny.prompts(9), kind="RLOO", num_iterations=2, **EXACT, **config),
    "ppo": ppo,
    "dpo": lambda **config: runs.preferring("DPO", sync_ref_model=True, ref_model_sync_steps=2, **EXACT, **config),
    "kto": lambda **config: runs.preferring("KTO", precompute_ref_log_probs=True, bf16=True, **EXACT, **config),
    "reward": lambda **config: runs.preferring("Reward", None, None, lora(), **EXACT, **config),
}


def bits(trainer, stop=None, **options):
    """Train, at most until step `stop`. Returns a hash of the weights, and the log."""

    def save_and_stop(state, control):
        if state.global_step == stop:
            control.should_save = control.should_training_stop = True

    trainer.add_callback(runs.On(step_end=save_and_stop))
    got = runs.outcome(trainer, **options)
    assert runs.digest(got.end) != runs.digest(got.start)
    return runs.digest(got.end), got.history


@pytest.mark.parametrize("case", usually(CASES, "sft", "grpo-bf16", "lora-stream", "ppo", "kto"))
@pytest.mark.slow
def test_one_hash_on_one_two_and_three_processes_and_across_resumes(case):
    make = CASES[case]
    (expected,) = on_ranks(1, lambda: bits(make()))
    assert on_ranks(2, lambda: (bits(make()), bits(make(), stop=2))[0]) == [expected] * 2
    assert on_ranks(3, lambda: (bits(make()), bits(make(), stop=4, resume_from_checkpoint=True))[0]) == [expected] * 3
    assert on_ranks(1, lambda: bits(make(), resume_from_checkpoint=True)) == [expected]


def killed_until_done(make, rng):
    """Kill the job at random moments until it ends. Returns its result, the kills, and those inside a save."""

    def work():
        started = runs.On(train_begin=lambda *_: Path(f"started-{ranks.rank()}").touch())
        trainer = make(save_strategy="steps", save_steps=1, save_total_limit=1)
        trainer.add_callback(started)
        trainer.train(resume_from_checkpoint=any(Path("out").glob("checkpoint-*")))
        return runs.digest(runs.weights(trainer.model)), runs.untimed(trainer.state.log_history)

    kills, in_saves, staging = 0, 0, Path("out/.unfinished-checkpoint")
    while True:
        Path("started-0").unlink(missing_ok=True)
        stale = _mtime(staging)
        job = Job(rng.randint(1, 3), work)
        while not Path("started-0").exists() and job.ranks[0].is_alive():
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1 * (1 + kills)))
        while kills % 2 and _mtime(staging) in (None, stale) and job.ranks[0].is_alive():
            time.sleep(0.001)
        if not job.ranks[0].is_alive():
            return job.results()[0], kills, in_saves
        job.kill()
        kills, in_saves = kills + 1, in_saves + (_mtime(staging) not in (None, stale))


def _mtime(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


@pytest.mark.parametrize("case", usually(["sft", "grpo-bf16"], "sft"))
@pytest.mark.slow
def test_a_job_killed_at_random_moments_ends_with_the_same_bits(case):
    (expected,) = on_ranks(1, lambda: bits(CASES[case]()))
    got, kills, _ = killed_until_done(CASES[case], random.Random(case))
    assert got == expected
    assert kills > 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
@pytest.mark.parametrize("receivers", [{0, 1}, {1}], ids=["all", "one"])
@pytest.mark.slow
def test_a_signal_saves_the_last_complete_step_and_drops_the_long_one(stop, receivers):
    def make(interrupt):
        def reward(completions, trainer_state, **_):
            if interrupt and trainer_state.global_step == 2 and ranks.rank() in receivers:
                os.kill(os.getpid(), stop)
                time.sleep(600)
            return runs.varied_reward(completions)

        return runs.grpo(tiny.prompts(20), None, {"reward_funcs": reward}, **EXACT)

    job = Job(2, lambda: make(interrupt=True).train())
    assert job.wait(60) == [128 + stop] * 2, job.output
    assert f"{stop.name} stopped the run" in job.output
    assert {path.name for path in Path("out").iterdir()} == {"checkpoint-2", ".abreast-run.json"}
    assert on_ranks(1, lambda: bits(make(False), resume_from_checkpoint=True) == bits(make(False))) == [True]


@pytest.mark.slow
def test_a_signal_in_the_optimizer_lets_the_step_finish_and_keeps_its_evaluation():
    def interrupted():
        trainer = sft()
        trainer.add_callback(
            runs.On(optimizer_step=lambda state, _: state.global_step == 2 and os.kill(os.getpid(), signal.SIGTERM))
        )
        trainer.train()

    assert Job(2, interrupted).wait() == [128 + signal.SIGTERM] * 2
    assert Path("out/checkpoint-3").exists()
    assert on_ranks(1, lambda: bits(sft(), resume_from_checkpoint=True) == bits(sft())) == [True]


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once():
    def impatient(*_):
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
        time.sleep(600)

    assert Job(1, lambda: runs.sft(arguments={"callbacks": [runs.On(step_end=impatient)]}).train()).wait(60) == [
        -signal.SIGINT
    ]


@pytest.mark.parametrize(("values", "expected"), [([1e3, 1e-9, -1e3], 1e-9), ([1.0, 1e6, 1.0], float("nan"))])
def test_a_fixed_point_sum_is_exact_or_nan(values, expected):
    weight = torch.nn.Parameter(torch.zeros(()))
    total = FixedPointSum([weight], 1.0, 64, len(values))
    for value in values:
        weight.grad = torch.tensor(value)
        total.end_unit()
    total.reduce()
    assert weight.grad.item() == pytest.approx(expected, abs=2**-44, nan_ok=True)


@pytest.mark.slow
def test_a_signal_between_the_updates_of_a_ppo_step_loses_none_of_them():
    def interrupted():
        trainer, updates = ppo(), itertools.count(1)
        trainer.add_callback(
            runs.On(optimizer_step=lambda *_: next(updates) == 7 and os.kill(os.getpid(), signal.SIGTERM))
        )
        trainer.train()

    assert Job(2, interrupted).wait() == [128 + signal.SIGTERM] * 2
    assert Path("out/checkpoint-1").exists()
    assert on_ranks(1, lambda: bits(ppo(), resume_from_checkpoint=True) == bits(ppo())) == [True]
