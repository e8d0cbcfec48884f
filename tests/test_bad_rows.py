"""`skip_bad_rows` leaves bad rows out and lists them, alike on any number of processes."""

import json
from pathlib import Path

import pytest

from abreast import InputError, loader
from tests import runs, tiny
from tests.cli.command import logged, refusal, run, workplace  # noqa: F401
from tests.processes import on_ranks

BAD = [{"prompt": None}, {"prompt": 7, "completion": 7, "chosen": 7, "rejected": 7, "label": True}, "no row"]


def with_bad_rows(rows, positions):
    rows = list(rows)
    for number, position in enumerate(positions):
        rows.insert(position, BAD[number % len(BAD)])
    return rows


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO", "KTO", "Reward"])
def test_the_run_is_that_of_the_good_rows(kind, caplog):
    rows = {"SFT": tiny.answers, "KTO": tiny.judged}.get(kind, tiny.pairs)(9)
    clean = runs.outcome(runs.preferring(kind, rows))
    runs.assert_same(clean, runs.outcome(runs.preferring(kind, with_bad_rows(rows, (0, 4, 11)), skip_bad_rows=True)))
    listed = [message.split()[3].rstrip(":") for message in caplog.messages if message.startswith("Skipped")]
    assert listed == ["0", "4", "11"]
    assert "train_dataset: skip_bad_rows leaves out 3 of 12 rows." in caplog.messages


@pytest.mark.slow
def test_any_number_of_processes_skips_the_same_rows():
    """Rows 2 and 3 are one step's prompts for GRPO, and rows 0 to 3 one step's for SFT."""

    def work():
        options, outcomes = {"skip_bad_rows": True, "lr_scheduler_type": "constant", "num_train_epochs": 1}, []
        options["train_sampling_strategy"] = "sequential"
        for max_eager_rows, container in ((100, list), (0, list), (0, iter)):
            loader.MAX_EAGER_ROWS = max_eager_rows
            examples = container(with_bad_rows(tiny.answers(9), (0, 1, 2, 3, 6)))
            prompts = container(with_bad_rows(tiny.prompts(3), (2, 3, 4)))
            arguments = {"eval_dataset": with_bad_rows(tiny.prompts(2), (0, 1))}
            grpo = runs.grpo(prompts, None, arguments, eval_strategy="epoch", **options)
            outcomes += [runs.outcome(runs.sft(examples, global_batch_size=4, **options)), runs.outcome(grpo)]
        return outcomes

    (alone,), shared = on_ranks(1, work), on_ranks(3, work)
    assert [len(outcome.steps("loss")) for outcome in alone] == [3, 2] * 3
    for outcomes in shared:
        for expected, got in zip(alone, outcomes, strict=True):
            runs.assert_same(expected, got)


@pytest.mark.slow
def test_a_run_that_stopped_at_a_bad_row_resumes_past_it():
    def make(**config):
        return runs.sft(
            iter(with_bad_rows(tiny.answers(30), (19,))), max_steps=4, save_strategy="steps", save_steps=2, **config
        )

    uninterrupted = runs.outcome(make(skip_bad_rows=True, output_dir="whole"))
    with pytest.raises(InputError, match="row 19"):
        make().train()
    resumed = runs.outcome(make(skip_bad_rows=True), resume_from_checkpoint=True)
    assert runs.digest(resumed.end) == runs.digest(uninterrupted.end)


@pytest.mark.parametrize("data", [lambda: BAD, lambda: iter(BAD * 9), lambda: iter(lambda: BAD[0], None)])
def test_nothing_but_bad_rows_is_an_error(data, monkeypatch):
    monkeypatch.setattr(loader, "_MAX_LEADING_BAD_ROWS", 100)
    with pytest.raises(InputError, match=r"none of the \d+ rows that were read can be used. The first is .*row 0"):
        runs.sft(data(), skip_bad_rows=True, max_steps=2).train()


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--dataset_streaming"])
def test_the_command_skips_and_lists_by_line(flags, capsys, caplog):
    Path("a.csv").write_text("prompt,completion\nthe,\nthe cat, sat\nhome,\non a, mat\n")
    assert "a.csv, line 2" in refusal(capsys, f"sft --dataset_name a.csv --max_steps 1 {flags}")
    run(f"check sft --dataset_name a.csv --max_steps 1 --skip_bad_rows --json {flags}")
    report = json.loads(capsys.readouterr().out)
    assert [fault.partition(":")[0] for fault in report["skipped"]] == ["a.csv, line 2", "a.csv, line 4"]
    assert [row["place"] for row in report["rows"]] == ["a.csv, line 3", "a.csv, line 5"]
    run(f"sft --dataset_name a.csv --max_steps 1 --global_batch_size 4 --skip_bad_rows {flags}")
    assert "Skipped a.csv, line 4: " in caplog.text
    assert len(logged("loss")) == 1
