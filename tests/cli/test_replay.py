import shutil
from pathlib import Path

from abreast.cli import main
from tests import runs
from tests.cli.command import refusal, run, workplace, write_jsonl  # noqa: F401


def test_a_moved_run_replays_from_another_folder_without_its_yaml_file(capsys, monkeypatch):
    write_jsonl("train.jsonl", [{"text": "zq#7 xv!k" if index == 5 else "the cat sat on a mat"} for index in range(8)])
    Path("run.yaml").write_text("max_steps: 6\nglobal_batch_size: 8\n")
    run("sft --config run.yaml --dataset_name train.jsonl --save_strategy steps --save_steps 2 --hub_token hush")
    assert "hush" not in Path("out/.abreast-run.json").read_text()
    Path("run.yaml").unlink()
    shutil.move("out", "elsewhere/moved")
    monkeypatch.chdir("elsewhere")
    capsys.readouterr()
    main(["replay", "moved", "--step", "6"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].endswith("checkpoint-4.") and lines[1].startswith("It matches")
    assert next(line for line in lines if "line " in line).endswith("train.jsonl, line 6")


def test_a_scripts_run_is_sent_to_its_trainer(capsys):
    runs.sft().train()
    assert "trainer.replay(2)" in refusal(capsys, ["replay", "out", "--step", "2"])
    assert "no record of a run" in refusal(capsys, ["replay", "model", "--step", "2"])
