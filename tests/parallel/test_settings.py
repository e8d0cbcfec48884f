"""Reading `fsdp`, `fsdp_config` and `deepspeed`, and refusing what no engine supports."""

import json
from pathlib import Path

import pytest
import torch

from abreast import InputError, SFTConfig
from abreast.configs import sharding
from tests.parallel.cases import needs_deepspeed


def zero(**more):
    return {"deepspeed": {"zero_optimization": {"stage": 2}, **more}}


def zero3(**more):
    return zero(zero_optimization={"stage": 3, **more})


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"deepspeed": {"zero_optimization": {"stage": 0}}}, "stage=0 is refused"),
        (zero3(offload_param={"device": "nvme"}), "offload_param.device='nvme' is refused"),
        (zero3(offload_optimizer={"device": "cpu", "ratio": 0.3}), "offload_optimizer.ratio=0.3 is refused"),
        (zero3(zero_quantized_weights=True), "zero_quantized_weights=True is refused"),
        (zero(zero_optimization={"stage": 3}, gradient_clipping=0.5), "disagrees with max_grad_norm"),
        ({"deepspeed": "missing.json"}, "cannot read missing.json"),
        (zero(train_micro_batch_size_per_gpu=3), "=3 disagrees with per_device_train_batch_size"),
        (zero(gradient_clipping=0.5), "disagrees with max_grad_norm"),
        (zero(optimizer={"type": "Lamb"}), "optimizer.type='Lamb' disagrees"),
        (zero(zero_optimization={"stage": 2, "offload_optimizer": {"device": "cpu"}}), "offload_optimizer.device"),
        (zero(pipeline={"stages": 2}), "pipeline.stages=2 is refused"),
        ({**zero(), "fsdp": True}, "exclude each other"),
        ({"fsdp": True, "full_determinism": True}, "full_determinism is refused"),
        ({"fsdp": "no_shard"}, "fsdp='no_shard' is refused"),
        ({"fsdp": True, "fsdp_config": {"fsdp_cpu_offload": "nvme"}}, "cpu_offload='nvme' is refused"),
        ({"fsdp": True, "fsdp_config": {"dp_replicate_size": 1.5}}, "dp_replicate_size=1.5 is refused"),
        ({"fsdp": True, "fsdp_config": {"fsdp_ignored_modules": "head"}}, "ignored_modules='head' is refused"),
        ({"fsdp_config": {"reshard_after_forward": False}}, "without fsdp"),
        ({"fp16": True, "bf16": True}, "exclude each other"),
    ],
)
def test_unsupported_settings_are_refused_by_name(options, named):
    with pytest.raises(InputError, match=named):
        SFTConfig(**options)


@needs_deepspeed
def test_a_usual_deepspeed_file_is_read():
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
    assert (args.bf16, sharding.zero_optimization(args)) == (True, {"stage": 2, "reduce_bucket_size": 200_000_000})
    assert "deepspeed's fp16.loss_scale_window" in args.unneeded()


@needs_deepspeed
def test_an_accelerate_config_chooses_the_engine(monkeypatch):
    with monkeypatch.context() as launcher:
        for name, value in {"ACCELERATE_USE_FSDP": "true", "FSDP_RESHARD_AFTER_FORWARD": "false"}.items():
            launcher.setenv(name, value)
        args = SFTConfig()
        assert (args.fsdp, sharding.reshard_after_forward(args)) == (True, False)
    for name, value in {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "1", "MIXED_PRECISION": "fp16"}.items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    args = SFTConfig()
    assert (sharding.zero_optimization(args), args.compute_dtype) == ({"stage": 1}, torch.float16)


FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_RESHARD_AFTER_FORWARD": "true", "FSDP_OFFLOAD_PARAMS": "false"}
PARALLELISM = {**FSDP, "ACCELERATE_USE_PARALLELISM_CONFIG": "true"}
ZERO3 = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}


@pytest.mark.parametrize(
    ("options", "environment", "replicas", "reshard", "offload"),
    [
        ({"fsdp": True}, {}, 1, True, False),
        ({"fsdp": "hybrid_shard offload auto_wrap"}, {}, None, True, True),
        ({"fsdp": "hybrid_shard_zero2"}, {}, None, False, False),
        ({"fsdp": True, "fsdp_config": {"cpu_offload": True, "dp_replicate_size": 2}}, {}, 2, True, True),
        ({"fsdp": "offload"}, FSDP, 1, True, True),
        ({}, {**FSDP, "FSDP_SHARDING_STRATEGY": "HYBRID_SHARD", "FSDP_OFFLOAD_PARAMS": "true"}, None, True, True),
        ({}, {**PARALLELISM, "PARALLELISM_CONFIG_DP_REPLICATE_SIZE": "4"}, 4, True, False),
        (zero3(offload_param={"device": "none", "pin_memory": True}), {}, 1, True, False),
        (zero3(offload_optimizer={"device": "cpu"}), {}, 1, True, True),
        ({}, ZERO3, 1, True, False),
        ({}, {**ZERO3, "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "cpu"}, 1, True, True),
    ],
)
def test_hybrid_sharding_and_offloading_are_read(monkeypatch, options, environment, replicas, reshard, offload):
    monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # so that the config's own change is undone
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    args = SFTConfig(**options)
    assert not sharding.uses_deepspeed(args)
    got = sharding.num_replicas(args), sharding.reshard_after_forward(args), sharding.cpu_offload(args)
    assert got == (replicas, reshard, offload)


def test_accelerates_other_kinds_of_parallelism_are_refused(monkeypatch):
    for name, value in {**PARALLELISM, "PARALLELISM_CONFIG_TP_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match="tp_size=2 is refused"):
        SFTConfig()


def test_a_usual_file_for_stage_3_needs_no_deepspeed_and_its_tuning_is_reported(monkeypatch):
    monkeypatch.setattr(sharding.importlib.util, "find_spec", lambda name: None)
    tuning = {"overlap_comm": True, "sub_group_size": 1e9, "stage3_gather_16bit_weights_on_model_save": True}
    args = SFTConfig(**zero3(offload_param={"device": "cpu", "pin_memory": False}, **tuning), pure_bf16=True)
    assert set(args.unneeded()) == {f"deepspeed's zero_optimization.{key}" for key in tuning}
    assert not sharding.pin_memory(args) and sharding.pin_memory(SFTConfig(fsdp="offload"))
