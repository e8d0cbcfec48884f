"""Every trainer on every engine, against one plain process."""

import functools
from unittest import mock

import pytest
import torch

import abreast
from abreast.model.kernels import blocks
from abreast.ranks import rank
from tests import runs, tiny
from tests.parallel import cases
from tests.parallel.cases import ADAM, ENGINES, SETTINGS, needs_deepspeed
from tests.processes import on_ranks

pytestmark = pytest.mark.slow

PROCESSES = {"plain": 1, "fsdp": 2, "zero1": 2, "zero2": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    cases.save_models(path := tmp_path_factory.mktemp("engines"))
    return path


@functools.cache
def outcomes(folder, engine):
    return on_ranks(PROCESSES[engine], lambda: cases.all_outcomes(folder, engine))[-1]


@pytest.mark.parametrize("name", cases.NAMES)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_run_matches_one_plain_process(folder, engine, name):
    runs.assert_same(outcomes(folder, "plain")[name], outcomes(folder, engine)[name])


def test_the_cases_are_as_uneven_as_they_are_meant_to_be(folder):
    plain = outcomes(folder, "plain")
    lengths = [plain["grpo-uneven-lengths"].steps(f"completions/{end}_length")[0] for end in ("min", "max")]
    assert lengths[0] == 1 and lengths[1] > 120
    moved = {name.rpartition(".")[2] for name, weight in plain["sft-unused"].end.items() if weight.any()}
    assert "rare" in moved and "never" not in moved
    assert set(plain["grpo-equal-rewards"].steps("grad_norm")) == {0}


@needs_deepspeed
def test_a_checkpoint_moves_between_engines_and_numbers_of_processes(folder):
    def make(engine, out):
        synced_reference = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2, "num_iterations": 2}
        saving = {"output_dir": f"{folder}/{out}", "save_strategy": "steps", "save_steps": 1}
        return runs.grpo(None, f"{folder}/llama", **synced_reference, **saving, **ADAM, **SETTINGS[engine])

    def train_segment(engine, step):
        trainer = make(engine, "moved")
        trainer.add_callback(runs.On(step_end=lambda _, control: setattr(control, "should_training_stop", step < 5)))
        return cases.outcome(trainer, folder / "leg", resume_from_checkpoint=step > 1)

    expected = cases.outcome(make("plain", "whole"), folder / "whole")
    on_ranks(2, lambda: (train_segment("fsdp", 1), train_segment("zero2", 2)))
    on_ranks(3, lambda: (train_segment("zero1", 3), train_segment("fsdp", 4)))
    got = train_segment("plain", 5)
    steps = [[entry for entry in run.history if "loss" in entry] for run in (expected, got)]
    assert len(steps[0]) == 6
    runs.assert_same(expected._replace(history=steps[0]), got._replace(history=steps[1]))


def custom_ppo_loop(folder, engine):
    """Rank 0 supplies all the samples. The others generate a different number of times, and supply none."""
    options = {"global_batch_size": 4, "mini_batch_size": 4, "ppo_epochs": 2}
    config = {**runs.CONFIG, **options, **ADAM, **SETTINGS[engine], "output_dir": f"{folder}/own-{engine}"}
    trainer = abreast.PPOTrainer(abreast.PPOConfig(**config), f"{folder}/llama")
    start, history = cases.saved_weights(trainer, f"{config['output_dir']}/start"), []
    for step in range(3):
        for _ in range(rank()):
            trainer.generate(torch.tensor([5, 6]), max_new_tokens=3)
        queries = [] if rank() else [torch.arange(10 + step, 14 + step + n) for n in range(4)]
        responses = trainer.generate(queries, return_prompt=False, max_new_tokens=5, do_sample=False)
        trainer.args.ratio_threshold = 0.01 if step == 1 else 10
        metrics = trainer.step(queries, responses, [float(n) for n in range(len(queries))])
        history.append({name: metrics.get(name, 0) for name in ("ppo/loss/total", "objective/kl", "skipped_steps")})
    return runs.Outcome(start, cases.saved_weights(trainer, f"{config['output_dir']}/end"), history)


def sft_in_fp16(folder, engine):
    """Gradients so large that the first scales overflow."""
    model = tiny.model(initializer_range=0.5)
    out = f"{folder}/fp16-{engine}"
    return cases.outcome(runs.sft(None, model, fp16=True, max_steps=8, output_dir=out, **SETTINGS[engine]), out)


@functools.cache
def ppo_and_fp16_outcomes(folder, engine, processes):
    return on_ranks(processes, lambda: (custom_ppo_loop(folder, engine), sft_in_fp16(folder, engine)))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_custom_ppo_loop_with_skipped_updates_matches_one_process(folder, engine):
    expected = ppo_and_fp16_outcomes(folder, "plain", 1)[0][0]
    assert any(expected.steps("skipped_steps"))
    runs.assert_same(expected, ppo_and_fp16_outcomes(folder, engine, 2)[1][0])


@pytest.mark.parametrize("engine", ["plain", *ENGINES])
def test_in_fp16_all_ranks_skip_the_same_steps(folder, engine):
    expected = ppo_and_fp16_outcomes(folder, "plain", 1)[0][1]
    scales = expected.steps("loss_scale")
    assert scales[0] == 2**16 > scales[-1] and expected.steps("grad_norm")
    for _, got in ppo_and_fp16_outcomes(folder, engine, 2):
        assert got.steps("loss_scale") == scales
        assert got.steps("grad_norm")[0] == pytest.approx(expected.steps("grad_norm")[0], rel=0.01)


def test_fsdp_without_resharding_trains_after_an_evaluation(folder):
    def work(**engine):
        synced_reference = {"beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 1}
        trainer = runs.grpo(
            None, f"{folder}/llama", max_steps=2, output_dir=f"{folder}/kept", **synced_reference, **engine
        )
        trainer.evaluate(tiny.prompts(1))
        return cases.outcome(trainer, folder / "kept")

    runs.assert_same(work(), on_ranks(2, lambda: work(fsdp="shard_grad_op"))[0])


def test_fsdp_keeps_the_fused_blocks():
    def count_fused_calls():
        trainer = runs.sft(max_steps=1, fsdp=True)
        with mock.patch.object(blocks, "apply_rotary", wraps=blocks.apply_rotary) as apply_rotary:
            trainer.train()
        return apply_rotary.call_count

    assert all(on_ranks(2, count_fused_calls))


def test_fsdp_continues_a_saved_adapter_on_a_bf16_base(folder):
    first = runs.sft(None, f"{folder}/llama", cases.lora(), max_steps=1)
    cases.outcome(first, folder / "adapter")

    def work(**engine):
        trainer = runs.sft(
            None, f"{folder}/adapter/end", max_steps=2, model_init_kwargs={"dtype": "bfloat16"}, **engine
        )
        return cases.outcome(trainer, folder / "again")

    runs.assert_same(
        work(per_device_train_batch_size=1), on_ranks(2, lambda: work(fsdp=True, per_device_train_batch_size=1))[0]
    )
