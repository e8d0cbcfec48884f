"""Reward functions, tools, environments and `rollout_func` that edit their arguments, exit, fork or wait."""

import asyncio
import contextlib
import copy
import functools
import json
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from abreast import InputError, ranks
from tests import agents, runs, tiny
from tests.processes import Job, on_ranks, refusal_on_ranks


def one_step(reward, data=None, **config):
    return runs.grpo(data, None, {"reward_funcs": reward}, **{"max_steps": 1, "max_completion_length": 3, **config})


@pytest.mark.parametrize("awaited", [False, True])
def test_each_function_and_each_completion_has_its_own_copy_of_a_row(awaited):
    rows = [{**row, "tests": {"cases": [1, 2], "seen": set(), "weights": np.ones(2)}} for row in agents.chats(2)]
    before, found = copy.deepcopy(rows), set()

    def edits(prompts, completions, tests):
        for prompt, completion, test in zip(prompts, completions, tests, strict=True):
            found.add((len(prompt), len(completion), len(test["cases"]), len(test["seen"]), test["weights"].sum()))
            for held in (prompt, completion, test["cases"]):
                held.pop()
            test["seen"].add(1)
            test["weights"] *= 0
        return [0] * len(prompts)

    async def later(prompts, completions, tests):
        return edits(prompts, completions, tests)

    one_step([later if awaited else edits] * 2, rows, max_steps=2).train()
    assert found == {(1, 1, 2, 0, 2)}
    np.testing.assert_equal(rows, before)


def runs_code(**_):
    exec("import sys; sys.exit()")


async def exits_later(**_):
    sys.exit()


async def exits_in_a_task(**_):
    await asyncio.gather(exits_later())


def exits_when_read(completions):
    return (sys.exit() for _ in completions)


def exits_on_a_thread(**_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(runs_code).result()


@pytest.mark.parametrize("reward", [runs_code, exits_later, exits_in_a_task, exits_when_read, exits_on_a_thread])
def test_a_reward_function_that_exits_is_named_with_its_line(reward):
    with pytest.raises(InputError, match=rf"function {reward.__name__} called exit\(\) at test_user_code.py, line"):
        one_step(reward).train()


@pytest.mark.parametrize(
    ("place", "named"),
    [("__init__", "environment_factory"), ("reset", "Room.reset"), ("get_reward", "The reward function Room")],
)
def test_an_environment_that_exits_is_named(place, named):
    room = type("Room", (), {"reset": lambda self: None, place: lambda self: sys.exit("no")})
    with pytest.raises(InputError, match=rf"{named} called exit\('no'\)"):
        agents.grpo([agents.call("add")], arguments={"environment_factory": room, "tools": [agents.add]}).train()


def test_a_rollout_func_that_exits_is_named():
    with pytest.raises(InputError, match=r"rollout_func called exit\(0\)"):
        runs.grpo(arguments={"rollout_func": lambda prompts, trainer: sys.exit(0)}).train()


@pytest.mark.parametrize("awaited", [False, True])
def test_a_tool_that_exits_has_failed_and_the_model_is_told(awaited):
    said = set()

    @functools.wraps(agents.add)
    def tool(a, b):
        return exits_in_a_task() if awaited else runs_code()

    def record(completions):
        said.update(turn["content"] for turns in completions for turn in turns if turn["role"] == "tool")
        return [0] * len(completions)

    arguments = {"tools": [tool], "reward_funcs": record}
    options = {"max_steps": 1, "max_completion_length": 200, "max_tool_calling_iterations": 1}
    agents.grpo([agents.call("add", a=1, b=2)], arguments=arguments, **options).train()
    assert said == {"{'error': 'Tool add exited with status 0.'}"}


def test_an_exit_on_one_rank_is_the_same_error_on_all():
    def judge(completions):
        return sys.exit(3) if ranks.rank() else [0] * len(completions)

    assert "The reward function judge called exit(3)" in refusal_on_ranks(2, lambda: one_step(judge).train())
    assert not Path("out/fault-report.txt").exists()


def test_an_exit_that_raises_nothing_is_no_success():
    job = Job(1, lambda: one_step(lambda **_: os._exit(0)).train())
    assert job.wait() == [1]
    assert "cut reward function <lambda> short" in job.output


def test_a_forked_child_has_ordinary_signals_from_its_first_moment_and_may_exit():
    def terminated():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    def work():
        codes = set()

        def forks(completions):
            codes.update(terminated() for _ in range(10))
            codes.add(os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(7), 0)[1]))
            return [0] * len(completions)

        trainer = one_step(forks)
        codes.update(terminated() for _ in range(10))  # here the handler is the guard's
        trainer.train()
        return codes

    assert on_ranks(2, work) == [{-signal.SIGTERM, 7}] * 2


