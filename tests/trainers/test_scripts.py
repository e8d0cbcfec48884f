"""What a training script uses around its trainer: the parser, the model's flags, and a mixture of data sets."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import abreast
from abreast import (
    DatasetMixtureConfig,
    InputError,
    ModelConfig,
    ScriptArguments,
    TrlParser,
    get_dataset,
    get_peft_config,
    get_quantization_config,
)
from tests import tiny


@dataclass
class Own:
    size: int
    name: str = "a"


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


def folder_of(name, rows):
    write(f"{name}/train.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize("method", ["SFT", "DPO", "GRPO", "KTO", "RLOO", "Reward"])
def test_every_config_parses_beside_the_other_groups(method):
    config_class = getattr(abreast, f"{method}Config")
    parser = TrlParser((ScriptArguments, config_class, ModelConfig, DatasetMixtureConfig))
    _, args, _, _ = parser.parse_args_and_config(["--output_dir", "out"])
    expected = config_class("out").to_dict()
    assert {name: value for name, value in args.to_dict().items() if value != expected[name]} == {}


def test_a_script_trains_from_a_file_of_settings():
    model, data = tiny.saved(tiny.model(), "model"), folder_of("data", tiny.answers(8))
    settings = f"model_name_or_path: {model}\ndatasets: [{{path: {data}}}]\nlearning_rate: 1e-3\nuse_peft: true"
    flags = ["--config", write("run.yaml", settings), "--max_length", "none", "--lora_r", "2", "--test_split_size", "2"]
    parser = TrlParser((abreast.SFTConfig, ModelConfig, DatasetMixtureConfig))
    args, model_args, mixture = parser.parse_args_and_config(flags)
    splits = get_dataset(mixture)
    trainer = abreast.SFTTrainer(
        model_args.model_name_or_path, args, train_dataset=splits["train"], peft_config=get_peft_config(model_args)
    )
    trainer.train()
    assert (args.learning_rate, args.max_length, len(splits["test"])) == (1e-3, None, 2)
    assert trainer.model.peft_config["default"].r == 2
    assert any(weight.any() for name, weight in trainer.model.named_parameters() if "lora_B" in name)


def test_a_flag_overrides_the_file_which_also_sets_variables(monkeypatch):
    monkeypatch.setenv("ABREAST_TEST", "")
    path = write("run.yaml", "env: {ABREAST_TEST: 7}\nsize: 1\nname: b")
    assert TrlParser(Own).parse_args_and_config(["--size", "2", f"--config={path}"]) == (Own(2, "b"),)
    assert os.environ["ABREAST_TEST"] == "7"


def test_the_file_reaches_a_subparser():
    parser = TrlParser()
    parser.add_subparsers().add_parser("go", dataclass_types=Own)
    (found,) = parser.parse_args_and_config(["go", "--config", write("run.yaml", "size: 3")])
    assert found.size == 3


def test_an_unknown_key_is_refused_or_warned_of_or_returned(caplog):
    flags = ["--config", write("run.yaml", "size: 1\nnme: b")]
    with pytest.raises(InputError, match=r"run.yaml: nme is not a setting.*Did you mean --name"):
        TrlParser(Own).parse_args_and_config(flags)
    assert TrlParser(Own).parse_args_and_config(flags, fail_with_unknown_args=False) == (Own(1),)
    assert "nme is not a setting of this script, and has no effect" in caplog.text
    assert TrlParser(Own).parse_args_and_config([*flags, "x"], True) == (Own(1), ["--nme", "b", "x"])
    assert TrlParser(Own).parse_args_and_config([*flags, "x"], True, True, True) == (Own(1), ["--nme", "b"], ["x"])


@pytest.mark.parametrize(("text", "message"), [("- 1", "holds no settings"), ("env: 1", "env holds 1")])
def test_a_malformed_file_is_named(text, message):
    with pytest.raises(InputError, match=f"run.yaml.*{message}"):
        TrlParser(Own).parse_args_and_config(["--config", write("run.yaml", text)])


@pytest.mark.parametrize(
    ("given", "expected"), [("q_proj", {"q_proj"}), (["all-linear"], "all-linear"), (["a", "b"], {"a", "b"})]
)
def test_only_a_pattern_reaches_peft_as_a_string(given, expected):
    assert get_peft_config(ModelConfig(use_peft=True, lora_target_modules=given)).target_modules == expected


def test_quantisation_follows_the_flags(caplog):
    config = get_quantization_config(ModelConfig(load_in_4bit=True, dtype="bfloat16", use_bnb_nested_quant=True))
    assert config.bnb_4bit_compute_dtype == torch.bfloat16
    assert config.bnb_4bit_use_double_quant
    assert get_quantization_config(ModelConfig(load_in_8bit=True)).load_in_8bit
    assert get_quantization_config(ModelConfig(use_bnb_nested_quant=True)) is None
    assert "use_bnb_nested_quant has no effect" in caplog.text
    with pytest.raises(InputError, match="exclude each other"):
        ModelConfig(load_in_4bit=True, load_in_8bit=True)


def test_a_mixture_keeps_its_shares_and_holds_out_the_same_rows_each_time():
    parts = [
        {"path": folder_of(name, [{"text": f"{name}{n}", name: 1} for n in range(12)]), "columns": ["text"]}
        for name in "ab"
    ]
    shared = DatasetMixtureConfig([parts[0] | {"fraction": 3}, parts[1] | {"fraction": 1}])
    assert get_dataset(shared)["train"].to_dict() == {"text": [*(f"a{n}" for n in range(12)), "b0", "b1", "b2", "b3"]}
    assert len(list(get_dataset(DatasetMixtureConfig(parts, streaming=True))["train"])) == 24

    split = DatasetMixtureConfig(parts, test_split_size=0.25)
    first, second = (get_dataset(split)["test"].to_dict() for _ in range(2))
    assert first == second
    assert len(first["text"]) == 6

    for settings, message in [
        ({}, "is empty"),
        ({"datasets": [parts[0], parts[1] | {"fraction": 1}]}, "for every entry"),
        ({"datasets": parts, "streaming": True, "test_split_size": 2}, "test_split_size is not supported"),
        ({"datasets": [parts[0] | {"fractoin": 1}]}, "Did you mean fraction"),
    ]:
        with pytest.raises(InputError, match=message):
            get_dataset(DatasetMixtureConfig(**settings))
