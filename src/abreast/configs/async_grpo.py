"""The settings of asynchronous GRPO."""

from dataclasses import dataclass

from abreast.configs import options
from abreast.configs.grpo import ToolConfig
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.objectives.importance import ImportanceCorrection
from abreast.ranks import world

_ALIASES = {"token_budget": "max_tokens_per_micro_batch", "max_concurrent_rollouts": "max_rows_in_flight"}
_BOUNDS = ("vllm_importance_sampling_clip_min", "vllm_importance_sampling_clip_max")


@dataclass(repr=False)
class AsyncGRPOConfig(ToolConfig):
    """`TrainingArguments`, with the fields of TRL's `AsyncGRPOConfig`."""

    _MIN_GENERATIONS = 2

    max_staleness: int = option(4, "The lag: by how many steps the weights that sample may trail those that train.")
    weight_sync_steps: int = option(1, "Steps between the versions of the weights that sample.")
    rollout_processes: int = option(0, "How many of the job's last ranks generate, and do not train.", Use.FREE)
    overlap_rewards: bool = option(True, "Call reward functions on a thread, while other work goes on.", Use.FREE)

    score_centering: bool = option(True, "Center each token's score under the sampler, in place of clipping.")
    num_sampler_logprobs: int = option(8, "How many of the sampler's likeliest tokens that centering goes by.")
    vllm_importance_sampling_clip_min: float = option(0.5, "A token whose ratio to the sampler is smaller is masked.")
    vllm_importance_sampling_clip_max: float = option(5.0, "So is one whose ratio is greater.")
    epsilon: float = option(0.2, "Without score_centering, how far below 1 the ratio may go.")
    epsilon_high: float | None = option(None, "How far above. By default epsilon.")

    token_budget: int | None = option(None, "Another name for max_tokens_per_micro_batch.", Use.FREE)
    max_concurrent_rollouts: int | None = option(None, "Another name for max_rows_in_flight.", Use.FREE)
    dtype: str | None = option(None, "The dtype to load the model in, unless model_init_kwargs has one.", Use.FREE)
    rollout_worker_timeout: float = option(300.0, "ddp_timeout is the deadline of every rank", Use.UNNEEDED)

    use_vllm: bool = option(False, "Generate on a vLLM server. vllm_server_base_url alone does that too.")
    vllm_mode: str = option("server", "Only 'server'.")
    vllm_server_timeout: float = option(1800.0, "Seconds that the server may take to start, or be silent.", Use.FREE)
    vllm_group_port: int = option(51216, "weights reach the server through vllm_weights_dir", Use.UNNEEDED)
    max_completion_length: int | None = option(2048, "The most tokens in a completion, over all its turns.")
    logging_steps: float = option(1, "Steps between log entries, or a share of the run.", Use.FREE)
    lr_scheduler_type: str = option("constant", "The learning rate's schedule.")

    def __post_init__(self) -> None:
        for alias, name in _ALIASES.items():
            if (value := getattr(self, alias)) is not None:
                options.within(self, alias, 1, whole=True)
                if options.non_default(self, name) and getattr(self, name) != value:
                    raise InputError(f"{alias} and {name} name one setting. Give only one of them.")
                setattr(self, name, value)
        super().__post_init__()
        if self.dtype is not None:
            options.one_of(self, "dtype", "auto", "bfloat16", "float16", "float32")
            self.model_init_kwargs = {"dtype": self.dtype, **self.mapping("model_init_kwargs")}

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def on_server(self) -> bool:
        return self.use_vllm or bool(self.vllm_server_base_url)

    def validate(self) -> None:
        super().validate()
        options.one_of(self, "vllm_mode", "server")
        for name, least in (("max_staleness", 0), ("weight_sync_steps", 1), ("rollout_processes", 0)):
            options.within(self, name, least, whole=True)
        options.within(self, "num_sampler_logprobs", int(self.score_centering), whole=True)
        for name in (*_BOUNDS, "epsilon", "epsilon_high"):
            options.within(self, name, 0)
        if self.vllm_importance_sampling_clip_min >= self.vllm_importance_sampling_clip_max:
            raise InputError("vllm_importance_sampling_clip_min is refused: it must be below the clip_max.")
        if self.weight_sync_steps > self.max_staleness + 1:
            raise InputError(
                f"weight_sync_steps={self.weight_sync_steps} is refused with max_staleness={self.max_staleness}: some "
                f"batches would have no weights within the lag. "
                f"Set max_staleness to {self.weight_sync_steps - 1} or more."
            )
        if self.rollout_processes and self.on_server:
            raise InputError("rollout_processes is refused with a vLLM server, which does the generating. Choose one.")
        if self.rollout_processes and (self.fsdp or self.deepspeed):
            raise InputError(
                f"rollout_processes is refused with {'fsdp' if self.fsdp else 'deepspeed'}, which shards over all "
                "ranks. Generate on a vLLM server, or in turn."
            )

    def unneeded(self) -> dict[str, str]:
        reasons = {name: reason for name, reason in super().unneeded().items() if name not in _BOUNDS}
        if self.score_centering:
            names = options.non_default(self, "epsilon", "epsilon_high")
            return reasons | dict.fromkeys(names, "score_centering clips nothing, and only clip_ratio goes by it")
        return reasons | dict.fromkeys(options.non_default(self, "num_sampler_logprobs"), "score_centering is off")

    def correction(self) -> ImportanceCorrection:
        return ImportanceCorrection("token_mask", *(getattr(self, name) for name in _BOUNDS))

    def _unpinned_batch_size(self) -> int:
        training_ranks = max(world.job_size() - self.rollout_processes, 1)
        return self.per_device_train_batch_size * self.gradient_accumulation_steps * training_ranks
