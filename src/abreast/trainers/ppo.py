"""`PPOTrainer`, with the step interface of early TRL."""

import itertools
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsFloat, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback

from abreast.algorithms.ppo import PPO, ScoredSample
from abreast.callbacks.display import ENDLESS
from abreast.checkpoint import lock_output_dir
from abreast.configs.ppo import PPOConfig
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.loader import DataLoader
from abreast.metrics import Mean, Moments, report
from abreast.model import loading
from abreast.model.network import Policy
from abreast.model.value_head import AutoModelForCausalLMWithValueHead, create_reference_model
from abreast.parallel.optimizer import create_optimizer
from abreast.ranks import world
from abreast.ranks.collectives import gather_objects
from abreast.ranks.sync import run_on_all_ranks
from abreast.train import Learner, Loop
from abreast.trainers import ppo_inputs, setup
from abreast.trainers.base import Checkpoint, Dataset, EvalDataset
from abreast.trainers.online import OnlineTrainer, RewardFuncs, RewardTokenizers
from abreast.trainers.ppo_inputs import PPODataLoader, Responder, SamplerLogProbs, TokenIds
from abreast.trainers.setup import ModelOrName

if TYPE_CHECKING:
    from peft import PeftConfig

T = TypeVar("T")
Responses = Tensor | list[Tensor]


