"""The dtype that weights are kept in: a frozen base as it is stored, and `pure_bf16`."""

import functools

import pytest
import torch

import abreast
from abreast import InputError
from tests import runs, tiny
from tests.checkpoint import test_formats
from tests.parallel import cases
from tests.parallel.cases import lora
from tests.processes import on_ranks

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
PURE = {"pure_bf16": True, "optim": "adamw_torch", "learning_rate": 1e-3}


def dtypes(model, *, trained):
    return {weight.dtype for weight in model.parameters() if weight.requires_grad == trained}


def stored(dtype, folder="model"):
    return tiny.saved(tiny.model().to(dtype), folder)


@pytest.mark.parametrize(
    ("storage", "config", "adapter", "expected"),
    [
        (BF16, {"bf16": True}, {}, BF16),
        (FP16, {"fp16": True}, {}, FP16),
        (BF16, {}, {}, FP32),
        (BF16, {"fp16": True}, {}, FP32),
        (FP32, {"bf16": True}, {}, FP32),
        (BF16, {"bf16": True, "model_init_kwargs": {"dtype": "float32"}}, {}, FP32),
        (BF16, {"bf16": True, "model_init_kwargs": {"torch_dtype": "float32"}}, {}, FP32),
        (BF16, {"bf16": True}, {"use_dora": True}, FP32),
        (BF16, {"bf16": True}, {"init_lora_weights": "pissa"}, FP32),
    ],
)
def test_a_frozen_base_stays_as_it_is_stored_if_the_run_computes_in_that(storage, config, adapter, expected):
    model = runs.sft(None, stored(storage), lora(**adapter), **config).model
    assert (dtypes(model, trained=False), dtypes(model, trained=True)) == ({expected}, {FP32})


def test_ppo_keeps_its_base_as_it_is_stored():
    assert dtypes(runs.ppo(None, stored(BF16), lora(), bf16=True).model, trained=False) == {BF16}


@pytest.mark.parametrize(("adapter", "expected"), [({}, BF16), ({"modules_to_save": ["norm"]}, FP32)])
def test_a_saved_adapter_is_loaded_without_rounding(adapter, expected):
    first = runs.sft(None, stored(BF16), lora(**adapter), bf16=True, max_steps=2)
    trained = runs.outcome(first).end
    first.save_model("adapter")
    model = runs.sft(None, "adapter", bf16=True).model
    assert dtypes(model, trained=False) == {expected}
    assert all(torch.equal(weight, trained[name]) for name, weight in model.named_parameters())


@pytest.mark.parametrize(
    ("arguments", "config", "storage", "expected"),
    [(lora, {"bf16": True}, BF16, BF16), (dict, {"bf16": True}, BF16, FP32), (dict, PURE, FP32, BF16)],
)
def test_a_reference_by_name_starts_equal_to_the_policy(arguments, config, storage, expected):
    name = stored(storage)
    trainer = runs.preferring("DPO", None, name, {**arguments(), "ref_model": name}, max_steps=1, **config)
    assert {weight.dtype for weight in trainer._reference.policy.model.parameters()} == {expected}
    assert runs.outcome(trainer).steps("rewards/chosen") == [0]


def test_a_run_that_loaded_its_base_in_float32_resumes_on_the_stored_one():
    make = functools.partial(runs.preferring, "DPO", None, stored(BF16), bf16=True, save_strategy="steps", save_steps=2)
    expected = runs.outcome(make(lora(modules_to_save=["norm"]), model_init_kwargs={"dtype": "float32"}))
    trainer = make(lora(modules_to_save=["norm"]))
    got = runs.outcome(trainer, resume_from_checkpoint="out/checkpoint-2")
    assert dtypes(trainer.model, trained=False) == {BF16}
    assert got.steps("loss") == pytest.approx(expected.steps("loss"), rel=0.01)


