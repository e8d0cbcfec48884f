"""The GRPO trainer: rewards, rollouts, batch sizes and logging. Its losses are in `test_grpo_objective.py`."""

import json
import math
import sys
import types
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from abreast import InputError
from abreast.algorithms.grpo import top_entropy_masks
from abreast.data.sample import Sample
from tests import runs, tiny


def recording_reward(calls):
    """A reward function that appends its arguments to `calls`."""

    def record(**arguments):
        calls.append({**arguments, "step": arguments["trainer_state"].global_step})
        return runs.varied_reward(arguments["completions"])

    return record


@pytest.mark.slow
def test_the_reward_rises():
    def count_spaces(completions, **_):
        return [text.count(" ") for text in completions]

    options = {
        "optim": "adamw_torch",
        "learning_rate": 0.02,
        "max_steps": 15,
        "global_batch_size": 16,
        "num_generations": 8,
    }
    trainer = runs.grpo(arguments={"reward_funcs": count_spaces}, per_device_train_batch_size=16, **options)
    rewards = runs.outcome(trainer).steps("reward")
    assert rewards[-1] > rewards[0] + 4


@pytest.mark.parametrize("conversational", [pytest.param(False, marks=pytest.mark.slow), True])
def test_rewards_get_whole_groups_with_their_columns(conversational):
    calls, rows = [], tiny.prompts(5)
    rows = [{**row, "prompt": tiny.turn("user", row["prompt"])} for row in rows] if conversational else rows
    runs.grpo(rows, arguments={"reward_funcs": recording_reward(calls)}).train()

    assert [(call["step"], len(call["prompts"])) for call in calls] == [(0, 8), (1, 8), (2, 4)]
    assert sorted(number for call in calls for number in call["number"][::4]) == list(range(5))
    for call in calls:
        assert call["prompts"] == [rows[number]["prompt"] for number in call["number"][::4] for _ in range(4)]
        texts = tiny.tokenizer().batch_decode(call["completion_ids"], skip_special_tokens=True)
        assert call["completions"] == [tiny.turn("assistant", text) if conversational else text for text in texts]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "gemma2", "bloom"])
@pytest.mark.parametrize("bf16", [False, True])
def test_at_the_first_step_the_ratio_is_one_and_the_kl_zero(kind, bf16):
    model = tiny.model(kind, attention_dropout=0.3).train()
    model.generation_config.update(do_sample=True, top_k=1)
    options = {"beta": 0.1, "num_iterations": 2, "epsilon": 1e-6, "temperature": 0.7, "max_steps": 2, "bf16": bf16}
    actual = runs.outcome(runs.grpo(model=model, **options))
    assert (actual.history[0]["kl"], actual.history[0]["clip_ratio/region_mean"]) == (0, 0)
    assert actual.history[0]["frac_reward_zero_std"] == 0
    assert min(actual.history[1]["kl"], actual.history[1]["clip_ratio/region_mean"]) > 0


@pytest.mark.slow
@pytest.mark.parametrize("trained_before", [False, True])
def test_with_lora_the_reference_is_the_model_as_given_and_shares_its_base(trained_before):
    config = peft.LoraConfig(r=4, init_lora_weights=not trained_before, task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny.model(), config) if trained_before else tiny.model()
    trainer = runs.grpo(model=model, arguments={} if trained_before else {"peft_config": config}, beta=0.1)
    actual = runs.outcome(trainer)
    assert actual.steps("kl")[0] == pytest.approx(0, abs=1e-9)
    assert actual.steps("kl")[1] > 1e-7
    assert runs.digest(runs.weights(trainer.ref_model)) == runs.digest(actual.start)
    assert trainer.ref_model.get_input_embeddings().weight is trainer.model.get_input_embeddings().weight


@pytest.mark.slow
def test_the_samplers_entropies_select_the_same_tokens_as_a_no_grad_forward():
    calls, options = [], {"top_entropy_quantile": 0.3, "temperature": 0.7, "max_steps": 1}
    sampled = runs.outcome(runs.grpo(arguments={"reward_funcs": recording_reward(calls)}, **options))

    def replay(prompts, trainer):
        prompt_ids = trainer.processing_class(prompts)["input_ids"]
        return {"prompt_ids": prompt_ids, "completion_ids": calls[0]["completion_ids"], "logprobs": None}

    for name in ("mean", "max"):  # without log-probs, the replay has no gap to log
        del sampled.history[0][f"sampling/sampling_logp_difference/{name}"]
    replayed = runs.outcome(
        runs.grpo(arguments={"rollout_func": replay, "reward_funcs": recording_reward([])}, **options)
    )
    runs.assert_same(sampled, replayed)


