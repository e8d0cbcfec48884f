"""The optimizer, its learning rate schedule, and the loss scale for float16."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, cast

import torch
import transformers
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from abreast.configs.base import Config
from abreast.errors import InputError
from abreast.log import count, logger
from abreast.parallel import quantized_optimizers
from abreast.parallel.bf16_adamw import BF16AdamW
from abreast.parallel.tensors import is_sharded, local_tensor, shard_like

# Schedulers that follow an evaluation metric, not the step.
_METRIC_SCHEDULERS = ("ReduceLROnPlateau", "GreedyLR")
# Optimizers that update each element by itself, and so give the same result on a shard as on the whole weight.
_ELEMENTWISE_OPTIMIZERS = ("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "RMSprop", "SGD")
_NORM_CHUNK_SIZE = 2**24  # elements of a 16-bit gradient that may be copied to float32 at a time
_SCALE_GROWTH_INTERVAL = 2000  # updates without an overflow, after which the loss scale doubles


def create_optimizer(
    model: PreTrainedModel, args: Config, cls_and_kwargs: tuple[Callable[..., Optimizer], Mapping[str, object]] | None
) -> Optimizer:
    # transformers' own rule, so that the same weights decay. It reads nothing from `self`.
    decaying = set(transformers.Trainer.get_decay_parameter_names(None, model))  # type: ignore[arg-type]
    trainable = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups: list[dict[str, object]] = [
        {"params": [weight for name, weight in trainable if name in decaying], "weight_decay": args.weight_decay},
        {"params": [weight for name, weight in trainable if name not in decaying], "weight_decay": 0.0},
    ]
    if args.pure_bf16:
        names, betas = {weight: name for name, weight in trainable}, (args.adam_beta1, args.adam_beta2)
        return BF16AdamW(groups, names, seed=args.seed, lr=args.learning_rate, betas=betas, eps=args.adam_epsilon)
    optimizer_cls, kwargs = cls_and_kwargs or transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    kwargs = dict(kwargs)
    optimizer = optimizer_cls(kwargs.pop("params", groups), **kwargs)
    # An engine that shards refuses the optimizer later, and its weights could not hold this state.
    if quantized_optimizers.is_bitsandbytes(optimizer) and not any(map(is_sharded, model.parameters())):
        quantized_optimizers.keep_embeddings_in_32_bits(optimizer, model)
    return optimizer


def create_scheduler(optimizer: Optimizer, args: Config, steps: int) -> LRScheduler:
    return transformers.get_scheduler(
        args.lr_scheduler_type, optimizer, args.get_warmup_steps(steps), steps, args.mapping("lr_scheduler_kwargs")
    )


def require_elementwise(optimizer: Optimizer, setting: str) -> None:
    if not isinstance(optimizer, (BF16AdamW, *(getattr(torch.optim, name) for name in _ELEMENTWISE_OPTIMIZERS))):
        name = type(optimizer).__name__ + " of bitsandbytes" * quantized_optimizers.is_bitsandbytes(optimizer)
        raise InputError(
            f"{setting} with the optimizer {name} is refused: a rank has only part of each weight. "
            f"Use one of torch's {', '.join(_ELEMENTWISE_OPTIMIZERS)}."
        )


@dataclass
class LossScale:
    """Keeps small gradients from vanishing in float16. It follows the summed gradient, so all ranks skip alike."""

    value: float = 2.0**16
    clean_updates: int = 0

    def observe(self, *, overflowed: bool) -> None:
        self.clean_updates = 0 if overflowed else self.clean_updates + 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
        elif self.clean_updates == _SCALE_GROWTH_INTERVAL:
            self.value, self.clean_updates = self.value * 2, 0


class OptimizerState(TypedDict):
    """torch's state dicts, with weights' names for their indices, so that any engine can load them."""

    weights: dict[str, dict[str, object]]
    groups: list[dict[str, Any]]
    scheduler: dict[str, object]


@dataclass(eq=False)
class OptimizerWrapper:
    """An optimizer and its scheduler. Every rank gets the same gradient norm, and so makes the same decisions."""

    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        names = {weight: name for name, weight in self.model.named_parameters()}
        optimized = [weight for group in self.optimizer.param_groups for weight in group["params"]]
        if any(weight not in names for weight in optimized):
            raise InputError("The optimizer holds weights that are not the model's. Make it from the model you pass.")
        self._names = [names[weight] for weight in optimized]
        if missing := sorted({name for weight, name in names.items() if weight.requires_grad} - set(self._names)):
            advice = f"such as {missing[0]}. Add any adapter or value head first, and then make the optimizer."
            if not any(weight.requires_grad for weight in optimized):
                raise InputError(f"The optimizer holds none of the weights that train, {advice}")
            logger.warning(f"The optimizer lacks {count(len(missing), 'trainable weight')}, {advice}")

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def follows_metric(self) -> bool:
        return type(self.scheduler).__name__ in _METRIC_SCHEDULERS

    def clip_grad_norm(self) -> float | None:
        """Clip the gradient, and return its norm before clipping. None if there is no gradient."""
        gradients = [local_tensor(weight.grad) for weight in self.model.parameters() if weight.grad is not None]
        if not gradients:
            return None
        norm = self._total_norm(gradients).item()
        if self.max_grad_norm and 0 < self.max_grad_norm < norm + 1e-6 < math.inf:
            torch._foreach_mul_(gradients, self.max_grad_norm / (norm + 1e-6))
        return norm

    def step(self) -> None:
        self.optimizer.step()

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def step_scheduler(self) -> None:
        """Call it after a skipped update too: the learning rate follows the step's number."""
        if not self.follows_metric:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                self.scheduler.step()

    def observe_metric(self, metric: float) -> None:
        """Pass an evaluation's metric to a scheduler that follows one."""
        if self.follows_metric:
            cast(ReduceLROnPlateau, self.scheduler).step(metric)

    def state_dict(self) -> OptimizerState:
        state = self.optimizer.state_dict()
        groups = [
            {**group, "params": [self._names[index] for index in group["params"]]} for group in state["param_groups"]
        ]
        return {
            "weights": {self._names[index]: weight_state for index, weight_state in state["state"].items()},
            "groups": groups,
            "scheduler": self.scheduler.state_dict(),
        }

    def require_same_kind(self, state: OptimizerState) -> None:
        """Raise if the keys of a saved `state` show that another class of optimizer or scheduler wrote it."""
        saved, current = state["groups"][0], self.optimizer.param_groups[0]
        # Other libraries' optimizers may add settings as they run.
        keys = {*current, *saved} if type(self.optimizer).__module__.startswith("torch.optim") else set(current)
        optimizer_keys = sorted(key for key in keys - {"param_names"} if (key in current) != (key in saved))
        if current.get("decoupled_weight_decay") != saved.get("decoupled_weight_decay"):  # AdamW against Adam
            optimizer_keys.append("decoupled_weight_decay")
        scheduler_keys = [key for key in self.scheduler.state_dict() if key[0] != "_" and key not in state["scheduler"]]
        for part, differing in (("optimizer", optimizer_keys), ("scheduler", scheduler_keys)):
            if differing:
                raise InputError(
                    f"The checkpoint's {part} is not this run's {type(getattr(self, part)).__name__}: they differ in "
                    f"{differing[0]}. Use the same one, or start a new run by passing the checkpoint as the model."
                )

    def load_state_dict(self, state: OptimizerState) -> None:
        if [name for group in state["groups"] for name in group["params"]] != self._names:
            raise InputError("The checkpoint's optimizer holds other weights than this run's. Train the same ones.")
        indices = {name: index for index, name in enumerate(self._names)}
        groups = [{**group, "params": [indices[name] for name in group["params"]]} for group in state["groups"]]
        weight_states = {}
        for name, saved in state["weights"].items():
            weight = self.model.get_parameter(name)
            weight_states[indices[name]] = {key: _load_value(weight, value) for key, value in saved.items()}
        state_dict: dict[str, object] = {"state": weight_states, "param_groups": groups}
        if quantized_optimizers.is_bitsandbytes(self.optimizer):
            quantized_optimizers.load_state_dict(self.optimizer, state_dict)
        else:
            self.optimizer.load_state_dict(state_dict)
        self.scheduler.load_state_dict(state["scheduler"])
        if isinstance(self.scheduler, LambdaLR):
            # The saved rate belongs to the old schedule, if the run has been made longer.
            for group, factor in zip(self.optimizer.param_groups, self.scheduler.lr_lambdas, strict=True):
                group["lr"] = group["initial_lr"] * factor(self.scheduler.last_epoch)

    def _total_norm(self, gradients: list[Tensor]) -> Tensor:
        if all(gradient.element_size() >= 4 for gradient in gradients):
            return torch.nn.utils.get_total_norm(gradients)
        chunks = [chunk for gradient in gradients for chunk in gradient.reshape(-1).split(_NORM_CHUNK_SIZE)]
        return torch.stack([torch.linalg.vector_norm(chunk, dtype=torch.float32) for chunk in chunks]).norm()


def _load_value(weight: Tensor, value: object) -> object:
    """This rank's part of one entry of a weight's saved state. It is a copy, since the file is mapped."""
    return tree_map_only(Tensor, Tensor.clone, shard_like(weight, value) if isinstance(value, Tensor) else value)
