"""Sharded models, and what could make one hang."""

import itertools
import os
import platform
import signal
from pathlib import Path

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor

from abreast import InputError, SFTConfig
from abreast.data.sample import Sample
from abreast.model.network import Policy
from abreast.parallel import create_engine
from abreast.parallel.optimizer import create_optimizer, create_scheduler
from abreast.ranks import Sum, rank
from tests import runs, tiny
from tests.parallel import cases
from tests.parallel.cases import ENGINES, SETTINGS, needs_deepspeed
from tests.processes import Job, on_ranks, refusal_on_ranks

pytestmark = pytest.mark.slow


def test_under_fsdp_each_rank_keeps_half_and_the_reference_shares_an_adapters_base(tmp_path):
    folder = tiny.saved(tiny.model(), tmp_path / "model")

    def work():
        trainer = runs.grpo(None, folder, cases.lora(), beta=0.1, max_steps=1, fsdp=True)
        trainer.train()
        weights = [weight for model in (trainer.model, trainer.ref_model) for weight in model.parameters()]
        assert all(isinstance(weight, DTensor) for weight in weights)
        shard_sizes = {weight.to_local().data_ptr(): weight.to_local().numel() for weight in weights}
        adapter = sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad)
        return sum(shard_sizes.values()) - adapter  # the policy's half of an adapter, and the reference's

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
            runs.On(step_end=lambda state, _: rank() or trainer.save_model(f"requested-{state.global_step}"))
        )
        trainer.train()
        if not rank():
            with pytest.raises(InputError, match="only the trainer can run it"):
                trainer.model(torch.tensor([[5, 6]]))
        with pytest.raises(InputError, match="sharded already"):
            runs.sft(None, trainer.model)

    on_ranks(2, work)
    for step in (1, 2, 3):
        requested, checkpoint = (
            transformers.AutoModelForCausalLM.from_pretrained(name)
            for name in (f"requested-{step}", f"out/checkpoint-{step}")
        )
        assert runs.digest(runs.weights(requested)) == runs.digest(runs.weights(checkpoint))


@pytest.mark.parametrize("engine", [ENGINES[0], ENGINES[2]])
def test_a_signal_inside_a_pass_stops_all_ranks_with_a_checkpoint(engine):
    def work():
        model = tiny.model()
        trainer = runs.sft(None, model, max_steps=9, **SETTINGS[engine])

        def stop(*_):
            if rank() and trainer.state.global_step == 1:
                os.kill(os.getpid(), signal.SIGTERM)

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

        def fail_in_backward(module, inputs, output):
            output.register_hook(fail)

        model.model.layers[1].mlp.register_forward_hook(fail_in_backward)
        trainer.train()

    job = Job(2, work)
    assert all(job.wait())
    assert "Rank 1 raised RuntimeError: a kernel failed" in job.output
    waiting = next(line for line in job.output.splitlines() if "waits for rank 1" in line)
    assert '"' not in waiting and (call in waiting or "reduce_scatter" in waiting)  # abreast's own calls have names


@needs_deepspeed
def test_another_trainer_can_train_a_model_after_deepspeed():
    def work(first):
        model = tiny.model()
        runs.sft(None, model, max_steps=1, **first).train()
        return runs.outcome(runs.sft(None, model, max_steps=2))

    runs.assert_same(work({}), on_ranks(2, lambda: work(SETTINGS["zero2"]))[1])


@pytest.mark.parametrize("engine_name", ["plain", *ENGINES])
def test_all_ranks_raise_the_error_of_one_ranks_loss_and_can_then_go_on(engine_name):
    """Five micro-batches on two ranks: rank 1 has two, and then a dummy if the ranks run in lockstep."""
    rows = [(Sample.of([5 + index, *range(20, 24 + index)], [0] + [1] * (4 + index)),) for index in range(5)]

    def loss_that_fails(failing_rank=None, failing_call=None):
        calls = itertools.count()

        def loss(indices, outputs):
            if (rank(), next(calls)) == (failing_rank, failing_call):
                raise InputError(f"call {failing_call} on rank {failing_rank}")
            return -outputs.log_probs.sum(), {"rows": Sum(len(indices))}

        return loss

    def work():
        args = SFTConfig(**{**runs.CONFIG, "per_device_train_batch_size": 1}, **SETTINGS[engine_name])
        engine = create_engine(args)
        policy = engine.prepare(engine.probe(tiny.model(), lambda model, _: Policy(model)), None, None)
        sgd = create_optimizer(policy.model, args, None)
        optimizer = engine.wrap_optimizer(sgd, create_scheduler(sgd, args, 1))
        engine.begin_training()

        def gradient_norm():
            assert engine.forward_backward(rows, loss_that_fails(), step=0) == {"rows": Sum(5)}
            norm = optimizer.clip_grad_norm()
            optimizer.zero_grad()
            return norm

        before = gradient_norm()
        for failing_rank, failing_call in [(1, 0), (1, 1), (0, 2)]:
            message = f"call {failing_call} on rank {failing_rank}"
            with pytest.raises(InputError, match=message):
                engine.forward("read", rows, loss_that_fails(failing_rank, failing_call), limit=args.limit())
            with pytest.raises(InputError, match=message):
                engine.forward_backward(rows, loss_that_fails(failing_rank, failing_call), step=0)
        return before, gradient_norm()

    for before, after in on_ranks(2, work):
        assert after == before > 0
