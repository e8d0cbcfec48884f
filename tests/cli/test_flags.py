import dataclasses
import enum
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from abreast.cli import main
from abreast.cli.arguments import SCRIPT_ONLY_FIELDS, argument_groups, field_types
from abreast.cli.flags import Flag, parse_value
from abreast.cli.launch import choose_launcher
from abreast.cli.methods import METHODS
from tests import tiny
from tests.cli.command import parse, refusal, workplace, write_jsonl  # noqa: F401

SFT = "sft --dataset_name a.jsonl"


def launcher_for(flags):
    job = parse(f"{SFT} {flags}")
    return choose_launcher(job.launch, job.launcher_flags, use_cpu=job.use_cpu)


def test_help_imports_nothing_slow():
    code = (
        "import sys; from abreast.cli import main; main(['grpo', '--help']); main(['check', '--help']); "
        "print({'torch', 'numpy', 'rich', 'transformers', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\nset()\n")


def test_the_module_that_sets_the_environment_imports_neither_numpy_nor_torch():
    code = "import sys, abreast.cli.job; print({'numpy', 'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("name", METHODS)
def test_help_fits_a_screen_and_help_all_lists_every_flag(name, capsys):
    short = METHODS[name].format_help()
    assert len(short.splitlines()) <= 24
    assert max(map(len, short.splitlines())) <= 80
    main([name, "--help-all"])
    listed = set(re.findall(r"--(\w+)", capsys.readouterr().out.removeprefix(short)))
    known = {flag for group in argument_groups(METHODS[name]) for flag in field_types(group)}
    assert listed >= known - SCRIPT_ONLY_FIELDS.keys()
    assert set(re.findall(r"--(\w+)", short)) <= {*known, "config", "help"}


@pytest.mark.parametrize("name", METHODS)
def test_every_default_can_be_written_as_a_flag(name):
    for group in argument_groups(METHODS[name]):
        for field in dataclasses.fields(group):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            default = default.value if isinstance(default, enum.Enum) else default
            if field.init:
                word = json.dumps(default) if isinstance(default, dict | list) else str(default)
                assert parse_value(Flag(field.name, [word], field.name), field_types(group)[field.name]) == default


def test_flags_are_read_by_their_types():
    job = parse(
        "grpo --dataset_name a --max-steps=1e3 --seed -1 --no_shuffle_dataset --bf16 False --reward_weights 1 -0.5 "
        "--report_to none --max_completion_length None --generation_kwargs '{\"top_k\": 3}' --scale_rewards false "
        "--resume_from_checkpoint --run_name 007 --reward_funcs a b --reward c"
    )
    assert job.rewards.reward == ["a", "b", "c"]
    assert {name: repr(job.config[name]) for name in list(job.config)[6:]} == {
        "max_steps": "1000",
        "seed": "-1",
        "shuffle_dataset": "False",
        "bf16": "False",
        "reward_weights": "[1.0, -0.5]",
        "report_to": "'none'",
        "max_completion_length": "None",
        "generation_kwargs": "{'top_k': 3}",
        "scale_rewards": "False",
        "resume_from_checkpoint": "True",
        "run_name": "'007'",
    }


def test_a_yaml_file_of_trl_is_read_and_the_command_line_overrides_it():
    Path("run.yaml").write_text(
        "env:\n  ABREAST_TEST: 1\ndataset_name: a.jsonl\neval_strategy: no\nweight_decay: 1e-2\nmax_length: null\n"
        "lr_scheduler_kwargs: {min_lr: 1e-6}\nseed: 1\nuse_peft: false\nlora_r: 4\nloss_type: [sigmoid, sft]\n",
        encoding="utf-16",
    )
    job = parse("dpo --seed 2 --config run.yaml")
    names = ("eval_strategy", "weight_decay", "max_length", "lr_scheduler_kwargs", "seed", "loss_type")
    assert [job.config[name] for name in names] == ["no", 0.01, None, {"min_lr": 1e-6}, 2, ["sigmoid", "sft"]]
    assert (os.environ["ABREAST_TEST"], job.notes) == ("1", ["lora_r has no effect: use_peft is off."])


