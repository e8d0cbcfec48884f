"""`abreast chat`, `eval` and `export`, and training on from their models."""

import io
import json
import shlex
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from abreast.cli import main
from abreast.trained import Chat
from tests import tiny
from tests.cli.command import logged, refusal, run, workplace, write_jsonl  # noqa: F401

EVAL = "--dataset_name test.jsonl --reward tests.runs.varied_reward --max_completion_length 5 --num_generations 2"


@pytest.fixture
def adapter():
    write_jsonl("test.jsonl", tiny.prompts(3))
    data = write_jsonl("a.jsonl", tiny.answers(4))
    run(f"sft --dataset_name {data} --use_peft --lora_r 4 --learning_rate 1 --max_steps 1 --output_dir sft")


def output(capsys, line):
    capsys.readouterr()
    main(shlex.split(line))
    return capsys.readouterr().out


def answer(model, *prompts):
    chat = Chat(model, max_completion_length=6)
    return [chat.send(prompt) for prompt in prompts][-1]


def test_chat_answers_a_piped_prompt_with_the_model_and_its_base(adapter, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat\nsat\n"))
    printed = output(capsys, "chat sft --compare --max_completion_length 6")
    trained, base = answer("sft", "the cat\nsat"), answer("model", "the cat\nsat")
    assert trained != base and printed == f"--- sft\n{trained}\n--- model\n{base}\n"


def test_chat_in_a_terminal_keeps_a_history_and_forgets_a_stopped_turn(capsys, monkeypatch):
    typed, send = io.StringIO("ran\n/reset\nthe cat\nstop\nsat\n/exit\nunread\n"), Chat.send
    histories = []

    def record(chat, prompt, *arguments):
        histories.append([message["content"] for message in chat.messages[::2]])
        send(chat, prompt, *arguments)
        if prompt == "stop":
            raise KeyboardInterrupt

    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(Chat, "send", record)
    output(capsys, "chat model --max_completion_length 2")
    assert histories == [[], [], ["the cat"], ["the cat"]]


def test_eval_takes_a_training_runs_file_but_not_its_model_or_folder(adapter, capsys, caplog):
    Path("run.yaml").write_text(
        "{model_name_or_path: other, output_dir: sft, learning_rate: 1, use_peft: true, num_generations_eval: 3,"
        " dataset_name: missing.jsonl, eval_dataset_name: test.jsonl, reward: tests.runs.varied_reward,"
        " max_completion_length: 4}"
    )
    printed = output(capsys, "eval sft --config run.yaml")
    score = json.loads(Path("sft/eval-1/evaluation.json").read_text())["scores"]["reward"]
    row = next(line for line in printed.splitlines() if line.startswith("reward"))
    assert f"{score['model']['mean']:.3f} [" in row and f"{score['difference']['mean']:+.3f} [" in row
    assert printed.startswith("3 prompts, 3 completions each.") and "learning_rate, use_peft" in caplog.text
    other = write_jsonl("other.jsonl", tiny.prompts(2))
    assert output(capsys, f"eval sft --config run.yaml --dataset_name {other} --no_compare").startswith("2 prompts")


def test_use_peft_goes_on_training_an_adapter_and_its_advice_can_be_followed(adapter, capsys):
    dpo = f"dpo --dataset_name {write_jsonl('pairs.jsonl', tiny.pairs(4))} --max_steps 1 --use_peft"
    run(f"{dpo} --model_name_or_path sft --lora_r 4 --learning_rate 1e-3")
    before, after = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("sft", "out"))
    assert 0 < max((after[name] - weight).abs().max() for name, weight in before.items()) < 1e-2
    assert logged("loss") == [pytest.approx(0.6931, abs=1e-4)]  # the reference is the adapter as it was

    advice = refusal(capsys, f"{dpo} --model_name_or_path sft --lora_r 8")
    assert "r=4" in advice
    assert "Wrote merged. Its predictions are" in output(capsys, advice.partition("run abreast ")[2].partition(",")[0])
    run(f"{dpo} --model_name_or_path merged --lora_r 8 --output_dir new")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chat ./modl", "There is no model at modl. Give a run's output_dir"),
        ("chat .", "There is no model at ."),
        ("chat --compare", "chat needs a model first"),
        ("chat model --temprature 1", "Did you mean --temperature?"),
        ("chat model --top_p 2", "top_p=2.0 is refused"),
        ("chat model --compare", "model does not name its base"),
        ("chat judge", "judge is a reward model"),
        ("export model", "Add --output_dir"),
        ("export model --output_dir judge", "judge exists already"),
        ("export model --output_dir test.jsonl/a", "could not be written"),
        ("export model --output_dir a --format onnx", "Use safetensors or gguf"),
        ("export model --output_dir a --quantize q8_0", "are for the format gguf"),
        ("export orphan --output_dir a", "is an adapter for './gone', and there is no model there"),
        ("export cut --output_dir a", "cut cannot be exported"),
        ("eval model --dataset_name test.jsonl", "eval needs a reward"),
        (f"eval model {EVAL} --learning_rate 1", "--learning_rate is for training"),
        (f"eval model {EVAL} --output_dir judge", "judge exists already"),
        (f"eval model {EVAL} --tasks piqa", "--dataset_name is not a setting of eval --tasks"),
        ("eval model --tasks piqa", "tasks need lm-eval, which is missing"),
    ],
)
def test_a_mistake_gets_one_line(line, message, capsys, monkeypatch):
    write_jsonl("test.jsonl", tiny.prompts(1))
    write_jsonl("orphan/adapter_config.json", [{"base_model_name_or_path": "./gone"}])
    tiny.saved(tiny.scorer(), "judge")
    Path(tiny.saved(tiny.model(), "cut"), "model.safetensors").write_bytes(b"cut")
    monkeypatch.setattr(sys, "stdin", io.StringIO("the cat"))
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert message in refusal(capsys, shlex.split(line))
    assert not Path("a").exists()


@pytest.mark.parametrize("command", ["chat", "eval", "export"])
def test_the_help_fits_a_screen(command, capsys):
    assert len(output(capsys, f"{command} --help").splitlines()) < 32
    assert "--bnb_4bit_quant_type" in output(capsys, f"{command} --help-all")
