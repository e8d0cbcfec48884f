import csv
import json
from pathlib import Path

import datasets
import pytest

from abreast import InputError
from abreast.cli.data import load_splits
from tests import runs
from tests.cli.command import logged, parse, run, workplace, write_jsonl  # noqa: F401
from tests.tiny import turn


def texts(letter, count):
    return [{"text": f"{letter}{number}"} for number in range(count)]


def load(flags):
    return [rows and [row["text"] for row in rows] for rows in load_splits(parse(f"sft {flags}"))]


def tool_call_row(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize("name", ["a.jsonl", "a [1].parquet", "saved"])
def test_tool_calls_gain_no_null_fields(name, streaming):
    rows = [tool_call_row("add", a=1), tool_call_row("greet", who="you")]
    write_jsonl("a.jsonl", rows)
    datasets.Dataset.from_list(rows).to_parquet("a.parquet")
    Path("a.parquet").rename("a [1].parquet")
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    assert list(load_splits(parse(f"sft --dataset_name '{name}' --dataset_streaming {streaming}")).train) == rows


def test_a_folders_files_go_to_the_splits_that_they_name(caplog):
    write_jsonl("data/train-2.jsonl", texts("b", 1))
    write_jsonl("data/train-1.jsonl", texts("a", 2))
    write_jsonl("data/dev/part.jsonl", texts("c", 1))
    write_jsonl("data/notes.jsonl", texts("stray", 1))
    write_jsonl("data/.cache/train.jsonl", texts("hidden", 1))
    assert load("--dataset_name data --do_eval --dataset_test_split validation") == [["a0", "a1", "b0"], ["c0"]]
    assert load("--dataset_name 'data/train-*.jsonl' --eval_dataset_name data/dev") == [["a0", "a1", "b0"], ["c0"]]
    assert "1 file whose name has no split, such as 'data/notes.jsonl'" in caplog.text
    write_jsonl("data/dev/train.jsonl", texts("both", 1))
    with pytest.raises(InputError, match="is named for train and for validation"):
        load("--dataset_name data")


def test_a_name_on_the_hub_goes_to_datasets(monkeypatch):
    def load_dataset(path, split, name, **_):
        return datasets.Dataset.from_list([{"Body": f"{path} {name} {split}"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    flags = "--dataset_name some/set --dataset_config en --eval_strategy epoch --columns text=body"
    assert load(flags) == [["some/set en train"], ["some/set en test"]]


def test_a_mixture_keeps_its_shares_and_holds_rows_out():
    write_jsonl("a.jsonl", [{**row, "messages": "not these"} for row in texts("a", 9)])
    Path("b.txt").write_text("b0\nb1\n")
    parts = [
        {"path": "json", "data_files": "a.jsonl", "columns": ["text"], "fraction": 3},
        {"path": "b.txt", "fraction": 1},
    ]
    Path("run.yaml").write_text(json.dumps({"datasets": parts}))
    mixed = ["a0", "a1", "a2", "a3", "a4", "a5", "b0", "b1"]
    assert load("--config run.yaml") == [mixed, None]
    train, test = load("--config run.yaml --test_split_size 0.25")
    assert (len(test), sorted(train + test)) == (2, mixed)
    assert load("--config run.yaml --test_split_size 2 --seed 1")[1] != test


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset_name a.jsonl --eval_strategy epoch", "a.jsonl has no split 'test'. .*--eval_dataset_name"),
        ("--dataset_name a.jsonl --dataset_config en", "has no subset 'en'"),
        ("--dataset_name a.jsonl --test_split_size 3", "cannot split 3 rows"),
        ("--dataset_name a.jsonl --columns text", "--columns cannot use 'text'"),
        ("--dataset_name a.jsonl --dataset_encoding rot13", "--dataset_encoding rot13 is unknown"),
        ("--dataset_name a.xlsx", "a.xlsx is not named as a JSONL"),
        ("--dataset_name a.parquet", "a.parquet cannot be read as Parquet"),
        ("--dataset_name .", "holds both a.jsonl and "),
        ("""--datasets '{"pth": "a.jsonl"}'""", "has the key pth. Did you mean path"),
    ],
)
def test_data_that_cannot_be_opened_is_explained(flags, message):
    for name in ("a.jsonl", "a.xlsx", "a.parquet"):
        write_jsonl(name, texts("a", 3))
    with pytest.raises(InputError, match=message):
        load(flags)


PROMPT, GOOD, BAD = turn("user", "the cat"), turn("assistant", "sat on a mat"), turn("assistant", "ran")
PAIR = {"prompt": PROMPT, "chosen": GOOD, "rejected": BAD}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("method", "row", "standard_row"),
    [
        ("SFT", {"Messages": turn(" Human", "the cat") + turn("Bot:", "sat on a mat")}, {"messages": PROMPT + GOOD}),
        ("DPO", {"input": {"messages": PROMPT}, "preferred_output": GOOD, "non_preferred_output": BAD}, PAIR),
        ("DPO", {"prompt": "the cat", "chosen": PROMPT + GOOD, "rejected": PROMPT + BAD}, PAIR),
        ("DPO", {"Question": "the cat", "chosen": GOOD, "rejected": BAD}, PAIR),
    ],
)
def test_a_row_in_another_format_trains_like_the_standard_one_from_any_file(name, method, row, standard_row):
    write_jsonl("a.jsonl", [row])
    datasets.Dataset.from_list([row]).to_parquet("a.parquet")
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [value if isinstance(value, str) else json.dumps(value) for value in row.values()]]
        )
    run(f"{method.lower()} --dataset_name {name} --max_steps 1")
    expected = runs.outcome(runs.trainer(method, [standard_row], max_steps=1, output_dir="script"))
    assert logged("grad_norm") == pytest.approx(expected.steps("grad_norm"), rel=1e-4)
