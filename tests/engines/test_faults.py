"""What sharding could turn into a hang, and settings that cannot be served."""

import json
import os
import platform
import signal
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor

from abreast import InputError, SFTConfig
from abreast.ranks import rank
from abreast.trainers.sharding import deepspeed, fsdp
from tests import runs, tiny
from tests.engines import cases
from tests.engines.cases import ENGINES, SETTINGS, needs_deepspeed
from tests.processes import Job, on_ranks, refusal_on_ranks


def test_under_fsdp_each_rank_keeps_half_and_the_reference_shares_an_adapters_base(tmp_path):
    folder = tiny.saved(tiny.model(), tmp_path / "model")

    def work():
        trainer = runs.grpo(None, folder, cases.lora(), beta=0.1, max_steps=1, fsdp=True)
        trainer.train()
        weights = [weight for model in (trainer.model, trainer.ref_model) for weight in model.parameters()]
        assert all(isinstance(weight, DTensor) for weight in weights)
        held = {weight.to_local().data_ptr(): weight.to_local().numel() for weight in weights}
        adapter = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        return sum(held.values()) - adapter  # the policy's half of an adapter, and the reference's

    assert on_ranks(2, work) == [tiny.model().num_parameters() / 2] * 2


def test_under_fsdp_an_adapter_that_is_made_from_the_base_needs_a_loaded_model(tmp_path):
    folder, pissa = tiny.saved(tiny.model(), tmp_path / "model"), cases.lora(init_lora_weights="pissa")
    assert "'pissa' is refused" in refusal_on_ranks(2, lambda: runs.sft(None, folder, pissa, fsdp=True))


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_under_fsdp_on_a_cpu_freed_memory_goes_back_to_the_system():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def work():
        torch.ones(2**22)  # from now on, glibc would take smaller blocks from its heap
        runs.grpo(fsdp=True)
        pieces = [torch.ones(2**21) for _ in range(20)]
        before = resident()
        del pieces[::2]
        return (before - resident()) / pieces[0].nbytes

    assert min(on_ranks(2, work)) > 8


def test_under_fsdp_one_rank_alone_can_save_at_any_time_but_not_run_the_model():
    def work():
        trainer = runs.sft(max_steps=3, fsdp=True, save_strategy="steps", save_steps=1)
        trainer.add_callback(
            runs.On(step_end=lambda state, _: rank() or trainer.save_model(f"asked-{state.global_step}"))
        )
        trainer.train()
        if not rank():
            with pytest.raises(InputError, match="only the trainer can run it"):
                trainer.model(torch.tensor([[5, 6]]))
        with pytest.raises(InputError, match="sharded already"):
            runs.sft(None, trainer.model)

    on_ranks(2, work)
    for step in (1, 2, 3):
        asked, kept = (
            transformers.AutoModelForCausalLM.from_pretrained(name)
            for name in (f"asked-{step}", f"out/checkpoint-{step}")
        )
        assert runs.digest(runs.weights(asked)) == runs.digest(runs.weights(kept))


@pytest.mark.parametrize("engine", [ENGINES[0], ENGINES[2]])
def test_a_signal_inside_a_pass_stops_all_ranks_with_a_checkpoint(engine):
    def work():
        model = tiny.model()
        trainer = runs.sft(None, model, max_steps=9, **SETTINGS[engine])
        stop = lambda *_: os.kill(os.getpid(), signal.SIGTERM) if rank() and trainer.state.global_step == 1 else None  # noqa: E731
        model.model.layers[1].mlp.register_forward_pre_hook(stop)
        trainer.train()

    job = Job(2, work)
    assert job.wait() == [128 + signal.SIGTERM] * 2, job.output
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.parametrize(
    ("engine", "call"), [("fsdp", "all_gather"), pytest.param("zero2", "all_reduce", marks=needs_deepspeed)]
)
def test_the_guard_sees_the_engines_own_collectives(engine, call):
    def work():
        model = tiny.model()
        trainer = runs.sft(None, model, **SETTINGS[engine])

        def fail(_):
            if rank():
                raise RuntimeError("a kernel failed")

        model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: (output.register_hook(fail), None)[1])
        trainer.train()

    job = Job(2, work)
    assert all(job.wait())
    assert "Rank 1 raised RuntimeError: a kernel failed" in job.output
    waiting = next(line for line in job.output.splitlines() if "waits for rank 1" in line)
    assert '"' not in waiting and (call in waiting or "reduce_scatter" in waiting)  # abreast's own calls have names


