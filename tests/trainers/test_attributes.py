import pytest
import torch

import abreast
from abreast import InputError
from tests import agents, runs, tiny
from tests.processes import refusal_on_ranks


def lengths(completions, **_):
    return [len(text) for text in completions]


def two_rewards(**config):
    return runs.grpo(arguments={"reward_funcs": [runs.varied_reward, lengths]}, **config)


@pytest.mark.parametrize(
    ("make", "name", "field", "value"),
    [
        (lambda **config: runs.preferring("DPO", **config), "beta", "beta", 2.0),
        (lambda **config: runs.preferring("DPO", **config), "loss_types", "loss_type", ["ipo"]),
        (lambda **config: runs.preferring("KTO", **config), "desirable_weight", "desirable_weight", 3.0),
        (lambda **config: runs.grpo(**{"beta": 0.1, **config}), "beta", "beta", 5.0),
        (lambda **config: runs.grpo(kind="RLOO", **config), "beta", "beta", 5.0),
        (runs.grpo, "entropy_coef", "entropy_coef", 0.5),
        (two_rewards, "reward_weights", "reward_weights", [1.0, -2.0]),
    ],
)
def test_setting_an_attribute_is_as_setting_the_config(make, name, field, value):
    trainer = make()
    setattr(trainer, name, value)
    got, plain = runs.outcome(trainer), runs.outcome(make())
    runs.assert_same(runs.outcome(make(**{field: value})), got)
    assert runs.digest(got.end) != runs.digest(plain.end)


def _scheduled(**config):
    def anneal(state, _):
        trainer.beta *= 2
        trainer.reward_weights[1] = -state.global_step

    trainer = two_rewards(beta=0.5, **config)
    trainer.add_callback(runs.On(step_end=anneal))
    return trainer


def test_a_callbacks_changes_take_effect_and_survive_a_resume():
    whole = runs.outcome(_scheduled(save_strategy="steps", save_steps=1))
    means = zip(whole.steps("rewards/varied_reward/mean"), whole.steps("rewards/lengths/mean"), strict=True)
    assert whole.steps("reward") == pytest.approx([a + w * b for w, (a, b) in zip((1, -1, -2), means, strict=True)])
    resumed = runs.outcome(_scheduled(), resume_from_checkpoint="out/checkpoint-2")
    runs.assert_same(whole, resumed)


@pytest.mark.slow
def test_a_change_on_one_rank_is_an_error_on_all():
    def work():
        trainer = runs.preferring("DPO")
        trainer.add_callback(runs.On(step_end=lambda *_: abreast.ranks.rank() or setattr(trainer, "beta", 3.0)))
        trainer.train()

    assert "disagree about beta: 3.0 on rank 0" in refusal_on_ranks(2, work)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("beta", 0.1, "kept no reference"),
        ("epsilon_low", -1, "epsilon=-1 is refused"),
        ("temperature", 0.5, "trainer.temperature is refused"),
        ("num_generations", 2, "trainer.num_generations is refused"),
        ("reward_weights", torch.ones(3), "a number for each"),
        ("reward_funcs", [lengths], "trainer.reward_funcs is refused"),
        ("ref_model", None, "trainer.ref_model is refused"),
        ("aux_loss_enabled", True, "router_aux_loss_coef"),
        ("_calculate_rewards", lambda *_: None, "trainer._calculate_rewards is refused"),
        ("training_step", lambda *_: None, "trainer.training_step is refused"),
    ],
)
def test_what_cannot_take_effect_is_refused(name, value, message):
    trainer = runs.grpo()
    with pytest.raises(InputError, match=message):
        setattr(trainer, name, value)
    assert (trainer.beta, trainer.epsilon_low, trainer.epsilon_high, trainer.temperature) == (0, 0.2, 0.2, 1)


@pytest.mark.parametrize("name", ["_get_per_token_logps_and_entropies", "_prepare_inputs", "get_train_dataloader"])
def test_an_override_that_would_never_be_called_is_refused(name):
    mine = type("Mine", (abreast.GRPOTrainer,), {name: lambda self: None})
    with pytest.raises(InputError, match=f"Mine.{name} is refused"):
        mine(tiny.model(), lengths)


def test_aux_loss_enabled_follows_the_model():
    assert runs.sft(model=tiny.model("mixtral")).aux_loss_enabled and not runs.sft().aux_loss_enabled


def test_grpos_masks_can_be_called_and_not_overridden():
    trainer, mask = runs.grpo(), torch.tensor([[1, 1, 0], [1, 1, 1], [1, 0, 0]])
    entropies = torch.tensor([[0.1, 0.6, 9.0], [0.5, 0.2, 0.4], [0.3, 9.0, 9.0]])
    assert trainer.get_high_entropy_mask(entropies, mask, 0.5).int().tolist() == [[0, 1, 0], [1, 0, 1], [0, 0, 0]]
    advantages = torch.tensor([[-1.0], [1.0], [-1.0]])
    assert trainer.get_off_policy_mask(advantages, -entropies, entropies * 0, mask, 0.32).tolist() == [[0], [1], [1]]
    with pytest.raises(InputError, match="get_off_policy_mask is refused"):
        trainer.get_off_policy_mask = lambda *_: 1


def test_tools_lists_an_environments_methods():
    class Game:
        def reset(self, **_): ...

        def guess(self) -> str:
            """Make a guess."""
            return "no"

    assert [tool.__name__ for tool in agents.grpo([], arguments={"environment_factory": Game}).tools] == ["guess"]
