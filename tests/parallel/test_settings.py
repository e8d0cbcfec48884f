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
