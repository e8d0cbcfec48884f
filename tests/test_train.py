"""The training loop: gradients that are not finite, and callbacks that exit."""

import sys
from pathlib import Path

import pytest
import torch

from abreast import InputError, ranks
from tests import runs
from tests.checkpoint.test_output_dir import at_each_step, manual_ppo_loop
from tests.processes import Job, refusal_on_ranks


def with_nan_gradient(trainer, when=lambda step: True):
    weight = trainer.model.get_parameter(next(n for n, _ in trainer.model.named_parameters() if "model.norm" in n))
    weight.register_hook(lambda gradient: gradient * torch.nan if when(trainer.state.global_step + 1) else gradient)
    return trainer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "when", "message"),
    [
        (50, lambda step: step > 2, "not been finite for 10 steps in a row, up to step 12. At step 3, the loss was"),
        (3, lambda step: True, "made no update, because its gradient was never finite. At step 1, the loss was"),
    ],
)
def test_a_gradient_that_stays_not_finite_is_an_error_on_every_rank(steps, when, message):
    def work():
        with_nan_gradient(runs.sft(max_steps=steps), lambda step: ranks.rank() and when(step)).train()

    assert f"{message} finite, but the gradient of model.norm.weight was not" in refusal_on_ranks(2, work)


@pytest.mark.slow
def test_occasional_skipped_steps_are_no_error_and_a_resume_keeps_their_count():
    saving = {"max_steps": 20, "save_strategy": "steps", "save_steps": 15}
    assert with_nan_gradient(runs.sft(**saving), lambda step: step % 10).train().global_step == 20
    with pytest.raises(InputError, match=r"up to step 20\. At step 11"):
        with_nan_gradient(runs.sft(**saving)).train("out/checkpoint-15")


@pytest.mark.slow
def test_a_manual_ppo_loop_counts_steps_and_not_their_updates():
    trainer, step = manual_ppo_loop(ppo_epochs=2)
    with_nan_gradient(trainer)
    for _ in range(9):
        step()
    with pytest.raises(InputError, match="10 steps in a row"):
        step()


@pytest.mark.slow
def test_in_fp16_the_loss_scale_may_fall_first():
    assert with_nan_gradient(runs.sft(fp16=True, max_steps=15), lambda step: step < 15).train().global_step == 15
    with pytest.raises(InputError, match=r"up to step 26\. At step 17, .* fp16 may be too narrow"):
        with_nan_gradient(runs.sft(fp16=True, max_steps=30)).train()
    with pytest.raises(InputError, match="overflowed 2 times in fp16"):
        with_nan_gradient(runs.sft(fp16=True, max_steps=2)).train()


@pytest.mark.parametrize("strategy", ["no", "steps"])
def test_a_last_update_that_ruins_the_weights_is_an_error(strategy):
    trainer = runs.sft(max_steps=1, save_strategy=strategy, learning_rate=1e30, weight_decay=1e30)
    with pytest.raises(InputError, match=r"weight model\.embed_tokens\.weight (is )?not finite"):
        trainer.train()
    assert not list(Path("out").glob("checkpoint-*"))


def test_a_callbacks_exit_keeps_its_status_and_warns(caplog):
    with pytest.raises(SystemExit) as ended:
        runs.sft(arguments=at_each_step(lambda _: sys.exit(3))).train()
    assert ended.value.code == 3
    assert "A callback called exit() in on_step_end, after step 1" in caplog.text


def exit_on_rank_1(_):
    if ranks.rank() == 1:
        sys.exit()


@pytest.mark.slow
def test_a_callbacks_exit_on_one_rank_fails_the_job():
    job = Job(2, lambda: runs.sft(arguments=at_each_step(exit_on_rank_1)).train())
    assert all(job.wait(60)), job.output
    report = Path("out/fault-report.txt").read_text()
    assert "Rank 1 exited" in report and "test_train.py" in report
