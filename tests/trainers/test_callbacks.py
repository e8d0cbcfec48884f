"""Callbacks and `trainer.accelerator`, when ranks do different things."""

import functools
import json
import multiprocessing
import signal
import time
from pathlib import Path

import pytest
import torch
import transformers

from abreast import ranks
from tests import runs, tiny
from tests.processes import Job, on_ranks


class EventRecorder(transformers.TrainerCallback):
    def __init__(self):
        self.events = []
        for event in vars(transformers.TrainerCallback):
            # abreast evaluates more rows at a time, so it has fewer prediction steps.
            if event.startswith("on_") and event != "on_prediction_step":
                setattr(self, event, functools.partial(self.record, event))

    def record(self, event, args, state, control, **_):
        self.events.append((event, state.global_step))


@pytest.mark.slow
def test_callbacks_get_the_same_events_in_the_same_order_as_in_transformers():
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 4
    config = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "steps",
        "save_steps": 3,
        "eval_on_start": True,
    }
    actual, expected = EventRecorder(), EventRecorder()
    runs.sft(rows, None, {"callbacks": [actual], "eval_dataset": rows}, global_batch_size=None, **config).train()
    args = transformers.TrainingArguments(**{**runs.CONFIG, **config, "output_dir": "expected"})
    transformers.Trainer(tiny.model(), args, train_dataset=rows, eval_dataset=rows, callbacks=[expected]).train()
    assert actual.events == expected.events


@pytest.mark.slow
@pytest.mark.parametrize("event", ["step_begin", "step_end"])
def test_a_request_on_one_rank_takes_effect_on_all_at_that_step(event):
    def request(state, control):
        flags = ["should_log", "should_evaluate", "should_save", "should_training_stop"]
        step_index = state.global_step - 1 if event == "step_end" else state.global_step
        setattr(control, flags[step_index], ranks.rank() == 1)

    def work():
        arguments = {"callbacks": [runs.On(**{event: request})], "eval_dataset": tiny.answers(2)}
        trainer = runs.sft(arguments=arguments, logging_strategy="no")
        history = runs.outcome(trainer).history
        return [(entry["step"], next(key for key in entry if key.endswith("loss"))) for entry in history]

    assert on_ranks(3, work) == [[(1, "loss"), (2, "eval_loss"), (4, "train_loss")]] * 3
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-3"]


@pytest.mark.slow
def test_a_request_made_while_logging_on_one_rank_takes_effect_at_that_step():
    def request(state, control):
        control.should_training_stop = control.should_save = ranks.rank() == 0 and state.global_step == 2

    assert on_ranks(2, lambda: runs.sft(arguments={"callbacks": [runs.On(log=request)]}).train().global_step) == [2, 2]
    assert Path("out/checkpoint-2").exists()


@pytest.mark.slow
def test_the_accelerators_collectives_take_tensors_of_unequal_shape():
    def work():
        accelerator, rank = runs.sft().accelerator, ranks.rank()
        tensor = [torch.arange(3), torch.tensor(7), torch.tensor([])][rank]
        nested = accelerator.gather({"a": tensor, "b": [tensor]} if rank else {"b": [tensor], "a": tensor})
        return (
            (nested["a"].tolist(), nested["b"][0].tolist()),
            accelerator.gather_for_metrics(tensor).tolist(),
            accelerator.gather_for_metrics(["word"] * rank),
            accelerator.reduce(tensor, scale=2).tolist(),
            accelerator.pad_across_processes(torch.ones(1, rank + 1), dim=1).shape,
            (accelerator.num_processes, accelerator.is_main_process == (rank == 0), accelerator.device.type),
        )

    expected = (([0, 1, 2, 7],) * 2, [0, 1, 2, 7], ["word"] * 3, [14, 2, 4], (1, 3), (3, True, "cpu"))
    assert on_ranks(3, work) == [expected] * 3


@pytest.mark.slow
def test_save_model_works_on_one_rank():
    def work():
        trainer = runs.sft(max_steps=1)
        trainer.train()
        if ranks.rank() == 0:
            trainer.save_model("model")
        trainer.accelerator.wait_for_everyone()
        saved = transformers.AutoModelForCausalLM.from_pretrained("model")
        return runs.digest(runs.weights(saved)), runs.digest(runs.weights(trainer.model))

    assert len({digest for digests in on_ranks(2, work) for digest in digests}) == 1


def reward_that_raises(completions, **_):
    if ranks.rank() == 1:
        raise ConnectionError("the service is down")
    return runs.varied_reward(completions)


def reward_that_sleeps(completions, **_):
    time.sleep(600)


def evaluate_on_one_rank():
    trainer = runs.sft(arguments={"eval_dataset": tiny.answers(2)})
    if ranks.rank() == 0:
        trainer.evaluate()
    trainer.train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "work", "phrases"),
    [
        (
            2,
            lambda: runs.grpo(arguments={"reward_funcs": reward_that_raises}).train(),
            ["ank 1", "the service is down", "reward_that_raises"],
        ),
        (
            1,
            lambda: runs.grpo(arguments={"reward_funcs": reward_that_sleeps}, ddp_timeout=3).train(),
            ["reward_that_sleeps"],
        ),
        (
            2,
            lambda: runs.grpo(arguments={"reward_funcs": reward_that_sleeps}, ddp_timeout=3).train(),
            ["reward_that_sleeps"],
        ),
        (2, evaluate_on_one_rank, ["start evaluation", "start training", "test_callbacks.py"]),
        (3, lambda: runs.sft([{"txt": "a"}]), ["train_dataset, row 0: found the columns 'txt'"]),
    ],
)
def test_a_fault_in_a_trainer_ends_every_rank_with_one_report(count, work, phrases):
    job = Job(count, work)
    assert all(job.wait(60))
    report = Path("out/fault-report.txt").read_text()
    assert [phrase for phrase in phrases if phrase not in report] == []
    assert job.output.count(report.splitlines()[0]) == 1
    assert json.loads(Path("out/fault-report.json").read_text())


@pytest.mark.slow
def test_a_reward_function_can_end_a_process_that_it_forked():
    def forking_reward(completions, **_):
        context = multiprocessing.get_context("fork")
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), sum(range(10**12))))
        child.start()
        started.wait()
        child.terminate()
        child.join(30)
        child.kill()
        return [child.exitcode or 0] * len(completions)

    def work():
        return runs.outcome(runs.grpo(arguments={"reward_funcs": forking_reward}, max_steps=1)).steps("reward")

    assert on_ranks(1, work) == [[-signal.SIGTERM]]


@pytest.mark.parametrize("stopped_by_callback", [False, True])
def test_a_second_call_of_train_trains_again(stopped_by_callback):
    def stop(state, control):
        control.should_training_stop = True

    trainer = runs.sft(None, None, {"callbacks": [runs.On(step_end=stop)] * stopped_by_callback}, max_steps=2)
    first, second = runs.outcome(trainer), runs.outcome(trainer)
    assert len(second.steps("grad_norm")) == len(first.steps("grad_norm")) == (1 if stopped_by_callback else 2)
    assert runs.digest(second.end) != runs.digest(first.end)
