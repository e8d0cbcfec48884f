"""What trainers that sample their own data have in common."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from abreast import guard
from abreast.configs.base import Sizes
from abreast.data.prompts import Prompts
from abreast.data.tokenizer import Encoder
from abreast.errors import InputError
from abreast.loop.engine import Engine
from abreast.model import loading, probe
from abreast.model.policy import Policy
from abreast.rollout.reward_model import RewardModel
from abreast.rollout.sampler import Sampler
from abreast.rollout.sampling import SamplingParams
from abreast.rollout.sources import Custom, Sampled, Source
from abreast.rollout.writer import Writer
from abreast.trainers.anchored import AnchoredTrainer
from abreast.trainers.online.completion_log import CompletionLog
from abreast.trainers.online.judges import make_judges
from abreast.trainers.online.method import OnlineMethod
from abreast.trainers.online.rollouts import Collector
from abreast.trainers.online.serving import Serving, announce


class OnlineTrainer(AnchoredTrainer):
    _kind: ClassVar[type[OnlineMethod]]
    rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None
    _serving: Serving | None = None

    def _take_rewards(self, reward_funcs: Any, reward_processing_classes: Any, own: Sequence[Any] = ()) -> None:
        announce(self.args)
        self._judges = make_judges(reward_funcs, reward_processing_classes, self.args, own)
        self.reward_func_names, self.num_generations = self._judges.names, self.args.num_generations
        self._carried: dict[str, Any] = {}
        self._completion_log = CompletionLog(self.args.log_completions)
        self.add_callback(self._completion_log)
        tokenizer = self.processing_class
        ends = Encoder(tokenizer).stop_tokens(self.args.mapping("chat_template_kwargs"))
        self._stops = loading.stop_tokens(self._network, tokenizer.eos_token_id, *ends)

    def _sampling(self, **overrides: Any) -> SamplingParams:
        longest = getattr(self._network.config.get_text_config(), "max_position_embeddings", None)
        if not (self.args.max_completion_length or longest):
            raise InputError("max_completion_length=None is refused: this model states no length of its own. Set one.")
        return self.args.sampling(self._stops, loading.context_limit(self._network), longest or 1, **overrides)

    def _serve(self, model: Any, dtype: torch.dtype) -> Policy:
        policy = probe.serve(model, dtype, head_dtype=torch.float32 if self.args.cast_lm_head_to_fp32 else None)
        if self.args.cast_lm_head_to_fp32 and policy.head.linear is None:
            raise InputError(
                "cast_lm_head_to_fp32=True is refused: this model's output layer is not a plain linear one."
            )
        return dataclasses.replace(policy, temperature=self._sampling().temperature)

    def _recipe(self, *, evaluation: bool) -> Prompts:
        encoder, model = None if self.rollout_func else Encoder(self.processing_class), self._network
        options = self.args.mapping("chat_template_kwargs")
        checks = tuple(one.prompt_check() for one in self._judges.functions if isinstance(one, RewardModel))
        return Prompts(encoder, loading.vocabulary(model), loading.context_limit(model), options, checks=checks)

    def _shuffles(self) -> bool:
        return bool(self.args.shuffle_dataset) and self.args.train_sampling_strategy != "sequential"

    def _evaluation_items(self, sizes: Sizes) -> int:
        return sizes.items

    def _facts(self) -> dict[str, Any]:
        cohorts = {"max_rows_in_flight": self.args.max_rows_in_flight} if self.args.full_determinism else {}
        return {**super()._facts(), "reward_funcs": self.reward_func_names, **cohorts}

    def _connect(self, policy: Policy) -> Serving:
        """Find the server, when it is first needed. All ranks call it together."""
        self._serving = self._serving or Serving(self.args, policy, self.processing_class)
        return self._serving

    def _writer(self, sampling: SamplingParams) -> Writer:
        if self._serving:
            return self._serving.writer(sampling)
        return Sampler(sampling, self.args.max_rows_in_flight, guard.advance)

    def _source(self, sampling: SamplingParams) -> Source:
        if custom := self.rollout_func:
            if self.args.vllm_structured_outputs_regex:
                raise InputError("vllm_structured_outputs_regex is refused with rollout_func, which does the sampling.")
            endings = {*sampling.stop_tokens, self.processing_class.pad_token_id}
            return Custom(lambda prompts: custom(prompts, self), endings, guard.watch)
        return Sampled(self._writer(sampling))

    def _method(self, engine: Engine[Policy], sizes: Sizes) -> OnlineMethod:
        # The policy's temperature, in case the config has been changed since it was set.
        args, sampling = self.args, self._sampling(temperature=engine.policy.temperature)
        publish = self._connect(engine.policy).updater() if args.on_server else None
        collector = Collector(
            engine,
            self._source(sampling),
            self.processing_class,
            sampling,
            self._judges,
            cohort_rows=args.per_device_train_batch_size if args.full_determinism else None,
            passes_columns=not args.remove_unused_columns,
            publish=publish,
        )
        return self._kind(
            args, engine, self._reference, self._callbacks, collector, self._completion_log, sizes.step, self._carried
        )
