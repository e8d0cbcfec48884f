import pytest

import abreast
from abreast.errors import InputError
from tests import runs, tiny
from tests.parallel.test_same_bits import EXACT, bits
from tests.processes import on_ranks

MISMATCH = "sampling/routing_mismatch"


def grpo(kind="mixtral", arguments=None, **config):
    """The second step trains on the first one's samples, after the routers have moved."""
    config = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.5, "beta": 0.05, **config}
    return runs.grpo(None, tiny.model(kind), arguments, **config)


def test_the_mismatch_is_logged_and_only_replay_changes_the_run():
    plain, logged, replayed = (
        runs.outcome(grpo(**config)) for config in ({}, {"log_routing_mismatch": True}, {"routing_replay": True})
    )
    assert not plain.steps(MISMATCH)
    for outcome in (logged, replayed):
        first, second = outcome.steps(MISMATCH)
        assert first == 0 < second < 1
    runs.assert_same_weights(plain.start, plain.end, logged.end)
    with pytest.raises(AssertionError):
        runs.assert_same_weights(plain.start, plain.end, replayed.end, tolerance=1e-2)


@pytest.mark.slow
def test_replay_gives_one_hash_on_any_number_of_processes_and_across_a_resume():
    def make():
        return grpo(**EXACT | {"routing_replay": True, "max_steps": 2, "router_aux_loss_coef": 0.0})

    (expected,) = on_ranks(1, lambda: bits(make()))
    on_ranks(1, lambda: bits(make(), stop=1))
    assert on_ranks(2, lambda: bits(make(), resume_from_checkpoint=True)) == [expected] * 2


@pytest.mark.parametrize(
    ("kind", "arguments", "reason"),
    [("llama", None, "no routers"), ("mixtral", {"rollout_func": lambda *_: {}}, "rollout_func does the sampling")],
)
def test_it_is_refused_where_no_routing_is_recorded(kind, arguments, reason):
    with pytest.raises(InputError, match=reason):
        grpo(kind, arguments, routing_replay=True).train()


def test_it_is_refused_with_a_hook_that_calls_the_model(monkeypatch):
    class Hooked(abreast.GRPOTrainer):
        def compute_loss(self, model, inputs, **options):
            return super().compute_loss(model, inputs, **options)

    monkeypatch.setattr(abreast, "GRPOTrainer", Hooked)
    with pytest.raises(InputError, match="a hook that calls the model"):
        grpo(routing_replay=True).train()
