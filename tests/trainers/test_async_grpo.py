import copy
import json
import os
import random
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from abreast import AsyncGRPOConfig, InputError
from tests import agents, runs, tiny
from tests.processes import Job, on_ranks, refusal_on_ranks
from tests.vllm_server import HTTPError, Server

SAVING = {"save_strategy": "steps", "save_steps": 2}


def lagging(reward=runs.varied_reward, model=None, arguments=None, **config):
    """Its five steps cross an epoch's end, which has a short batch."""
    config = {"max_steps": 5, "max_staleness": 2, "max_completion_length": 6, **config}
    return runs.grpo(None, model, {"reward_funcs": reward, **(arguments or {})}, kind="AsyncGRPO", **config)


def unsteady():
    def varied_reward(completions, **_):
        time.sleep(random.SystemRandom().random() / 10)
        return runs.varied_reward(completions)

    return varied_reward


@pytest.mark.parametrize(("kind", "centering"), [("llama", True), ("gemma2", True), ("llama", False)])
def test_each_batch_comes_from_the_oldest_synced_weights_and_has_the_papers_gradient(kind, centering):
    versions, batches, bounds, temperature = [], [], (0.8, 1.3), 0.9

    def reward(prompts, completion_ids, completions, **_):
        batches.append((prompts, completion_ids, runs.varied_reward(completions)))
        return batches[-1][2]

    config = {"vllm_importance_sampling_clip_min": bounds[0], "vllm_importance_sampling_clip_max": bounds[1]}
    config |= {"score_centering": centering, "temperature": temperature, "epsilon": 0.1, "max_grad_norm": 0}
    callback = runs.On(step_begin=lambda *_: versions.append(copy.deepcopy(trainer.model)))
    trainer = lagging(reward, tiny.model(kind), {"callbacks": [callback]}, weight_sync_steps=2, **config)
    got = runs.outcome(trainer)
    assert got.steps("staleness") == [0, 1, 2, 1, 2]
    assert 0 < got.steps("sampling/masked_mean")[-1] < 1

    policy, sampler, (prompts, completions, rewards), terms = versions[4], versions[2], batches[4], []
    rewards = torch.tensor(rewards).view(-1, 4)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, correction=0, keepdim=True)

    def mask(ratio):
        return (bounds[0] <= ratio) & (ratio <= bounds[1])

    for prompt, ids, advantage in zip(prompts, completions, advantages.flatten(), strict=True):
        start = trainer.processing_class(prompt)["input_ids"]
        rows = (tiny.log_probs(one, start + ids, temperature)[len(start) - 1 : -1] for one in (policy, sampler))
        for log_p, log_q, token in zip(*rows, ids, strict=True):
            p, q = log_p.exp(), log_q.exp().detach()
            ratio = p / q
            if centering:
                rest = torch.ones(len(q), dtype=torch.bool).index_fill(0, q.topk(8).indices, False)
                masks = torch.where(rest, mask(p[rest].sum() / q[rest].sum()), mask(ratio))
                terms.append(-advantage * (ratio[token] * mask(ratio[token]) - (q * ratio * masks).sum()))
            else:
                surrogate = torch.minimum(ratio[token] * advantage, ratio[token].clamp(0.9, 1.1) * advantage)
                terms.append(-surrogate * mask(ratio[token]))
    before = runs.weights(policy)
    torch.stack(terms).mean().backward()
    torch.optim.SGD(policy.parameters(), 0.1).step()
    runs.assert_same_weights(before, runs.weights(policy), got.end)


def test_a_reward_may_wait_for_training_to_go_on():
    first_step_done, seen = threading.Event(), []

    def reward(completions, trainer_state, **_):
        assert not seen or first_step_done.wait(60)
        seen.append(trainer_state.global_step)
        return runs.varied_reward(completions)

    trainer = lagging(reward, None, {"callbacks": [runs.On(step_end=lambda *_: first_step_done.set())]})
    trainer.train()
    assert seen == [0, 0, 0, 1, 2]
    assert all(0 <= trainer.state.log_history[0][f"idle_time/{side}"] <= 1 for side in ("trainer", "generator"))


@pytest.mark.slow
def test_the_run_is_the_same_wherever_it_generates_and_across_resumes():
    def run(resume=None, **config):
        trainer = lagging(
            unsteady(), None, {"eval_dataset": tiny.prompts(2)}, eval_strategy="steps", eval_steps=3, **config
        )
        return runs.outcome(trainer, resume_from_checkpoint=resume)

    def logged(folder):
        return [json.loads(line)["completion"] for line in Path(folder, "completions/completions_00003.jsonl").open()]

    expected = run(overlap_rewards=False, log_completions=True, **SAVING)
    for outcome in on_ranks(4, lambda: run(rollout_processes=2, output_dir="apart", log_completions=True, **SAVING)):
        runs.assert_same(expected, outcome)
    runs.assert_same(expected, run("apart/checkpoint-2", output_dir="resumed", log_completions=True))
    assert logged("resumed") == logged("out")
    runs.assert_same(expected, on_ranks(2, lambda: run("out/checkpoint-2", rollout_processes=1))[1])


