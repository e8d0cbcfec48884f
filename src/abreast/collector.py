"""Collecting rollouts: each rank samples and scores its share of the prompts, and then every rank gets them all.

A group stays on one rank, so that reward functions see it whole.
"""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerState

from abreast import timing
from abreast.algorithms.interface import Rollouts
from abreast.callbacks.completion_log import CompletionLog
from abreast.configs import options
from abreast.configs.online import OnlineConfig
from abreast.data.image_rows import with_decoded_images
from abreast.data.images import Picture, token_ids
from abreast.data.keys import fork_rng, key
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample
from abreast.errors import InputError
from abreast.log import count, logger
from abreast.metrics import Max, Mean, Metrics, Min, Moments, combine
from abreast.model.network import Policy
from abreast.objectives.advantages import weighted_sum
from abreast.objectives.importance import GAP
from abreast.parallel.engine import Engine
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks
from abreast.rollout.rewards import Columns, RewardBatch, RewardManager, RewardResult
from abreast.rollout.sources import Completion, RolloutFuncSource, Source
from abreast.rollout.tool_loop import ToolSource, find_main_thread_tool

if TYPE_CHECKING:
    from abreast.weight_sync import WeightSync

LARGE_GAP = 0.1  # nats a token, between the sampler's log-probs and the trainer's. Rounding to bf16 gives about 0.02.
_REWARD_ARGUMENTS = ("prompts", "completions", "trainer_state", "log_metric", "log_extra")
_TRAINERS_METRICS = ("loss", "entropy", "kl", "grad_norm", "learning_rate", "num_tokens", "epoch", "step")


class Chunk(NamedTuple):
    """Groups that were decoded and scored together."""

    completions: list[Completion]
    replies: list[object]
    scores: RewardResult


