"""What trainers that sample their own data share: reward functions, the sampler, and a vLLM server."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast import guard
from abreast.callbacks.completion_log import CompletionLog
from abreast.collector import Collector
from abreast.configs.base import Config
from abreast.configs.online import OnlineConfig
from abreast.data.prompts import Prompt, PromptPreprocessor
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loader import DataLoader
from abreast.log import logger
from abreast.model import loading
from abreast.model.introspection import context_limit, vocab_size
from abreast.model.network import Policy
from abreast.model.routing import find_routers
from abreast.model.tokenizer import load_tokenizer
from abreast.model.whole_logits import has_virtual_tokens
from abreast.parallel.engine import replicate
from abreast.ranks.sync import require_same
from abreast.rollout.generator import Generator, LocalGenerator
from abreast.rollout.retrying import RetryingGenerator
from abreast.rollout.reward_model import RewardModel
from abreast.rollout.rewards import RewardManager
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.sources import RolloutFuncSource, SingleTurnSource, Source
from abreast.rollout.user_calls import UserFunction
from abreast.trainers import setup
from abreast.trainers.attributes import REF_MODEL, Fixed, settings
from abreast.trainers.base import Dataset, EvalDataset, Optimizers, Trainer
from abreast.trainers.setup import ModelOrName

if TYPE_CHECKING:
    from peft import PeftConfig

    from abreast.weight_sync import WeightSync

T = TypeVar("T")
RewardFuncs = UserFunction | ModelOrName | Sequence[UserFunction | ModelOrName]
RewardTokenizers = PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None]
# Gets the prompts and the trainer. See docs/tools.md.
RolloutFunc = Callable[[list[Any], Any], dict[str, Any]]


@settings(fixed="num_generations")
class OnlineTrainer(Trainer[Prompt]):
    """The base of a trainer on prompts and rewards. Its algorithm gets prompts, and passes them to `context.rollout`.

    A subclass sets `config_class` and implements `create_algorithm`. See docs/extending.md.
    """

    config_class = OnlineConfig
    args: OnlineConfig
    rollout_func: RolloutFunc | None = None
    _sends_weights_in_background: ClassVar[bool] = False

    ref_model = REF_MODEL
    generation_config = Fixed(lambda self: self._sampling_params(), "Set generation_kwargs in the config.")
    reward_funcs = Fixed(lambda self: tuple(self._rewards.functions), "Pass them all at first, and set reward_weights.")
    reward_processing_classes = Fixed(
        lambda self: tuple(getattr(reward, "tokenizer", None) for reward in self._rewards.functions),
        "Pass them to the constructor.",
    )

    def __init__(
        self,
        model: ModelOrName,
        reward_funcs: RewardFuncs | None,
        args: OnlineConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: RewardTokenizers | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
    ) -> None:
        self._reward_funcs: list[UserFunction | ModelOrName] = _as_list(reward_funcs)
        self._reward_tokenizers: list[PreTrainedTokenizerBase | None] = _as_list(reward_processing_classes)
        self._weight_sync: WeightSync | None = None
        super().__init__(
            model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
        )

    @property
    def reward_weights(self) -> torch.Tensor:
        """[function]. A callback may set it, or change it in place."""
        return self._reward_weights

    @reward_weights.setter
    def reward_weights(self, value: Sequence[float] | torch.Tensor) -> None:
        weights, names = torch.as_tensor(value, dtype=torch.float64), self._rewards.names
        if weights.shape != (len(names),) or not weights.isfinite().all():
            raise InputError(f"reward_weights={weights.tolist()} is refused. Give a number for each of {names}.")
        self._reward_weights.copy_(weights)

    def _read_live_settings(self) -> dict[str, object]:
        return {**super()._read_live_settings(), "reward_weights": self.reward_weights.tolist()}

    def _change_setting(self, field: str, value: Any) -> None:
        if field == "reward_weights":
            self.reward_weights = value
        else:
            super()._change_setting(field, value)

    def _check_config(self, args: Config) -> None:
        if args.needs_reference and hasattr(self._engine, "policy") and self._reference is None:
            raise InputError("Raising beta is refused: the trainer was made with beta=0, and so kept no reference.")

    def _configure(self) -> None:
        args, tokenizer = self.args, self.processing_class
        if args.use_vllm and not args.on_server:
            logger.info("vllm_mode='colocate' is served by the built-in sampler, on the weights that train.")
        self._rewards = RewardManager(self._load_reward_functions(), guard.watch)
        if not self._rewards.functions and self._needs_rewards:
            raise InputError("reward_funcs is missing. Pass a function, a reward model, or a list of them.")
        names = self.reward_func_names = self._rewards.names
        require_same("compare the reward functions", {"reward_funcs": names}, "Give every rank the same ones.")
        # Functions beyond the config's weights, such as an environment's own, have a weight of 1.
        weights = [*(args.reward_weights or ()), *[1.0] * len(names)][: len(names)]
        self._reward_weights = torch.tensor(weights, dtype=torch.float64)
        self._completion_log = CompletionLog(args.log_completions, args.log_multimodal)
        self.add_callback(self._completion_log)
        turn_ends = Encoder(tokenizer).stop_tokens(args.mapping("chat_template_kwargs"))
        self._stop_tokens = loading.add_stop_tokens(self._trained_model, tokenizer.eos_token_id, *turn_ends)

    @property
    def _needs_rewards(self) -> bool:
        return True

    def _load_reward_functions(self) -> list[UserFunction]:
        sources = self._reward_funcs
        tokenizers = self._reward_tokenizers or [None] * len(sources)
        for name, values in (("reward_weights", self.args.reward_weights), ("reward_processing_classes", tokenizers)):
            if values is not None and len(values) != len(sources):
                raise InputError(
                    f"{name} has {len(values)} entries for {len(sources)} reward functions. Give one for each."
                )
        return [self._load_reward_function(*pair) for pair in zip(sources, tokenizers, strict=True)]

    def _load_reward_function(
        self, source: UserFunction | ModelOrName, tokenizer: PreTrainedTokenizerBase | None
    ) -> UserFunction:
        args = self.args
        load_options: dict[str, object] = {"trust_remote_code": args.trust_remote_code}
        if isinstance(source, str | os.PathLike):
            name, dtype = os.fspath(source), args.mapping("model_init_kwargs").get("dtype") or "float32"
            model = loading.load_reward_model(name, {**load_options, "dtype": dtype})
        elif isinstance(source, torch.nn.Module) and hasattr(source, "config"):  # also a PeftModel
            name, model = "", cast(PreTrainedModel, source)
        elif callable(source):
            return source
        else:
            raise InputError(
                f"reward_funcs holds a {type(source).__name__}. Pass functions, reward models or their names."
            )
        replicate(model, self._engine.device)
        tokenizer = load_tokenizer(tokenizer, name or model, model, load_options)
        reward_model = RewardModel(
            model, tokenizer, args.per_device_eval_batch_size, args.mapping("chat_template_kwargs"), name
        )
        reward_model.retries = self._engine.recovery.local
        return reward_model

    def _probe(self, model: PreTrainedModel, dtype: torch.dtype) -> Policy:
        policy = setup.probe_policy(model, dtype, torch.float32 if self.args.cast_lm_head_to_fp32 else None)
        if self.args.on_server and has_virtual_tokens(model):
            raise InputError("A vLLM server is refused with an adapter that adds or watches tokens. Use LoRA.")
        if self.args.cast_lm_head_to_fp32 and policy.head.linear is None:
            raise InputError(
                "cast_lm_head_to_fp32=True is refused: this model's output layer is not a plain linear one."
            )
        return replace(
            policy, temperature=self._sampling_params().temperature, sampler_routing=self.args.sampler_routing()
        )

    def _check_sampler_routing(self) -> None:
        policy = self._policy
        obstacles = {
            "the model has no routers that choose their experts by topk": not find_routers(policy.model),
            "the model takes the padded path": not policy.packed,
            "a vLLM server or rollout_func does the sampling": self.args.on_server or self.rollout_func,
            "torch_compile is on": self.args.torch_compile,
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), None):
            raise InputError(f"routing_replay and log_routing_mismatch are refused: {reason}.")

    @property
    def _policy(self) -> Policy:
        policy = super()._policy
        assert isinstance(policy, Policy)
        return policy

    def _create_preprocessor(self, *, evaluation: bool) -> PromptPreprocessor:
        encoder, model = None if self.rollout_func else Encoder(self.processing_class), self._trained_model
        template_options = self.args.mapping("chat_template_kwargs")
        checks = tuple(reward.prompt_check() for reward in self._rewards.functions if isinstance(reward, RewardModel))
        return PromptPreprocessor(encoder, vocab_size(model), context_limit(model), template_options, checks=checks)

    def _shuffles(self, loader: DataLoader[Prompt]) -> bool:
        return bool(self.args.shuffle_dataset) and self.args.train_sampling_strategy != "sequential"

    def _identity(self) -> dict[str, object]:
        in_flight = {"max_rows_in_flight": self.args.max_rows_in_flight} if self.args.full_determinism else {}
        rewards = {"reward_funcs": self.reward_func_names, "trainer.reward_weights": self.reward_weights.tolist()}
        return {**super()._identity(), **rewards, **in_flight}

    def _create_collector(self) -> Collector:
        args, policy, tokenizer = self.args, self._policy, self.processing_class
        if policy.sampler_routing:
            self._check_sampler_routing()
        # The policy's temperature, in case the config has been changed since that was set.
        params = self._sampling_params(temperature=policy.temperature)
        server = self._connect() if args.on_server else None
        source, log = self._create_source(params), self._completion_log
        return Collector(args, self._engine, policy, source, self._rewards, tokenizer, log, server, self.reward_weights)

    def _create_source(self, params: SamplingParams) -> Source:
        if not (rollout_func := self.rollout_func):
            return SingleTurnSource(self._create_generator(params), runs_the_model=not self.args.on_server)
        if self.args.vllm_structured_outputs_regex:
            raise InputError("vllm_structured_outputs_regex is refused with rollout_func, which does the sampling.")
        end_tokens = {*params.stop_tokens, self.processing_class.pad_token_id}
        return RolloutFuncSource(lambda prompts: rollout_func(prompts, self), end_tokens, guard.watch)

    def _create_generator(self, params: SamplingParams) -> Generator:
        if self._weight_sync:
            return self._weight_sync.generator(params, self.args.max_rows_in_flight)
        generator = LocalGenerator(params, self.args.max_rows_in_flight, guard.advance)
        return RetryingGenerator(generator, self._engine.recovery.local)

    def _sampling_params(self, **overrides: Any) -> SamplingParams:
        model = self._trained_model
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        if not (self.args.max_completion_length or positions):
            raise InputError("max_completion_length=None is refused: this model states no length of its own. Set one.")
        overrides = {"tokenizer": self.processing_class, **overrides}
        return self.args.sampling(self._stop_tokens, context_limit(model), positions or 1, **overrides)

    def _connect(self) -> "WeightSync":
        """Find the server, when it is first needed. All ranks call it together."""
        from abreast.weight_sync import WeightSync  # only a run with a server needs the HTTP client

        if self._weight_sync is None:
            self._weight_sync = WeightSync(
                self.args,
                self._engine,
                self._policy,
                self.processing_class,
                in_background=self._sends_weights_in_background,
            )
        return self._weight_sync


def _as_list(value: T | Sequence[T] | None) -> list[T]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]  # type: ignore[list-item]
