"""The settings of methods that sample their own training data."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal
from urllib.parse import urlsplit

import numpy as np

from abreast.configs import options
from abreast.configs.base import Config, ReferenceConfig, Sizes
from abreast.configs.options import Use, option
from abreast.errors import InputError
from abreast.log import count
from abreast.objectives.importance import MODES, ImportanceCorrection
from abreast.rollout.sampling import SamplingParams, StopStrings

_BATCHING = "the sampler always batches continuously, with a cache of its own"
_OWN_FLAGS = "no vLLM engine runs inside the trainer, and a server is started with flags of its own"
_BOUNDS = tuple(f"vllm_importance_sampling_{name}" for name in ("mode", "clip_max", "clip_min", "cap"))
# Generation settings that ask for what the sampler does anyway, or concern padding and caches that it does not have.
_NEUTRAL_VALUES = [("num_beams", 1), ("num_return_sequences", 1), ("synced_gpus", False), ("remove_padding", True)]
_NEUTRAL_KEYS = ("pad_token_id", "bos_token_id", "use_cache", "pad_to_multiple_of")
_DERIVED_KEYS = {"stop_tokens", "max_model_len", "top_log_probs"}
_SAMPLING_KEYS = {field.name for field in dataclasses.fields(SamplingParams)} - _DERIVED_KEYS


@dataclass(repr=False)
class OnlineConfig(ReferenceConfig):
    """The base of a config for `OnlineTrainer`. A method without a reference sets `needs_reference = False`."""

    _VALID_DICT_FIELDS = [  # noqa: RUF012
        *Config._VALID_DICT_FIELDS,
        "generation_kwargs",
        "chat_template_kwargs",
        "transformers_continuous_batching_config",
    ]
    _MIN_GENERATIONS: ClassVar[int] = 1

    cast_lm_head_to_fp32: bool = option(False, "Compute the output layer in float32, also under bf16.")
    remove_unused_columns: bool | None = option(False, "Keep other columns from the reward functions.")  # type: ignore[assignment]
    shuffle_dataset: bool | None = option(True, "Shuffle the prompts in each epoch.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Passed to the chat template.")
    reward_weights: list[float] | None = option(None, "A weight for each reward function. By default all are 1.")
    mask_truncated_completions: bool = option(False, "Learn nothing from completions that did not end.")

    num_generations: int = option(8, "Completions for each prompt.")
    num_generations_eval: int | None = option(None, "The same, in evaluation. By default num_generations.", Use.FREE)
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
    log_multimodal: bool = option(True, "Log thumbnails of a prompt's images with its completions.", Use.FREE)
    log_completions_hub_repo: str | None = option(
        None, "completions are JSON lines in output_dir, which push_to_hub leaves out. Upload that folder", Use.REFUSED
    )

    cache_implementation: str | None = option(None, _BATCHING, Use.UNNEEDED)
    use_transformers_continuous_batching: bool = option(False, _BATCHING, Use.UNNEEDED)
    transformers_continuous_batching_config: dict[str, Any] | str | None = option(None, _BATCHING, Use.UNNEEDED)
    use_transformers_paged: bool = option(False, _BATCHING, Use.UNNEEDED)
    ds3_gather_for_generation: bool = option(True, "generation always has the whole model", Use.UNNEEDED)

    use_vllm: bool = option(False, "With vllm_mode='server', generate on a vLLM server.")
    vllm_mode: str = option("colocate", "'server', or 'colocate', which the built-in sampler serves.")
    vllm_server_base_url: str | None = option(None, "The server's address, in place of host and port.", Use.FREE)
    vllm_server_host: str = option("0.0.0.0", "The server's host.", Use.FREE)
    vllm_server_port: int = option(8000, "The server's port.", Use.FREE)
    vllm_server_timeout: float = option(240.0, "Seconds that the server may take to start, or be silent.", Use.FREE)
    vllm_group_port: int = option(51216, "The trainer's port for sending weights over NCCL.", Use.FREE)
    vllm_weights_dir: str | None = option(
        None, "Send weights through this folder, which the server sees. Without NCCL, by default output_dir.", Use.FREE
    )
    vllm_structured_outputs_regex: str | None = option(None, "A pattern that the server's completions must match.")

    vllm_model_impl: str = option("vllm", _OWN_FLAGS, Use.UNNEEDED)
    vllm_enable_sleep_mode: bool = option(False, _OWN_FLAGS, Use.UNNEEDED)
    vllm_gpu_memory_utilization: float = option(0.3, _OWN_FLAGS, Use.UNNEEDED)
    vllm_max_model_length: int | None = option(None, _OWN_FLAGS, Use.UNNEEDED)
    vllm_tensor_parallel_size: int = option(1, _OWN_FLAGS, Use.UNNEEDED)

    def validate(self) -> None:
        super().validate()
        options.within(self, "num_generations", self._MIN_GENERATIONS, whole=True)
        options.within(self, "num_generations_eval", 1, whole=True)
        options.within(self, "max_rows_in_flight", 1, whole=True)
        options.within(self, "max_completion_length", 1, whole=True, optional=True)
        self._stop_strings(self.mapping("generation_kwargs").get("stop_strings"))
        self.sampling([], None, 1, stop_strings=None)
        options.one_of(self, "vllm_mode", "server", "colocate")
        options.within(self, "vllm_server_timeout", 0.001, 1e6)
        options.within(self, "vllm_server_port", 1, 65535, whole=True)
        options.within(self, "vllm_group_port", 1, 65535, whole=True)
        if self.vllm_structured_outputs_regex and not self.on_server:
            raise InputError(
                "vllm_structured_outputs_regex is refused: the built-in sampler follows no grammar. "
                "Set use_vllm=True and vllm_mode='server'."
            )
        self.server_url()

    def unneeded(self) -> dict[str, str]:
        reasons = super().unneeded()
        if not self.on_server:
            names = [name for name in self.__dataclass_fields__ if name.startswith("vllm_") and name not in reasons]
            reason = "it applies only with use_vllm=True and vllm_mode='server'"
            return reasons | dict.fromkeys(options.non_default(self, *names), reason)
        if self.vllm_server_base_url:
            names = options.non_default(self, "vllm_server_host", "vllm_server_port")
            reasons |= dict.fromkeys(names, "vllm_server_base_url gives the address")
        return reasons

    @property
    def on_server(self) -> bool:
        return self.use_vllm and self.vllm_mode == "server"

    def server_url(self) -> str:
        host = f"[{self.vllm_server_host}]" if ":" in self.vllm_server_host else self.vllm_server_host
        url = self.vllm_server_base_url or f"http://{host}:{self.vllm_server_port}"
        try:
            if (parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return url.rstrip("/").removesuffix("/v1")
        except ValueError:
            pass
        name = "vllm_server_base_url" if self.vllm_server_base_url else "vllm_server_host"
        raise InputError(f"{name}={getattr(self, name)!r} is refused: {url} is not of the form http://host:port.")

    def sampler_routing(self) -> Literal["compare", "replay"] | None:
        """What training does with the experts that the sampler chose, if it records them."""
        return None

    def correction(self) -> ImportanceCorrection | None:
        """How the loss corrects for the gap between a server's log-probs and the policy's, if it does."""
        return None

    def sampling(
        self, stop_tokens: list[int], max_model_len: int | None, default_length: int, **overrides: Any
    ) -> SamplingParams:
        """The sampler's settings. Without max_completion_length, a completion may have `default_length` tokens."""
        tokenizer = overrides.pop("tokenizer", None)  # for stop_strings, as transformers' generate takes it
        given = {**self.mapping("generation_kwargs"), **overrides}
        stops = given.pop("eos_token_id", stop_tokens)
        given = {
            name: value
            for name, value in given.items()
            if (name, value) not in _NEUTRAL_VALUES and name not in _NEUTRAL_KEYS
        }
        if given.get("do_sample") is False and given.get("temperature") == 0:
            del given["temperature"]
        if unknown := sorted(set(given) - _SAMPLING_KEYS):
            known = ", ".join(sorted({*_SAMPLING_KEYS, "eos_token_id"}))
            raise InputError(f"The generation setting {', '.join(unknown)} is refused. The sampler takes {known}.")
        from_fields = {
            name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        }
        settings = {name: value for name, value in {**from_fields, **given}.items() if value is not None}
        settings.setdefault("max_new_tokens", self.max_completion_length or default_length)
        settings["top_k"] = max(int(settings.get("top_k", 0)), 0)  # scripts say "all" with 0, 0.0 and -1
        settings["suppress_tokens"] = tuple(settings.get("suppress_tokens", ()))
        if strings := self._stop_strings(settings.pop("stop_strings", None)):
            if tokenizer is None:
                raise InputError(
                    "The generation setting stop_strings is refused: there is no tokenizer to decode with."
                )
            settings["stop_strings"] = StopStrings(strings, tokenizer)
        sampling = SamplingParams(
            stop_tokens=frozenset(np.ravel([] if stops is None else stops).tolist()),
            max_model_len=max_model_len,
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

    @staticmethod
    def _stop_strings(value: object) -> tuple[str, ...]:
        strings = [] if value is None else [value] if isinstance(value, str) else value
        if not (isinstance(strings, list | tuple) and all(isinstance(string, str) and string for string in strings)):
            raise InputError(f"stop_strings={value!r} is refused. Give a string or a list of strings, none empty.")
        return tuple(strings)

    def sizes(self) -> Sizes:
        """Sizes that do not divide are rounded up, so that every generation is of whole groups."""
        step, generation = self._requested_sizes()
        prompts = math.ceil(max(step, generation) / self.num_generations)
        completions = prompts * self.num_generations
        if completions != generation:
            step = math.ceil(completions / math.ceil(generation / step))
        return Sizes(step, prompts, completions)

    def describe(self, sizes: Sizes) -> str:
        pins = {"global_batch_size": sizes.step}
        if sizes.rows != sizes.step:
            pins["generation_batch_size"] = sizes.rows
        step, generation = self._requested_sizes()
        rounded = (
            f" The sizes asked for, {step} and {generation}, are rounded up so that each generation is of whole groups"
            " and fills a step."
        )
        return (
            f"{self._describe_batch(sizes, 'completion')} "
            f"Generation batch: {sizes.rows:,} ({count(sizes.items, 'prompt')} x {self.num_generations}). "
            f"{self._describe_pins(**pins)}{rounded if generation != sizes.rows else ''}"
        )

    def _requested_sizes(self) -> tuple[int, int]:
        """The completions in a step, and in a generation batch, before rounding."""
        step = super().sizes().step
        return step, step


@dataclass(repr=False)
class PolicyGradientConfig(OnlineConfig):
    """For methods whose importance ratio lets them train on samples that are not quite the policy's."""

    _MIN_GENERATIONS: ClassVar[int] = 2

    generation_batch_size: int | None = option(None, "Completions sampled at a time. By default a step's.", Use.FREE)
    steps_per_generation: int | None = option(None, "The same, counted in accumulation steps.", Use.FREE)
    num_iterations: int = option(1, "How often each completion is trained on.")
    routing_replay: bool = option(False, "Train each sampled token through the experts that the sampler chose for it.")
    log_routing_mismatch: bool = option(False, "Log how often the routers choose others, also without replay.")

    vllm_importance_sampling_correction: bool = option(True, "Weigh the loss by policy over server probability.")
    vllm_importance_sampling_mode: str = option("sequence_mask", f"One of {', '.join(MODES)}.")
    vllm_importance_sampling_clip_max: float | None = option(3.0, "Greater weights are truncated or masked.")
    vllm_importance_sampling_clip_min: float | None = option(None, "Smaller weights are truncated or masked.")
    vllm_importance_sampling_cap: float | None = option(None, "An older name for vllm_importance_sampling_clip_max.")

    def validate(self) -> None:
        super().validate()
        for name in ("generation_batch_size", "steps_per_generation", "num_iterations"):
            options.within(self, name, 1, whole=True)
        if self.generation_batch_size and self.steps_per_generation:
            raise InputError("generation_batch_size and steps_per_generation name one setting. Give only one of them.")
        options.one_of(self, "vllm_importance_sampling_mode", *MODES)
        for name in _BOUNDS[1:]:
            options.within(self, name, 0, optional=True)
        if (correction := self.correction()) and correction.lower >= correction.upper:
            raise InputError("vllm_importance_sampling_clip_min is refused: it must be below the clip_max.")

    def unneeded(self) -> dict[str, str]:
        reasons = super().unneeded()
        if self.on_server and self.vllm_importance_sampling_cap is not None:
            names = options.non_default(self, "vllm_importance_sampling_clip_max")
            reasons |= dict.fromkeys(names, "vllm_importance_sampling_cap takes its place")
        if self.on_server and not self.vllm_importance_sampling_correction:
            reasons |= dict.fromkeys(options.non_default(self, *_BOUNDS), "vllm_importance_sampling_correction is off")
        return reasons

    def sampler_routing(self) -> Literal["compare", "replay"] | None:
        return "replay" if self.routing_replay else "compare" if self.log_routing_mismatch else None

    def correction(self) -> ImportanceCorrection | None:
        if not (self.on_server and self.vllm_importance_sampling_correction):
            return None
        bounds = (self.vllm_importance_sampling_cap, self.vllm_importance_sampling_clip_max, math.inf)
        upper = next(bound for bound in bounds if bound is not None)
        return ImportanceCorrection(
            self.vllm_importance_sampling_mode, self.vllm_importance_sampling_clip_min or 0.0, upper
        )

    def _requested_sizes(self) -> tuple[int, int]:
        step, accumulation = super()._requested_sizes()[0], self.gradient_accumulation_steps
        return step, self.generation_batch_size or step * (self.steps_per_generation or accumulation) // accumulation
