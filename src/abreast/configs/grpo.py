"""The settings of GRPO and RLOO."""

from dataclasses import dataclass

from abreast.configs import options
from abreast.configs.online import OnlineConfig, PolicyGradientConfig
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.objectives.policy import LOSS_TYPES


@dataclass(repr=False)
class ToolConfig(OnlineConfig):
    """For methods whose completions may call tools."""

    max_tool_calling_iterations: int | None = option(None, "The most turns in which a completion may call tools.")
    max_concurrent_tools: int = option(
        64, "Tool calls that a process runs at once. At 1 they run on the main thread.", Use.FREE
    )

    def validate(self) -> None:
        super().validate()
        options.within(self, "max_tool_calling_iterations", 0, whole=True)
        options.within(self, "max_concurrent_tools", 1, whole=True)


@dataclass(repr=False)
class GroupConfig(PolicyGradientConfig):
    """For methods that compare the completions of a prompt."""

    dynamic_sampling: bool = option(False, "Drop groups whose rewards are all equal, and sample further prompts.")
    max_sampling_rounds: int = option(10, "The most generation batches that are sampled to fill one.")

    def validate(self) -> None:
        super().validate()
        options.within(self, "max_sampling_rounds", 1, whole=True)

    def unneeded(self) -> dict[str, str]:
        unused = [] if self.dynamic_sampling else options.non_default(self, "max_sampling_rounds")
        return super().unneeded() | dict.fromkeys(unused, "dynamic_sampling is off")


@dataclass(repr=False)
class GRPOConfig(GroupConfig, ToolConfig):
    """`TrainingArguments`, with the fields of TRL's `GRPOConfig`."""

    loss_type: str = option("dapo", f"One of {', '.join(LOSS_TYPES)}.")
    importance_sampling_level: str = option("token", "Take the ratio per 'token' or per 'sequence'.")
    scale_rewards: str = option("group", "Divide advantages by the spread of the 'group', the 'batch', or 'none'.")
    multi_objective_aggregation: str = option("sum_then_normalize", "Or 'normalize_then_sum'.")
    top_entropy_quantile: float = option(1.0, "Apply the policy loss to this share of tokens, those of most entropy.")
    off_policy_mask_threshold: float | None = option(None, "Mask bad completions that have drifted by more than this.")

    epsilon: float = option(0.2, "How far below 1 the ratio may go.")
    epsilon_high: float | None = option(None, "How far above. By default epsilon; for cispo, a cap of 5.")
    delta: float | None = option(None, "A cap on the ratio, also where the advantage is negative.")
    sapo_temperature_pos: float = option(1.0, "sapo's gate, for positive advantages.")
    sapo_temperature_neg: float = option(1.05, "sapo's gate, for the others.")
    vespo_k_pos: float = option(2.0, "vespo's exponent, for advantages that are not negative.")
    vespo_lambda_pos: float = option(3.0, "vespo's decay, for advantages that are not negative.")
    vespo_k_neg: float = option(3.0, "vespo's exponent, for negative advantages.")
    vespo_lambda_neg: float = option(2.0, "vespo's decay, for negative advantages.")

    beta: float = option(0.0, "Weight of the KL to the reference, which is the model as it was given.")
    use_bias_correction_kl: bool = option(True, "Weigh the KL by the importance ratio.")

    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    use_adaptive_entropy: bool = option(False, "Adjust that weight to hold entropy at entropy_target.")
    entropy_target: float = option(0.2, "Mean entropy per token, in nats.")
    entropy_coef_delta: float = option(0.005, "How much the weight moves in a step.")
    entropy_coef_min: float = option(0.0, "Its least value.")
    entropy_coef_max: float = option(1.0, "Its greatest value.")

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "loss_type", *LOSS_TYPES)
        options.one_of(self, "importance_sampling_level", "token", "sequence")
        options.one_of(self, "scale_rewards", "group", "batch", "none")
        options.one_of(self, "multi_objective_aggregation", "sum_then_normalize", "normalize_then_sum")
        options.within(self, "top_entropy_quantile", 0, 1)
        for name in ("beta", "epsilon", "epsilon_high", "delta"):
            options.within(self, name, 0)
        if self.loss_type == "vespo" and (correction := self.correction()) and correction.per_sequence:
            raise InputError(
                f"vllm_importance_sampling_mode={correction.mode!r} is refused: vespo weighs whole sequences itself. "
                "Use 'token_truncate' or 'token_mask'."
            )
        if self.multi_objective_aggregation == "normalize_then_sum" and self.scale_rewards != "group":
            raise InputError(
                f"scale_rewards={self.scale_rewards!r} is refused: normalize_then_sum does its own scaling."
            )

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef or self.use_adaptive_entropy)


@dataclass(repr=False)
class RLOOConfig(GroupConfig):
    """`TrainingArguments`, with the fields of TRL's `RLOOConfig`."""

    num_generations: int = option(2, "Completions for each prompt.")
    beta: float = option(0.05, "Weight of the KL to the reference, which is taken off the reward.")
    epsilon: float = option(0.2, "How far below 1 a completion's ratio may go.")
    epsilon_high: float | None = option(None, "How far above. By default epsilon.")
    normalize_advantages: bool = option(False, "Standardise advantages over the generation batch.")
    reward_clip_range: list[float] | None = option(None, "The least and the greatest total reward.")

    def validate(self) -> None:
        super().validate()
        for name in ("beta", "epsilon", "epsilon_high"):
            options.within(self, name, 0)
        if (bounds := self.reward_clip_range) and (len(bounds) != 2 or bounds[0] > bounds[1]):
            raise InputError(f"reward_clip_range={bounds!r} is refused. Use (least, greatest).")
