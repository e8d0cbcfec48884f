import json
import re
import runpy
from pathlib import Path

import pytest

from abreast.log import escape_controls
from tests import tiny
from tests.cli.command import logged, run, workplace, write_jsonl  # noqa: F401

ONLINE = "--reward tests.runs.varied_reward --num_generations 4 --max_completion_length 6 --global_batch_size 8"
TEACHER = "--teacher_model_name_or_path model"
PAIR = {"prompt": "the cat", "chosen": " sat", "rejected": " ran far"}


def check(capsys, method, rows, flags=""):
    capsys.readouterr()
    run(f"check {method} --dataset_name {write_jsonl('a.jsonl', rows)} --json {flags}")
    return json.loads(capsys.readouterr().out)


def mark_trained(row):
    """Return the text of each sequence, with its trained tokens in brackets."""
    spans = [sequence["spans"] for sequence in row["sequences"]]
    return [
        "".join(f"[{span['text']}]" if span["trained"] else span["text"] for span in sequence) for sequence in spans
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "row", "flags", "expected"),
    [
        ("sft", {"prompt": "the", "completion": "cat"}, "--as_chat", ["<|user|>the<|end|><|assistant|>[cat<|end|>]"]),
        ("sft", {"text": "漢 cat"}, "--packing", ["[漢 cat<|end|>]"]),
        ("dpo", PAIR, "--precompute_ref_log_probs", ["the cat[ sat<|end|>]", "the cat[ ran far<|end|>]"]),
        ("kto", {"prompt": "the cat", "completion": " sat", "label": False}, "", ["the cat[ sat<|end|>]"]),
        ("reward", PAIR, "--use_peft", ["the cat sat[<|end|>]", "the cat ran far[<|end|>]"]),
        ("async-grpo", {"prompt": "the cat"}, f"{ONLINE} --rollout_processes 1 --processes 2", ["the cat"]),
        ("distillation", {"prompt": "the cat"}, f"{TEACHER} --max_completion_length 4", ["the cat"]),
        (
            "distillation",
            {"prompt": "the", "completion": " cat"},
            f"{TEACHER} --use_dataset_completions",
            ["the[ cat<|end|>]"],
        ),
        ("ppo", {"prompt": "the cat"}, ONLINE, ["the cat"]),
    ],
)
def test_trained_tokens_are_marked_and_nothing_is_written(method, row, flags, expected, capsys):
    result = check(capsys, method, [row], flags)
    assert (result["format"], result["rows"][0]["place"], mark_trained(result["rows"][0])) == (
        1,
        "a.jsonl, line 1",
        expected,
    )
    assert not Path("out").exists()
    run(f"check {method} --dataset_name a.jsonl {flags}")
    assert expected[0].replace("[", "«").replace("]", "»") in capsys.readouterr().out


def test_lengths_and_truncation_are_counted(capsys):
    rows = [
        {"input_ids": [9] * size, "completion_mask": [0] * start + [1] * (size - start)}
        for size, start in [(5, 2), (12, 4), (20, 9)]
    ]
    result = check(capsys, "sft", rows, "--max_length 8")
    assert [result["lengths"][name] for name in ("min", "median", "max")] == [5, 12, 20]
    assert [(part["from"], part["to"]) for part in result["lengths"]["histogram"] if part["rows"]] == [
        (5, 6),
        (11, 12),
        (19, 20),
    ]
    assert result["truncation"] == {
        "max_length": 8,
        "shortened_rows": 1,
        "left_out_rows": 1,
        "first": "a.jsonl, line 2",
        "tokens": 37,
        "lost_tokens": 4 + 20,
        "trained_tokens": 3 + 8 + 11,
        "lost_trained_tokens": 4 + 11,
    }
    assert "the first is a.jsonl, line 3" in result["warnings"][0]


@pytest.mark.slow
def test_the_plan_is_that_of_the_run(capsys):
    plan = check(capsys, "sft", tiny.answers(19), "--processes 3 --per_device_train_batch_size 2")["plan"]
    assert (plan["global_batch_size"], plan["pinned"], [rank["rows"] for rank in plan["ranks"]]) == (6, False, [2] * 3)
    run("sft --dataset_name a.jsonl --global_batch_size 6")
    assert (plan["steps"], plan["tokens"]) == (len(logged("loss")), logged("num_tokens")[0])