def test_variables_are_set_as_they_are_written_and_aliases_work():
    Path("run.yaml").write_text(
        "lr_scheduler_kwargs: &a {A: 2026-13-45, B: 1.2.3e4}\nenv: {<<: *a, C: 007, D: off, E: 1.10, F: ''}\n"
    )
    assert parse(f"{SFT} --config run.yaml").config["lr_scheduler_kwargs"] == {"A": "2026-13-45", "B": "1.2.3e4"}
    assert [os.environ[name] for name in "ABCDEF"] == ["2026-13-45", "1.2.3e4", "007", "off", "1.10", ""]


def exponential_aliases(form):
    levels = (f"  a{n}: &a{n} {form.format(', '.join([f'*a{n - 1}'] * 10))}\n" for n in range(1, 12))
    return f"env:\n  a0: &a0 {{x: y}}\n{''.join(levels)}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "seed: 1\nlearning_rat: 2",
            "run.yaml, line 2: learning_rat is not a setting of sft. Did you mean learning_rate?",
        ),
        ("seed: 1\nseed: 2", "run.yaml, line 2: seed is set in line 1 too"),
        ("seed: [1]", "run.yaml, line 1: seed needs a whole number, not this list"),
        ("seed: 1\n  a: b", "run.yaml, line 2: it is not YAML"),
        ("seed: !!python/name:os.system []", "run.yaml, line 1: it is not YAML"),
        ("- seed", "run.yaml holds no settings"),
        (
            exponential_aliases("[{}]"),
            "run.yaml, line 8: with its aliases written out, it has over 1,048,576 characters",
        ),
        (exponential_aliases("{{<<: [{}]}}"), "with its aliases written out"),
        ("env: &a [*a]", "has an alias inside its own anchor"),
        ("[a]: 1", "line 1: a key is a list or a mapping"),
        ("seed: 2026-13-45", "seed needs a whole number, not '2026-13-45'"),
        ("lr_scheduler_kwargs: {a: !!bool maybe}", "line 1: lr_scheduler_kwargs holds a value that YAML cannot read"),
        (f"lr_scheduler_kwargs: {{a: {'9' * 5000}}}", "holds a value that YAML cannot read"),
        (r'output_dir: "a\0b"', "line 1: a setting cannot hold the character"),
        ('env: {"A=B": x}', "line 1: env cannot set 'A=B'"),
        ("env: {A: [1]}", "env cannot set 'A' to a list"),
        ("env: {A: }", "env cannot set 'A' to nothing"),
        (r"""env: '{"A": "\u0000"}'""", "env cannot set 'A': embedded null byte"),
        (f"env: {{A: {'x' * 2**17}}}", "no process can be started"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_in_a_yaml_file_is_named_with_its_line(content, message, capsys):
    Path("run.yaml").write_text(content)
    assert message in refusal(capsys, f"{SFT} --config run.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stf"], "Use one of sft, grpo"),
        (["grop"], "Did you mean grpo?"),
        (["report", "out", "--outptu", "a"], "Did you mean --output?"),
        (["check", "--dataset_name", "a"], "check needs a method first"),
        (["sft", "a.jsonl"], "'a.jsonl' follows no flag"),
        (["sft", "--dataset_name", "a.jsonl"], "sft needs a model"),
        (f"{SFT} --lerning_rate 1", "--lerning_rate is not a setting of sft. Did you mean --learning_rate?"),
        (f"{SFT} --dataset a", "Did you mean --dataset"),
        (f"{SFT} --beta 1", "It is for grpo, rloo, distillation, dpo, kto."),
        (f"{SFT} --max_steps 1.5", "--max_steps needs a whole number, not '1.5'"),
        (f"{SFT} --max_steps", "--max_steps needs a value"),
        (f"{SFT} --run_name a b", "--run_name takes one value"),
        (f"{SFT} --lora_r 4", "--lora_r would have no effect without --use_peft"),
        (f"{SFT} --save_on_each_node", "save_on_each_node=True is refused"),
        (f"{SFT} --lr_scheduler_type cosin", "cosin is not a valid"),
        (f"{SFT} --learning_rate -1", "The optimizer or its schedule cannot be made: Invalid learning rate"),
        (f"{SFT} --report_to nobody", "--report_to nobody is not an installed tracker"),
        (f"{SFT} --torch_compile_backend none", "--torch_compile_backend none is unknown"),
        (f"{SFT} --model_init_kwargs '{{\"nothing\": 1}}'", "unexpected keyword argument 'nothing'"),
        (f"{SFT} --dtype half", "--dtype half is refused"),
        (f"{SFT} --load_in_4bit --load_in_8bit", "exclude each other"),
        (f"{SFT} --use_peft --lora_target_modules nothing", "nothing"),
        (f"{SFT} --model_name_or_path ./modle", "There is no model at ./modle"),
        (f"{SFT} --output_dir a.jsonl/out", "--output_dir a.jsonl/out cannot be written"),
        (f"{SFT} --config none.yaml", "none.yaml cannot be read: No such file"),
        (f"{SFT} --processes 0", "at least 1"),
        (f"{SFT} --accelerate_config zero4", "there is no file zero4. Give one, or single_gpu"),
        (f"{SFT} --nnodes 2 --mixed_precision bf16", "--nnodes is for torchrun"),
        (f"{SFT} --gradient_clipping 0.5", "no effect without accelerate's --use_deepspeed"),
        (f"{SFT} --fsdp --fsdp_offload_params true", "no effect without accelerate's --use_fsdp"),
        (f"{SFT} --dynamo_backend inductor", "Use --torch_compile"),
        (f"{SFT} --num_processes 3 --nnodes 2", "does not divide"),
        (f"{SFT} --do_train false --resume_from_checkpoint out", "give it as --model_name_or_path"),
        (f"{SFT} --max_restarts many", "torchrun: argument --max-restarts"),
        ("sft --dataset_name b.jsonl --processes 2", "There is no file b.jsonl. Did you mean a.jsonl?"),
        ("sft --dataset_name '\x1b[2J.csv'", r"There is no file \x1b[2J.csv"),
        ("grpo --dataset_name a.jsonl", "grpo needs a reward"),
        ("ppo --dataset_name a.jsonl --steps 3", "--steps is refused: only a script would read it. Use --max_steps."),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, capsys):
    write_jsonl("a.jsonl", tiny.answers(3))
    assert message in refusal(capsys, arguments)


