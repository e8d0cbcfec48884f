"""GRPO on the one loop."""

from collections.abc import Callable
from typing import Any

from abreast.trainers import setup
from abreast.trainers.grpo.config import GRPOConfig
from abreast.trainers.grpo.method import GRPO
from abreast.trainers.online.trainer import OnlineTrainer


class GRPOTrainer(OnlineTrainer):
    """Samples a group of completions for each prompt, and moves the model towards the better ones.

    The arguments are those of TRL's `GRPOTrainer`. A data set may also be a list of dicts.
    """

    _config, _kind = GRPOConfig, GRPO

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: None = None,
        rollout_func: Callable[[list[Any], "GRPOTrainer"], dict[str, Any]] | None = None,
        environment_factory: None = None,
    ) -> None:
        setup.refuse_arguments(
            "tool calling is not built. Use rollout_func", tools=tools, environment_factory=environment_factory
        )
        super().__init__(model, args, processing_class, callbacks, optimizers, quantization_config)
        self.rollout_func = rollout_func
        self._take_rewards(reward_funcs, reward_processing_classes)
        self._prepare(train_dataset, eval_dataset, peft_config)