def test_the_entropy_mask_treats_tokens_with_the_same_prefix_alike_despite_rounding():
    samples = [Sample.of([5, first, 9], [0, 1, 1]) for first in (6, 7, 8)]
    entropies = [np.array([2 + noise, later], np.float32) for noise, later in ((1e-6, 1), (0, 0.5), (-1e-6, 3))]
    assert [mask.tolist() for mask in top_entropy_masks(samples, entropies, 0.3)] == [[1, 0], [1, 0], [1, 1]]


def test_rewards_are_weighted_and_none_is_left_out(caplog):
    def plain(number, **_):
        return [None, 1.0, 2.0, 6.0]

    async def remote(**_):
        return [None, None, 2.0, 0.0]

    trainer = runs.grpo(
        tiny.prompts(1),
        None,
        {"reward_funcs": [plain, remote]},
        reward_weights=[1, 0.5],
        scale_rewards=False,
        log_completions=True,
    )
    first = runs.outcome(trainer).history[0]
    logged = [json.loads(line) for line in Path("out/completions/completions_00001.jsonl").read_text().splitlines()]
    assert [row["advantage"] for row in logged] == pytest.approx([0, 1 - 10 / 3, 3 - 10 / 3, 6 - 10 / 3])
    assert (first["reward"], first["rewards/plain/mean"], first["rewards/remote/mean"]) == pytest.approx((10 / 3, 3, 1))
    assert "No reward function scored 1 completion, the first of row 0" in caplog.text


@pytest.mark.slow
def test_a_reward_model_is_loaded_by_name(tmp_path):
    name = tiny.saved(tiny.scorer(seed=1), tmp_path / "scorer")
    metrics = runs.outcome(runs.grpo(arguments={"reward_funcs": [name, runs.varied_reward]}, max_steps=1)).history[0]
    assert metrics["reward"] == pytest.approx(metrics["rewards/scorer/mean"] + metrics["rewards/varied_reward/mean"])
    assert metrics["rewards/scorer/std"] > 0
    with pytest.raises(InputError, match="not a reward model"):
        runs.grpo(arguments={"reward_funcs": tiny.saved(tiny.model(), tmp_path / "language-model")})


def test_rollout_func_masks_the_environments_tokens_and_passes_its_fields_on():
    def run(inserted):
        def rollout(prompts, trainer):
            assert prompts == [tiny.prompts(1)[0]["prompt"]] * trainer.num_generations
            completions = [[10 + n, inserted] for n in range(4)]
            extra = {"env_mask": [[1, 0]] * 4, "score": [0, 1, 2, 5]}
            return {"prompt_ids": [[7, 8]] * 4, "completion_ids": completions, "logprobs": None, **extra}

        return runs.outcome(
            runs.grpo(tiny.prompts(1), None, {"rollout_func": rollout, "reward_funcs": lambda score: score})
        )

    expected = run(50)
    runs.assert_same(expected, run(60))
    assert (expected.history[0]["reward"], expected.history[0]["completions/mean_length"]) == (2, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "generations", "steps", "message"),
    [
        ({"global_batch_size": None, "num_generations": 3}, [(0, 3), (1, 3), (2, 3)], 3, "2 and 2, are rounded up"),
        (
            {"steps_per_generation": 2, "global_batch_size": 4},
            [(0, 8), (2, 4)],
            3,
            "Generation batch: 8 (2 prompts x 4)",
        ),
        ({"generation_batch_size": 4, "global_batch_size": 2}, [(0, 4), (2, 4), (4, 4)], 6, "generation_batch_size=4"),
        ({"num_iterations": 2}, [(0, 8), (2, 4)], 4, "pinned by global_batch_size=8"),
        ({"global_batch_size": None, "gradient_accumulation_steps": 6}, [(0, 12)], 1, "set global_batch_size=12"),
    ],
)
def test_batch_sizes_set_the_generation_schedule_and_are_logged(options, generations, steps, message, caplog):
    calls = []
    trainer = runs.grpo(tiny.prompts(3), None, {"reward_funcs": recording_reward(calls)}, **options)
    assert trainer.train().global_step == trainer.state.max_steps == steps
    assert [(call["step"], len(call["prompts"])) for call in calls] == generations
    assert message in next(record.message for record in caplog.records if record.name == "abreast")