@needs_deepspeed
def test_a_model_trains_on_after_deepspeed_under_another_trainer():
    def work(first):
        model = tiny.model()
        runs.sft(None, model, max_steps=1, **first).train()
        return runs.outcome(runs.sft(None, model, max_steps=2))

    runs.assert_same(work({}), on_ranks(2, lambda: work(SETTINGS["zero2"]))[1])


def zero(**more):
    return {"deepspeed": {"zero_optimization": {"stage": 2}, **more}}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"deepspeed": {"zero_optimization": {"stage": 3}}}, "stage=3 is refused. Use fsdp=True"),
        ({"deepspeed": "missing.json"}, "cannot read missing.json"),
        (zero(train_micro_batch_size_per_gpu=3), "=3 disagrees with per_device_train_batch_size"),
        (zero(gradient_clipping=0.5), "disagrees with max_grad_norm"),
        (zero(optimizer={"type": "Lamb"}), "optimizer.type='Lamb' disagrees"),
        (zero(zero_optimization={"stage": 2, "offload_optimizer": {"device": "cpu"}}), "offload_optimizer.device"),
        (zero(pipeline={"stages": 2}), "pipeline.stages=2 is refused"),
        ({**zero(), "fsdp": True}, "exclude each other"),
        ({"fsdp": True, "full_determinism": True}, "full_determinism is refused"),
        ({"fsdp": "hybrid_shard"}, "fsdp='hybrid_shard' is refused"),
        ({"fsdp": True, "fsdp_config": {"fsdp_cpu_offload": True}}, "cpu_offload=True is refused"),
        ({"fsdp_config": {"reshard_after_forward": False}}, "without fsdp"),
        ({"fp16": True, "bf16": True}, "exclude each other"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_by_name(options, named):
    with pytest.raises(InputError, match=named):
        SFTConfig(**options)


@needs_deepspeed
def test_a_usual_deepspeed_file_is_read(caplog):
    config = {
        "bf16": {"enabled": True},
        "fp16": {"enabled": "auto", "loss_scale": 0, "loss_scale_window": 1000},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "eps": "auto"}},
        "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_min_lr": "auto", "total_num_steps": "auto"}},
        "zero_optimization": {
            "stage": 2,
            "reduce_bucket_size": 2e8,
            "offload_optimizer": {"device": "none", "pin_memory": True},
        },
        "train_batch_size": "auto",
        "gradient_clipping": 1,
    }
    Path("ds.json").write_text(json.dumps(config), encoding="utf-16")
    args = SFTConfig(deepspeed="ds.json")
    assert (args.bf16, deepspeed.partitioning(args)) == (True, {"stage": 2, "reduce_bucket_size": 200_000_000})
    assert "deepspeed's fp16.loss_scale_window" in args.unneeded()


@needs_deepspeed
def test_an_accelerate_config_chooses_the_engine(monkeypatch):
    with monkeypatch.context() as launcher:
        for name, value in {"ACCELERATE_USE_FSDP": "true", "FSDP_RESHARD_AFTER_FORWARD": "false"}.items():
            launcher.setenv(name, value)
        args = SFTConfig()
        assert (args.fsdp, fsdp.reshards(args)) == (True, False)
    for name, value in {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "1", "MIXED_PRECISION": "fp16"}.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    args = SFTConfig()
    assert (deepspeed.partitioning(args), args.compute_dtype) == ({"stage": 1}, torch.float16)
