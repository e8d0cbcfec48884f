"""Trainers on a model with recurrent layers: the same run as on the padded path, and on any number of processes."""

from unittest import mock

import peft
import pytest

from abreast.model import probe
from tests import runs, tiny
from tests.parallel import cases
from tests.parallel.test_same_bits import EXACT, bits
from tests.processes import on_ranks

pytestmark = pytest.mark.slow
KIND = "qwen3_5_text"


def grpo(model=None, arguments=None, **config):
    return runs.grpo(None, model or tiny.model(KIND), arguments, **{"beta": 0.05, "max_steps": 2, **config})


def lora():
    return {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)}


@pytest.mark.parametrize(
    "make",
    [
        lambda: grpo(activation_checkpointing=True, activation_offloading=True),
        lambda: grpo(tiny.model("falcon_h1"), activation_checkpointing=True),
        lambda: grpo(arguments=lora()),
        lambda: grpo(tiny.model("qwen4_moe_text"), router_aux_loss_coef=0.1, learning_rate=0.01),
        lambda: runs.sft(None, tiny.model(KIND), max_steps=1, torch_compile=True, torch_compile_backend="eager"),
        lambda: runs.preferring("DPO", None, tiny.model(KIND), learning_rate=0.01),
        lambda: runs.preferring("Reward", None, tiny.scorer(KIND), learning_rate=0.01),
    ],
    ids=["offloaded", "mamba", "lora", "experts", "compiled", "dpo", "reward"],
)
def test_the_fast_path_trains_as_the_padded_one(make, caplog):
    fast = runs.outcome(make())
    assert "fast path" in caplog.text and "padded path" not in caplog.text
    with mock.patch.object(probe, "_why_not_packable", return_value="the test says so"):
        runs.assert_same(runs.outcome(make()), fast)


def test_sharded_weights_give_the_same_run(tmp_path):
    folder = tiny.saved(tiny.model(KIND), tmp_path / "base")

    def train(name, **config):
        trainer = grpo(folder, **config)
        assert trainer._policy.fused
        return cases.outcome(trainer, tmp_path / name)

    runs.assert_same(train("plain"), on_ranks(2, lambda: train("sharded", fsdp=True))[0])


def test_full_determinism_gives_one_hash_on_one_and_two_processes():
    def train():
        return bits(grpo(**EXACT | {"max_steps": 2, "bf16": True}))

    assert on_ranks(2, train) == on_ranks(1, train) * 2
