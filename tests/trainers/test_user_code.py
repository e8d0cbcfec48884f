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


def create_trainer(reward, data=None, **config):
    return runs.grpo(data, None, {"reward_funcs": reward}, **{"max_steps": 1, "max_completion_length": 3, **config})


@pytest.mark.parametrize("is_async", [False, True])
def test_each_function_and_each_completion_has_its_own_copy_of_a_row(is_async):
    rows = [{**row, "tests": {"cases": [1, 2], "seen": set(), "weights": np.ones(2)}} for row in agents.chats(2)]
    before, observed = copy.deepcopy(rows), set()

    def mutating_reward(prompts, completions, tests):
        for prompt, completion, test in zip(prompts, completions, tests, strict=True):
            observed.add((len(prompt), len(completion), len(test["cases"]), len(test["seen"]), test["weights"].sum()))
            for container in (prompt, completion, test["cases"]):
                container.pop()
            test["seen"].add(1)
            test["weights"] *= 0
        return [0] * len(prompts)

    async def async_mutating_reward(prompts, completions, tests):
        return mutating_reward(prompts, completions, tests)

    create_trainer([async_mutating_reward if is_async else mutating_reward] * 2, rows, max_steps=2).train()
    assert observed == {(1, 1, 2, 0, 2)}
    np.testing.assert_equal(rows, before)


def exits_in_exec(**_):
    exec("import sys; sys.exit()")


async def exits_in_a_coroutine(**_):
    sys.exit()


async def exits_in_a_task(**_):
    await asyncio.gather(exits_in_a_coroutine())


def exits_in_a_generator(completions):
    return (sys.exit() for _ in completions)


def exits_on_a_thread(**_):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(exits_in_exec).result()


@pytest.mark.slow
@pytest.mark.parametrize(
    "reward", [exits_in_exec, exits_in_a_coroutine, exits_in_a_task, exits_in_a_generator, exits_on_a_thread]
)
def test_a_reward_function_that_exits_is_named_with_its_line(reward):
    with pytest.raises(InputError, match=rf"function {reward.__name__} called exit\(\) at test_user_code.py, line"):
        create_trainer(reward).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "label"),
    [
        ("__init__", "environment_factory"),
        ("reset", "Environment.reset"),
        ("get_reward", "The reward function Environment"),
    ],
)
def test_an_environment_that_exits_is_named(method, label):
    environment = type("Environment", (), {"reset": lambda self: None, method: lambda self: sys.exit("no")})
    with pytest.raises(InputError, match=rf"{label} called exit\('no'\)"):
        agents.grpo([agents.call("add")], arguments={"environment_factory": environment, "tools": [agents.add]}).train()


def test_a_rollout_func_that_exits_is_named():
    with pytest.raises(InputError, match=r"rollout_func called exit\(0\)"):
        runs.grpo(arguments={"rollout_func": lambda prompts, trainer: sys.exit(0)}).train()


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_exits_gives_the_model_an_error_result(is_async):
    tool_results = set()

    @functools.wraps(agents.add)
    def tool(a, b):
        return exits_in_a_task() if is_async else exits_in_exec()

    def record(completions):
        tool_results.update(turn["content"] for turns in completions for turn in turns if turn["role"] == "tool")
        return [0] * len(completions)

    arguments = {"tools": [tool], "reward_funcs": record}
    options = {"max_steps": 1, "max_completion_length": 200, "max_tool_calling_iterations": 1}
    agents.grpo([agents.call("add", a=1, b=2)], arguments=arguments, **options).train()
    assert tool_results == {"{'error': 'Tool add exited with status 0.'}"}


@pytest.mark.slow
def test_an_exit_on_one_rank_is_the_same_error_on_all():
    def reward(completions):
        return sys.exit(3) if ranks.rank() else [0] * len(completions)

    assert "The reward function reward called exit(3)" in refusal_on_ranks(2, lambda: create_trainer(reward).train())
    assert not Path("out/fault-report.txt").exists()


@pytest.mark.slow
def test_os_exit_with_status_zero_fails_the_job():
    job = Job(1, lambda: create_trainer(lambda **_: os._exit(0)).train())
    assert job.wait() == [1]
    assert "cut reward function <lambda> short" in job.output