@pytest.mark.slow
def test_a_signal_to_a_generator_saves_a_checkpoint_of_the_same_run():
    def varied_reward(completions, trainer_state, **_):
        if trainer_state.global_step == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return runs.varied_reward(completions)

    job = Job(2, lambda: lagging(varied_reward, rollout_processes=1, overlap_rewards=False).train())
    assert job.wait() == [128 + signal.SIGTERM] * 2, job.output
    resumed = runs.outcome(lagging(), resume_from_checkpoint="out/checkpoint-1")
    runs.assert_same(runs.outcome(lagging()), resumed)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 died"),
        (lambda: time.sleep(600), r"Rank 1 made no progress for \d+ s in reward function broken"),
        (lambda: 1 / 0, "Rank 1 raised ZeroDivisionError"),
    ],
)
@pytest.mark.slow
def test_a_generator_is_reported_like_any_rank(fault, report):
    def broken(completions, trainer_state, **_):
        if trainer_state.global_step == 1:
            fault()
        return runs.varied_reward(completions)

    job = Job(2, lambda: lagging(broken, rollout_processes=1, ddp_timeout=12, **SAVING).train())
    assert all(job.wait())
    assert re.search(report, job.output), job.output
    assert "Rank 0 has saved the last complete step" in job.output


@pytest.mark.slow
def test_a_generators_bad_reward_is_an_error_on_every_rank():
    assert "returned 1 rewards" in refusal_on_ranks(3, lambda: lagging(lambda **_: [1.0], rollout_processes=1).train())


@pytest.mark.slow
def test_a_server_generates_while_training_goes_on():
    first_step_done = threading.Event()

    def hold_the_second_version(path, body):
        if path == "/update_weight_version" and body["new_version"].startswith("step-1-"):
            assert first_step_done.wait(60)

    with Server() as server:
        expected = runs.outcome(lagging(vllm_server_base_url=server.url, overlap_rewards=False))
        server.before, url = hold_the_second_version, server.url
        callback = runs.On(step_end=lambda state, _: state.global_step == 2 and first_step_done.set())
        got = runs.outcome(lagging(unsteady(), None, {"callbacks": [callback]}, vllm_server_base_url=url))
        assert runs.digest(got.end) == runs.digest(expected.end)
        assert got.steps("sampling/sampling_logp_difference/max")[0] < 1e-4

        def sharded():
            trainer = lagging(vllm_server_base_url=url, fsdp=True, **SAVING)
            trainer.train()
            return runs.untimed(trainer.state.log_history)

        assert on_ranks(2, sharded)[0] == [pytest.approx(entry, rel=2e-4, abs=1e-5) for entry in expected.history]

        def fail(path, _):
            if path == "/collective_rpc":
                raise HTTPError(500, "out of memory")

        server.before = fail
        with pytest.raises(InputError, match="out of memory"):
            lagging(vllm_server_base_url=url).train()


def test_a_checkpoint_without_the_batches_under_way_loses_no_prompt(monkeypatch, caplog):
    def run(**options):
        seen = []
        trainer = lagging(
            lambda prompts, completions, **_: seen.append(prompts) or runs.varied_reward(completions), **SAVING
        )
        monkeypatch.setattr(trainer._algorithm, "before_checkpoint", lambda _: None)
        trainer.train(**options)
        return seen

    assert run()[2:] == run(resume_from_checkpoint="out/checkpoint-2")
    assert "sampled again" in caplog.text


def test_a_step_can_be_replayed():
    lagging(max_steps=3, **SAVING).train()
    replay = lagging(max_steps=3, **SAVING).replay(3)
    assert replay.matches
    assert len(replay.rows) == 4


def test_tools_are_called():
    calls, arguments = [agents.call("add", a=1, b=2)], {"tools": [agents.add]}
    setup = agents.grpo(calls)
    arguments |= {"processing_class": setup.processing_class, "reward_funcs": agents.size}
    config = {"generation_kwargs": setup.args.generation_kwargs, "max_completion_length": 40, "max_steps": 2}
    got = runs.outcome(runs.grpo(agents.chats(4), agents.model(), arguments, kind="AsyncGRPO", **config))
    assert min(got.steps("tools/call_frequency")) > 0
    assert got.steps("sampling/sampling_logp_difference/max")[0] < 1e-4


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"max_staleness": 1, "weight_sync_steps": 3}, "Set max_staleness to 2 or more"),
        ({"rollout_processes": 1, "use_vllm": True}, "refused with a vLLM server"),
        ({"rollout_processes": 1, "fsdp": True}, "refused with fsdp"),
        ({"rollout_processes": 1}, "leaves none of the job's 1 to train"),
        ({"token_budget": 8, "max_tokens_per_micro_batch": 9}, "name one setting"),
    ],
)
def test_what_cannot_work_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        lagging(**config).train()


def test_token_budget_only_bounds_a_micro_batch():
    args = AsyncGRPOConfig(token_budget=64, global_batch_size=16)
    assert (args.limit().tokens, args.sizes().step) == (64, 16)
