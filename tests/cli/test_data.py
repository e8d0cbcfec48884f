import json
from pathlib import Path

import datasets
import pytest

from abreast import InputError
from abreast.cli import data
from tests.cli.command import jsonl, read, workplace  # noqa: F401


def texts(letter, count):
    return [{"text": f"{letter}{number}"} for number in range(count)]


def load(flags):
    return [rows and [row["text"] for row in rows] for rows in data.load(read(f"sft {flags}"))]


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize("name", ["a.jsonl", "a [1].parquet", "saved"])
def test_tool_calls_gain_no_null_fields(name, streaming):
    rows = [calling("add", a=1), calling("greet", who="you")]
    jsonl("a.jsonl", rows)
    datasets.Dataset.from_list(rows).to_parquet("a.parquet")
    Path("a.parquet").rename("a [1].parquet")
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    assert list(data.load(read(f"sft --dataset_name '{name}' --dataset_streaming {streaming}")).train) == rows


def test_a_folders_files_go_to_the_splits_that_they_name(caplog):
    jsonl("data/train-2.jsonl", texts("b", 1))
    jsonl("data/train-1.jsonl", texts("a", 2))
    jsonl("data/dev/part.jsonl", texts("c", 1))
    jsonl("data/notes.jsonl", texts("stray", 1))
    jsonl("data/.cache/train.jsonl", texts("hidden", 1))
    assert load("--dataset_name data --do_eval --dataset_test_split validation") == [["a0", "a1", "b0"], ["c0"]]
    assert load("--dataset_name 'data/train-*.jsonl' --eval_dataset_name data/dev") == [["a0", "a1", "b0"], ["c0"]]
    assert "1 file whose name has no split, such as 'data/notes.jsonl'" in caplog.text
    jsonl("data/dev/train.jsonl", texts("both", 1))
    with pytest.raises(InputError, match="is named for train and for validation"):
        load("--dataset_name data")


def test_a_name_on_the_hub_goes_to_datasets(monkeypatch):
    def load_dataset(path, split, name, **_):
        return datasets.Dataset.from_list([{"Body": f"{path} {name} {split}"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    flags = "--dataset_name some/set --dataset_config en --eval_strategy epoch --columns text=body"
    assert load(flags) == [["some/set en train"], ["some/set en test"]]


def test_a_mixture_keeps_its_shares_and_holds_rows_out():
    jsonl("a.jsonl", [{**row, "messages": "not these"} for row in texts("a", 9)])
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
    ("flags", "said"),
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
def test_data_that_cannot_be_had_is_explained(flags, said):
    for name in ("a.jsonl", "a.xlsx", "a.parquet"):
        jsonl(name, texts("a", 3))
    with pytest.raises(InputError, match=said):
        load(flags)
