"""The optimizer and its schedule, as `TrainingArguments` describe them."""

import math
import warnings
from typing import Any

import torch
import transformers
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._pytree import tree_map_only

from abreast.errors import InputError
from abreast.log import count, logger

# Schedules that follow an evaluation metric, not the step.
_BY_METRIC = ("ReduceLROnPlateau", "GreedyLR")


def make_optimizer(model: Any, args: Any, kind_and_options: tuple[Any, dict[str, Any]] | None) -> Any:
    kind, options = kind_and_options or transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    options = dict(options)
    # transformers' own rule, so that the same weights decay. It reads nothing from a trainer.
    decaying = set(transformers.Trainer.get_decay_parameter_names(None, model))
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups = [
        {"params": [weight for name, weight in trained if name in decaying], "weight_decay": args.weight_decay},
        {"params": [weight for name, weight in trained if name not in decaying], "weight_decay": 0.0},
    ]
    return kind(options.pop("params", groups), **options)


def make_scheduler(optimizer: Any, args: Any, steps: int) -> Any:
    return transformers.get_scheduler(
        args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs
    )


class Updater:
    """Applies gradients that are the same on every rank, so that all ranks decide alike."""

    def __init__(self, model: Any, optimizer: Any, scheduler: Any, max_norm: float | None) -> None:
        self.optimizer, self.scheduler, self._model, self._max_norm = optimizer, scheduler, model, max_norm
        names = {weight: name for name, weight in model.named_parameters()}
        optimized = [weight for group in optimizer.param_groups for weight in group["params"]]
        if any(weight not in names for weight in optimized):
            raise InputError("The optimizer holds weights that are not the model's. Make it from the model you pass.")
        self._names = [names[weight] for weight in optimized]
        if left := sorted({name for weight, name in names.items() if weight.requires_grad} - set(self._names)):
            remedy = "Add any adapter or value head first, and then make the optimizer."
            if not any(weight.requires_grad for weight in optimized):
                raise InputError(f"The optimizer holds none of the weights that train, such as {left[0]}. {remedy}")
            logger.warning(f"The optimizer lacks {count(len(left), 'trainable weight')}, such as {left[0]}. {remedy}")

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def clip(self) -> float | None:
        """Clip the gradient, and return its norm before that. None where there is no gradient."""
        if not (gradients := self._gradients()):
            return None
        norm = self._norm(gradients).item()
        if self._max_norm and 0 < self._max_norm < norm + 1e-6 < math.inf:
            torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
        return norm

    def apply(self) -> None:
        self.optimizer.step()

    def clear(self) -> None:
        self._model.zero_grad()

    def advance_schedule(self) -> None:
        """Move the schedule on, also after a step that changed nothing: the rate follows the step's number."""
        if type(self.scheduler).__name__ not in _BY_METRIC:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()

    def observe(self, metric: float) -> None:
        if type(self.scheduler).__name__ in _BY_METRIC:
            self.scheduler.step(metric)

    def state(self) -> dict[str, Any]:
        """Keyed by the weights' names, which do not depend on how a model is placed."""
        held = self.optimizer.state_dict()
        return {
            "weights": {self._names[number]: state for number, state in held["state"].items()},
            "groups": [
                {**group, "params": [self._names[n] for n in group["params"]]} for group in held["param_groups"]
            ],
            "scheduler": self.scheduler.state_dict(),
        }

    def require_same_kind(self, state: dict[str, Any]) -> None:
        """Tell from a stored `state` alone whether another class of optimizer or scheduler wrote it."""
        saved, own = state["groups"][0], self.optimizer.param_groups[0]
        # Other libraries' optimizers may add settings as they run.
        names = {*own, *saved} if type(self.optimizer).__module__.startswith("torch.optim") else set(own)
        other = sorted(name for name in names - {"param_names"} if (name in own) != (name in saved))
        # It is all that tells AdamW from Adam.
        other += [name for name in ("decoupled_weight_decay",) if own.get(name) != saved.get(name)]
        lacking = [name for name in self.scheduler.state_dict() if name[0] != "_" and name not in state["scheduler"]]
        for part, differing in (("optimizer", other), ("scheduler", lacking)):
            if differing:
                raise InputError(
                    f"The checkpoint's {part} is not this run's {type(getattr(self, part)).__name__}: they differ in "
                    f"{differing[0]}. Use the same one, or start a new run by passing the checkpoint as the model."
                )

    def restore(self, state: dict[str, Any]) -> None:
        numbers = {name: number for number, name in enumerate(self._names)}
        if [name for group in state["groups"] for name in group["params"]] != self._names:
            raise InputError("The checkpoint's optimizer holds other weights than this run's. Train the same ones.")
        groups = [{**group, "params": [numbers[name] for name in group["params"]]} for group in state["groups"]]
        held = {
            numbers[name]: {key: self._fitted(self._model.get_parameter(name), value) for key, value in own.items()}
            for name, own in state["weights"].items()
        }
        self.optimizer.load_state_dict({"state": held, "param_groups": groups})
        self.scheduler.load_state_dict(state["scheduler"])
        if isinstance(self.scheduler, LambdaLR):
            # The stored rate belongs to the old schedule, if the run has been made longer.
            for group, factor in zip(self.optimizer.param_groups, self.scheduler.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * factor(self.scheduler.last_epoch)

    def _gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self._model.parameters() if weight.grad is not None]

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.get_total_norm(gradients)

    def _fitted(self, weight: torch.Tensor, value: Any) -> Any:
        """Part of a weight's stored state, as the optimizer is to hold it. A copy, since the file is only mapped."""
        return tree_map_only(torch.Tensor, torch.Tensor.clone, value)
