"""Async reward functions run while other groups are still being generated."""

import asyncio
import json
import threading
from pathlib import Path

import pytest
import torch

from abreast import InputError
from abreast.rollout import scheduler
from tests import runs


def logging_reward(completions, log_metric, log_extra, **_):
    log_metric("length", sum(map(len, completions)) / len(completions))
    log_extra("copy", completions)
    return runs.varied_reward(completions)


def test_an_async_function_starts_before_generation_ends_and_a_plain_one_after(monkeypatch):
    calls, prompts, started, sample_tokens = [], set(), threading.Event(), scheduler.sample_tokens

    async def remote(number):
        calls.append(("remote", len(number), len(set(number))))
        started.set()
        return number

    def plain(number):
        calls.append(("plain", len(number), threading.current_thread() is threading.main_thread()))
        return number

    def hold_the_second_group(sequences, *arguments):
        prompts.update(sequence.prompt.tobytes() for sequence in sequences)
        assert len(prompts) == 1 or started.wait(20)
        sample_tokens(sequences, *arguments)

    monkeypatch.setattr(scheduler, "sample_tokens", hold_the_second_group)
    runs.grpo(arguments={"reward_funcs": [plain, remote]}, max_steps=1, max_rows_in_flight=4).train()
    assert sorted(calls) == [("plain", 8, True), ("remote", 4, 1), ("remote", 4, 1)]


@pytest.mark.slow
def test_the_run_and_its_logs_are_those_of_a_plain_function():
    async def async_reward(**arguments):
        await asyncio.sleep(0.01 * (arguments["number"][0] % 2))
        return logging_reward(**arguments)

    async_reward.__name__ = "logging_reward"
    expected = runs.outcome(runs.grpo(arguments={"reward_funcs": logging_reward}))
    runs.assert_same(expected, runs.outcome(runs.grpo(arguments={"reward_funcs": async_reward}, log_completions=True)))
    rows = [json.loads(line) for line in Path("out/completions/completions_00001.jsonl").read_text().splitlines()]
    assert [row["extra"]["copy"] for row in rows] == [row["completion"] for row in rows]


def test_an_error_does_not_wait_for_other_functions_and_cancels_them():
    cancelled = threading.Event()

    async def slow(number):
        try:
            await asyncio.sleep(600)
        finally:
            cancelled.set()

    async def broken(number, log_metric):
        log_metric("size", "large")

    with pytest.raises(InputError, match="log_metric"):
        runs.grpo(arguments={"reward_funcs": [slow, broken]}).train()
    assert cancelled.wait(20)


@pytest.mark.slow
def test_an_async_function_may_run_the_model_that_trains():
    def outcome(is_async):
        def plain(completion_ids):
            with torch.no_grad():
                return [trainer.model(torch.tensor([ids])).logits[0, -1, 7].item() for ids in completion_ids]

        async def async_reward(completion_ids):
            return plain(completion_ids)

        async_reward.__name__ = "plain"
        trainer = runs.grpo(None, None, {"reward_funcs": async_reward if is_async else plain}, max_rows_in_flight=4)
        return runs.outcome(trainer)

    runs.assert_same(outcome(False), outcome(True))


def test_log_extra_takes_any_value():
    def reward(completions, log_extra):
        log_extra("odd", [{(1, 2): 3}] * len(completions))
        return runs.varied_reward(completions)

    assert runs.grpo(None, None, {"reward_funcs": reward}, max_steps=1).train().global_step == 1