class PPOTrainer(OnlineTrainer):
    """Call `generate` and `step` from a loop of your own; or pass `reward_funcs` and call `train`, as with GRPO.

    `args`, `processing_class` and `train_dataset` are other names for `config`, `tokenizer` and `dataset`.
    """

    config_class = PPOConfig
    args: PPOConfig
    model: AutoModelForCausalLMWithValueHead  # type: ignore[assignment]
    _algorithm: PPO
    _calls_compute_loss = False

    def __init__(
        self,
        config: PPOConfig | None = None,
        model: AutoModelForCausalLMWithValueHead | ModelOrName | None = None,
        ref_model: AutoModelForCausalLMWithValueHead | ModelOrName | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dataset: Dataset | None = None,
        optimizer: Optimizer | None = None,
        data_collator: Callable[[list[Any]], object] | None = None,
        num_shared_layers: int | None = None,
        lr_scheduler: LRScheduler | None = None,
        training_data_collator: None = None,
        *,
        reward_funcs: RewardFuncs | None = None,
        reward_processing_classes: RewardTokenizers | None = None,
        eval_dataset: EvalDataset | None = None,
        callbacks: list[TrainerCallback] | None = None,
        peft_config: "PeftConfig | None" = None,
        args: PPOConfig | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        train_dataset: Dataset | None = None,
    ) -> None:
        self._own_loop = reward_funcs is None
        setup.refuse_arguments("rows are never padded", training_data_collator=training_data_collator)
        if self._own_loop:
            setup.refuse_arguments(
                "it needs reward_funcs", eval_dataset=eval_dataset, reward_processing_classes=reward_processing_classes
            )
        else:
            setup.refuse_arguments("train() reads the rows itself", data_collator=data_collator)
        if num_shared_layers is not None:
            setup.refuse_arguments("num_shared_layers makes a reference of its own", ref_model=ref_model)
        config = _either(config=config, args=args) or PPOConfig()
        self.dataset = _either(dataset=dataset, train_dataset=train_dataset)
        self._peft_config, self._users_reference, self._num_shared_layers = peft_config, ref_model, num_shared_layers
        self._learner: Learner[Prompt | ScoredSample] | None = None
        self._sampler_log_probs, self._server_is_current = SamplerLogProbs(), False
        super().__init__(
            config.model_name if model is None else model,  # type: ignore[arg-type]
            reward_funcs,
            config,
            None if self._own_loop else self.dataset,
            eval_dataset,
            _either(tokenizer=tokenizer, processing_class=processing_class),
            reward_processing_classes,
            callbacks,
            (optimizer, lr_scheduler),
        )

        self.dataloader = None
        if self._own_loop:
            self._engine.pause(everywhere=True)
            self._update_server()
            if self.dataset is not None:
                self.dataloader = PPODataLoader(self.dataset, data_collator, config, self.current_device)
        self.optimizer = self.optimizer or create_optimizer(self._trained_model, config, None)
        wandb_options = config.mapping("tracker_kwargs").get("wandb")
        if wandb_options and "wandb" in (config.report_to or ()) and not world.rank():
            import wandb

            wandb.init(**{"project": config.tracker_project_name, **wandb_options})

    def create_algorithm(self) -> PPO:
        return PPO(self.args)

    def generate(  # type: ignore[override]
        self,
        query_tensor: TokenIds | Sequence[TokenIds],
        length_sampler: Callable[[], int] | None = None,
        batch_size: int | None = None,
        return_prompt: bool = True,
        generate_ref_response: bool = False,
        **generation_kwargs: Any,
    ) -> Responses | tuple[Responses, ...]:
        """Continue one query, giving a tensor of one row; or a list of queries, giving a list. No rank waits."""
        is_list_of_ids = len(query_tensor) > 0 and isinstance(query_tensor[0], int)
        single = is_list_of_ids or getattr(query_tensor, "ndim", None) == 1
        queries: Sequence[object] = [query_tensor] if single else list(query_tensor)
        lengths = [length_sampler() if length_sampler else None for _ in queries]
        max_num_seqs = batch_size or self.args.max_rows_in_flight
        server = self._weight_sync if self._server_is_current else None
        # A response of the built-in sampler must not get a server's importance weights.
        log_probs = self._sampler_log_probs if server or not self.args.on_server else None
        policy = self._engine.local_copy(self._policy)
        responders = [Responder(policy, self._sampling_params, max_num_seqs, server, log_probs)]
        if generate_ref_response:
            assert self._reference
            reference = self._engine.local_copy(self._reference.policy)
            responders.append(Responder(reference, self._sampling_params, max_num_seqs))

        results: list[Responses] = []
        for responder in responders:
            responses = responder.respond(queries, lengths, return_prompt, **generation_kwargs)
            results.append(responses[0][None] if single else responses)
        return tuple(results) if generate_ref_response else results[0]

    def step(
        self,
        queries: Sequence[TokenIds],
        responses: Sequence[TokenIds],
        scores: Sequence[SupportsFloat] | None = None,
        response_masks: Sequence[TokenIds] | None = None,
        *,
        rewards: Sequence[SupportsFloat] | None = None,
    ) -> dict[str, Any]:
        """Train on all ranks' samples, of which a rank may have any number. Every rank gets the same statistics."""
        columns = {"queries": queries, "responses": responses, "rewards": _either(scores=scores, rewards=rewards)}
        if response_masks is not None:
            columns["response_masks"] = response_masks

        def read() -> list[ScoredSample]:
            return self._sampler_log_probs.attach(ppo_inputs.read_samples(columns, self._trained_model))

        samples: list[Prompt | ScoredSample] = list(itertools.chain(*run_on_all_ranks("PPO step", read)))
        if not samples:
            raise InputError("step got no sample on any rank.")
        self._drop_unfinished_step()
        with setup.deterministic_kernels(self.args.full_determinism):
            learner = self._learner = self._learner or self._create_learner()
            stats = report(learner.step(samples).metrics)
        self._engine.pause(everywhere=True)
        self._callbacks.fire("on_step_end")
        self._update_server()

        stats |= {f"ppo/{name}": value for name, value in learner.latest.items()}
        stats["time/ppo/total"] = stats.pop("step_time")
        stats.pop("loss", None)
        # Times are the only statistics that differ between ranks.
        times = {name: value for name, value in stats.items() if "time/" in name}
        stats |= gather_objects(times, label="share the times")[0]
        return {**stats, **ppo_inputs.array_stats(self._algorithm.last_experience)}

    def log_stats(
        self,
        stats: Mapping[str, object],
        batch: Mapping[str, Sequence[object]],
        rewards: Iterable[SupportsFloat],
        columns_to_log: Iterable[str] = ("query", "response"),
    ) -> None:
        """Log a step's single numbers, and all ranks' rewards. Every rank must call it."""
        columns = [name for name in columns_to_log if name in batch and "wandb" in (self.args.report_to or ())]
        own = [[*(str(batch[name][index]) for name in columns), float(reward)] for index, reward in enumerate(rewards)]
        rows = list(itertools.chain(*gather_objects(own, label="log_stats")))
        scores = torch.tensor([row[-1] for row in rows], dtype=torch.float64)
        summary = report({"env/reward_mean": Mean.of(scores).on_host(), "env/reward_std": Moments.of(scores).on_host()})
        scalars = {name: cast(float, value) for name, value in stats.items() if isinstance(value, numbers.Real)}
        self.log(summary | scalars)
        if columns and not world.rank():
            wandb = sys.modules["wandb"]
            wandb.log({"game_log": wandb.Table(columns=[*columns, "reward"], data=rows)})

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Save the model, its value head and the tokenizer. Rank 0 writes, and no rank waits for another."""
        self.save_model(save_directory)

    _save_pretrained = save_pretrained

    def _load_model(self, model: ModelOrName, load_options: dict[str, object]) -> AutoModelForCausalLMWithValueHead:  # type: ignore[override]
        if not isinstance(model, AutoModelForCausalLMWithValueHead):
            return AutoModelForCausalLMWithValueHead.from_pretrained(
                model, peft_config=self._peft_config, **load_options
            )
        setup.refuse_arguments(
            "pass it to from_pretrained, which adds the value head after it", peft_config=self._peft_config
        )
        loading.load_model(model, load_options)
        return model

    def _configure(self) -> None:
        self.config, self.tokenizer, self.current_device = self.args, self.processing_class, self.accelerator.device
        self.kl_ctl = _KLController(self._algorithm)
        reference, self._users_reference = self._users_reference, None
        if self._num_shared_layers is not None:
            reference = create_reference_model(self.model, self._num_shared_layers)
        if isinstance(reference, AutoModelForCausalLMWithValueHead):
            reference = reference.pretrained_model
        self._ref_model = reference
        super()._configure()

    @property
    def _needs_rewards(self) -> bool:
        return not self._own_loop

    @property
    def _trained_model(self) -> PreTrainedModel:
        return self.model.pretrained_model

    def _probe(self, model: PreTrainedModel, dtype: torch.dtype) -> Policy:
        return replace(super()._probe(model, dtype), valued=hasattr(model, "v_head"))

    def _identity(self) -> dict[str, object]:
        return {**super()._identity(), "the updates in a PPO epoch": self.args.updates_per_epoch}

    def _loader(self, name: str, dataset: Dataset | None) -> DataLoader[Prompt]:
        if self._own_loop:
            raise InputError("train() and evaluate() need reward_funcs. Pass them, or call step() from your own loop.")
        return super()._loader(name, dataset)

    def _create_loop(self, resume_from: Checkpoint) -> Loop[Prompt]:
        self._drop_unfinished_step()
        self._server_is_current = False  # train() sends weights only when it needs samples itself
        return super()._create_loop(resume_from)

    def _create_learner(self) -> Learner[Prompt | ScoredSample]:
        """For a script's own loop."""
        args = self.args
        if self.lr_scheduler is None and args.max_steps <= 0 and not args.has_constant_schedule:
            raise InputError("lr_scheduler_type needs max_steps, since your own loop decides when to end. Set it.")
        assert self.optimizer
        context = self._create_context(args.sizes())
        optimizer = self._wrap_optimizer(self.optimizer, args.max_steps if args.max_steps > 0 else ENDLESS)
        self.state.max_steps, self._display.shows_bar = ENDLESS, False
        # Nothing says when a script's own loop has ended, so it has the lock only while it takes the folder's log.
        with lock_output_dir(Path(args.output_dir)):
            self._callbacks.fire("on_train_begin")
        return Learner(self._algorithm, context, optimizer)

    def _update_server(self) -> None:
        """For a script's own loop, whose `generate` may wait for no other rank."""
        if self.args.on_server:
            self._connect().send(self.state.global_step)
            self._server_is_current = True

    def _drop_unfinished_step(self) -> None:
        """After a step that raised, the next must not take up its samples."""
        self._algorithm.state.experience = None


@dataclass
class _KLController:
    """`kl_ctl`. Its `value` is the weight of the KL penalty, which a script may read and set."""

    _algorithm: PPO

    @property
    def value(self) -> float:
        return self._algorithm.state.kl_coef

    @value.setter
    def value(self, value: float) -> None:
        self._algorithm.state.kl_coef = float(value)


def _either(**aliases: T | None) -> T | None:
    given = [value for value in aliases.values() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(aliases)} name one argument. Give only one of them.")
    return given[0] if given else None
