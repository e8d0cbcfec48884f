import datasets
import pytest

from tests import runs, tiny


def test_a_view_adds_tokens_and_labels_to_the_rows():
    rows, tokenizer = tiny.answers(5), tiny.tokenizer()
    view = runs.sft(datasets.Dataset.from_list(rows)).train_dataset
    assert len(view) == 5 and view.column_names == ["prompt", "completion", "input_ids", "labels"]
    for row, shown in zip(rows, view, strict=True):
        assert shown["prompt"] == row["prompt"]
        assert shown["input_ids"] == tokenizer.apply_chat_template(row["prompt"] + row["completion"])["input_ids"]
        trained = tokenizer.decode([label for label in shown["labels"] if label != -100])
        assert trained == row["completion"][0]["content"] + "<|end|>"
    assert view[-1] == view[4] and view[1:3]["labels"] == view["labels"][1:3] == [view[1]["labels"], view[2]["labels"]]
    assert view.select([3])[0] == view[3] and len(view.filter(lambda row: row["labels"] == view[0]["labels"])) == 1
    with pytest.raises(IndexError):
        view[5]


def test_a_views_first_label_is_what_the_row_says():
    rows = [
        {"input_ids": [7, 8, 9], "labels": [7, -100, 9]},
        {"input_ids": [7, 8], "labels": [-100, 8]},
        {"input_ids": [7, 8], "completion_mask": [0, 1]},
        {"input_ids": [7, 8]},
    ]
    assert runs.sft(rows).train_dataset["labels"] == [[7, -100, 9], [-100, 8], [-100, 8], [7, 8]]


def test_a_view_shows_what_is_trained_on():
    rows = [{"input_ids": [9] * (index + 2), "labels": [-100] * (index + 1) + [9], "n": index} for index in range(6)]
    assert runs.sft(rows, max_length=4).train_dataset["n"] == [0, 1, 2]
    packs = runs.sft(rows, max_length=9, packing=True).train_dataset
    assert packs.column_names == ["input_ids", "labels", "seq_lengths"]
    assert packs["seq_lengths"] == [[7, 2], [6, 3], [5, 4]]


@pytest.mark.parametrize(
    ("kind", "rows", "config"),
    [
        ("SFT", tiny.answers(9), {"max_length": 30}),
        ("SFT", tiny.answers(19), {"packing": True, "max_length": 64}),
        ("DPO", tiny.pairs(9), {}),
        ("KTO", tiny.pairs(4), {"loss_type": "apo_zero_unpaired"}),
        ("Reward", tiny.pairs(9), {}),
    ],
)
def test_a_view_can_be_passed_back_in(kind, rows, config):
    first = runs.preferring(kind, rows, **config)
    expected, view = first.evaluate(rows)["eval_loss"], first.train_dataset
    for data in (view, view.select(range(len(view)))):
        assert first.evaluate(data)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    runs.assert_same(runs.outcome(first), runs.outcome(runs.preferring(kind, view, **config)))


def test_a_changed_view_is_what_trains():
    trainer = runs.sft(arguments={"formatting_func": lambda row: row["completion"][0]["content"]})
    trainer.train_dataset = trainer.train_dataset.map(lambda row: {"labels": [-100] * len(row["labels"][1:]) + [9]})
    rows = [{name: row[name] for name in ("input_ids", "labels")} for row in trainer.train_dataset]
    runs.assert_same(runs.outcome(runs.sft(rows)), runs.outcome(trainer))


def test_looking_at_a_generator_takes_no_row_from_training():
    trainer = runs.sft(iter(tiny.answers(16)), max_steps=2)
    assert "labels" in next(iter(trainer.train_dataset)) and len(trainer.train_dataset.take(9)) == 9
    runs.assert_same(runs.outcome(runs.sft(iter(tiny.answers(16)), max_steps=2)), runs.outcome(trainer))


def test_a_data_set_that_is_too_large_to_hold_is_shown_row_by_row(monkeypatch):
    expected = list(runs.sft().train_dataset)
    monkeypatch.setattr("abreast.loader.MAX_EAGER_ROWS", 4)
    assert list(runs.sft().train_dataset) == expected


def test_an_answers_mask_survives_the_collator():
    turns = [*tiny.turn("assistant", "one"), *tiny.turn("user", "not scored"), *tiny.turn("assistant", "two")]
    trainer = runs.preferring("DPO", [{**tiny.pairs(1)[0], "chosen": turns}])
    inputs = next(iter(trainer.get_train_dataloader()))
    scored = inputs["input_ids"][0][inputs["completion_mask"][0] == 1]
    assert tiny.tokenizer().decode(scored) == "one<|end|>two<|end|>"


def test_the_dataloaders_give_every_row_once():
    trainer = runs.sft(arguments={"eval_dataset": {"few": tiny.answers(3)}}, per_device_train_batch_size=4)
    batches = list(trainer.get_train_dataloader())
    assert [len(batch["input_ids"]) for batch in batches] == [4, 4, 4, 4, 3]
    assert sum(batch["attention_mask"].sum() for batch in batches) == sum(map(len, trainer.train_dataset["labels"]))
    assert [len(batch["labels"]) for batch in trainer.get_eval_dataloader("few")] == [3]
    assert sorted(row["number"] for batch in runs.grpo().get_train_dataloader() for row in batch) == [*range(5)]
