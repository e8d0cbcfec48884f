"""Images, distillation, a lag and recovery on the simulated GPU, against their own runs on the CPU."""

import functools
import itertools

import pytest
import torch

from tests import runs, tiny, vision
from tests.gpu.watching import GAP, distance, warnings_from_now
from tests.marks import usually
from tests.trainers import test_async_grpo, test_distillation, test_images

pytestmark = pytest.mark.slow

TOLERANCE = 8 * torch.finfo(torch.bfloat16).eps


def on_gpu(gpu, make, **config):
    """The outcome of `make`'s run there, in which no fast path may be turned off."""

    def work(device):
        warnings, trainer = warnings_from_now(), make(use_cpu=False, **config)
        assert {weight.device for weight in trainer.model.parameters()} == {device.name}
        return runs.outcome(trainer), warnings

    outcome, warnings = gpu(work)
    assert [text for text in warnings if not text.startswith(("With images, this llava", "No tokenizer"))] == []
    return outcome


@pytest.mark.parametrize("family", usually(test_images.FAMILIES, "idefics3", "qwen3_vl", "gemma4"))
def test_sft_on_images(family, gpu):
    def make(**config):
        return test_images.trainer("SFT", family, vision.rows([1, 0, 2]), **config)

    expected = runs.outcome(make())
    runs.assert_same(expected, on_gpu(gpu, make, bf16=False))
    # In bf16, the gradient of a tiny Qwen3.5 or Gemma 4 is a third off in its own code too.
    assert on_gpu(gpu, make).steps("loss") == pytest.approx(expected.steps("loss"), rel=TOLERANCE / 8)


@pytest.mark.parametrize("family", usually(["idefics3", "qwen3_vl", "qwen3_5", "gemma4", "llava"], "qwen3_5"))
def test_the_sampler_sees_the_images_that_training_does(family, gpu):
    def make(**config):
        return test_images.trainer("GRPO", family, vision.rows([1, 2]), max_completion_length=5, **config)

    (gap,) = on_gpu(gpu, make, freeze_vision_tower=True, beta=0.1).steps(GAP)
    assert 0 <= gap < TOLERANCE / 4


@pytest.mark.parametrize("beta", usually([0.0, 0.5, 1.0], 0.5))
def test_distillation_from_fixed_completions(beta, gpu):
    def make(**config):
        model, teacher = (tiny.model(seed=seed, initializer_range=0.1) for seed in (0, 1))
        fixed = {"use_dataset_completions": True, "beta": beta}
        return test_distillation.distil(tiny.answers(12), teacher, model, **fixed, **config)

    assert 0 < distance(runs.outcome(make()), on_gpu(gpu, make)) < TOLERANCE


@pytest.mark.parametrize(
    "make",
    [test_distillation.distil, test_async_grpo.lagging, functools.partial(runs.grpo, dynamic_sampling=True)],
    ids=["distillation", "async", "dynamic"],
)
def test_a_method_that_samples_resumes_to_the_cpus_run_in_float32(make, gpu):
    config = {"max_steps": 3, "bf16": False, "save_strategy": "steps", "save_steps": 2}

    def work(_):
        make(use_cpu=False, **config).train()
        return runs.outcome(make(use_cpu=False, **config), resume_from_checkpoint="out/checkpoint-2")

    expected = runs.outcome(make(**config, output_dir="cpu"))
    runs.assert_same_weights(expected.start, expected.end, gpu(work).end)


@pytest.mark.parametrize("make", usually([runs.sft, runs.grpo], runs.grpo))
def test_running_out_of_memory_changes_no_weight(make, gpu):
    def work(_):
        trainer, calls = make(use_cpu=False, bf16=False, max_steps=2), itertools.count()

        def run_out(*_):
            if next(calls) in (0, 3):
                raise torch.OutOfMemoryError("Injected.")

        trainer.model.model.norm.register_forward_hook(run_out)
        return runs.outcome(trainer)

    expected, actual = runs.outcome(make(max_steps=2)), gpu(work)
    runs.assert_same_weights(expected.start, expected.end, actual.end)
    assert max(actual.steps("oom_retries")) == 2
