"""The settings of methods that sample their own training data."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from abreast.configs import options
from abreast.configs.base import Config, Sizes
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.log import count
from abreast.rollout.sampling import SamplingParams
from abreast.trainers.online.vllm_config import VllmConfig

_BATCHING = "the sampler always batches continuously, with a cache of its own"
# These ask for what the sampler does anyway, or concern padding and caches that it does not have.
_NEUTRAL = [("num_beams", 1), ("num_return_sequences", 1), ("synced_gpus", False), ("remove_padding", True)]
_MOOT = ("pad_token_id", "bos_token_id", "use_cache", "pad_to_multiple_of")
_SAMPLING_KEYS = {field.name for field in dataclasses.fields(SamplingParams)} - {"stop_tokens", "context"}


@dataclass(repr=False)
class OnlineConfig(VllmConfig):
    _VALID_DICT_FIELDS: ClassVar[list[str]] = [
        *Config._VALID_DICT_FIELDS,
        "generation_kwargs",
        "chat_template_kwargs",
        "transformers_continuous_batching_config",
    ]
    _LEAST_GENERATIONS: ClassVar[int] = 2

    cast_lm_head_to_fp32: bool = option(False, "Compute the output layer in float32, also under bf16.")
    remove_unused_columns: bool | None = option(False, "Keep other columns from the reward functions.")
    shuffle_dataset: bool | None = option(True, "Shuffle the prompts in each epoch.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Passed to the chat template.")
    reward_weights: list[float] | None = option(None, "A weight for each reward function. By default all are 1.")
    mask_truncated_completions: bool = option(False, "Learn nothing from completions that did not end.")

    num_generations: int = option(8, "Completions for each prompt.")
    num_generations_eval: int | None = option(None, "The same, in evaluation. By default num_generations.", Use.FREE)
    generation_batch_size: int | None = option(None, "Completions sampled at a time. By default a step's.", Use.FREE)
    steps_per_generation: int | None = option(None, "The same, counted in accumulation steps.", Use.FREE)
    num_iterations: int = option(1, "How often each completion is trained on.")
    max_rows_in_flight: int = option(256, "The most completions that a process decodes at once.", Use.FREE)

    max_completion_length: int | None = option(512, "The most tokens in a completion.")
    temperature: float = option(1.0, "Divides the logits of sampler, policy and reference alike.")
    top_p: float = option(1.0, "Sample among the likeliest tokens that hold this much probability.")
    top_k: int | None = option(0, "Sample among this many of the likeliest tokens. 0 means all.")
    min_p: float | None = option(None, "Sample among tokens at least this share as likely as the likeliest.")
    repetition_penalty: float = option(1.0, "Above 1, discourages tokens that the prompt or completion holds.")
    generation_kwargs: dict[str, Any] | str | None = option(
        None, "Further sampling settings, which override those above."
    )

    log_completions: bool = option(False, "Show and save completions with each log entry.", Use.FREE)
    num_completions_to_print: int | None = option(None, "How many of them to show. By default all.", Use.FREE)
    log_unique_prompts: bool = option(False, "Show one completion for each prompt.", Use.FREE)
    log_multimodal: bool = option(True, "abreast trains on text only", Use.UNNEEDED)
    log_completions_hub_repo: str | None = option(None, "nothing is uploaded", Use.REFUSED)

    cache_implementation: str | None = option(None, _BATCHING, Use.UNNEEDED)
    use_transformers_continuous_batching: bool = option(False, _BATCHING, Use.UNNEEDED)
    transformers_continuous_batching_config: dict[str, Any] | str | None = option(None, _BATCHING, Use.UNNEEDED)
    use_transformers_paged: bool = option(False, _BATCHING, Use.UNNEEDED)
    ds3_gather_for_generation: bool = option(True, "generation always has the whole model", Use.UNNEEDED)

    def validate(self) -> None:
        super().validate()
        options.within(self, "num_generations", self._LEAST_GENERATIONS, whole=True)
        counts = ("num_generations_eval", "generation_batch_size", "steps_per_generation", "num_iterations")
        for name in (*counts, "max_rows_in_flight"):
            options.within(self, name, 1, whole=True)
        options.within(self, "max_completion_length", 1, whole=True, optional=True)
        if self.generation_batch_size and self.steps_per_generation:
            raise InputError("generation_batch_size and steps_per_generation name one setting. Give only one of them.")
        self.sampling([], None, 1)

    def sampling(self, stop_tokens: list[int], context: int | None, longest: int, **overrides: Any) -> SamplingParams:
        """The sampler's settings. Without max_completion_length, a completion may have `longest` tokens."""
        given = {**self.mapping("generation_kwargs"), **overrides}
        stops = given.pop("eos_token_id", stop_tokens)
        given = {name: value for name, value in given.items() if (name, value) not in _NEUTRAL and name not in _MOOT}
        if given.get("do_sample") is False and given.get("temperature") == 0:
            del given["temperature"]
        if unknown := sorted(set(given) - _SAMPLING_KEYS):
            taken = ", ".join(sorted({*_SAMPLING_KEYS, "eos_token_id"}))
            raise InputError(f"The generation setting {', '.join(unknown)} is refused. The sampler takes {taken}.")
        own = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
        settings = {name: value for name, value in {**own, **given}.items() if value is not None}
        settings.setdefault("max_new_tokens", self.max_completion_length or longest)
        settings["top_k"] = max(int(settings.get("top_k", 0)), 0)  # scripts say "all" with 0, 0.0 and -1
        settings["suppress_tokens"] = tuple(settings.get("suppress_tokens", ()))
        sampling = SamplingParams(
            stop_tokens=frozenset(np.ravel([] if stops is None else stops).tolist()),
            context=context,
            **settings,
        )
        for name, least, most in (
            ("temperature", 1e-6, math.inf),
            ("repetition_penalty", 1e-6, math.inf),
            ("top_p", 1e-6, 1),
            ("min_p", 0, 1),
        ):
            options.within(sampling, name, least, most)
        options.within(sampling, "max_new_tokens", 1, whole=True)
        return dataclasses.replace(sampling, repetition_penalty=float(sampling.repetition_penalty))

    def sizes(self) -> Sizes:
        """Sizes that do not divide are rounded up, so that every generation is of whole groups."""
        step, generation = self._asked_sizes()
        prompts = math.ceil(max(step, generation) / self.num_generations)
        completions = prompts * self.num_generations
        if completions != generation:
            step = math.ceil(completions / math.ceil(generation / step))
        return Sizes(step, prompts, completions)

    def describe(self, sizes: Sizes) -> str:
        pins = {"global_batch_size": sizes.step} | (
            {"generation_batch_size": sizes.rows} if sizes.rows != sizes.step else {}
        )
        step, generation = self._asked_sizes()
        rounded = (
            f" The sizes asked for, {step} and {generation}, are rounded up so that each generation is of whole groups"
            " and fills a step."
        )
        return (
            f"{self._global_batch(sizes, 'completion')} "
            f"Generation batch: {sizes.rows:,} ({count(sizes.items, 'prompt')} x {self.num_generations}). "
            f"{self._pinned_by(**pins)}{rounded if generation != sizes.rows else ''}"
        )

    def _asked_sizes(self) -> tuple[int, int]:
        step, accumulated = super().sizes().step, self.gradient_accumulation_steps
        return step, self.generation_batch_size or step * (self.steps_per_generation or accumulated) // accumulated
