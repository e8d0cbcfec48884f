"""The settings of PPO."""

import math
import os
from dataclasses import dataclass
from typing import Any, ClassVar

from abreast.configs import options
from abreast.configs.base import Sizes
from abreast.configs.online import PolicyGradientConfig
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.objectives.ppo import KL_PENALTIES
from abreast.ranks import world

_ONE_BATCH = "a PPO step samples one batch, and ppo_epochs says how often it is trained on"
_NOTE = "A note for the tracker, and for the script."


@dataclass(repr=False)
class PPOConfig(PolicyGradientConfig):
    """The fields of TRL 0.11's `PPOConfig`, and for `train` those of the other online trainers."""

    _MIN_GENERATIONS: ClassVar[int] = 1

    model_name: str = option("gpt2", "The model to load where the trainer is given none.", Use.FREE)
    seed: int = option(0, "Seeds the order of the data, sampling and the global generators.")
    learning_rate: float = option(1.41e-5, "The learning rate.")
    lr_scheduler_type: str = option("constant", "How the rate changes over `train`.")
    max_grad_norm: float | None = option(None, "Clip the gradient to this norm.")  # type: ignore[assignment]
    num_generations: int = option(1, "Completions for each prompt, in `train`.")

    batch_size: int = option(128, "Samples in a step, per process.", Use.FREE)
    mini_batch_size: int | None = option(
        None, "Samples in an update: per process, or in all with global_batch_size. By default the batch.", Use.FREE
    )
    forward_batch_size: int | None = option(None, "Samples in a forward pass, and by default in an update.", Use.FREE)
    ppo_epochs: int = option(4, "How often each sample is trained on.")
    steps: int = option(20000, "Samples per process that a script means to train on. Gives total_ppo_epochs.", Use.FREE)

    kl_penalty: str = option("kl", "'kl', 'abs', 'mse', or 'full' for the KL over the whole vocabulary.")
    init_kl_coef: float = option(0.2, "Weight of the penalty at the start.")
    adap_kl_ctrl: bool = option(True, "Adjust that weight to hold the KL at `target`.")
    target: float = option(6.0, "KL per response, in nats.")
    horizon: float = option(10000.0, "Samples over which the weight moves by a fifth.")
    early_stopping: bool = option(False, "End a step after an epoch whose policy KL passes 1.5 times target_kl.")
    target_kl: float = option(1.0, "See early_stopping.")

    gamma: float = option(1.0, "The discount.")
    lam: float = option(0.95, "GAE's lambda.")
    cliprange: float = option(0.2, "How far from 1 the ratio may go.")
    cliprange_value: float = option(0.2, "How far a value may move.")
    vf_coef: float = option(0.1, "Weight of the value loss.")
    ratio_threshold: float = option(10.0, "Skip an update whose mean ratio is above this.")
    use_score_scaling: bool = option(False, "Divide scores by their running standard deviation.")
    use_score_norm: bool = option(False, "With use_score_scaling, also take their running mean off.")
    score_clip: float | None = option(None, "Clip scores to this size, after scaling.")
    whiten_rewards: bool = option(False, "Give the rewards per token a variance of 1.")

    log_with: str | None = option(None, "Another name for report_to.", Use.FREE)
    tracker_project_name: str | None = option(None, "The tracker's project.", Use.FREE)
    tracker_kwargs: dict[str, Any] | str | None = option(None, "Under 'wandb', arguments for wandb.init.", Use.FREE)
    project_kwargs: dict[str, Any] | str | None = option(None, "Takes TensorBoard's logging_dir.", Use.FREE)
    exp_name: str | None = option(None, _NOTE, Use.FREE)
    task_name: str | None = option(None, _NOTE, Use.FREE)
    query_dataset: str = option("stanfordnlp/imdb", _NOTE, Use.FREE)
    reward_model: str = option("sentiment-analysis:lvwerra/distilbert-imdb", _NOTE, Use.FREE)
    optimize_device_cache: bool = option(False, "Empty the device's cache after each step.", Use.FREE)
    optimize_cuda_cache: bool | None = option(None, "Another name for optimize_device_cache.", Use.FREE)

    dataset_num_proc: int | None = option(None, "the trainer maps no data set", Use.UNNEEDED)
    compare_steps: int = option(1, "a new best reward starts no upload. Use push_to_hub", Use.UNNEEDED)
    push_to_hub_if_best_kwargs: dict[str, Any] | str | None = option(
        None, "a new best reward starts no upload. Use push_to_hub", Use.REFUSED
    )
    accelerator_kwargs: dict[str, Any] | str | None = option(None, "no Accelerator is made. Set bf16 here", Use.REFUSED)
    generation_batch_size: int | None = option(None, _ONE_BATCH, Use.REFUSED)
    steps_per_generation: int | None = option(None, _ONE_BATCH, Use.REFUSED)
    num_iterations: int = option(1, _ONE_BATCH, Use.REFUSED)

    def __post_init__(self) -> None:
        if self.log_with:
            self.report_to = self.log_with
        if self.tracker_project_name:
            self.project = os.environ["WANDB_PROJECT"] = self.tracker_project_name
        if self.forward_batch_size:
            self.per_device_train_batch_size = self.per_device_eval_batch_size = self.forward_batch_size
        if self.optimize_device_cache or self.optimize_cuda_cache:
            self.torch_empty_cache_steps = 1
        super().__post_init__()
        if folder := self.mapping("project_kwargs").get("logging_dir"):
            os.environ["TENSORBOARD_LOGGING_DIR"] = str(folder)

    def validate(self) -> None:
        super().validate()
        for name in ("batch_size", "mini_batch_size", "forward_batch_size", "ppo_epochs"):
            options.within(self, name, 1, whole=True)
        for name in ("gamma", "lam"):
            options.within(self, name, 0, 1)
        for name in ("target", "horizon"):
            options.within(self, name, 1e-12)
        options.one_of(self, "kl_penalty", *KL_PENALTIES, "full")
        for name, known in (("project_kwargs", "logging_dir"), ("tracker_kwargs", "wandb")):
            if unknown := set(self.mapping(name)) - {known}:
                raise InputError(f"{name}: {', '.join(sorted(unknown))} is refused. It takes {known}.")
        if self.use_score_norm and not self.use_score_scaling:
            raise InputError("use_score_norm=True is refused without use_score_scaling=True. Set both.")

    @property
    def total_ppo_epochs(self) -> int:
        return math.ceil(self.steps / self.batch_size)

    @property
    def updates_per_epoch(self) -> int:
        """A count, not a size, so that it is the same however many processes share the samples."""
        update = self.mini_batch_size or self.forward_batch_size
        batch = self.global_batch_size or self.batch_size
        return math.ceil(batch / (update * self.gradient_accumulation_steps)) if update else 1

    def describe(self, sizes: Sizes) -> str:
        pins = {"global_batch_size": sizes.step}
        if update := self.mini_batch_size or self.forward_batch_size:
            pins["mini_batch_size"] = update * (1 if self.global_batch_size else world.size())
        return f"{self._describe_batch(sizes, 'sample')} {self._describe_pins(**pins)}"

    def _check_accumulation(self) -> None:
        """Here it multiplies the mini-batch, not the batch."""

    def _unpinned_batch_size(self) -> int:
        return self.batch_size * world.size()
