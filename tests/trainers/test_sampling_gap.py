"""The gap between the sampler's log-probs and the trainer's: logged, warned of, and never trained on."""

import numpy as np
import pytest
import torch

from abreast.rollout.sources import Completion
from tests import agents, runs, tiny
from tests.processes import on_ranks
from tests.trainers import test_ppo
from tests.trainers.test_skipping import constant_on_even_rows

pytestmark = pytest.mark.slow

MEAN_GAP, MAX_GAP = (f"sampling/sampling_logp_difference/{name}" for name in ("mean", "max"))
FILTERS = {"temperature": 0.6, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}


def create_trainer(kind, model=None, arguments=None, **config):
    config = {"max_steps": 2, **config}
    if kind == "PPO":
        return runs.ppo(None, model, arguments, **config)
    return runs.grpo(None, model, arguments, kind=kind, **{"beta": 0.0, **config})


@pytest.mark.parametrize(
    ("kind", "model", "config"),
    [
        ("GRPO", "llama", FILTERS),
        ("GRPO", "bloom", FILTERS),
        ("GRPO", "llama", {"num_iterations": 2, "generation_kwargs": {"do_sample": False}}),
        ("RLOO", "llama", {**FILTERS, "beta": 0.1}),
        ("PPO", "llama", FILTERS),
    ],
    ids=str,
)
def test_in_float32_the_gap_is_only_rounding_error(kind, model, config, caplog):
    actual = runs.outcome(create_trainer(kind, tiny.model(model), **config))
    assert len(actual.steps(MEAN_GAP)) == 2
    for mean_gap, max_gap in zip(actual.steps(MEAN_GAP), actual.steps(MAX_GAP), strict=True):
        assert 0 <= mean_gap <= max_gap < 1e-4
    assert "nats a token" not in caplog.text


def test_zero_advantage_rows_do_not_count_as_a_gap():
    actual = runs.outcome(create_trainer("GRPO", arguments={"reward_funcs": constant_on_even_rows}))
    assert max(actual.steps("frac_reward_zero_std")) > 0
    assert max(actual.steps(MAX_GAP)) < 1e-4


def test_tool_result_tokens_do_not_count_as_a_gap():
    actual = runs.outcome(agents.grpo([agents.call("add", a=1, b=2)], arguments={"tools": [agents.add]}, max_steps=1))
    assert actual.steps("tools/call_frequency")[0] > 0
    assert actual.steps(MAX_GAP)[0] < 1e-4


@pytest.mark.parametrize(("temperature", "logged"), [(0.7, True), (1.5, False)])
def test_ppo_step_logs_the_gap_only_for_responses_at_the_trainers_temperature(temperature, logged):
    trainer = test_ppo.create_trainer(batch_size=3, mini_batch_size=3, temperature=0.7)
    queries = [torch.arange(5, 9)] * 3
    responses = trainer.generate(
        queries, return_prompt=False, do_sample=True, max_new_tokens=5, temperature=temperature
    )
    responses[0] = responses[0] % 7  # an edited response is left out
    stats = trainer.step(queries, responses, [0.0, 1.0, 2.0])
    assert (MAX_GAP in stats) == logged
    assert stats.get(MAX_GAP, 0) < 1e-4


def rollout_with_gap(nats, model):
    """A `rollout_func` whose log-probs are too low by `nats` and by twice that, around a token from an environment."""

    def rollout(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts).input_ids
        completions = [[20 + len(ids), 30, 40 + number % 4] for number, ids in enumerate(prompt_ids)]
        log_probs = []
        for ids, completion in zip(prompt_ids, completions, strict=True):
            with torch.no_grad():
                distributions = tiny.log_probs(model, ids + completion)[len(ids) - 1 : -1]
            first, _, last = distributions[range(3), completion].tolist()
            log_probs.append([first - nats, 0.0, last - 2 * nats])
        masks = [[1, 0, 1]] * len(prompts)
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": log_probs, "env_mask": masks}

    return rollout


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "PPO"])
@pytest.mark.parametrize(("nats", "warnings"), [(0.04, 0), (0.4, 1)])
def test_a_known_gap_is_logged_and_a_large_one_warned_of_once(kind, nats, warnings, caplog):
    model = tiny.model()
    trainer = create_trainer(kind, model)
    trainer.rollout_func = rollout_with_gap(nats, model)
    actual = runs.outcome(trainer)
    assert actual.steps(MEAN_GAP) == pytest.approx([1.5 * nats] * 2, rel=1e-3)
    assert actual.steps(MAX_GAP) == pytest.approx([2 * nats] * 2, rel=1e-3)
    assert caplog.text.count("nats a token from the trainer's") == warnings


def test_the_gap_is_the_same_on_any_number_of_processes():
    def work():
        options = {"bf16": True, "full_determinism": True}
        return [
            runs.outcome(create_trainer(kind, **options)).steps(name)
            for kind in ("GRPO", "PPO")
            for name in (MEAN_GAP, MAX_GAP)
        ]

    expected = work()
    assert min(map(min, expected)) > 1e-4
    assert on_ranks(3, work) == [expected] * 3


@pytest.mark.parametrize("kind", ["GRPO", "RLOO", "PPO"])
def test_the_built_in_samplers_log_probs_do_not_affect_the_weights(kind, monkeypatch):
    options = {"off_policy_mask_threshold": 0.1} if kind == "GRPO" else {}
    expected = runs.outcome(create_trainer(kind, **options))
    to_sample = Completion.to_sample
    monkeypatch.setattr(
        Completion, "to_sample", lambda *args: to_sample(*args).with_values(sampler_log_probs=np.zeros(args[1].sum()))
    )
    actual = runs.outcome(create_trainer(kind, **options))
    assert min(actual.steps(MEAN_GAP)) > 1
    assert runs.digest(actual.end) == runs.digest(expected.end)