TRAINERS = {
    "sft": lambda **config: runs.sft(None, stored(FP32), max_steps=2, **config),
    "sft-lora": lambda **config: runs.sft(None, stored(BF16), lora(), max_steps=2, **config),
    "sft-lora-float32-base": lambda **config: runs.sft(None, tiny.model(), lora(), max_steps=2, **config),
    "sft-experts": lambda **config: runs.sft(None, tiny.model("mixtral"), max_steps=2, **config),
    "grpo": functools.partial(runs.grpo, beta=0.1, sync_ref_model=True, ref_model_sync_steps=1, max_steps=2),
    "ppo": functools.partial(runs.ppo, max_steps=1),
    "kto": functools.partial(runs.preferring, "KTO"),
    "reward": functools.partial(runs.preferring, "Reward"),
    "reward-head": lambda **config: runs.preferring("Reward", None, cases.scorer_with_frozen_body(), **config),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_pure_bf16_keeps_weights_gradients_and_moments_in_bf16(name):
    trainer, seen = TRAINERS[name](**PURE), set()

    def record(*_):
        for weight, state in trainer.optimizer.state.items():
            seen.update(tensor.dtype for tensor in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]))

    trainer.add_callback(runs.On(optimizer_step=record))
    got = runs.outcome(trainer)
    assert seen == dtypes(trainer.model, trained=True) == {BF16}
    assert trainer._policy.packed and trainer._policy.fused == TRAINERS[name](bf16=True)._policy.fused
    assert any(not torch.equal(got.start[name], got.end[name]) for name in got.start)


def test_pure_bf16_learns_as_float32_weights_do_at_a_rate_that_bf16_rounds_away():
    def gain(**config):
        settings = {**PURE, "learning_rate": 2e-5, "max_steps": 40, "lr_scheduler_type": "constant"}
        losses = runs.outcome(runs.sft(tiny.answers(8), stored(BF16), **{**settings, **config})).steps("loss")
        return losses[0] - losses[-1]

    assert gain() == pytest.approx(gain(pure_bf16=False, bf16=False), rel=0.05)


@pytest.mark.slow
def test_pure_bf16_gives_the_same_bits_on_any_number_of_processes_and_after_a_resume():
    def work(resume=None):
        config = {**PURE, "full_determinism": True, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
        return runs.digest(runs.outcome(runs.sft(**config), resume_from_checkpoint=resume).end)

    expected = work()
    assert on_ranks(2, lambda: work("out/checkpoint-2")) == [expected] * 2


@pytest.mark.slow
def test_pure_bf16_rounds_a_shard_as_it_rounds_the_whole_weight():
    """With one row a step, each gradient comes from one rank, and no sum is rounded."""

    def work(resume=None, **engine):
        config = {**PURE, "global_batch_size": 1, "max_steps": 4, "max_grad_norm": 0, "save_strategy": "steps"}
        trainer = runs.sft(None, name, save_steps=2, **config, **engine)
        return runs.digest(cases.outcome(trainer, "saved", resume_from_checkpoint=resume).end)

    name = stored(BF16)
    expected = on_ranks(2, lambda: work(fsdp=True))[0]
    assert on_ranks(3, lambda: work("out/checkpoint-2", fsdp=True))[0] == expected


@pytest.mark.slow
def test_pure_bf16_keeps_replicas_equal():
    first, second = on_ranks(2, lambda: runs.digest(runs.outcome(runs.sft(max_steps=3, **PURE)).end))
    assert first == second


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"fp16": True}, "fp16=True"),
        ({"bf16": False}, "bf16=False"),
        ({"optim": "adafactor"}, "optim='adafactor'"),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, "deepspeed"),
        ({"sync_ref_model": True, "ref_model_mixup_alpha": 0.1}, "ref_model_mixup_alpha=0.1"),
    ],
)
def test_what_cannot_work_with_pure_bf16_is_refused(config, named):
    with pytest.raises(InputError, match=f"pure_bf16=True is refused with {named}"):
        abreast.DPOConfig(pure_bf16=True, **config)


def test_pure_bf16_refuses_a_users_optimizer():
    with pytest.raises(InputError, match="optimizer_cls_and_kwargs is refused: pure_bf16"):
        runs.sft(None, None, {"optimizer_cls_and_kwargs": (torch.optim.AdamW, {})}, **PURE)
    trainer = runs.sft(**PURE)
    trainer.optimizer = torch.optim.AdamW(trainer.model.parameters())
    with pytest.raises(InputError, match="optimizer is refused: pure_bf16"):
        trainer.train()


def test_a_checkpoint_from_before_pure_bf16_refuses_it():
    with pytest.raises(InputError, match="pure_bf16 was False and is now True"):
        test_formats.make_trainer(pure_bf16=True).train(test_formats.FORMATS / "1/checkpoint-3")
