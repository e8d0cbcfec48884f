"""A choice that one rank makes alone must not leave it with a different plan from the others."""

import pytest
import torch

from abreast.parallel import passes
from abreast.ranks import rank
from tests import runs, tiny
from tests.processes import Job, refusal_on_ranks

pytestmark = pytest.mark.slow

LONG_PROMPTS = [{"prompt": "the cat sat on a mat " * (6 + number)} for number in range(6)]


def grpo(model):
    return runs.grpo(LONG_PROMPTS, model, global_batch_size=12, per_device_train_batch_size=6, max_steps=2)


def test_if_one_rank_fails_the_probe_all_take_the_padded_path():
    def work():
        model = tiny.model()

        def corrupt_packed_forward(module, args, kwargs, output):
            return (output[0] + 1, *output[1:]) if rank() and "abreast_view" in kwargs else None

        with model.model.layers[0].self_attn.register_forward_hook(corrupt_packed_forward, with_kwargs=True):
            trainer = grpo(model)
        return runs.outcome(trainer)

    expected, job = runs.outcome(grpo(tiny.model())), Job(2, work)
    runs.assert_same(expected, job.results()[1])
    assert "Rank 1 cannot use packed tokens" in job.output


def test_running_out_of_memory_in_one_ranks_probe_ends_the_job():
    def work():
        def run_out_of_memory(module, args, kwargs):
            if rank() and "abreast_view" in kwargs:
                raise torch.OutOfMemoryError("no room for the probe")

        model = tiny.model()
        model.model.layers[1].register_forward_pre_hook(run_out_of_memory, with_kwargs=True)
        grpo(model).train()

    job = Job(2, work)
    assert all(job.wait())
    assert "Rank 1 raised" in job.output and "no room for the probe" in job.output


def test_ranks_with_different_plans_stop_before_the_update():
    def work():
        trainer = runs.sft(max_steps=2)
        start = runs.weights(trainer.model)
        if rank():
            passes.assign_to_ranks = lambda *args, assign=passes.assign_to_ranks: assign(*args)[::-1]
        try:
            trainer.train()
        finally:
            assert runs.digest(runs.weights(trainer.model)) == runs.digest(start)

    assert "Rank 1 divided the step's rows differently" in refusal_on_ranks(2, work)