def in_a_thread_pool(stop):
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(time.sleep, 600) for _ in range(4)]
        stop()
        calls[0].result()


def in_a_process_pool(stop):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        call = pool.submit(time.sleep, 600)
        stop()
        call.result()


def catching_everything(stop):
    for attempt in range(20):
        with contextlib.suppress(BaseException):
            attempt or stop()
            time.sleep(600)


def raising_its_own(stop):
    try:
        stop()
        time.sleep(600)
    except BaseException:
        raise RuntimeError("the judge failed") from None


@pytest.mark.parametrize("wait", [in_a_thread_pool, in_a_process_pool, catching_everything, raising_its_own])
def test_sigterm_saves_and_exits_whatever_a_reward_function_waits_for(wait):
    def judge(completions, trainer_state):
        if trainer_state.global_step:
            wait(lambda: os.kill(os.getpid(), signal.SIGTERM))
        return runs.varied_reward(completions)

    def work():
        try:
            one_step(judge, max_steps=3).train()
        finally:
            threading._shutdown()  # a script's exit starts with it, and that of a test's process does not

    job = Job(1, work)
    assert job.wait(60) == [128 + signal.SIGTERM], job.output
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"]


STOPPED_SCRIPT = """
import atexit, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from abreast.ranks import interrupts

atexit.register(print, "cleaned up")
with interrupts.listening():
    ThreadPoolExecutor().submit(time.sleep, 600)
    os.kill(os.getpid(), signal.SIGTERM)
threading.Timer(interrupts.GRACE + 0.5, print, ["uploaded"]).start()
sys.exit(5)
"""


def test_a_script_that_goes_on_after_a_stop_ends_in_its_own_way_without_the_threads_that_were_left():
    ended = subprocess.run([sys.executable, "-c", STOPPED_SCRIPT], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (5, "uploaded\ncleaned up\n", "")


def test_whatever_log_extra_is_given_reaches_the_log():
    def work():
        odd = [{(1, 2): np.arange(2)}, torch.tensor(0.5), 10**5000, "\ud800"]

        def judge(completions, log_extra):
            log_extra("odd", odd)
            log_extra("lock", [threading.Lock()] * 4)
            return [0] * 4

        one_step(judge, log_completions=True).train()

    on_ranks(2, work)
    extra = [json.loads(line)["extra"] for line in next(Path("out/completions").iterdir()).read_text().splitlines()]
    assert [row["odd"] for row in extra] == [{"(1, 2)": [0, 1]}, 0.5, "a number of 16,610 bits", r"\ud800"] * 2
    assert all("lock object" in row["lock"] for row in extra)


def holding_itself():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("function", "name", "value", "said"),
    [
        ("log_extra", "a", 3, r"log_extra\('a', ...\) got 3. Pass a list"),
        ("log_extra", "a", "12345678", "got '12345678'. Pass a list"),
        ("log_extra", "a", [holding_itself()] * 8, "holds itself"),
        ("log_extra", ["a"], [0] * 8, r"log_extra got \['a'\] for a name"),
        ("log_metric", 1, 1, "log_metric got 1 for a name"),
        ("log_metric", "_format", 1, "are the log's own"),
        ("log_metric", "a", math.factorial(2000), "got a number of 19,053 bits. Pass one number"),
        ("log_metric", "a", torch.eye(2), "Pass one number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_logged_gets_one_line(function, name, value, said):
    with pytest.raises(InputError, match=said) as caught:
        one_step(lambda **given: given[function](name, value), tiny.prompts(2)).train()
    assert "\n" not in str(caught.value)
