"""Zero-advantage completions are left out of the backward pass, without changing the run."""

from unittest import mock

import pytest
import torch

from abreast.objectives import advantages
from tests import runs, tiny
from tests.processes import on_ranks


def constant_on_even_rows(completions, number, **_):
    return [reward if row % 2 else 0.1 for reward, row in zip(runs.varied_reward(completions), number, strict=True)]


def constant_after_one_step(completions, trainer_state, **_):
    return [0.1] * len(completions) if trainer_state.global_step else runs.varied_reward(completions)


def run(reward=constant_on_even_rows, model="llama", **options):
    """The outcome, and the number of tokens that went through a forward pass with gradients."""
    options = {"num_generations": 3, "global_batch_size": 6, "max_steps": 3, "beta": 0.0, **options}
    trainer = runs.grpo(None, tiny.model(model), {"reward_funcs": reward}, **options)
    token_counts = []
    trainer.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: token_counts.append(ids[0].numel() * torch.is_grad_enabled())
    )
    return runs.outcome(trainer), sum(token_counts)


def run_without_skipping(**options):
    with mock.patch("abreast.context.DistributedContext._rows_to_skip", lambda *_: []):
        return run(**options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"loss_type": "vespo", "top_entropy_quantile": 0.5, "temperature": 0.7}, marks=pytest.mark.slow),
        pytest.param(
            {"loss_type": "grpo", "num_iterations": 2, "epsilon": 0.01, "model": "bloom"}, marks=pytest.mark.slow
        ),
        pytest.param({"kind": "RLOO", "num_iterations": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_skipping_gives_the_same_run_with_fewer_tokens(options):
    expected, all_tokens = run_without_skipping(**options)
    actual, tokens = run(**options)
    runs.assert_same(expected, actual)
    assert tokens < all_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"beta": 0.1}, {"entropy_coef": 0.1}, {"model": "mixtral"}, {"model": "gpt2", "disable_dropout": False}]
)
def test_nothing_is_skipped_that_another_term_needs(options):
    assert run(max_steps=1, **options)[1] == run_without_skipping(max_steps=1, **options)[1]


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_a_zero_advantage_step_still_applies_momentum_and_weight_decay(exact):
    options = {"reward": constant_after_one_step, "optim": "adamw_torch", "adam_epsilon": 1e-3, "weight_decay": 0.5}
    options |= {"learning_rate": 0.01, "full_determinism": exact}
    expected = run_without_skipping(**options)[0]
    assert (expected.steps("grad_norm")[1:], expected.steps("loss")[1:]) == ([0, 0], [0, 0])
    for actual, _ in on_ranks(2, lambda: run(**options)):
        runs.assert_same(expected, actual)


def test_equal_rewards_give_exactly_zero_advantage():
    rewards = torch.tensor([[0.1] * 3, [0.3, 0.1, 1.1]], dtype=torch.float64)
    for actual in (
        advantages.group_advantages(rewards),
        advantages.batch_advantages(advantages.standardize_in_groups(rewards)),
        advantages.leave_one_out_advantages(rewards, normalize=True),
    ):
        assert (actual != 0).tolist() == [[False] * 3, [True] * 3]


def test_a_zero_advantage_step_does_not_decay_an_unused_weight():
    model = tiny.model()
    model.unused = torch.nn.Parameter(torch.ones(3))
    arguments = {"reward_funcs": lambda completions: [0] * len(completions)}
    actual = runs.outcome(runs.grpo(None, model, arguments, max_steps=1, optim="adamw_torch", weight_decay=0.5))
    assert actual.end["unused"].tolist() == [1, 1, 1]
    assert not torch.equal(actual.start["lm_head.weight"], actual.end["lm_head.weight"])
