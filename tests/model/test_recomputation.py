"""Which blocks are recomputed follows the settings and the memory, and changes no number."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
import transformers

from abreast import InputError, SFTConfig
from abreast.model import capacity, recomputation
from abreast.model.activations import Activations
from abreast.model.recomputation import Budget
from abreast.ranks import world
from abreast.rollout.cache import bytes_per_token
from tests import runs, tiny
from tests.parallel import cases
from tests.processes import on_ranks

BLOCKS = 4


def recomputed_blocks(trainer):
    """The indices of the blocks that one step checkpoints."""
    running, found, checkpoint = [], set(), recomputation.checkpoint
    for index, block in enumerate(trainer.model.model.layers):
        block.register_forward_pre_hook(lambda *_, index=index: running.append(index))

    def record(*args, **kwargs):
        found.add(running[-1])
        return checkpoint(*args, **kwargs)

    with mock.patch.object(recomputation, "checkpoint", record):
        trainer.train()
    return sorted(found)


def one_step(model=None, **config):
    model = tiny.model(num_hidden_layers=BLOCKS) if model is None else model
    return runs.sft(None, model, max_steps=1, global_batch_size=2, **config)


@pytest.mark.parametrize(
    ("config", "spare", "expected"),
    [
        ({}, 2**40, []),
        ({}, 0, [0, 1, 2, 3]),
        ({"activation_offloading": True}, 0, [0, 1, 2, 3]),
        ({"activation_checkpointing": True}, 2**40, [0, 1, 2, 3]),
        ({"gradient_checkpointing": True}, 2**40, [0, 1, 2, 3]),
        ({"gradient_checkpointing": False}, 0, []),
        ({"activation_checkpointing_kwargs": {"every_n_layers": 2}}, 2**40, [0, 2]),
    ],
    ids=str,
)
def test_a_setting_is_obeyed_and_without_one_memory_decides(config, spare, expected, monkeypatch):
    monkeypatch.setattr(capacity, "_spare_host_memory", lambda: spare)
    assert recomputed_blocks(one_step(**config)) == expected


def test_checkpointing_that_a_script_turns_on_later_is_obeyed():
    model = tiny.model(num_hidden_layers=BLOCKS)
    model.gradient_checkpointing_enable()
    assert recomputed_blocks(one_step(model)) == [0, 1, 2, 3]
    config = SFTConfig(use_cpu=True)
    assert dataclasses.replace(config, seed=1).recompute_every is None
    config.gradient_checkpointing = True
    assert config.recompute_every == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"activation_offloading": True, "gradient_checkpointing": False}, "activation_offloading=True is refused"),
        ({"activation_checkpointing_kwargs": {"every_n_layers": -1}}, "every_n_layers=-1 is refused"),
    ],
)
def test_settings_that_cannot_work_are_refused(config, message):
    with pytest.raises(InputError, match=message):
        SFTConfig(use_cpu=True, **config)


@pytest.mark.parametrize(("estimate", "expected"), [(100, "-------+++"), (10, "+-------++")])
def test_a_budget_keeps_the_last_blocks_that_fit_and_corrects_a_low_estimate(estimate, expected):
    spare, choices = 420, ""
    budget = Budget(lambda: spare, reserve=50, block_bytes=estimate, blocks_left=10)
    for _ in range(10):
        keeps = budget.next_block_fits()
        spare -= 100 if keeps else 5
        choices += "+" if keeps else "-"
    assert choices == expected
    assert spare >= 50


@pytest.mark.parametrize("family", ["Gemma4", "Gemma3n"])
def test_sizes_that_differ_by_layer_count_at_their_largest(family):
    config = getattr(transformers, f"{family}TextConfig")()
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    widest = max(block.self_attn.k_proj.out_features for block in model.model.layers[:12])
    assert Activations.of(model, torch.bfloat16, fused=True, tiled=False).kv == 4 * widest
    assert bytes_per_token(config, torch.bfloat16) == 4 * widest * config.num_hidden_layers


def test_the_hosts_memory_is_bounded_by_a_cgroup_above_this_one(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {"max": "9000", "current": "3000", "stat": "anon 2000\ninactive_file 1000\n"}
    for name, text in files.items():
        (tmp_path / f"job/memory.{name}").write_text(text)
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(capacity, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(capacity, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(capacity, "_limited_cgroups", capacity._limited_cgroups.__wrapped__)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert capacity._spare_host_memory() == 7000 * (1 - capacity.HOST_HEADROOM) / 2


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["plain", *cases.ENGINES[::2]])
def test_ranks_that_recompute_different_blocks_give_the_same_bits(engine):
    def outcome(name, make, choices):
        with mock.patch.object(Budget, "next_block_fits", side_effect=choices) as asked:
            run = cases.outcome(make(output_dir=name, max_steps=2, **cases.SETTINGS[engine]), name)
        assert asked.called and runs.digest(run.start) != runs.digest(run.end)
        return runs.digest(run.end), run.history

    def with_dropout(**config):
        model = tiny.model(num_hidden_layers=3, attention_dropout=0.2)
        return runs.sft(None, model, cases.lora(lora_dropout=0.2, target_modules="all-linear"), **config)

    def work():
        for index, make in enumerate([with_dropout, runs.grpo]):
            mixed = itertools.cycle([False, True, True, False, False][world.rank() :])
            assert outcome(f"kept{index}", make, itertools.repeat(True)) == outcome(f"mixed{index}", make, mixed)

    on_ranks(2, work)
