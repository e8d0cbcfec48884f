"""GRPO on the one loop."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from abreast.data.prompts import Prompts
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop.engine import Engine
from abreast.loop.step import Method
from abreast.model import loading
from abreast.model.policy import Policy
from abreast.model.reference import Reference
from abreast.objectives.entropy import Bonus
from abreast.trainers import setup
from abreast.trainers.config import Sizes
from abreast.trainers.grpo.config import GRPOConfig
from abreast.trainers.grpo.method import GRPO, Carried
from abreast.trainers.online.completion_log import CompletionLog
from abreast.trainers.online.judges import make_judges
from abreast.trainers.online.rollouts import Collector
from abreast.trainers.trainer import Trainer


class GRPOTrainer(Trainer):
    """Samples a group of completions for each prompt, and moves the model towards the better ones.

    The arguments are those of TRL's `GRPOTrainer`. A data set may also be a list of dicts.
    """

    _config = GRPOConfig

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
        self.rollout_func, self.num_generations = rollout_func, self.args.num_generations
        self._judges = make_judges(reward_funcs, reward_processing_classes, self.args)
        self.reward_func_names = self._judges.names
        self._sampling = self._settle_sampling()
        self._carried = Carried(Bonus(self.args.entropy_coef))
        self._completion_log = CompletionLog() if self.args.log_completions else None
        if self._completion_log:
            self.add_callback(self._completion_log)
        self._prepare(train_dataset, eval_dataset, peft_config)

    @property
    def ref_model(self) -> Any:
        """The reference, or None where `beta` is 0."""
        return self._reference and self._reference.policy.model

    def _settle_sampling(self) -> Any:
        stops = loading.stop_tokens(
            self.model, self.processing_class.eos_token_id, Encoder(self.processing_class).end_of_turn()
        )
        longest = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if not (self.args.max_completion_length or longest):
            raise InputError("max_completion_length=None is refused: this model states no length of its own. Set one.")
        return self.args.sampling(stops, loading.context_limit(self.model), longest or 1)

    def _make_policy(self) -> Policy:
        policy = setup.make_policy(self.model, self.args, head_in_float32=self.args.cast_lm_head_to_fp32)
        if self.args.cast_lm_head_to_fp32 and policy.head is None:
            raise InputError(
                "cast_lm_head_to_fp32=True is refused: this model's output layer is not a plain linear one."
            )
        if policy.dropout and self.args.disable_dropout:
            logger.info("Dropout is off, so that sampler and policy agree. disable_dropout=False turns it on.")
        dropout = policy.dropout and not self.args.disable_dropout
        policy = dataclasses.replace(policy, temperature=self._sampling.temperature, dropout=dropout)
        self._reference = Reference(policy) if self.args.beta else None
        return policy

    def _recipe(self, *, evaluation: bool) -> Prompts:
        encoder = None if self.rollout_func else Encoder(self.processing_class)
        return Prompts(
            encoder, loading.vocabulary(self.model), self._sampling.context, self.args.mapping("chat_template_kwargs")
        )

    def _shuffles(self) -> bool:
        return bool(self.args.shuffle_dataset) and self.args.train_sampling_strategy != "sequential"

    def _evaluation_items(self, sizes: Sizes) -> int:
        return sizes.items

    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"reward_funcs": self.reward_func_names}
        if self._reference and not self.args.sync_ref_model:
            facts["the reference (the model that the run started from)"] = self._reference.origin
        if self.args.full_determinism:
            facts["max_rows_in_flight"] = self.args.max_rows_in_flight
        return facts

    def _method(self, engine: Engine, sizes: Sizes) -> Method:
        args = self.args
        collector = Collector(
            engine.policy,
            self.processing_class,
            self._sampling,
            self._judges,
            args.max_rows_in_flight,
            cohort_rows=args.per_device_train_batch_size if args.full_determinism else None,
            passes_columns=not args.remove_unused_columns,
            rollout_func=self.rollout_func and functools.partial(_call, self.rollout_func, self),
        )
        return GRPO(
            args, engine, collector, self._reference, sizes.step, self._carried, self._callbacks, self._completion_log
        )


def _call(rollout_func: Callable[..., Any], trainer: GRPOTrainer, prompts: list[Any]) -> Any:
    return rollout_func(prompts, trainer)
