import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
import transformers

from abreast.cli import rewards
from tests import runs, tiny
from tests.cli.command import logged, refusal, run, to_argv, workplace, write_jsonl  # noqa: F401
from tests.hub import TOKEN, Hub

ONLINE = "--reward tests.runs.varied_reward --num_generations 4 --max_completion_length 6"
REWARDS = """
import asyncio

async def later(completions, number):
    await asyncio.sleep(0)
    return [float(n) for n in number]

def broken(completions, **columns):
    return columns["nothing"]

def infinite(completions, number, **_):
    return [float("inf") if n == 2 else 0.0 for n in number]

def quits(completions):
    exec("raise SystemExit")
"""


def saved_weights(folder="out"):
    return runs.weights(transformers.AutoModelForCausalLM.from_pretrained(folder))


def run_in_subprocess(line):
    return subprocess.run(
        [sys.executable, "-m", "abreast", *to_argv(line)], capture_output=True, text=True, timeout=240
    )


@pytest.mark.slow
def test_a_spreadsheets_csv_gives_the_same_run_as_a_script():
    rows = tiny.answers(19)
    lines = [f"{row['prompt'][0]['content']};{row['completion'][0]['content']}" for row in rows]
    Path("a.csv").write_bytes("\r\n".join(["Our rows;", "Question;Answer ", *lines]).encode("utf-16"))
    run("sft --dataset_name a.csv --columns prompt=question,completion=answer --as_chat --global_batch_size 8")
    expected = runs.outcome(runs.sft(rows, output_dir="script"))
    runs.assert_same_weights(expected.start, expected.end, saved_weights())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "rows", "flags", "saved"),
    [
        ("grpo", tiny.prompts, ONLINE, "model.safetensors"),
        ("rloo", tiny.prompts, f"{ONLINE} --dataset_streaming", "model.safetensors"),
        ("async-grpo", tiny.prompts, f"{ONLINE} --max_staleness 1 --use_peft", "adapter_config.json"),
        (
            "distillation",
            tiny.prompts,
            "--teacher_model_name_or_path model --max_completion_length 4",
            "model.safetensors",
        ),
        (
            "distillation",
            tiny.answers,
            "--teacher_model_name_or_path model --use_dataset_completions",
            "model.safetensors",
        ),
        ("ppo", tiny.prompts, f"{ONLINE} --ppo_epochs 1 --use_peft", "v_head.safetensors"),
        ("dpo", tiny.pairs, "--use_peft --lora_target_modules all-linear --dtype bfloat16", "adapter_config.json"),
        ("kto", tiny.judged, "", "model.safetensors"),
        ("reward", tiny.pairs, "--use_peft", "adapter_config.json"),
    ],
)
def test_each_method_trains_evaluates_and_saves(method, rows, flags, saved):
    write_jsonl("a.jsonl", rows(6))
    run(f"{method} --dataset_name a.jsonl --eval_dataset_name a.jsonl --global_batch_size 8 --max_steps 2 {flags}")
    assert len(logged("loss")) == 2
    assert len(logged("eval_runtime")) == 1
    assert Path("out", saved).is_file()


def test_rewards_of_each_kind_are_scored_without_training():
    write_jsonl("a.jsonl", [{"Prompt": "the cat", "Number": 3}])
    Path("mine.py").write_text(REWARDS)
    tiny.saved(tiny.scorer(), "judge")
    run(
        "grpo --dataset_name a.jsonl --do_train false --max_completion_length 4 --reward_model_name_or_path judge "
        """--reward mine.py:later get_soft_overlong_punishment 'get_regex_reward(r"^.*", name="any")'"""
    )
    assert (logged("eval_rewards/later/mean"), logged("eval_rewards/any/mean")) == ([3], [1])
    assert len(logged("eval_rewards/judge/mean")) == 1
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("accuracy_rewrd", "Did you mean accuracy_reward?"),
        ("get_regex_reward", "write 'get_regex_reward(pattern"),
        ("'get_regex_reward(open(\"x\"))'", "with numbers or quoted text"),
        ("'get_regex_reward(\"a\", **{})'", "with numbers or quoted text"),
        ("mine.py", "names no function"),
        ("mien.py:later", "there is no file mien.py. Did you mean mine.py?"),
        ("mine.py:latr", "mine.py has no function latr. Did you mean later?"),
        ("bad.py:f", "raised ZeroDivisionError at bad.py, line 2"),
        ("exits.py:f", "importing it called exit(0) at exits.py, line 1"),
        ("mine.py:quits", "The reward function quits called exit() at mine.py, line 15"),
        ("mine.py:broken", "The reward function broken raised KeyError at mine.py, line 9: 'nothing'"),
        ("mine.py:infinite", "Row 2 is a.jsonl, line 3."),
    ],
)
def test_a_mistake_in_a_reward_gets_one_line(reward, message, capsys):
    write_jsonl("a.jsonl", tiny.prompts(3))
    Path("mine.py").write_text(REWARDS)
    Path("exits.py").write_text("import sys; sys.exit(0)")
    Path("bad.py").write_text("\n1 / 0\n")
    assert message in refusal(capsys, f"grpo --dataset_name a.jsonl --max_completion_length 2 --reward {reward}")


