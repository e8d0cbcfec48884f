from pathlib import Path

import pytest
import torch

from abreast import InputError, ranks
from tests import runs, tiny
from tests.processes import Job, on_ranks, refusal_on_ranks

WHOLE = {"per_device_train_batch_size": 8, "per_device_eval_batch_size": 8}


def short_of_memory(trainer, tokens, where="forward", rank=None, model=None):
    """The first layer fails on more tokens. Going backward, the later layers have their gradients by then."""

    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def watch(_, __, output):
        if output.shape[:-1].numel() > tokens and rank in (None, ranks.rank()):
            if where == "forward":
                fail()
            if where == "backward" and output.requires_grad:
                output.register_hook(fail)

    (model or trainer.model).model.layers[0].mlp.register_forward_hook(watch)
    return trainer


def assert_recovers(expected, got):
    assert sum(got.steps("oom_retries")) > 0
    history = [{name: value for name, value in entry.items() if "oom_retries" not in name} for entry in got.history]
    runs.assert_same(expected, got._replace(history=history))


@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("kind", ["SFT", "Reward"])
def test_a_pass_is_made_again_in_smaller_micro_batches(kind, where, caplog):
    def make():
        return runs.sft(**WHOLE) if kind == "SFT" else runs.preferring(kind, **WHOLE)

    got = runs.outcome(short_of_memory(make(), 100, where))
    assert_recovers(runs.outcome(make()), got)
    assert sum("out of memory" in record.message for record in caplog.records if record.levelname == "WARNING") == 1


def test_evaluation_and_the_reference_recover_too():
    expected = runs.preferring("DPO", **WHOLE).evaluate(tiny.pairs(8))
    trainer = runs.preferring("DPO", **WHOLE)
    short_of_memory(short_of_memory(trainer, 150), 90, model=trainer.ref_model)
    metrics = trainer.evaluate(tiny.pairs(8))
    assert metrics["eval_oom_retries"] >= 2
    assert metrics["eval_logps/chosen"] == pytest.approx(expected["eval_logps/chosen"], rel=1e-5)


def test_a_step_with_hooks_is_collated_again():
    def make():
        return runs.sft(label_smoothing_factor=0.1, **WHOLE)

    assert_recovers(runs.outcome(make()), runs.outcome(short_of_memory(make(), 100, "backward")))


def test_the_sampler_goes_on_with_fewer_rows_in_flight_and_calls_no_reward_twice():
    def make():
        def reward(completions, **_):
            calls.append(len(completions))
            return runs.varied_reward(completions)

        return runs.grpo(arguments={"reward_funcs": reward})

    calls, passes = [], []
    expected, trainer = runs.outcome(make()), make()

    def fail_in_the_middle(_, __, output):
        passes.append(1)
        if len(passes) > 4 and not torch.is_grad_enabled() and output.shape[:-1].numel() == 8:
            raise torch.OutOfMemoryError

    trainer.model.model.layers[1].mlp.register_forward_hook(fail_in_the_middle)
    assert_recovers(expected, runs.outcome(trainer))
    assert calls == [8, 8, 4] * 2 and trainer._engine.recovery.fit.limits["rows in flight"] <= 4


def test_a_reward_model_takes_fewer_rows():
    def make():
        scorer = tiny.scorer()
        return runs.grpo(arguments={"reward_funcs": scorer, "reward_processing_classes": tiny.tokenizer()}), scorer

    trainer, scorer = make()
    assert_recovers(runs.outcome(make()[0]), runs.outcome(short_of_memory(trainer, 60, model=scorer)))


def test_what_fitted_is_remembered_across_a_resume():
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5, **WHOLE}
    whole = runs.outcome(short_of_memory(runs.sft(**saving), 60))
    resumed = runs.outcome(short_of_memory(runs.sft(**saving), 60), resume_from_checkpoint="out/checkpoint-2")
    assert resumed.steps("oom_retries") == whole.steps("oom_retries") and runs.digest(resumed.end) == runs.digest(
        whole.end
    )


def failing(trainer, times):
    """Runs out of memory in the second micro-batch, and again as often as `times` says."""
    calls = []

    def watch(_, __, output):
        calls.append(torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1)
        if calls[-1] and 1 < sum(calls) <= 1 + times:
            raise torch.OutOfMemoryError

    trainer.model.model.layers[0].mlp.register_forward_hook(watch)
    return trainer


@pytest.mark.parametrize(("times", "cuts"), [(2, False), (3, True)])
def test_with_dropout_micro_batches_are_cut_last(times, cuts, caplog):
    def run(times):
        return runs.outcome(failing(runs.sft(model=tiny.model(attention_dropout=0.3), max_steps=1), times))

    expected, got = run(0), run(times)
    assert ("changes their dropout masks" in caplog.text) == cuts and got.steps("oom_retries") == [times]
    assert (got.steps("loss") == pytest.approx(expected.steps("loss"), rel=1e-6)) != cuts
    if not cuts:
        assert_recovers(expected, got)


def test_full_determinism_keeps_the_bits_or_stops():
    def run(times):
        return runs.outcome(failing(runs.sft(full_determinism=True), times))

    assert runs.digest(run(2).end) == runs.digest(run(0).end)
    with pytest.raises(InputError, match="Nothing is left to try that keeps the bits"):
        run(3)


@pytest.mark.slow
def test_buckets_that_were_reduced_already_do_not_count_twice():
    def work():
        # Buckets of one weight, so that most have gone when the first layer fails.
        trainer = runs.sft(per_device_train_batch_size=4, ddp_bucket_cap_mb=1e-6)
        return runs.outcome(short_of_memory(trainer, 50, "backward", rank=1))

    for outcome in on_ranks(2, work):
        assert_recovers(runs.outcome(runs.sft()), outcome)


def _with_a_long_row(**config):
    rows = [{"input_ids": list(range(10, 20 + index))} for index in range(24)]
    rows[19] = {"input_ids": list(range(10, 310))}
    options = {
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch",
        "learning_rate": 1e-3,
        "adam_epsilon": 1e-3,
    }
    return runs.sft(rows, **options, **config)


def _assert_resumes():
    resumed = runs.outcome(_with_a_long_row(), resume_from_checkpoint="out/checkpoint-2")
    runs.assert_same(runs.outcome(_with_a_long_row(output_dir="whole")), resumed)


@pytest.mark.slow
def test_a_row_that_cannot_fit_stops_every_rank_after_a_save():
    message = refusal_on_ranks(2, lambda: short_of_memory(_with_a_long_row(), 200).train())
    assert "row 19, with 300 tokens" in message and "set max_length" in message and "out/checkpoint-2" in message
    _assert_resumes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "where"),
    [
        ({"fsdp": True}, "forward"),
        ({"fsdp": True}, "backward"),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, "backward"),
    ],
)
def test_a_sharded_pass_stops_every_rank_after_a_save(engine, where):
    job = Job(2, lambda: short_of_memory(_with_a_long_row(**engine), 200, where).train())
    assert all(job.wait())
    assert "row 19, with 300 tokens" in job.output and "cannot be taken back" in job.output
    assert Path("out/checkpoint-2").exists(), job.output
    _assert_resumes()
