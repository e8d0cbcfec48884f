"""The step that GRPO and RLOO share: sample groups of completions, compare each with its group, and train on them."""

import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from abreast.algorithms.dynamic_sampling import fill_batch
from abreast.algorithms.interface import Algorithm, Context, MicroBatch, Result, Role, Rollouts, Update, as_rows
from abreast.configs.grpo import GroupConfig
from abreast.configs.online import PolicyGradientConfig
from abreast.data.prompts import Prompt
from abreast.data.sample import Sample
from abreast.metrics import Mean
from abreast.model.network import Outputs
from abreast.objectives import PolicyTokens
from abreast.objectives.importance import ImportanceWeights


@dataclass
class GroupState:
    """The generation batch, while steps on it remain."""

    samples: list[Sample] = field(default_factory=list)
    advantages: list[float] = field(default_factory=list)
    extra_batches: int = 0  # that dynamic sampling took


class GroupAlgorithm(Algorithm[Prompt]):
    """A generation batch is cut into steps of the global batch size, and gone through `num_iterations` times."""

    args: GroupConfig
    state: GroupState

    @property
    def advantages_need_log_probs(self) -> bool:
        return False

    @abstractmethod
    def advantages(self, rollouts: Rollouts, samples: list[Sample], context: Context) -> tuple[Tensor, Tensor]:
        """[group, completion]: the advantages, and the standard deviation of the rewards behind each."""

    @abstractmethod
    def update(self, samples: list[Sample], advantages: Tensor, context: Context) -> Update:
        """The update on one step's samples."""

    def steps_per_batch(self, num_items: int, global_batch_size: int) -> int:
        return math.ceil(num_items * self.args.num_generations / global_batch_size) * self.args.num_iterations

    def step(self, prompts: list[Prompt], context: Context) -> Result:
        steps = self.steps_per_batch(len(prompts), context.global_batch_size) if context.training else 1
        if context.step_in_batch == 0:
            result = self._first_step(prompts, context, reused=steps > 1)
        else:
            # Samples only refer to their rows' images, so after a resume those rows must be read.
            list(itertools.islice(context.upcoming(), self.state.extra_batches))
            parts = self._parts(len(prompts), len(self.state.samples), context)
            part = parts[context.step_in_batch % len(parts)]
            update = self._update(self.state.samples[part], self.state.advantages[part], context)
            result = replace(context.update(update), new_tokens=0)
        if context.step_in_batch == steps - 1:
            self.state.samples, self.state.advantages = [], []
        return result

    def _update(self, samples: list[Sample], advantages: list[float], context: Context) -> Update:
        pairs = zip(samples, advantages, strict=True)
        samples = [one.with_values(advantages=np.full(len(one.targets), value, np.float32)) for one, value in pairs]
        return self.update(samples, torch.tensor(advantages), context)

    def _first_step(self, prompts: list[Prompt], context: Context, *, reused: bool) -> Result:
        if self.args.dynamic_sampling and context.training:
            rollouts, new_tokens, extra_batches = fill_batch(prompts, context, self.args.max_sampling_rounds)
        else:
            rollouts = context.rollout(prompts)
            new_tokens, extra_batches = rollouts.num_tokens, 0

        # Log-probs are taken now, before the policy or the reference moves.
        samples, parts = list(rollouts.samples), self._parts(len(prompts), len(rollouts.samples), context)
        for part in parts:
            if reused or self.advantages_need_log_probs:
                samples[part] = _with_log_probs(samples[part], "old_log_probs", "policy", context)
            if self.args.needs_reference:
                samples[part] = _with_log_probs(samples[part], "ref_log_probs", "reference", context)

        advantages, std = self.advantages(rollouts, samples, context)
        context.log_advantages(advantages)
        self.state.samples = [_without_entropy(sample) for sample in samples]
        self.state.advantages = advantages.flatten().tolist()
        self.state.extra_batches = extra_batches

        update = self._update(samples[parts[0]], self.state.advantages[parts[0]], context)
        metrics = {**rollouts.metrics, **update.metrics}
        metrics.setdefault("frac_reward_zero_std", Mean.of((std < 1e-8).double()))
        result = context.update(replace(update, metrics=metrics))
        tokens = result.tokens if reused else new_tokens
        return replace(result, tokens=tokens, new_tokens=new_tokens, extra_batches=extra_batches)

    def _parts(self, num_prompts: int, num_samples: int, context: Context) -> list[slice]:
        """Each step's samples. A batch that dynamic sampling could not fill still gives as many steps."""
        if not context.training:
            return [slice(None)]
        size, full = context.global_batch_size, num_prompts * self.args.num_generations
        bounds = [-(-min(start, full) * num_samples // full) for start in range(0, full + size, size)]
        return [slice(*pair) for pair in itertools.pairwise(bounds)]


def policy_tokens(batch: MicroBatch, outputs: Outputs) -> PolicyTokens:
    return PolicyTokens(
        log_probs=outputs.log_probs,
        entropy=outputs.entropy,
        sequence_index=batch.sequence_index,
        lengths=batch.lengths,
        advantages=batch.per_token("advantages"),
        old_log_probs=batch.per_token("old_log_probs") if batch.has("old_log_probs") else outputs.log_probs.detach(),
        ref_log_probs=batch.per_token("ref_log_probs") if batch.has("ref_log_probs") else None,
    )


def importance_weights(
    batch: MicroBatch, old_log_probs: Tensor, args: PolicyGradientConfig
) -> ImportanceWeights | None:
    """None unless the samples come from a vLLM server, with its log-probs, and the correction is on."""
    correction = args.correction()
    if correction is None or not batch.has("sampler_log_probs"):
        return None
    return correction.weights(
        old_log_probs, batch.per_token("sampler_log_probs"), batch.sequence_index, len(batch.samples)
    )


def zero_advantage_rows(advantages: Tensor) -> list[int]:
    return (advantages == 0).nonzero().flatten().tolist()


def _with_log_probs(samples: list[Sample], name: str, model: Role, context: Context) -> list[Sample]:
    log_probs = context.log_probs(as_rows(samples), model)
    return [sample.with_values(**{name: values}) for sample, values in zip(samples, log_probs, strict=True)]


def _without_entropy(sample: Sample) -> Sample:
    """The sampler's entropy is the policy's only until the first update."""
    return replace(sample, per_token={name: values for name, values in sample.per_token.items() if name != "entropy"})