def test_a_step_with_no_token_changes_nothing_and_logs_no_loss(caplog):
    options = {"generation_kwargs": {"min_new_tokens": 10}, "optim": "adamw_torch", "weight_decay": 0.5, "beta": 0.1}
    actual = runs.outcome(runs.grpo(mask_truncated_completions=True, top_entropy_quantile=0.2, max_steps=2, **options))
    assert runs.digest(actual.end) == runs.digest(actual.start)
    assert actual.steps("completions/clipped_ratio") == [1, 1]
    undefined = {"loss", "entropy", "kl", "grad_norm", "completions/mean_terminated_length"}
    assert undefined.isdisjoint(name for entry in actual.history for name in entry)
    assert math.isnan(actual.history[-1]["train_loss"])
    assert "Step 2 has no token to learn" in caplog.text


@pytest.mark.slow
def test_evaluation_scores_every_prompt_once_and_leaves_the_run_alone():
    calls = []
    trainer = runs.grpo(
        arguments={"reward_funcs": recording_reward(calls), "eval_dataset": tiny.prompts(7)}, num_generations_eval=2
    )
    metrics = trainer.evaluate()
    assert [number for call in calls for number in call["number"]] == [n for n in range(7) for _ in range(2)]
    rewards = [reward for call in calls for reward in runs.varied_reward(call["completions"])]
    assert metrics["eval_reward"] == pytest.approx(np.mean(rewards))
    evaluated = runs.grpo(arguments={"eval_dataset": tiny.prompts(3)}, eval_strategy="steps")
    assert runs.digest(runs.outcome(evaluated).end) == runs.digest(runs.outcome(runs.grpo()).end)


@pytest.mark.slow
def test_the_adaptive_entropy_coefficient_is_logged():
    actual = runs.outcome(runs.grpo(use_adaptive_entropy=True, entropy_target=99.0, entropy_coef_delta=0.25))
    assert actual.steps("entropy_coef") == [0.25, 0.5, 0.75]
    bonuses = [entry["policy_loss"] - entry["loss"] for entry in actual.history[:3]]
    expected = [coef * entropy for coef, entropy in zip((0, 0.25, 0.5), actual.steps("entropy"), strict=True)]
    assert bonuses == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_logged_completions_are_not_read_as_markup_or_escape_codes(capsys, monkeypatch):
    def reward_with_note(completions, log_extra, **_):
        log_extra("note", ["[/bold]\x1b[2J"] * len(completions))
        return runs.varied_reward(completions)

    tables = []
    trainer = runs.grpo(
        arguments={"reward_funcs": reward_with_note}, log_completions=True, log_unique_prompts=True, max_steps=1
    )
    trainer.args.report_to = ["trackio"]
    monkeypatch.setitem(sys.modules, "trackio", types.SimpleNamespace(Table=dict, log=tables.append))
    monkeypatch.setenv("COLUMNS", "300")
    trainer.train()
    output = capsys.readouterr().out
    assert (output.count(r"[/bold]\x1b[2J"), "\x1b" in output) == (2, False)
    assert [len(table["completions"]["data"]) for table in tables] == [2]


@pytest.mark.slow
def test_the_head_can_stay_in_float32_under_bf16():
    def entropy(**options):
        return runs.outcome(runs.grpo(bf16=True, max_steps=1, **options)).steps("entropy")

    in_bf16, in_float32 = entropy(cast_lm_head_to_fp32=False), entropy(cast_lm_head_to_fp32=True)
    assert in_float32 != in_bf16
    assert in_float32 == pytest.approx(in_bf16, rel=0.05)


@pytest.mark.slow
def test_a_process_that_sees_two_devices_uses_one(monkeypatch):
    """An incident in TRL: with two GPUs visible to one process, the weights never moved."""
    sizes = {"global_batch_size": None, "gradient_accumulation_steps": 4, "bf16": False}
    expected = runs.outcome(runs.grpo(**sizes))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    trainer = runs.grpo(**sizes, use_cpu=False)
    assert (trainer.args.n_gpu, trainer.args.train_batch_size) == (1, 2)
    runs.assert_same(expected, runs.outcome(trainer))


def test_the_adaptive_entropy_coef_rises_below_the_target_and_is_off_above_it():
    settings = {"entropy_coef": 0.25, "entropy_target": 1.0, "entropy_coef_delta": 0.25, "entropy_coef_max": 0.5}
    algorithm, seen = runs.grpo(use_adaptive_entropy=True, **settings).create_algorithm(), []
    for entropy in (0.5, 0.5, 2.0, 2.0, 2.0, 1.0):
        algorithm._adapt_entropy_coef(entropy)
        seen.append((algorithm.state.entropy_coef, algorithm._entropy_coef_in_effect()))
    assert seen == [(0.5, 0.5), (0.5, 0.5), (0.25, 0), (0, 0), (0, 0), (0.25, 0.25)]
