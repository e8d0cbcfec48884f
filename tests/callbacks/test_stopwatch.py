"""A step's time by phase. The clock is one that the tests move, so no result depends on the machine."""

import time
import types

import pytest

from abreast import ranks, timing
from tests import runs, tiny
from tests.processes import on_ranks


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    timing.take()
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


def spent():
    return {phase: seconds for phase, seconds in timing.take().items() if seconds}


def step_seconds(entry):
    return sum(value for name, value in entry.items() if name.startswith("time/") and name != "time/wait_share")


def test_a_phase_inside_another_is_taken_out_of_it(clock):
    with timing.phase("learn"):
        clock(1)
        with timing.phase("wait"):
            clock(2)
        with timing.aside(), timing.phase("generate"):
            clock(4)
        clock(8)
    clock(16)
    assert (spent(), spent()) == ({"learn": 9, "wait": 2, "other": 16}, {})


def test_an_entry_has_the_mean_time_of_its_steps_without_evaluating_logging_or_saving(clock):
    def update(state, _):
        with timing.phase("update"):
            clock(state.global_step)

    slow = dict.fromkeys(["train_begin", "evaluate", "save", "log"], lambda *_: clock(100))
    arguments = {"callbacks": [runs.On(step_end=update, step_begin=lambda *_: clock(1), **slow)]}
    often = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = runs.sft(
        arguments={**arguments, "eval_dataset": tiny.answers(2)},
        max_steps=4,
        logging_steps=2,
        eval_on_start=True,
        **often,
    )
    trainer.train()
    first, second = (entry for entry in trainer.state.log_history if "loss" in entry)
    times = [{name: value for name, value in entry.items() if name.startswith("time/")} for entry in (first, second)]
    assert times == [{"time/update": mean, "time/other": 1, "time/wait_share": 0} for mean in (1.5, 3.5)]
    assert first["tokens_per_second"] == pytest.approx(first["num_tokens"] / 5)
    assert second["tokens_per_second"] == pytest.approx((second["num_tokens"] - first["num_tokens"]) / 9)


@pytest.mark.slow
def test_time_spent_on_a_slow_rank_is_the_others_waiting():
    def work():
        delay = runs.On(step_end=lambda *_: time.sleep(0.3 * ranks.rank()))
        trainer = runs.sft(arguments={"callbacks": [delay]}, max_steps=1)
        trainer.train()
        return {name: value for name, value in trainer.state.log_history[0].items() if name.startswith("time/")}

    times, others = on_ranks(2, work)
    assert times == others
    assert times.pop("time/wait_share") == pytest.approx(times["time/wait"] / sum(times.values()))
    assert times["time/data"] > 0
    assert times["time/other"] >= 0.15


@pytest.mark.slow
@pytest.mark.parametrize(("config", "passes"), [({"num_iterations": 2}, 2), ({"steps_per_generation": 2}, 1)])
def test_each_step_on_a_reused_generation_counts_its_own_rows_in_its_speed(config, passes):
    trainer = runs.grpo(max_steps=2, **config)
    trainer.train()
    first, second = entries = trainer.state.log_history[:2]
    tokens = [entry["tokens_per_second"] * step_seconds(entry) for entry in entries]
    assert first["num_tokens"] == second["num_tokens"]
    assert min(tokens) > 0
    assert sum(tokens) == pytest.approx(passes * first["num_tokens"])
