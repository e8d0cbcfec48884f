"""A user's `loss_fn` and `advantage_fn`: calling them, and checking what they return."""

from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from abreast import user_code
from abreast.errors import InputError
from abreast.metrics import Mean, Metrics

Record = TypeVar("Record")

# Returns a loss for each token or pair; or that, and tensors of the same shape whose means are logged.
LossFn = Callable[[Record], Tensor | tuple[Tensor, Mapping[str, Tensor]]]
AdvantageFn = Callable[[Tensor], Tensor]

_TRAINERS_NAMES = {
    *("loss", "policy_loss", "aux_loss", "bonus_entropy", "entropy_coef", "grad_norm", "learning_rate", "loss_scale"),
    *("reward", "reward_std", "frac_reward_zero_std", "num_tokens", "num_input_tokens_seen", "tokens_per_second"),
    *("epoch", "step", "step_time", "skipped_steps"),
}
_TRAINERS_PREFIXES = ("_", "time/", "completions/", "rewards/", "sampling/", "tools/")


def call_loss_fn(
    loss_fn: LossFn[Record], record: Record, log_probs: Tensor, unit: str, logged: Collection[str]
) -> tuple[Tensor, Metrics]:
    """The losses, and the function's metrics.

    `log_probs` has one entry for each `unit`: "token" or "pair". `logged` names the algorithm's own metrics.
    """
    who = f"The loss_fn {user_code.name_of(loss_fn)}"

    def require_shape(what: str, value: object) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != log_probs.shape:
            raise InputError(
                f"{who} returned {_describe(value)} as {what}. It must be a tensor of shape {list(log_probs.shape)}, "
                f"with one number for each {unit}. Take no sum or mean: abreast does so over the whole batch."
            )
        return value

    result: object = user_code.call(who, loss_fn, record)
    extras: Mapping[object, object] = {}
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping):
        result, extras = result
    losses = require_shape("its loss", result)
    if log_probs.requires_grad and not losses.requires_grad:
        raise InputError(f"{who} returned a loss without a gradient. Compute it from the log-probs, in torch.")

    metrics: Metrics = {}
    for name, values in extras.items():
        if not (isinstance(name, str) and name.strip() and name.isprintable()):
            raise InputError(f"{who} returned a metric named {name!r}. Name it with printable text.")
        if name in logged or name in _TRAINERS_NAMES or name.startswith(_TRAINERS_PREFIXES):
            raise InputError(f"{who} returned the metric {name!r}, a name that is the trainer's own. Use another.")
        metrics[name] = Mean.of(require_shape(f"the metric {name!r}", values))
    return losses, metrics


def call_advantage_fn(advantage_fn: AdvantageFn, rewards: Tensor) -> Tensor:
    """[group, completion] to the same. A completion that no function scored may be left NaN, and then gets 0."""
    who = f"The advantage_fn {user_code.name_of(advantage_fn)}"
    result: object = user_code.call(who, advantage_fn, rewards.clone())
    if not isinstance(result, Tensor) or result.shape != rewards.shape:
        raise InputError(
            f"{who} returned {_describe(result)}. It must return a tensor of shape {list(rewards.shape)}, "
            "as its rewards have: [groups, completions]."
        )
    advantages = result.detach().to("cpu", torch.float64)
    advantages = advantages.masked_fill(advantages.isnan() & rewards.isnan(), 0.0)
    if len(bad := (~advantages.float().isfinite()).nonzero()):
        group = int(bad[0, 0])
        raise InputError(
            f"{who} returned {advantages[group].tolist()} for the rewards {rewards[group].tolist()}. Advantages must "
            "be finite: add an epsilon to a divisor, and use nanmean where a reward may be NaN."
        )
    return advantages


def _describe(value: object) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