@pytest.mark.parametrize(
    ("flags", "arguments", "processes"),
    [
        ("--num_processes 2", "--nproc_per_node=2 --standalone", 2),
        ("--nproc_per_node 3 --nnodes 2 --node-rank 1", "--nproc_per_node=3 --nnodes=2 --node-rank=1", 6),
        ("--num_processes 6 --nnodes 2", "--nproc_per_node=3 --nnodes=2", 6),
        ("--accelerate_config a.yaml", "--config_file=a.yaml --num_processes=8", 8),
        ("--accelerate_config a.yaml --processes 3", "--config_file=a.yaml --num_processes=6", 6),
        ("--num_processes 2 --mixed_precision bf16", "--num_processes=2 --mixed_precision=bf16", 2),
    ],
)
def test_launchers_get_their_own_flags(flags, arguments, processes):
    Path("a.yaml").write_text("num_machines: 2\nnum_processes: 8\n")
    launcher = launcher_for(flags)
    assert (" ".join(launcher.arguments), launcher.world_size) == (arguments, processes)


def test_a_launched_process_does_not_launch_again(capsys):
    os.environ.update(RANK="0", LOCAL_WORLD_SIZE="2")
    assert launcher_for("--processes 2") is None
    assert "a launcher has started this process already" in refusal(capsys, f"{SFT} --processes 3")


@pytest.mark.parametrize(
    ("words", "value"), [("", True), ("false", False), ("full_shard", "full_shard"), ("a b", ["a", "b"])]
)
def test_fsdp_is_a_switch_that_also_takes_words(words, value):
    assert parse(f"{SFT} --fsdp {words}").config["fsdp"] == value


def test_under_full_determinism_a_process_has_one_thread_however_many_there_are():
    del os.environ["OMP_NUM_THREADS"]
    parse(f"{SFT} --full_determinism")
    assert os.environ["OMP_NUM_THREADS"] == "1"


@pytest.mark.parametrize(
    ("name", "settings", "processes"),
    [
        ("zero2", {"deepspeed": {"zero_optimization": {"stage": 2}}}, None),
        ("zero3", {"deepspeed": {"zero_optimization": {"stage": 3}}}, None),
        ("fsdp1", {"fsdp": True}, None),
        ("fsdp2 --num_processes 2", {"fsdp": True}, None),
        ("multi_gpu --processes 2", {}, 2),
        ("single_gpu", {}, 1),
    ],
)
def test_a_named_accelerate_config_chooses_the_engine(name, settings, processes):
    job = parse(f"{SFT} --accelerate_config {name}")
    assert job.config == parse(SFT).config | settings
    assert (job.launch.accelerate_config, job.launch.processes) == (None, processes)
