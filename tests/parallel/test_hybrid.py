"""FSDP2 with hybrid sharding, with offloading, and from a file for ZeRO stage 3."""

import functools
import os
from unittest import mock

import pytest
from torch.distributed.fsdp import CPUOffloadPolicy

from abreast.parallel import fsdp
from abreast.ranks import rank
from tests import runs, tiny
from tests.parallel import cases
from tests.parallel.cases import ADAM
from tests.processes import Job, on_ranks, refusal_on_ranks

pytestmark = pytest.mark.slow

ZERO3 = {"deepspeed": {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}}}}
NAMES = ("sft", "sft-unused", "grpo", "rloo-lora", "dpo")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases.save_models(path := tmp_path_factory.mktemp("hybrid"))
    return path


def outcomes(folder, label, **engine):
    outputs = {name: f"{folder}/{label}/{name}" for name in NAMES}
    makers = cases.cases(folder)
    return {name: cases.outcome(makers[name](output_dir=out, **engine), out) for name, out in outputs.items()}


@pytest.fixture(scope="module")
def expected(folder):
    return on_ranks(1, lambda: outcomes(folder, "plain"))[0]


@pytest.mark.parametrize(
    ("processes", "on_a_host", "engine", "logged"),
    [
        (4, 2, {"fsdp": "hybrid_shard"}, "2 replicas, each over 2 processes"),
        (2, 1, {"fsdp": "hybrid_shard_zero2 offload"}, "2 replicas, each over 1 process."),
        (2, 2, ZERO3, "stage 3 runs on FSDP2, which offloads"),
    ],
)
def test_a_run_matches_one_plain_process(folder, expected, processes, on_a_host, engine, logged):
    job = Job(processes, lambda: outcomes(folder, f"{processes}-{on_a_host}", **engine), LOCAL_WORLD_SIZE=on_a_host)
    for name, got in job.results()[-1].items():
        runs.assert_same(expected[name], got)
    assert logged in job.output


def test_a_host_holds_the_whole_model_and_every_block_is_offloaded():
    def work():
        with mock.patch.object(fsdp, "fully_shard", wraps=fsdp.fully_shard) as fully_shard:
            weight = runs.sft(fsdp="hybrid_shard offload").model.lm_head.weight
        assert {type(call.kwargs["offload_policy"]) for call in fully_shard.call_args_list} == {CPUOffloadPolicy}
        return weight.to_local().tolist()

    halves = [half.tolist() for half in tiny.model().lm_head.weight.chunk(2)]
    assert on_ranks(4, work, LOCAL_WORLD_SIZE=2) == halves * 2


def test_a_checkpoint_moves_between_layouts(folder):
    def make(out, **engine):
        synced_reference = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "num_iterations": 2}
        saving = {"output_dir": out, "save_strategy": "steps", "save_steps": 1}
        return runs.grpo(None, f"{folder}/llama", **synced_reference, **saving, **ADAM, **engine)

    def train_segment(step, **engine):
        trainer = make("moved", **engine)
        trainer.add_callback(runs.On(step_end=lambda _, control: setattr(control, "should_training_stop", step < 4)))
        return cases.outcome(trainer, "leg", resume_from_checkpoint=step > 1)

    whole = cases.outcome(make("whole"), "whole")
    train_segment(1)
    on_ranks(4, lambda: train_segment(2, fsdp="offload", fsdp_config={"dp_replicate_size": 2}))
    on_ranks(3, lambda: train_segment(3, **ZERO3))
    got = train_segment(4)
    steps = [[entry for entry in run.history if "loss" in entry] for run in (whole, got)]
    runs.assert_same(whole._replace(history=steps[0]), got._replace(history=steps[1]))


def test_pure_bf16_rounds_alike_in_every_replica():
    """With one row a step, each gradient comes from one rank, and no sum is rounded."""

    def work(strategy):
        config = {"pure_bf16": True, "optim": "adamw_torch", "learning_rate": 1e-3, "max_grad_norm": 0}
        trainer = runs.sft(global_batch_size=1, max_steps=3, fsdp=strategy, **config)
        return runs.digest(cases.outcome(trainer, "saved").end)

    full, hybrid = on_ranks(4, lambda: (work("full_shard"), work("hybrid_shard")), LOCAL_WORLD_SIZE=2)[0]
    assert full == hybrid


def test_layouts_that_do_not_fit_the_processes_are_refused_on_every_rank():
    def on_uneven_hosts():
        os.environ["LOCAL_WORLD_SIZE"] = "2" if rank() < 2 else "1"
        runs.sft(fsdp="hybrid_shard")

    assert "the same number of processes" in refusal_on_ranks(3, on_uneven_hosts)
    two_replicas = functools.partial(runs.sft, fsdp=True, fsdp_config={"dp_replicate_size": 2})
    assert "dp_replicate_size=2 must divide the 3 processes" in refusal_on_ranks(3, two_replicas)
