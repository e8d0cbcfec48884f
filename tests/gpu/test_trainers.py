"""Every trainer on the simulated GPU, against its own run in float32 on the CPU."""

from typing import NamedTuple

import peft
import pytest
import torch

from tests import runs, tiny
from tests.gpu.watching import GAP, cuda, distance, warnings_from_now
from tests.marks import usually

pytestmark = pytest.mark.slow

ONLINE = ("GRPO", "RLOO", "PPO")
METHODS = ("SFT", "DPO", "KTO", "Reward", *ONLINE)


def small_reward(completions, **_):
    """So that fp16's first loss scale does not overflow, which would skip a step."""
    return [reward / 8 for reward in runs.varied_reward(completions)]


def create_trainer(method, *, lora=False, kind="llama", reward=small_reward, sampled=None, **config):
    """An online trainer records its completions in `sampled`, by step and prompt."""

    def recording_reward(prompts, completions, completion_ids, trainer_state, **_):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            sampled.setdefault((trainer_state.global_step, prompt), []).append(ids)
        return reward(completions)

    model = (tiny.scorer if method == "Reward" else tiny.model)(kind, initializer_range=0.1)
    task = "SEQ_CLS" if method == "Reward" else "CAUSAL_LM"
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type=task)
    arguments = {"peft_config": adapter} if lora else {}
    config = {"max_steps": 2, "learning_rate": 0.01, "per_device_train_batch_size": 4, **config}
    if method == "SFT":
        arguments |= {"eval_dataset": tiny.answers(8)} if "eval_strategy" in config else {}
        return runs.sft(None, model, arguments, **config)
    if method not in ONLINE:
        return runs.preferring(method, None, model, arguments, **config)
    arguments |= {"reward_funcs": reward if sampled is None else recording_reward}
    config |= {"max_completion_length": 5}
    if method == "PPO":
        # Rounding could move a token across a clip's bound, and so switch its whole gradient.
        return runs.ppo(None, model, arguments, cliprange=0.9, cliprange_value=9.0, **config)
    return runs.grpo(None, model, arguments, kind=method, **{"beta": 0.05, **config})


class Report(NamedTuple):
    outcome: runs.Outcome
    sampled: dict
    warnings: list
    products: set  # the types that were multiplied
    attention_calls: int
    replays: int


def train(device, method, **config):
    sampled, warnings = {}, warnings_from_now()
    trainer = create_trainer(method, sampled=sampled, use_cpu=False, **config)
    assert {weight.device for weight in trainer.model.parameters()} == {device.name}
    device.launches.clear()
    outcome = runs.outcome(trainer)
    # A value head, of one output, is float32.
    products = {launch.dtypes[0] for launch in device.launched("mm") if 1 not in (*launch.shapes[0], *launch.shapes[1])}
    return Report(outcome, sampled, warnings, products, len(device.launched("_varlen_attn")), device.replays)


def replay_on_cpu(method, sampled, **config):
    """Rounding may tip the choice of a token, so this run is handed the other's completions."""
    trainer, tokenizer = create_trainer(method, **config), tiny.tokenizer()

    def replay(prompts, _):
        ids = [sampled[trainer.state.global_step, prompt].pop(0) for prompt in prompts]
        return {"prompt_ids": tokenizer(prompts).input_ids, "completion_ids": ids, "logprobs": None}

    trainer.rollout_func = replay
    return runs.outcome(trainer)


def assert_like_float32(method, actual, sampled, dtype, **config):
    """The update and the loss are float32's, and the sampler's log-probs the trainer's, to a few roundings."""
    tolerance, expected = 8 * torch.finfo(dtype).eps, replay_on_cpu(method, sampled, **config)
    assert 0 < distance(expected, actual) < tolerance
    assert actual.steps("loss") == pytest.approx(expected.steps("loss"), rel=tolerance, abs=tolerance / 8)
    assert [0 < gap < tolerance / 4 for gap in actual.steps(GAP)] == [True] * 2 * (method in ONLINE)


def assert_close(method, reports, dtype, **config):
    actual, sampled = reports[0].outcome, {key: ids for report in reports for key, ids in report.sampled.items()}
    assert_like_float32(method, actual, sampled, dtype, **config)
    for report in reports:
        assert (report.warnings, report.products) == ([], {dtype})
        assert (report.outcome.history, runs.digest(report.outcome.end)) == (actual.history, runs.digest(actual.end))
        assert bool(report.replays) == (method in ONLINE)


@pytest.mark.parametrize("method", METHODS)
def test_in_bf16_which_is_the_default(method, gpu):
    report = gpu(lambda device: train(device, method))
    assert_close(method, [report], torch.bfloat16)
    assert report.attention_calls


@pytest.mark.parametrize("method", usually(METHODS, "SFT", "GRPO"))
def test_in_fp16_on_a_gpu_without_bf16_or_the_attention_kernel(method, gpu):
    report = gpu(lambda device: train(device, method, fp16=True), capability=(7, 5))
    assert_close(method, [report], torch.float16)
    assert not report.attention_calls


@pytest.mark.parametrize("method", usually(METHODS, "DPO", "GRPO"))
def test_with_lora(method, gpu):
    report = gpu(lambda device: train(device, method, lora=True))
    assert_close(method, [report], torch.bfloat16, lora=True)
    assert report.attention_calls


@pytest.mark.parametrize("kind", ["qwen3_5_text", "falcon_h1"])
def test_with_recurrent_layers(kind, gpu):
    report = gpu(lambda device: train(device, "GRPO", kind=kind))
    assert_like_float32("GRPO", report.outcome, report.sampled, torch.bfloat16, kind=kind)
    assert (report.warnings, bool(report.replays), bool(report.attention_calls)) == ([], True, True)


@pytest.mark.parametrize("method", usually(METHODS, "SFT", "GRPO"))
def test_on_two_processes(method, gpu):
    assert_close(method, gpu(lambda device: train(device, method), ranks=2), torch.bfloat16)


@pytest.mark.parametrize("device", [cuda])
@pytest.mark.parametrize("method", METHODS)
def test_on_a_real_gpu(method, device):
    sampled = {}
    trainer = create_trainer(method, sampled=sampled, use_cpu=False)
    assert_like_float32(method, runs.outcome(trainer), sampled, trainer.args.compute_dtype)
