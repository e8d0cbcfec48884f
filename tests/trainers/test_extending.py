"""A user's `loss_fn`, `advantage_fn` and whole method: each does what it says, and keeps the three promises."""

import dataclasses
import functools
import random
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import logsigmoid

from abreast import InputError, objectives
from abreast.extend import Algorithm, Loss, PreferenceConfig, PreferenceTrainer, Update
from abreast.ranks import rank
from tests import runs, tiny
from tests.processes import Job, on_ranks, refusal_on_ranks

ROOT = Path(__file__).parents[2]
REUSE = {"num_iterations": 2, "max_steps": 4}


def sft(loss_fn=None, **config):
    return runs.sft(None, None, {"loss_fn": loss_fn}, **{"max_steps": 2, **config})


def grpo(loss_fn=None, advantage_fn=None, reward=runs.varied_reward, **config):
    arguments = {"loss_fn": loss_fn, "advantage_fn": advantage_fn, "reward_funcs": reward}
    return runs.grpo(None, None, arguments, **{"max_steps": 2, **config})


def dpo(loss_fn=None, **config):
    return runs.preferring("DPO", None, None, {"loss_fn": loss_fn}, **config)


def assert_same_weights(expected, got):
    expected, got = runs.outcome(expected), runs.outcome(got)
    runs.assert_same_weights(expected.start, expected.end, got.end)
    assert got.steps("loss") == pytest.approx(expected.steps("loss"), rel=1e-4, abs=1e-6)


def plain_clipped(tokens):
    ratio = (tokens.log_probs - tokens.old_log_probs).exp()
    return -torch.minimum(ratio * tokens.advantages, ratio.clamp(0.8, 1.2) * tokens.advantages)


def per_sequence(tokens):
    """A loss that is wrong unless sequences are whole, with a metric."""
    means = tokens.sequence_mean(tokens.log_probs)[tokens.sequence_index]
    return (means + 1).square() - 0.1 * tokens.entropy, {"probability": tokens.log_probs.exp()}


def plain_dpo(pairs):
    chosen = pairs.chosen_log_probs - pairs.ref_chosen_log_probs
    rejected = pairs.rejected_log_probs - pairs.ref_rejected_log_probs
    return -logsigmoid(0.1 * (chosen / pairs.chosen_lengths - rejected / pairs.rejected_lengths))