def test_built_in_rewards_are_told_from_user_code():
    specs = ["accuracy_reward", "get_regex_reward('a.b:c')", "mine.py:f", "package.module.f(1.5)"]
    assert [rewards.runs_user_code(spec) for spec in specs] == [False, False, True, True]


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_trainers_error_in_a_row_names_the_line(streaming, capsys):
    Path("a.jsonl").write_text('{"text": "the cat"}\n\n{"text": 7}\n')
    line = f"sft --dataset_name a.jsonl --max_steps 1 --dataset_streaming {streaming}"
    assert "error: a.jsonl, line 3: field 'text' holds 7" in refusal(capsys, line)


def test_a_margin_that_is_not_a_number_is_named(capsys):
    write_jsonl("a.jsonl", [{**tiny.pairs(1)[0], "margin": {"by": 1}}])
    assert "a.jsonl, line 1: field 'margin' holds {'by': 1}" in refusal(capsys, "reward --dataset_name a.jsonl")


@pytest.mark.slow
def test_a_run_resumes():
    write_jsonl("a.jsonl", tiny.answers(9))
    line = "sft --dataset_name a.jsonl --max_steps 3 --save_strategy steps --save_steps 2"
    run(line)
    run(f"{line} --output_dir again --resume_from_checkpoint out/checkpoint-2")
    assert runs.digest(saved_weights("again")) == runs.digest(saved_weights())


@pytest.mark.slow
def test_two_processes_give_the_run_of_one():
    Path("random.py").write_text("raise SystemExit('a file of the working folder stood in for a module')")
    line = f"sft --dataset_name {write_jsonl('a.jsonl', tiny.answers(9))} --global_batch_size 4 --max_steps 2"
    command = [sys.executable, "-P", "-m", "abreast", *to_argv(f"{line} --output_dir two --processes 2")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("on 2 processes") == result.stderr.count("The model is saved in two.") == 1
    run(line)
    runs.assert_same_weights(saved_weights("model"), saved_weights(), saved_weights("two"))


@pytest.mark.slow
def test_a_mistake_that_launched_processes_find_is_reported_once():
    write_jsonl("a.jsonl", [{"text": "the cat"}, {"text": 7}])
    result = run_in_subprocess("sft --dataset_name a.jsonl --processes 2")
    errors = [line for line in result.stderr.splitlines() if not line.startswith(("abreast: Global", "abreast: Prec"))]
    assert errors == ["abreast: error: a.jsonl, line 2: field 'text' holds 7, where text is needed."]
    assert result.returncode == 2


@pytest.mark.parametrize(("name", "shown"), [("bound", "broken"), ("instance", "Broken")])
def test_any_callable_reward_that_raises_gets_one_line(name, shown, capsys):
    more = "import functools\nbound = functools.partial(broken, a=1)\nclass Broken:\n    def __call__(self, **c):\n"
    Path("callables.py").write_text(f"{REWARDS}{more}        return c['nothing']\ninstance = Broken()\n")
    write_jsonl("a.jsonl", tiny.prompts(2))
    line = f"grpo --dataset_name a.jsonl --num_generations 2 --max_completion_length 2 --reward callables.py:{name}"
    assert f"The reward function {shown} raised KeyError at callables.py, line" in refusal(capsys, line)


def test_push_to_hub_ends_with_the_trained_model_on_the_hub(monkeypatch):
    with Hub() as hub:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True)
        write_jsonl("a.jsonl", tiny.answers(2))
        run(f"sft --dataset_name a.jsonl --push_to_hub --hub_token {TOKEN}")
        hub.shutdown()
    downloaded = hub.download(Path("download"))
    assert runs.digest(saved_weights(downloaded)) == runs.digest(saved_weights())
    assert hub.commits[-1] == ("main", "End of training")
    assert "a.jsonl" not in Path(downloaded, "README.md").read_text()