@pytest.mark.slow
def test_a_forked_child_starts_with_default_signal_handlers_and_may_exit():
    def terminate_a_child():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
        return child.exitcode

    def work():
        codes = set()

        def forking_reward(completions):
            codes.update(terminate_a_child() for _ in range(10))
            pid = os.fork()
            if pid == 0:
                sys.exit(7)
            codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            return [0] * len(completions)

        trainer = create_trainer(forking_reward)
        codes.update(terminate_a_child() for _ in range(10))  # here the handler is the guard's
        trainer.train()
        return codes

    assert on_ranks(2, work) == [{-signal.SIGTERM, 7}] * 2


def wait_in_a_thread_pool(send_sigterm):
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(time.sleep, 600) for _ in range(4)]
        send_sigterm()
        calls[0].result()


def wait_in_a_process_pool(send_sigterm):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        call = pool.submit(time.sleep, 600)
        send_sigterm()
        call.result()


def wait_and_catch_everything(send_sigterm):
    for attempt in range(20):
        with contextlib.suppress(BaseException):
            if attempt == 0:
                send_sigterm()
            time.sleep(600)


def wait_and_raise_another_error(send_sigterm):
    try:
        send_sigterm()
        time.sleep(600)
    except BaseException:
        raise RuntimeError("the service failed") from None


@pytest.mark.slow
@pytest.mark.parametrize(
    "wait", [wait_in_a_thread_pool, wait_in_a_process_pool, wait_and_catch_everything, wait_and_raise_another_error]
)
def test_sigterm_saves_and_exits_whatever_a_reward_function_waits_for(wait):
    def reward(completions, trainer_state):
        if trainer_state.global_step:
            wait(lambda: os.kill(os.getpid(), signal.SIGTERM))
        return runs.varied_reward(completions)

    def work():
        try:
            create_trainer(reward, max_steps=3).train()
        finally:
            threading._shutdown()  # a script calls this as it exits, but a test's process does not

    job = Job(1, work)
    assert job.wait(60) == [128 + signal.SIGTERM], job.output
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-1"]


STOPPED_SCRIPT = """
import atexit, os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from abreast.ranks import interrupts

atexit.register(print, "cleaned up")
with interrupts.defer():
    ThreadPoolExecutor().submit(time.sleep, 600)
    os.kill(os.getpid(), signal.SIGTERM)
threading.Timer(interrupts.GRACE + 0.5, print, ["uploaded"]).start()
sys.exit(5)
"""


@pytest.mark.slow
def test_a_script_that_continues_after_a_stop_exits_normally_without_waiting_for_stuck_threads():
    process = subprocess.run([sys.executable, "-c", STOPPED_SCRIPT], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (5, "uploaded\ncleaned up\n", "")


@pytest.mark.slow
def test_any_value_given_to_log_extra_reaches_the_log():
    def work():
        odd = [{(1, 2): np.arange(2)}, torch.tensor(0.5), 10**5000, "\ud800"]

        def reward(completions, log_extra):
            log_extra("odd", odd)
            log_extra("lock", [threading.Lock()] * 4)
            return [0] * 4

        create_trainer(reward, log_completions=True).train()

    on_ranks(2, work)
    extra = [json.loads(line)["extra"] for line in next(Path("out/completions").iterdir()).read_text().splitlines()]
    assert [row["odd"] for row in extra] == [{"(1, 2)": [0, 1]}, 0.5, "a number of 16,610 bits", r"\ud800"] * 2
    assert all("lock object" in row["lock"] for row in extra)


def cyclic_list():
    value = []
    value.append(value)
    return value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "name", "value", "message"),
    [
        ("log_extra", "a", 3, r"log_extra\('a', ...\) got 3. Pass a list"),
        ("log_extra", "a", "12345678", "got '12345678'. Pass a list"),
        ("log_extra", "a", [cyclic_list()] * 8, "holds itself"),
        ("log_extra", ["a"], [0] * 8, r"log_extra got \['a'\] for a name"),
        ("log_metric", 1, 1, "log_metric got 1 for a name"),
        ("log_metric", "_format", 1, "are the log's own"),
        ("log_metric", "a", math.factorial(2000), "got a number of 19,053 bits. Pass one number"),
        ("log_metric", "a", torch.eye(2), "Pass one number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_cannot_be_logged_is_a_one_line_error(function, name, value, message):
    with pytest.raises(InputError, match=message) as caught:
        create_trainer(lambda **kwargs: kwargs[function](name, value), tiny.prompts(2)).train()
    assert "\n" not in str(caught.value)
