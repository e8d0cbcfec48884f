"""`GRPOTrainer` and `RLOOTrainer`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast import user_code
from abreast.algorithms.grpo import GRPO
from abreast.algorithms.hooks import AdvantageFn, LossFn
from abreast.algorithms.rloo import RLOO
from abreast.configs.grpo import GRPOConfig, RLOOConfig
from abreast.errors import InputError
from abreast.log import logger
from abreast.objectives import PolicyTokens
from abreast.rollout.tool_registry import EnvironmentFactory
from abreast.rollout.user_calls import UserFunction
from abreast.trainers import setup
from abreast.trainers.attributes import settings
from abreast.trainers.base import Dataset, EvalDataset, Optimizers
from abreast.trainers.grpo_masks import GRPOMasks
from abreast.trainers.online import OnlineTrainer, RewardFuncs, RewardTokenizers, RolloutFunc
from abreast.trainers.setup import ModelOrName
from abreast.trainers.tools import ToolTrainer

if TYPE_CHECKING:
    from peft import PeftConfig

_TOKEN_WEIGHTED = ("bnpo", "cispo", "dapo", "dr_grpo")
_BUILTIN_LOSS_FIELDS = (
    *("importance_sampling_level", "epsilon", "epsilon_high", "delta", "sapo_temperature_pos", "sapo_temperature_neg"),
    *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
)
_LIVE = "beta epsilon_low epsilon_high mask_truncated_completions"
# The sampler, the policy and the loader are built from these.
_FIXED = """
    temperature top_p top_k min_p repetition_penalty generation_kwargs max_completion_length chat_template_kwargs
    num_generations_eval num_iterations shuffle_dataset log_completions log_unique_prompts num_completions_to_print
    use_vllm vllm_mode use_transformers_continuous_batching
"""


@settings(
    live=f"{_LIVE} loss_type importance_sampling_level scale_rewards top_entropy_quantile off_policy_mask_threshold "
    "entropy_coef",
    fixed=f"{_FIXED} multi_objective_aggregation max_tool_calling_iterations use_adaptive_entropy",
)
class GRPOTrainer(ToolTrainer, GRPOMasks):
    """Samples a group of completions for each prompt, and moves the model towards the better ones.

    The arguments are those of TRL's `GRPOTrainer`. A data set may also be a list of dicts. `loss_fn` gives the policy
    loss of each token, and `advantage_fn` the advantages from the rewards: see docs/extending.md.
    """

    config_class = GRPOConfig
    args: GRPOConfig
    _takes_images = True
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: ModelOrName,
        reward_funcs: RewardFuncs | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: EvalDataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: RewardTokenizers | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: QuantizationConfigMixin | None = None,
        peft_config: "PeftConfig | None" = None,
        tools: list[UserFunction] | None = None,
        rollout_func: RolloutFunc | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
        *,
        loss_fn: LossFn[PolicyTokens] | None = None,
        advantage_fn: AdvantageFn | None = None,
    ) -> None:
        if rollout_func:
            setup.refuse_arguments(
                "rollout_func writes whole completions", tools=tools, environment_factory=environment_factory
            )
        setup.require_callable(loss_fn=loss_fn, advantage_fn=advantage_fn)
        self.rollout_func, self._loss_fn, self._advantage_fn = rollout_func, loss_fn, advantage_fn
        self._tool_functions, self._environment_factory = tools, environment_factory
        super().__init__(
            model,
            reward_funcs,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
        )

    def create_algorithm(self) -> GRPO:
        external_sampler = self.args.on_server or self.rollout_func is not None
        return GRPO(
            self.args, self._sampling_params().max_new_tokens, external_sampler, self._loss_fn, self._advantage_fn
        )

    def _configure(self) -> None:
        args = self.args
        if self._advantage_fn and args.multi_objective_aggregation != "sum_then_normalize":
            raise InputError(
                f"multi_objective_aggregation={args.multi_objective_aggregation!r} is refused with advantage_fn, "
                "which gets the weighted sum of the rewards."
            )
        super()._configure()
        if args.importance_sampling_level == "sequence" and args.loss_type in _TOKEN_WEIGHTED and not self._loss_fn:
            logger.warning(
                f"importance_sampling_level='sequence' is not GSPO under loss_type={args.loss_type!r}, which weighs "
                "each completion by its length. For GSPO, set loss_type='grpo'."
            )
        if self._loss_fn:
            self._log_no_effect("loss_fn takes the place of the built-in policy loss", *_BUILTIN_LOSS_FIELDS)
        if self._advantage_fn:
            self._log_no_effect("advantage_fn computes the advantages", "scale_rewards")

    def _change_setting(self, field: str, value: object) -> None:
        replaced = {
            **dict.fromkeys(_BUILTIN_LOSS_FIELDS, self._loss_fn and "loss_fn"),
            "scale_rewards": self._advantage_fn and "advantage_fn",
            "entropy_coef": self.args.use_adaptive_entropy and "use_adaptive_entropy",
        }
        if replaced.get(field):
            raise InputError(f"Changing {field} is refused: it would have no effect, because of {replaced[field]}.")
        super()._change_setting(field, value)

    def _identity(self) -> dict[str, object]:
        return {
            **super()._identity(),
            "loss_fn": self._loss_fn and user_code.name_of(self._loss_fn),
            "advantage_fn": self._advantage_fn and user_code.name_of(self._advantage_fn),
        }


@settings(live=f"{_LIVE} normalize_advantages reward_clip_range", fixed=_FIXED)
class RLOOTrainer(OnlineTrainer):
    """Samples a group of completions for each prompt, and compares each with the others.

    The arguments are those of TRL's `RLOOTrainer`. A data set may also be a list of dicts.
    """

    config_class = RLOOConfig
    args: RLOOConfig
    _takes_images = True

    def create_algorithm(self) -> RLOO:
        return RLOO(self.args)