def test_sft_loss_fn_is_divided_by_the_whole_batchs_tokens():
    rows, model = [{"input_ids": list(range(5, 8 + 3 * index))} for index in range(8)], tiny.model()
    total, probabilities = 0, []
    for row in rows:
        distributions = tiny.log_probs(model, row["input_ids"])[:-1]
        log_probs = distributions[torch.arange(len(distributions)), row["input_ids"][1:]]
        entropy = -(distributions.exp() * distributions).sum(-1)
        total += ((log_probs.mean() + 1).square() - 0.1 * entropy).sum()
        probabilities += log_probs.exp().tolist()
    (total / len(probabilities)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    got = runs.outcome(runs.sft(rows, None, {"loss_fn": per_sequence}, max_steps=1, max_grad_norm=0))
    runs.assert_same_weights(got.start, runs.weights(model), got.end)
    assert got.steps("probability") == pytest.approx([sum(probabilities) / len(probabilities)])


@pytest.mark.parametrize(
    "config",
    [
        {"beta": 0.2, "entropy_coef": 0.05, **REUSE},
        pytest.param({"loss_type": "grpo", "top_entropy_quantile": 0.5}, marks=pytest.mark.slow),
        pytest.param({"loss_type": "dr_grpo", "off_policy_mask_threshold": 0.01, **REUSE}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_grpo_loss_fn_replaces_the_policy_term_only(config):
    assert_same_weights(grpo(**config), grpo(plain_clipped, **config))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cispo", "sapo", "vespo"])
def test_a_builtin_loss_can_be_passed_as_loss_fn(name):
    assert_same_weights(
        grpo(loss_type=name, **REUSE), grpo(getattr(objectives, f"{name}_loss"), loss_type=name, **REUSE)
    )


@pytest.mark.parametrize("beta", [0.0, 0.1])
def test_grpo_loss_fn_sees_every_row_once_even_without_advantage(beta):
    seen = []

    def record(tokens):
        seen.append(tokens)
        return -tokens.log_probs

    got = runs.outcome(grpo(record, reward=lambda completions: [1.0] * len(completions), beta=beta, max_steps=1))
    assert sum(len(tokens.lengths) for tokens in seen) == 8
    assert sum(len(tokens.log_probs) for tokens in seen) == 8 * got.steps("completions/mean_length")[0]
    assert got.steps("grad_norm")[0] > 0
    for tokens in seen:
        assert tokens.sequence_index.bincount().tolist() == tokens.lengths.tolist()
        assert tokens.advantages.tolist() == [0] * len(tokens.log_probs)
        assert torch.equal(tokens.old_log_probs, tokens.log_probs)
        assert (
            torch.allclose(tokens.ref_log_probs, tokens.log_probs, atol=1e-5) if beta else tokens.ref_log_probs is None
        )


def test_advantage_fn_gets_the_weighted_rewards_of_whole_groups():
    def centered(rewards):
        assert rewards.shape == (2, 4)
        return rewards - rewards.mean(1, keepdim=True)

    assert_same_weights(grpo(scale_rewards="none", reward_weights=[3.0]), grpo(None, centered, reward_weights=[3.0]))


def test_an_unscored_completion_is_nan_to_advantage_fn_and_gets_no_advantage():
    def reward(completions):
        return [None, *runs.varied_reward(completions[1:])]

    def centered(rewards):
        return rewards - rewards.nanmean(1, keepdim=True)

    assert_same_weights(grpo(reward=reward, scale_rewards="none"), grpo(None, centered, reward))


def test_dpo_loss_fn_gets_summed_log_probs_and_lengths():
    assert_same_weights(dpo(loss_type="sigmoid_norm", ld_alpha=0.5), dpo(plain_dpo, ld_alpha=0.5))


@pytest.mark.slow
def test_dpo_loss_can_be_passed_as_loss_fn():
    ipo = functools.partial(objectives.dpo_loss, loss_type="ipo", beta=0.3)
    assert_same_weights(dpo(loss_type="ipo", beta=0.3), dpo(ipo, precompute_ref_log_probs=True))


def summed(tokens):
    return tokens.log_probs.sum()


def column(tokens):
    return tokens.log_probs[:, None]


def detached(tokens):
    return tokens.log_probs.detach()


def mean_metric(tokens):
    return tokens.log_probs, {"mine": tokens.log_probs.mean()}


def takes_a_name(tokens):
    return tokens.log_probs, {"entropy": tokens.entropy}


def returns_nothing(_):
    pass


def exits(_):
    sys.exit(0)


def flattened(rewards):
    return rewards.flatten()


def divides_by_zero(rewards):
    return rewards / 0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sft(summed), r"loss_fn summed returned a tensor of shape \[\] as its loss.* for each token"),
        (lambda: grpo(column), r"loss_fn column returned a tensor of shape \[\d+, 1\] as its loss"),
        (lambda: dpo(returns_nothing), "loss_fn returns_nothing returned a NoneType as its loss.* for each pair"),
        (lambda: sft(detached), "loss_fn detached returned a loss without a gradient"),
        (lambda: sft(mean_metric), r"loss_fn mean_metric returned a tensor of shape \[\] as the metric 'mine'"),
        (lambda: sft(takes_a_name), "loss_fn takes_a_name returned the metric 'entropy', a name that is the trainer's"),
        (lambda: sft(exits), r"loss_fn exits called exit\(0\) at test_extending.py"),
        (lambda: grpo(None, flattened), r"advantage_fn flattened returned a tensor of shape \[8\].* shape \[2, 4\]"),
        (lambda: grpo(None, divides_by_zero), r"advantage_fn divides_by_zero returned \[inf.* must be finite"),
        (lambda: sft("nll"), "loss_fn is a str"),
        (lambda: sft(per_sequence, loss_type="dft"), "loss_fn and loss_type='dft' both give the loss"),
        (lambda: dpo(plain_dpo, loss_type="ipo"), "loss_type is refused with loss_fn"),
        (lambda: grpo(None, flattened, multi_objective_aggregation="normalize_then_sum"), "refused with advantage_fn"),
    ],
)
def test_a_mistake_is_an_error_that_names_the_function(make, message):
    with pytest.raises(InputError, match=message):
        make().train()


def test_settings_that_a_function_replaces_are_logged(caplog):
    grpo(plain_clipped, objectives.group_advantages, epsilon=0.3, scale_rewards="none")
    assert "epsilon has no effect: loss_fn" in caplog.text
    assert "scale_rewards has no effect: advantage_fn" in caplog.text


def test_a_resume_with_another_loss_fn_is_refused():
    sft(save_strategy="steps", save_steps=1).train()
    with pytest.raises(InputError, match="loss_fn was None and is now 'per_sequence'"):
        sft(per_sequence).train("out/checkpoint-1")


def noisy_advantages(rewards):
    """Differs by rank, and draws from the global generators."""
    return objectives.group_advantages(rewards) + rank() + random.random() + torch.rand(rewards.shape)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [{}, {"fsdp": True}], ids=str)
def test_users_functions_give_the_same_run_on_any_number_of_processes(engine):
    def run(**config):
        trainers = [
            sft(per_sequence, packing=True, max_length=64, **config),
            grpo(per_sequence, noisy_advantages, beta=0.1, **REUSE, **config),
            dpo(plain_dpo, **config),
        ]
        for trainer in trainers:
            trainer.train()
        return [runs.untimed(trainer.state.log_history) for trainer in trainers]

    expected = run()
    for histories in on_ranks(3, lambda: run(**engine)):
        for got, alone in zip(histories, expected, strict=True):
            assert got == [pytest.approx(entry, rel=2e-4, abs=1e-5) for entry in alone]


