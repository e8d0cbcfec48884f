"""The completions log, on rollouts that are made up."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from abreast.callbacks.completion_log import CompletionLog
from abreast.data.prompts import Prompt
from abreast.data.source import Record

ROLLOUTS = SimpleNamespace(
    prompts=[Prompt(Record(7, {"prompt": "first"}), None), Prompt(Record(2, {"prompt": "second"}), None)],
    replies=["apple", "berry", "cherry", "date" * 400, "elder", "fig"],
    rewards=torch.tensor([[0.0, torch.nan, 2.0], [3.0, 4.0, 5.0]])[..., None],
    reward_names=["score"],
    extra={"note": list("uvwxyz")},
)


def log_entry(log, log_unique_prompts=False):
    args = SimpleNamespace(
        output_dir="out", report_to=[], log_unique_prompts=log_unique_prompts, num_completions_to_print=None
    )
    log.on_log(args, SimpleNamespace(global_step=3), None, logs={})
    return log.notes().get("_samples")


@pytest.mark.parametrize("evaluation", [False, True])
def test_every_completion_is_a_line_with_its_rewards_and_advantage(evaluation):
    log = CompletionLog(wanted=True)
    log.record(ROLLOUTS, evaluation=evaluation)
    log.record_advantages(-torch.arange(6.0).view(2, 3))
    log_entry(log)
    file = Path("out/completions", "eval_completions_00003.jsonl" if evaluation else "completions_00003.jsonl")
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(line["row"], line["advantage"]) for line in lines] == [(7, 0), (7, -1), (7, -2), (2, -3), (2, -4), (2, -5)]
    assert lines[1] == {
        "format": 1,
        "step": 3,
        "row": 7,
        "prompt": "first",
        "completion": "berry",
        "rewards": {"score": None},
        "advantage": -1,
        "extra": {"note": "v"},
    }


def test_by_default_one_entry_gets_four_shortened_completions_and_no_file_is_written():
    log = CompletionLog(wanted=False)
    log.record(ROLLOUTS, evaluation=False)
    samples = log_entry(log)
    assert [sample["advantage"] for sample in samples] == [None] * 4
    assert samples[3]["completion"] == "date" * 150 + "[… 400 characters …]" + "date" * 150
    assert log_entry(log) is None
    assert not Path("out").exists()


def test_log_unique_prompts_prints_each_prompts_first_completion(capsys):
    log = CompletionLog(wanted=True)
    log.record(ROLLOUTS, evaluation=False)
    log_entry(log, log_unique_prompts=True)
    output = capsys.readouterr().out
    assert [word for word in ("apple", "berry", "date", "fig") if word in output] == ["apple", "date"]
