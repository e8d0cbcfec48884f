"""`metrics.jsonl`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import runs, tiny
from tests.processes import on_ranks

SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 5}


def lines(folder="out"):
    text = Path(folder, "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def entries(folder="out"):
    return [{name: value for name, value in line.items() if not name.startswith("_")} for line in lines(folder)]


def listing(folder="out"):
    return sorted({path.name for path in Path(folder).iterdir()} - {".abreast-run.json"})


def history(trainer, **options):
    trainer.train(**options)
    return trainer.state.log_history


def crash_at(step):
    def crash(state, _):
        if state.global_step == step:
            raise MemoryError

    return {"callbacks": [runs.On(step_end=crash)]}


@pytest.mark.slow
def test_every_entry_is_a_line_with_each_ranks_seconds_and_a_few_completions():
    def work():
        arguments = {"eval_dataset": tiny.prompts(2, seed=1)}
        return history(runs.grpo(arguments=arguments, max_steps=2, eval_strategy="steps", eval_steps=2))

    assert on_ranks(2, work)[0] == entries()
    first, _, evaluation, summary = lines()
    assert {line["_format"] for line in lines()} == {1}
    assert {f"time/{phase}": np.mean(ranks) for phase, ranks in first["_seconds"].items()} == pytest.approx(
        {name: value for name, value in first.items() if re.fullmatch("time/[a-z]+", name)}, abs=1e-5
    )
    assert {len(ranks) for ranks in first["_seconds"].values()} == {2}
    for line, rows in ((first, tiny.prompts(5)), (evaluation, tiny.prompts(2, seed=1))):
        assert [(sample["prompt"], sample["rewards"]["varied_reward"]) for sample in line["_samples"]] == [
            (rows[sample["row"]]["prompt"], *runs.varied_reward([sample["completion"]]))
            for sample in line["_samples"][:4]
        ]
    assert not {"_seconds", "_samples"} & summary.keys()
    assert listing() == ["metrics.jsonl"]


def test_whatever_is_logged_becomes_strict_json():
    odd = {"nan": float("nan"), "tensor": torch.tensor([1.0, torch.inf]), "int": np.int8(3), "path": Path("a")}
    runs.sft().log(odd)
    assert entries() == [{"step": 0, "nan": None, "tensor": [1, None], "int": 3, "path": "a", "epoch": 0}]


@pytest.mark.parametrize("logging_steps", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_resume_neither_repeats_nor_loses_a_step(logging_steps):
    with pytest.raises(MemoryError):
        runs.sft(arguments=crash_at(4), logging_steps=logging_steps, **SAVING).train()
    before = [line for line in lines() if line["step"] <= 2]
    with Path("out/metrics.jsonl").open("a") as file:
        file.write('{"_format": 1, "step": 4, "lo')
    resumed = history(runs.sft(logging_steps=logging_steps, **SAVING), resume_from_checkpoint=True)
    assert (entries(), lines()[: len(before)]) == (resumed, before)
    assert [entry["step"] for entry in resumed if "loss" in entry] == list(range(logging_steps, 6, logging_steps))
    assert "earlier-run-1" not in listing()


@pytest.mark.slow
def test_a_resume_from_an_older_checkpoint_leaves_the_whole_log_with_the_later_ones():
    first = history(runs.sft(**SAVING))
    second = history(runs.sft(**SAVING), resume_from_checkpoint="out/checkpoint-2")
    assert (entries("out/earlier-run-1"), entries()) == (first, second)


@pytest.mark.slow
@pytest.mark.parametrize("logging_steps", [1, 5])
def test_a_resume_beside_another_runs_log_starts_from_its_checkpoints_entries(logging_steps):
    runs.sft(logging_steps=logging_steps, **SAVING).train()
    shutil.move("out", "moved")
    other = history(runs.sft(max_steps=3, seed=1))
    resumed = history(runs.sft(**SAVING), resume_from_checkpoint="moved/checkpoint-4")
    assert (entries("out/earlier-run-1"), entries()) == (other, resumed)


@pytest.mark.slow
def test_a_fresh_run_keeps_each_earlier_one_in_a_folder_of_its_own():
    unsaved = history(runs.sft(max_steps=1))
    saved = history(runs.grpo(log_completions=True, **{**SAVING, "max_steps": 1}))
    Path("out/fault-report.json").write_text("{}")
    last = history(runs.sft(**{**SAVING, "max_steps": 2}))
    assert [entries(f"out/{name}") for name in ("earlier-run-1", "earlier-run-2", "")] == [unsaved, saved, last]
    assert listing("out/earlier-run-2") == ["checkpoint-1", "completions", "fault-report.json", "metrics.jsonl"]
    assert listing() == ["checkpoint-2", "earlier-run-1", "earlier-run-2", "metrics.jsonl"]


@pytest.mark.slow
def test_an_evaluation_before_training_joins_its_own_runs_log_only():
    for earlier in ([], ["earlier-run-1"]):
        trainer, before = runs.sft(arguments={"eval_dataset": tiny.answers(2)}, max_steps=1), earlier and entries()
        baseline = {**trainer.evaluate(), "step": 0}
        assert entries() == (before or [baseline])
        assert [baseline, *history(trainer)] == entries()
        assert listing() == [*earlier, "metrics.jsonl"]


def test_a_log_that_cannot_be_written_is_reported_once_and_the_run_goes_on(caplog):
    block = runs.On(step_begin=lambda *_: Path("out/metrics.jsonl").mkdir(exist_ok=True))
    assert runs.sft(arguments={"callbacks": [block]}, max_steps=2).train().global_step == 2
    assert caplog.text.count("metrics.jsonl could not be written") == 1
