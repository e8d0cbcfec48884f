"""Small training runs, and ways to compare them."""

import functools
import hashlib
from typing import NamedTuple

import pytest
from transformers import TrainerCallback

import abreast
from tests import tiny

CONFIG = {
    "output_dir": "out",
    "use_cpu": True,
    "optim": "sgd",
    "learning_rate": 0.1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "per_device_train_batch_size": 2,
}


def varied_reward(completions, **_):
    """A deterministic reward that is unlikely to tie within a group."""
    return [len(text) / 10 + sum(map(ord, str(text))) % 7 / 7 for text in completions]


def trainer(kind, data, model=None, arguments=None, **config):
    """A trainer of the class `{kind}Trainer`. `arguments` go to the trainer, and the other keywords to its config."""
    arguments = {"processing_class": tiny.tokenizer(), **(arguments or {})}
    args = getattr(abreast, f"{kind}Config")(**{**CONFIG, **config})
    model = tiny.model() if model is None else model
    return getattr(abreast, f"{kind}Trainer")(model=model, args=args, train_dataset=data, **arguments)


def sft(data=None, model=None, arguments=None, **config):
    data = tiny.answers(19) if data is None else data
    return trainer("SFT", data, model, arguments, **{"global_batch_size": 8, **config})


def grpo(data=None, model=None, arguments=None, *, kind="GRPO", **config):
    defaults = {"global_batch_size": 8, "num_generations": 4, "max_completion_length": 10, "num_train_epochs": 1}
    arguments = {"reward_funcs": varied_reward, **(arguments or {})}
    return trainer(kind, tiny.prompts(5) if data is None else data, model, arguments, **{**defaults, **config})


def preferring(kind, data=None, model=None, arguments=None, **config):
    """A trainer on preference data. `kind` is "DPO", "KTO" or "Reward"."""
    data = (tiny.judged if kind == "KTO" else tiny.pairs)(19) if data is None else data
    model = tiny.scorer() if model is None and kind == "Reward" else model
    return trainer(kind, data, model, arguments, **{"global_batch_size": 8, "max_steps": 3, **config})


def ppo(data=None, model=None, arguments=None, **config):
    config = {"num_generations": 1, "ppo_epochs": 2, **config}
    return grpo(data or tiny.prompts(19), model, arguments, kind="PPO", **config)


def weights(model):
    """A copy of the parameters on the CPU, by name."""
    return {name: weight.detach().to("cpu", copy=True) for name, weight in model.named_parameters()}


def digest(tensors):
    """A hash of named tensors, for comparing them bit for bit."""
    return hashlib.sha256(b"".join(tensors[name].float().numpy().tobytes() for name in sorted(tensors))).hexdigest()


def untimed(entries):
    """Log entries without the times and rates, which differ from run to run."""
    return [{key: value for key, value in entry.items() if not ("time" in key or "second" in key)} for entry in entries]


class Outcome(NamedTuple):
    """A run's weights before and after training, and its log without times."""

    start: dict
    end: dict
    history: list

    def steps(self, name):
        """Every logged value of one metric."""
        return [entry[name] for entry in self.history if name in entry]


def outcome(trainer, **options):
    """Call `trainer.train(**options)`, and return the `Outcome`."""
    start = weights(trainer.model)
    trainer.train(**options)
    return Outcome(start, weights(trainer.model), untimed(trainer.state.log_history))


def assert_same_weights(start, expected, got, tolerance=2e-4):
    """No weight may differ by more than `tolerance` times the largest change that training made."""
    change = max((expected[name] - start[name]).abs().max() for name in start)
    assert change > 0
    assert max((expected[name] - got[name]).abs().max() for name in start) <= tolerance * change


def assert_same(expected, got):
    """Two outcomes have the same weights and metrics, up to rounding."""
    assert_same_weights(expected.start, expected.end, got.end)
    assert got.history == [pytest.approx(entry, rel=2e-4, abs=1e-5) for entry in expected.history]


class On(TrainerCallback):
    """A callback from functions: `On(step_end=f)` calls `f(state, control)`."""

    def __init__(self, **events):
        for event, handler in events.items():
            setattr(self, f"on_{event}", functools.partial(self._call, handler))

    @staticmethod
    def _call(handler, args, state, control, **_):
        # The handler's result is dropped, since transformers would take it for a new `control`.
        handler(state, control)