@dataclass
class Collector:
    """Serves one run, or one evaluation."""

    args: OnlineConfig
    engine: Engine
    policy: Policy
    source: Source
    rewards: RewardManager
    tokenizer: PreTrainedTokenizerBase
    completion_log: CompletionLog
    weight_sync: "WeightSync | None"  # where a vLLM server generates
    reward_weights: Tensor  # [function], float64. A callback may change it in place.

    def __post_init__(self) -> None:
        self._synced_step: int | None = None
        self._warned_of_gap = False
        self._held: dict[int, list[Picture]] = {}  # by the step, which is only the last that collected

    def collect(self, prompts: list[Prompt], state: TrainerState, *, evaluation: bool, attempt: int = 0) -> Rollouts:
        args = self.args
        if evaluation:
            # The same noise at every evaluation, so that the difference between two is the model's.
            keys = [key(args.seed, "evaluate", prompt.record.number) for prompt in prompts]
        else:
            keys = self._keys(prompts, state.global_step, attempt)
        group_size = (evaluation and args.num_generations_eval) or args.num_generations
        columns, spans = self._reward_columns(prompts), self._own_spans(len(prompts), group_size, evaluation)
        with timing.phase("generate"), self.generating(state.global_step) as policy:

            def run(span: slice) -> Chunk:
                with fork_rng(keys[span][0], policy.device):
                    return self._sample_chunk(policy, prompts[span], keys[span], group_size, columns, state)()

            by_rank = run_on_all_ranks("share rollouts and rewards", lambda: [*map(run, spans)])
        chunks = [chunk for chunks in by_rank for chunk in chunks]
        rollouts = self.assemble(prompts, chunks, self.reward_weights.clone())
        self._hold_images(rollouts, state.global_step, evaluation)
        self.completion_log.record(rollouts, evaluation=evaluation)
        return rollouts

    def sample(
        self, policy: Policy, prompts: list[Prompt], step: int, state: TrainerState, *, score_later: bool, alone: bool
    ) -> Callable[[], list[Chunk]]:
        """Sample this rank's share of a later step's batch, with no exchange. The result gives it with its rewards.

        A thread that samples `alone` takes the whole batch, and leaves the global generators to the thread that trains.
        """
        keys, group_size, columns = self._keys(prompts, step), self.args.num_generations, self._reward_columns(prompts)
        scores: list[Callable[[], Chunk]] = []
        chunks: list[Chunk] = []
        for span in [slice(None)] if alone else self._own_spans(len(prompts), group_size, evaluation=False):
            with nullcontext() if alone else fork_rng(keys[span][0], policy.device):
                score = self._sample_chunk(policy, prompts[span], keys[span], group_size, columns, state)
                if score_later:
                    scores.append(score)
                else:
                    chunks.append(score())
        return lambda: [*chunks, *(score() for score in scores)]

    def check_sampling_gap(self, metrics: Metrics, step: int) -> None:
        """Warn at the first step whose gap is large. A lag explains one, and so does dropout."""
        gap = metrics.get(f"{GAP}/mean")
        lags = "staleness" in metrics and metrics["staleness"].value > 0
        if gap and gap.value > LARGE_GAP and not (self._warned_of_gap or self.policy.dropout or lags):
            self._warned_of_gap = True
            logger.warning(
                f"In step {step}, the sampler's log-probs are {gap.value:.2g} nats a token from the trainer's "
                f"({GAP}/mean), so the model learns from another distribution than its own. Check that a server or "
                "rollout_func has the trainer's weights and temperature, or compute in a wider precision."
            )

    def _keys(self, prompts: list[Prompt], step: int, attempt: int = 0) -> list[int]:
        name = f"sample {attempt}" if attempt else "sample"
        return [key(self.args.seed, name, step, index) for index in range(len(prompts))]

    def generating(self, step: int) -> AbstractContextManager[Policy]:
        """Get the weights to whatever generates. A sharded policy is gathered only for the built-in sampler."""
        if self.weight_sync and self._synced_step != step:
            self.weight_sync.send(step)
            self._synced_step = step
        if self.weight_sync or isinstance(self.source, RolloutFuncSource):
            return nullcontext(self.policy)
        return self.engine.unsharded(self.policy)

    def _reward_columns(self, prompts: list[Prompt]) -> list[str]:
        """The data set's columns that reward functions get."""
        if self.args.remove_unused_columns:
            return []
        names = dict.fromkeys(name for prompt in prompts for name in prompt.record.fields if name != "prompt")
        if clashes := [name for name in names if name in _REWARD_ARGUMENTS]:
            raise InputError(f"The column {clashes[0]!r} has the name of a reward function's argument. Rename it.")
        return list(names)

    def _own_spans(self, num_prompts: int, group_size: int, evaluation: bool) -> list[slice]:
        """This rank's prompts, in chunks. Under `full_determinism` a chunk is the same on any number of ranks."""
        args = self.args
        if args.full_determinism:
            rows = args.per_device_eval_batch_size if evaluation else args.per_device_train_batch_size
            spans = _chunks(range(num_prompts), math.ceil(rows / group_size))
            return spans[world.share(len(spans))]
        size = num_prompts
        if evaluation:
            rows = args.per_device_eval_batch_size
            if not options.non_default(args, "per_device_eval_batch_size"):  # what training takes is known to fit
                rows = max(rows, args.sizes().rows // world.size())
            size = math.ceil(rows / group_size)
        return _chunks(range(num_prompts)[world.share(num_prompts)], size)

    def _sample_chunk(
        self,
        policy: Policy,
        prompts: list[Prompt],
        keys: list[int],
        group_size: int,
        columns: list[str],
        state: TrainerState,
    ) -> Callable[[], Chunk]:
        """Sample, and return the function that scores."""
        groups: dict[int, list[Completion]] = {}
        replies: dict[int, list[object]] = {}

        def on_group(index: int, group: list[Completion]) -> None:
            arguments = self._reward_arguments(prompts[index], group, columns)
            groups[index], replies[index] = group, arguments["completions"]
            scoring.submit(index * group_size, arguments)
            for completion in group:
                completion.extra.clear()  # it is for rewards alone, and may not be fit to send

        rows = [prompt.record.number for prompt in prompts for _ in range(group_size)]
        # Without overlap, users' functions draw from the global generators in a fixed order.
        overlap = not self.args.full_determinism
        with ExitStack() as stack:
            scoring = stack.enter_context(RewardBatch(self.rewards, rows, state, overlap=overlap))
            self.source(policy, prompts, keys, group_size, on_group)
            unfinished = stack.pop_all()

        def score() -> Chunk:
            with unfinished:
                return Chunk(
                    [completion for index in sorted(groups) for completion in groups[index]],
                    [reply for index in sorted(replies) for reply in replies[index]],
                    scoring.result(),
                )

        return score

    def _reward_arguments(self, prompt: Prompt, group: list[Completion], columns: list[str]) -> Columns:
        fields = with_decoded_images(prompt.record.fields) if columns else prompt.record.fields
        return {
            **{name: [_copy(fields.get(name)) for _ in group] for name in columns},
            **{name: [completion.extra[name] for completion in group] for name in group[0].extra},
            "prompts": [
                completion.dialogue.prompt if completion.dialogue else fields["prompt"] for completion in group
            ],
            "completions": [self._reply(prompt, completion) for completion in group],
            "completion_ids": [token_ids(completion.tokens).tolist() for completion in group],
        }

    def _reply(self, prompt: Prompt, completion: Completion) -> object:
        """The completion in its prompt's form: text, or messages."""
        if completion.dialogue:
            return completion.dialogue.messages
        text = self.tokenizer.decode(completion.tokens.tolist(), skip_special_tokens=True)
        return text if isinstance(prompt.record.fields["prompt"], str) else [{"role": "assistant", "content": text}]

    def assemble(self, prompts: list[Prompt], chunks: list[Chunk], weights: Tensor) -> Rollouts:
        completions = [completion for chunk in chunks for completion in chunk.completions]
        scores, names = [chunk.scores for chunk in chunks], self.rewards.names
        rewards = torch.from_numpy(np.concatenate([part.rewards for part in scores])).unflatten(0, (len(prompts), -1))
        total_rewards = weighted_sum(rewards, weights)
        metrics = combine([_reward_metrics(total_rewards, rewards, names), _completion_metrics(completions)])
        firsts = completions[:: rewards.shape[1]]
        rollouts = Rollouts(
            prompts=[_with_observation(prompt, first) for prompt, first in zip(prompts, firsts, strict=True)],
            samples=[self._to_sample(completion) for completion in completions],
            total_rewards=total_rewards,
            rewards=rewards,
            reward_weights=weights,
            reward_names=names,
            metrics=metrics | _logged_metrics(scores, metrics),
            completions=completions,
            replies=[reply for chunk in chunks for reply in chunk.replies],
            extra=_logged_columns(scores),
        )
        self._warn_of_failures(rollouts)
        return rollouts

    def _to_sample(self, completion: Completion) -> Sample:
        masked = self.args.mask_truncated_completions and completion.truncated
        return completion.to_sample(completion.generated & (not masked))

    def _hold_images(self, rollouts: Rollouts, step: int, evaluation: bool) -> None:
        """Samples only refer to them. A checkpoint between two steps on one batch would lose a tool's."""
        dialogues = (completion.dialogue for completion in rollouts.completions if completion.dialogue)
        of_tools = [picture for dialogue in dialogues for picture in dialogue.pictures]
        of_rows = [picture for prompt in rollouts.prompts for picture in prompt.record.pictures]
        self._held = {step: [*(() if evaluation else self._held.get(step, ())), *of_rows, *of_tools]}
        sizes = self.args.sizes()
        if of_tools and not evaluation and sizes.rows * getattr(self.args, "num_iterations", 1) > sizes.step:
            raise InputError(
                "A tool returned an image, which is refused where a batch of completions serves several steps. "
                "Leave num_iterations, steps_per_generation and generation_batch_size unset."
            )

    def _warn_of_failures(self, rollouts: Rollouts) -> None:
        if rollouts.reward_names and len(unscored := rollouts.total_rewards.isnan().nonzero()):
            row = rollouts.prompts[int(unscored[0, 0])].record.number
            logger.warning(f"No reward function scored {count(len(unscored), 'completion')}, the first of row {row}.")
        threaded = isinstance(self.source, ToolSource) and self.source.max_concurrent_calls > 1
        if threaded and (tool := find_main_thread_tool(rollouts.completions)):
            logger.warning(f"The tool {tool} failed because it ran on a thread of its own. Set max_concurrent_tools=1.")


def _chunks(indices: range, size: int) -> list[slice]:
    return [slice(start, min(start + size, indices.stop)) for start in indices[::size]]


def _copy(value: object) -> object:
    """So that a reward function cannot change the user's row. A live object, such as a connection, has no copy."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def _with_observation(prompt: Prompt, completion: Completion) -> Prompt:
    """The prompt, with what an environment added to it."""
    if not completion.dialogue:
        return prompt
    fields = {**prompt.record.fields, "prompt": completion.dialogue.prompt}
    return replace(prompt, record=prompt.record._replace(fields=fields), tokens=completion.prompt)


def _reward_metrics(total_rewards: Tensor, rewards: Tensor, names: list[str]) -> Metrics:
    scored = total_rewards[~total_rewards.isnan()]
    metrics: Metrics = {"reward": Mean.of(scored), "reward_std": Moments.of(scored)}
    for name, values in zip(names, rewards.unbind(-1), strict=True):
        scored = values[~values.isnan()]
        metrics |= {f"rewards/{name}/mean": Mean.of(scored), f"rewards/{name}/std": Moments.of(scored)}
    return metrics


def _completion_metrics(completions: list[Completion]) -> Metrics:
    lengths = torch.tensor([int(completion.generated.sum()) for completion in completions], dtype=torch.float64)
    truncated = torch.tensor([completion.truncated for completion in completions])
    metrics: Metrics = {"completions/clipped_ratio": Mean.of(truncated.double())}
    for name, values in (("length", lengths), ("terminated_length", lengths[~truncated])):
        metrics[f"completions/mean_{name}"] = Mean.of(values)
        metrics[f"completions/min_{name}"] = Min.of(values)
        metrics[f"completions/max_{name}"] = Max.of(values)
    if dialogues := [completion.dialogue for completion in completions if completion.dialogue]:
        calls = sum(dialogue.calls for dialogue in dialogues)
        metrics["tools/call_frequency"] = Mean(calls, len(dialogues))
        metrics["tools/failure_frequency"] = Mean(sum(dialogue.failures for dialogue in dialogues), calls)
    return metrics


def _logged_metrics(scores: list[RewardResult], taken: Metrics) -> Metrics:
    """From `log_metric`. A value counts by the completions of its call, so its mean is the same on any ranks."""
    logged = combine({name: Mean(value * size, size)} for part in scores for name, value, size in part.metrics)
    if clashes := sorted(logged.keys() & {*taken, *_TRAINERS_METRICS}):
        raise InputError(f"log_metric({clashes[0]!r}, ...) is refused: the trainer logs that name itself. Use another.")
    return logged


def _logged_columns(scores: list[RewardResult]) -> Columns:
    """From `log_extra`, with None for the completions whose call logged nothing."""
    names = dict.fromkeys(name for part in scores for name in part.extra)
    return {
        name: [value for part in scores for value in part.extra.get(name, [None] * len(part.rewards))] for name in names
    }
