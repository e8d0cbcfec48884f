"""The command on files with images."""

import io
import json
from pathlib import Path

import datasets
import pytest

from abreast import trained
from abreast.cli import main
from tests import tiny, vision
from tests.cli.command import logged, refusal, run, workplace, write_jsonl  # noqa: F401

MODEL = "--model_name_or_path vlm"
REWARD = "def length(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"


@pytest.fixture(autouse=True)
def files():
    vision.saved("qwen3_vl", "vlm")
    Path("data/photos").mkdir(parents=True)
    for seed in (0, 1):
        vision.picture(seed).save(f"data/photos/{seed}.png")


def chats(content):
    return [{"messages": tiny.turn("user", content(seed)) + tiny.turn("assistant", "a cat")} for seed in (0, 1)]


def test_each_kind_of_file_trains_alike():
    marked = chats(lambda _: "<image>what")
    write_jsonl("data/a.jsonl", [{**row, "images": [f"photos/{seed}.png"]} for seed, row in enumerate(marked)])
    write_jsonl("data/b.jsonl", chats(lambda seed: [{"type": "image", "url": f"photos/{seed}.png"}, "what"]))
    rows = [{**row, "image": vision.picture(seed)} for seed, row in enumerate(chats(lambda _: "what"))]
    datasets.Dataset.from_list(rows).to_parquet("c.parquet")
    losses = []
    for number, name in enumerate(["data/a.jsonl", "data/b.jsonl", "c.parquet"]):
        run(f"sft --dataset_name {name} {MODEL} --max_steps 1 --output_dir out{number}")
        losses += logged("loss", f"out{number}")
    assert losses == [pytest.approx(losses[0])] * 3


def test_check_shows_each_image_and_a_missing_one_is_named(capsys):
    Path("data/a.csv").write_text("prompt,completion,photo\nwhat,a cat,photos/0.png\n")
    line = f"check sft --dataset_name data/a.csv --columns image=photo --as_chat {MODEL}"
    run(line)
    shown = capsys.readouterr().out
    assert "[image of 24 x 16]what" in shown and "'data/photos/0.png': 24 x 16 pixels, 8 tokens" in shown
    Path("data/photos/0.png").unlink()
    assert "data/a.csv, line 2: field 'image': there is no file 'data/photos/0.png'" in refusal(capsys, line)


def test_a_run_is_reported_evaluated_exported_and_talked_to(capsys, monkeypatch):
    write_jsonl("data/a.jsonl", [{"prompt": tiny.turn("user", "what"), "image": f"photos/{n}.png"} for n in (0, 1)])
    Path("reward.py").write_text(REWARD)
    flags = "--dataset_name data/a.jsonl --reward reward.py:length --max_completion_length 4 --num_generations 2"
    run(f"grpo {flags} {MODEL} --max_steps 1 --per_device_train_batch_size 4 --use_peft --lora_target_modules q_proj")
    main(["eval", "out", *flags.split(), "--use_cpu"])
    first = json.loads(Path("out/eval-1/samples.jsonl").read_text().splitlines()[0])
    main(["report", "out"])
    assert Path("out/report.html").read_text().count(first["images"][0]) >= 2  # in training, and in the evaluation

    main(["export", "out", "--output_dir", "merged"])
    chat = trained.Chat("merged", temperature=0, max_completion_length=8)
    without = chat.send("what")
    chat.reset()
    chat.attach("data/photos/0.png")
    answer = chat.send("what")
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("what"))
    main(["chat", "out", "--image", "data/photos/0.png", "--temperature", "0", "--max_completion_length", "8"])
    assert capsys.readouterr().out == answer + "\n" != without + "\n"