@pytest.mark.slow
@pytest.mark.parametrize("engine", [{}, {"fsdp": True}, {"deepspeed": {"zero_optimization": {"stage": 2}}}], ids=str)
def test_a_wrong_shape_on_one_rank_is_the_same_error_on_all(engine):
    def wrong_on_rank_1(tokens):
        return tokens.log_probs.sum() if rank() else -tokens.log_probs

    assert "loss_fn wrong_on_rank_1 returned" in refusal_on_ranks(2, lambda: sft(wrong_on_rank_1, **engine).train())


@pytest.mark.slow
def test_an_exception_in_loss_fn_ends_every_rank_with_a_report():
    def broken(tokens):
        return -tokens.log_probs * (1 // (1 - rank()))

    job = Job(2, lambda: sft(broken).train())
    assert all(job.wait())
    assert re.search(r"[Rr]ank 1.*ZeroDivisionError", job.output, re.DOTALL)
    assert "in broken" in job.output


def simpo(**config):
    sys.path.insert(0, str(ROOT / "examples"))
    try:
        example = runpy.run_path(str(ROOT / "examples/new_method.py"))
    finally:
        sys.path.pop(0)
    args = example["SimPOConfig"](**{**runs.CONFIG, "global_batch_size": 8, "max_steps": 3, **config})
    return example["SimPOTrainer"](
        tiny.model(), args=args, train_dataset=tiny.pairs(19), processing_class=tiny.tokenizer()
    )


def test_the_example_is_simpo():
    def plain_simpo(pairs):
        margin = pairs.chosen_log_probs / pairs.chosen_lengths - pairs.rejected_log_probs / pairs.rejected_lengths
        return -logsigmoid(2 * margin - 0.5)

    assert simpo().ref_model is None
    assert_same_weights(dpo(plain_simpo), simpo())


@pytest.mark.slow
def test_the_example_gives_the_same_run_on_two_processes():
    expected = runs.outcome(simpo())
    for got in on_ranks(2, lambda: runs.outcome(simpo())):
        runs.assert_same(expected, got)


@pytest.mark.parametrize("setting", ["sync_ref_model", "precompute_ref_log_probs"])
def test_a_method_without_a_reference_refuses_its_settings(setting):
    with pytest.raises(InputError, match=f"{setting}.* is refused: this method has no reference"):
        simpo(**{setting: True})


def from_the_docs(marker):
    """The names that a block of docs/extending.md defines, before it makes a trainer."""
    page = (ROOT / "docs/extending.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if marker in block]
    names = {"__name__": __name__, "torch": torch}
    exec(code.split("\ntrainer = ")[0], names)
    return names


@pytest.mark.slow
def test_the_functions_in_the_docs_train():
    loss_fn, advantage_fn, pair_loss = (
        from_the_docs(f"def {name}")[name] for name in ("reinforce", "best_only", "length_normalized")
    )
    for trainer in (grpo(loss_fn, advantage_fn), dpo(pair_loss)):
        assert min(runs.outcome(trainer).steps("grad_norm")) > 0


def reinforce(**config):
    names = from_the_docs("class Reinforce")
    settings = {"global_batch_size": 8, "num_generations": 2, "max_completion_length": 6, "max_steps": 4, **config}
    return names["ReinforceTrainer"](
        tiny.model(),
        runs.varied_reward,
        names["ReinforceConfig"](**{**runs.CONFIG, **settings}),
        tiny.prompts(9),
        tiny.prompts(3, seed=1),
        tiny.tokenizer(),
    )


@pytest.mark.slow
def test_an_online_method_with_state_resumes_on_other_processes_and_is_not_changed_by_evaluation():
    expected = runs.outcome(reinforce(save_strategy="steps", save_steps=2))
    assert len(set(expected.steps("baseline"))) == 4

    def resume():
        trainer = reinforce(output_dir="resumed", eval_strategy="steps", eval_steps=1)
        return runs.outcome(trainer, resume_from_checkpoint="out/checkpoint-2")

    for got in on_ranks(2, resume):
        runs.assert_same_weights(expected.start, expected.end, got.end)
        assert got.steps("baseline") == pytest.approx(expected.steps("baseline"))
        assert len(got.steps("eval_reward")) == 2


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda pairs, context: None, "Method.step must return what context.update returns"),
        (
            lambda pairs, context: context.update(Update(pairs, lambda _, out: out.log_probs.sum())),
            "must return a Loss",
        ),
        (lambda pairs, context: context.update(Update(pairs, lambda _, out: Loss(out.log_probs))), "a scalar tensor"),
        (lambda pairs, context: context.log_probs(pairs, "reference"), "the trainer keeps none"),
        (lambda pairs, context: context.rollout(pairs), "only an OnlineTrainer"),
    ],
)
def test_a_mistake_in_an_algorithm_is_explained(step, message):
    @dataclasses.dataclass
    class MethodConfig(PreferenceConfig):
        needs_reference = False

    class MethodTrainer(PreferenceTrainer):
        config_class = MethodConfig

        def create_algorithm(self):
            return type("Method", (Algorithm,), {"step": staticmethod(step)})()

    args = MethodConfig(**runs.CONFIG)
    with pytest.raises(InputError, match=message):
        MethodTrainer(tiny.model(), args=args, train_dataset=tiny.pairs(4), processing_class=tiny.tokenizer()).train()
