"""What a script may set on a trainer, or override in a subclass. Each takes effect, or is refused by name."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import transformers

from abreast.errors import InputError

if TYPE_CHECKING:
    from abreast.trainers.base import Trainer

T = TypeVar("T", bound="type[Trainer[Any]]")

_FIELD_OF = {"epsilon_low": "epsilon", "loss_types": "loss_type", "precompute_ref_logps": "precompute_ref_log_probs"}
_DEFAULTS_TO = {"epsilon_high": "epsilon", "num_generations_eval": "num_generations"}
# The steps of TRL's trainers, besides those of transformers' Trainer.
_TRL_METHODS = """
    _calculate_rewards _compute_kl_logps _compute_loss _generate _generate_and_score_completions _generate_single_turn
    _get_last_hidden_state _get_per_token_logps_and_entropies _get_tool_suffix_ids _log_completion_extra _log_metric
    _move_model_to_vllm _precompute_ref_logps _prepare_dataset _tokenize_prompts _tool_call_loop compute_liger_loss
    compute_ref_log_probs get_gamma_weights concatenated_forward concatenated_inputs dpo_loss get_batch_loss_metrics
    kto_loss tokenize_row
"""
# abreast has these for scripts to call, and does not call them itself.
_ONLY_FOR_SCRIPTS = (
    *("get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"),
    *("get_high_entropy_mask", "get_off_policy_mask"),
)


class Setting:
    """An attribute that stands for a field of the config. The next step uses a `live` one's new value."""

    def __init__(self, name: str, *, live: bool) -> None:
        self.name, self.field, self.live = name, _FIELD_OF.get(name, name), live

    def __get__(self, trainer: "Trainer[Any] | None", _: type | None = None) -> Any:
        if trainer is None:
            return self
        if self.field == "entropy_coef":  # the algorithm may have adapted it
            return getattr(trainer._algorithm, self.field)
        value = getattr(trainer.args, self.field)
        return getattr(trainer.args, _DEFAULTS_TO.get(self.field, self.field)) if value is None else value

    def __set__(self, trainer: "Trainer[Any]", value: object) -> None:
        if "args" not in vars(trainer):
            raise InputError(f"self.{self.name} is set before super().__init__(). Set {self.field} in the config.")
        value = value.tolist() if hasattr(value, "tolist") else value
        if value == self.__get__(trainer):
            return
        if not self.live:
            raise InputError(f"Setting trainer.{self.name} is refused: it is in use. Set {self.field} in the config.")
        trainer._change_setting(self.field, value)


class Fixed:
    """An attribute that can only be read. `remedy` says what to do in place of setting it."""

    def __init__(self, read: Callable[[Any], object], remedy: str) -> None:
        self._read, self._remedy = read, remedy

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: object, _: type | None = None) -> Any:
        return self if trainer is None else self._read(trainer)

    def __set__(self, trainer: object, value: object) -> None:
        raise InputError(f"Setting trainer.{self._name} is refused: it would have no effect. {self._remedy}")


REF_MODEL = Fixed(
    lambda trainer: trainer._reference and trainer._reference.policy.model,  # None where none is kept
    "Pass it to the constructor, where the method takes one.",
)


def settings(*, live: str = "", fixed: str = "") -> Callable[[T], T]:
    """Give a trainer class a `Setting` for each of these names, which spaces separate."""

    def add(trainer_class: T) -> T:
        for names, is_live in ((live, True), (fixed, False)):
            for name in names.split():
                setattr(trainer_class, name, Setting(name, live=is_live))
        trainer_class._live_fields += tuple(_FIELD_OF.get(name, name) for name in live.split())
        return trainer_class

    return add


def refuse_overrides(trainer: "Trainer[Any]") -> None:
    for subclass in type(trainer).__mro__[:-1]:
        if not subclass.__module__.startswith("abreast."):
            for name, value in vars(subclass).items():
                refuse_uncalled(trainer, subclass.__name__, name, value)


def refuse_uncalled(trainer: "Trainer[Any]", owner: str, name: str, value: object) -> None:
    """Refuse a replacement for a method of transformers' or TRL's loop, which abreast's would never call."""
    if not (callable(value) or isinstance(value, classmethod)) or name.startswith("__"):
        return
    ours = next(base for base in type(trainer).__mro__ if base.__module__.startswith("abreast."))
    theirs = hasattr(transformers.Trainer, name) or name in _TRL_METHODS.split()
    uncalled = name in _ONLY_FOR_SCRIPTS or (name == "compute_loss" and not trainer._calls_compute_loss)
    if uncalled or (theirs and not hasattr(ours, name)):
        raise InputError(
            f"{owner}.{name} is refused: abreast has a loop of its own, which would never call it. "
            "Use loss_fn, compute_loss, a callback, a reward function or rollout_func. See docs/extending.md."
        )