@pytest.mark.slow
def test_the_samples_are_those_of_the_first_step(capsys):
    samples = check(capsys, "grpo", tiny.prompts(5), ONLINE)["samples"]
    rewards = [completion["reward"] for sample in samples for completion in sample["completions"]]
    run(f"grpo --dataset_name a.jsonl {ONLINE} --max_steps 1")
    assert [sum(rewards) / 8] == pytest.approx(logged("reward"))


def test_memory_follows_what_is_trained(capsys):
    size = 4 * tiny.model().num_parameters()
    full = check(capsys, "dpo", [PAIR], "--optim adamw_torch")["memory"]["parts"]
    assert [full[name] / size for name in ("weights", "gradients", "optimizer", "reference")] == [1, 1, 2, 1]
    lora = check(capsys, "dpo", [PAIR], "--use_peft --lora_r 1 --dtype bfloat16")["memory"]["parts"]
    assert lora["weights"] - lora["gradients"] == size / 2
    assert 0 < lora["reference"] == lora["gradients"] < size / 20


def test_a_run_that_does_not_fit_is_told_the_flags_with_which_it_would(capsys):
    tiny.saved(tiny.model(hidden_size=256, intermediate_size=1024), "model")
    rows, given = [{"text": f"{number} cat " * 50} for number in range(8)], "--optim adamw_torch --bf16 --memory"
    roomy = check(capsys, "sft", rows, f"{given} 1GiB")["memory"]
    assert (roomy["limit"], roomy["fits_with"]) == (2**30, []) and roomy["least_peak"] < roomy["peak"]

    given += f" {0.7 * roomy['least_peak'] / 10**6:.1f}MB"
    tight = check(capsys, "sft", rows, given)["memory"]
    assert tight["peak"] == tight["least_peak"] > tight["limit"] and len(tight["fits_with"]) == 3
    for suggestion in tight["fits_with"]:
        followed = check(capsys, "sft", rows, f"{given} {' '.join(suggestion['flags'])}")["memory"]
        assert followed["least_peak"] <= followed["limit"]


@pytest.mark.parametrize("size", ["lots", "0", "-8GB", "8TB"])
def test_a_memory_that_is_no_size_is_refused(size, capsys):
    with pytest.raises(SystemExit):
        check(capsys, "sft", [{"text": "the cat"}], f"--memory={size}")
    assert "Give a size such as 24GB" in capsys.readouterr().err


def test_control_characters_are_escaped_and_advice_is_given(capsys):
    text = "[bold]a[/] :smile: \x1b]0;title\x07\x9b\u202e\r"
    Path("flat.py").write_text("def same(completions):\n    print('noise')\n    return [0] * len(completions)\n")
    flags = "--reward flat.py:same --max_completion_length 2"
    assert check(capsys, "grpo", [{"prompt": text}], flags)["samples"][0]["prompt"] == text
    run(f"check grpo --dataset_name a.jsonl {flags}")
    page = capsys.readouterr().out
    assert page.count(r"[bold]a[/] :smile: \x1b]0;title\x07\x9b\u202e\r") == 2
    assert all(line == escape_controls(line) for line in page.split("\n"))
    assert "add --as_chat" in page
    assert "would teach nothing" in page


@pytest.mark.slow
@pytest.mark.parametrize(("number", "method", "rows"), [(0, "sft", 48), (1, "grpo", 256)])
def test_the_tutorials_settings_fit_its_files(number, method, rows, capsys):
    root = Path(__file__).parents[2]
    runpy.run_path(str(root / "examples/dates.py"))
    Path("run.yaml").write_text(re.findall(r"```yaml\n(.*?)```", (root / "docs/tutorial.md").read_text(), re.S)[number])
    run(f"check {method} --config run.yaml --json")
    assert json.loads(capsys.readouterr().out)["data"]["rows"] == rows
