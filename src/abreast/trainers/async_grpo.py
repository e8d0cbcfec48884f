"""`AsyncGRPOTrainer`: choosing where rollouts are made, and giving each rank its part."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase, TrainerCallback
from transformers.trainer_utils import PredictionOutput, TrainOutput
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast.algorithms.async_grpo import AsyncGRPO, AsyncState
from abreast.checkpoint import Checkpointer
from abreast.collector import Collector
from abreast.configs.async_grpo import AsyncGRPOConfig
from abreast.data.prompts import Prompt
from abreast.errors import InputError
from abreast.loader import DataLoader
from abreast.log import logger
from abreast.model.whole_logits import has_virtual_tokens
from abreast.ranks import world
from abreast.ranks.collectives import broadcast, gather_objects
from abreast.ranks.sync import require_same
from abreast.rollout.reward_model import RewardModel
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.sources import Source
from abreast.rollout.tool_registry import EnvironmentFactory
from abreast.rollout.user_calls import UserFunction
from abreast.train import Loop
from abreast.trainers import rollout_processes, setup
from abreast.trainers.attributes import settings
from abreast.trainers.base import Checkpoint, Dataset, EvalDataset, Optimizers
from abreast.trainers.online import RewardFuncs, RewardTokenizers
from abreast.trainers.predictions import Predictions
from abreast.trainers.rollout_processes import ProcessQueue, Split
from abreast.trainers.rollout_queues import InTurnQueue, Queue, ServerQueue
from abreast.trainers.setup import ModelOrName
from abreast.trainers.tools import ToolTrainer

if TYPE_CHECKING:
    from peft import PeftConfig


@settings(live="epsilon_low epsilon_high", fixed="temperature max_completion_length max_staleness weight_sync_steps")
class AsyncGRPOTrainer(ToolTrainer):
    """GRPO that samples later batches while it trains, with a fixed lag, so that timing cannot change the run.

    The arguments are those of TRL's `AsyncGRPOTrainer`, and three of `GRPOTrainer`'s. See docs/async.md.
    """

    config_class = AsyncGRPOConfig
    args: AsyncGRPOConfig
    _algorithm: AsyncGRPO
    _calls_compute_loss = False
    _sends_weights_in_background = True

    def __init__(
        self,
        model: ModelOrName,
        reward_funcs: RewardFuncs | None = None,
        args: AsyncGRPOConfig | None = None,
        train_dataset: Dataset | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: Optimizers = (None, None),
        peft_config: "PeftConfig | None" = None,
        tools: list[UserFunction] | None = None,
        environment_factory: EnvironmentFactory | Mapping[str, EnvironmentFactory] | None = None,
        *,
        eval_dataset: EvalDataset | None = None,
        reward_processing_classes: RewardTokenizers | None = None,
        quantization_config: QuantizationConfigMixin | None = None,
    ) -> None:
        self._tool_functions, self._environment_factory = tools, environment_factory
        self._splits: dict[int, Split] = {}  # by rollout_processes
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

    def create_algorithm(self) -> AsyncGRPO:
        return AsyncGRPO(self.args, lambda: self._policy, lambda: self.state.max_steps)

    def train(self, resume_from_checkpoint: Checkpoint = None) -> TrainOutput:
        """As any trainer's. With `rollout_processes`, all ranks call it, and all end with the trained weights."""
        args = self.args
        args.validate()
        where = {"rollout_processes": args.rollout_processes, "overlap_rewards": args.overlap_rewards}
        require_same("compare where rollouts are made", where, "Give every rank the same config.")
        if not args.rollout_processes:
            return super().train(resume_from_checkpoint)

        if args.rollout_processes not in self._splits:
            self._splits[args.rollout_processes] = Split.create(args.rollout_processes, args.ddp_timeout)
        split, collector, output = self._splits[args.rollout_processes], self._create_collector(), None
        with world.narrowed(split.group):
            if split.generates:
                with setup.deterministic_kernels(args.full_determinism):
                    rollout_processes.serve(split, collector, overlap=self._overlaps)
            else:
                try:
                    output = super().train(resume_from_checkpoint)
                except (InputError, SystemExit) as error:
                    split.end(error)
                    raise
                split.end(None)
        return self._share_outcome(output)

    def _share_outcome(self, output: TrainOutput | None) -> TrainOutput:
        """Leave the generators where training has left rank 0."""
        broadcast((one for one in self.model.parameters() if one.requires_grad), label="broadcast rank 0's weights")
        shared = gather_objects(None if world.rank() else (output, self.state, self._sizes), label="end training")[0]
        assert shared
        if output is None:
            output, state, self._sizes = shared
            own = {name: getattr(self.state, name) for name in ("is_world_process_zero", "is_local_process_zero")}
            self._callbacks.state = dataclasses.replace(state, **own)
        assert output
        return output

    def _assemble_loop(self, checkpointer: Checkpointer) -> Loop[Prompt]:
        self._algorithm.state = AsyncState()
        loop = super()._assemble_loop(checkpointer)
        assert loop.learner.context.collector
        self._algorithm.queue = self._queue = self._create_queue(loop.learner.context.collector)
        return loop

    def _run(self, loop: Loop[Prompt]) -> None:
        try:
            super()._run(loop)
            self._algorithm.receive_all()  # a callback may have stopped the run early
        finally:
            self._queue.close()
            self._algorithm.queue = None

    def _run_evaluation(
        self, loader: DataLoader[Prompt], prefix: str, predictions: Predictions | None
    ) -> PredictionOutput:
        self._algorithm.receive_all()  # it needs the reward functions, and any server, to itself
        return super()._run_evaluation(loader, prefix, predictions)

    def _create_queue(self, collector: Collector) -> Queue:
        if world.group() is not None:  # not so in a replay, which generates in turn
            return ProcessQueue(collector, lambda: self.state, self._splits[self.args.rollout_processes])
        if self.args.on_server and self._overlaps:
            return ServerQueue(collector, lambda: self.state)
        return InTurnQueue(collector, lambda: self.state, overlap=self._overlaps)

    @cached_property
    def _overlaps(self) -> bool:
        """Whether users' code may run on another thread than the main one."""
        args, tools = self.args, self._tools
        has_model = any(isinstance(reward, RewardModel) for reward in self._rewards.functions)
        obstacles = {
            "overlap_rewards is off": not args.overlap_rewards,
            "full_determinism seeds the global generators for them": args.full_determinism,
            "the next batch reuses the environments": tools and tools.has_environments,
            "a reward model needs the sampler's device": has_model and not args.on_server,
            "max_concurrent_tools=1 asks for the main thread": tools
            and args.on_server
            and args.max_concurrent_tools == 1,
        }
        if obstacle := next((text for text, found in obstacles.items() if found), None):
            waits = " Training waits for the server too." * args.on_server
            logger.info(f"Rewards are computed right after sampling, on the main thread: {obstacle}.{waits}")
        return not obstacle

    def _prepare_policy(self) -> None:
        if self.args.score_centering and has_virtual_tokens(self._trained_model):
            raise InputError("score_centering=True is refused with an adapter that adds or watches tokens. Use LoRA.")
        super()._prepare_policy()

    def _create_source(self, params: SamplingParams) -> Source:
        top = self.args.num_sampler_logprobs * self.args.score_centering
        return super()._create_source(dataclasses.replace(params, top_log_probs=top))
