"""Evaluating by generating: the trainer's own sampler and rewards, on the model and on its base."""

import dataclasses
import gc
import itertools
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from abreast.algorithms.interface import Rollouts
from abreast.configs.online import OnlineConfig
from abreast.data.image_rows import prompt_without_pixels, thumbnails
from abreast.errors import InputError, suggest
from abreast.loader import Order
from abreast.log import count, logger
from abreast.ranks.sync import require_same, run_on_rank_zero
from abreast.trained import results
from abreast.trained.output import new_folder, next_evaluation_dir
from abreast.trained.results import Evaluation, Score
from abreast.trained.saved import Name, SavedModel
from abreast.trainers.base import Dataset
from abreast.trainers.online import OnlineTrainer, RewardFuncs
from abreast.trainers.setup import deterministic_kernels

# The fields of GRPO's config that bear on sampling and scoring.
SAMPLING_SETTINGS = (
    *("num_generations", "max_completion_length", "temperature", "top_p", "top_k", "min_p", "repetition_penalty"),
    *("generation_kwargs", "chat_template_kwargs", "reward_weights", "seed"),
)
SETTINGS = (
    *SAMPLING_SETTINGS,
    *("num_generations_eval", "remove_unused_columns", "skip_bad_rows", "full_determinism", "max_rows_in_flight"),
    *("per_device_eval_batch_size", "bf16", "fp16", "cast_lm_head_to_fp32", "use_cpu"),
    *("model_init_kwargs", "trust_remote_code", "ddp_timeout", "ddp_backend", "log_level"),
    *("max_image_pixels", "fetch_image_urls"),
)
_COMPLETIONS_PER_EXCHANGE = 4096


def evaluate(
    run: Name,
    dataset: Dataset,
    reward_funcs: RewardFuncs,
    *,
    compare: bool | None = None,
    base_model: Name | None = None,
    pass_threshold: float = 1.0,
    output_dir: Name | None = None,
    **settings: Any,
) -> Evaluation:
    """Sample completions for each prompt, score them, and write the scores and samples to a new folder.

    Under a launcher, all processes call it, share the work, and get the same result.

    Args:
        dataset: Rows with a `prompt`, as for `GRPOTrainer`. So are `reward_funcs`.
        compare: Whether to evaluate the base model too, with the same noise. By default, if it can be found.
        base_model: Another model to compare with.
        pass_threshold: The total reward with which a completion passes, for pass@k.
        output_dir: By default a new `eval-N` in the run's folder.
        settings: Those of `GRPOConfig` that bear on sampling and rewards, such as `num_generations`.
    """
    if unknown := [name for name in settings if name not in SETTINGS]:
        hint = suggest(unknown[0], SETTINGS, f"It takes {', '.join(SETTINGS)}.")
        raise InputError(f"{unknown[0]} is not a setting of an evaluation.{hint}")
    options = dict(settings.pop("model_init_kwargs", None) or {})
    args = _SamplingConfig(output_dir=".", report_to="none", **settings)
    args.num_generations = args.num_generations_eval or args.num_generations
    saved = SavedModel.find(run, {"trust_remote_code": args.trust_remote_code, **options})
    saved.require_language_model()
    base = choose_base(saved, compare, base_model)
    facts = {"model": saved.name, "base_model": base and base.name, "pass_threshold": pass_threshold}
    require_same("start the evaluation", facts, "Make the same call on every rank.")

    with ExitStack() as stack:

        def claim_folder() -> tuple[Path, Path]:
            folder = next_evaluation_dir(saved.name) if output_dir is None else Path(output_dir)
            return folder, stack.enter_context(new_folder(folder, markers=(results.SUMMARY_FILE,)))

        folder, scratch = run_on_rank_zero("make the output folder", claim_folder)
        if isinstance(dataset, Iterator):  # it is read once for each model
            dataset = list(dataset)
        groups = _sample(saved, args, dataset, reward_funcs)
        base_groups = _sample(base, args, dataset, reward_funcs) if base else {}
        used: dict[str, object] = {"prompts": len(groups), "pass_threshold": pass_threshold}
        used |= {name: getattr(args, name) for name in SAMPLING_SETTINGS}
        scores = _compare(_measure(groups, pass_threshold), _measure(base_groups, pass_threshold))
        evaluation = Evaluation(saved.name, base.name if base else None, scores, used, folder)

        def write() -> None:
            with stack:  # here, so that all ranks hear of an error in writing
                _write_samples(scratch / results.SAMPLES_FILE, groups, base_groups)
                evaluation.write_summary(scratch)

        run_on_rank_zero("write the results", write)
    return evaluation


def choose_base(saved: SavedModel, compare: bool | None, base_model: Name | None) -> SavedModel | None:
    if compare is False:
        if base_model is not None:
            raise InputError("base_model is refused while compare is off. Remove one of them.")
        return None
    try:
        return saved.find_base(base_model)
    except InputError as error:
        if compare or base_model is not None:
            raise
        logger.warning(f"There is no comparison. {error}")
        return None


class _Sample(NamedTuple):
    """One line of samples.jsonl. `reward` is the weighted sum of `rewards`, and None means unscored."""

    row: int
    prompt: object
    completion: object
    reward: float | None
    rewards: dict[str, float | None]
    tokens: int
    truncated: bool
    extra: dict[str, object]
    images: list[str]  # thumbnails, with a prompt's first completion


_Groups = dict[int, list[_Sample]]  # by row


@dataclass(repr=False)
class _SamplingConfig(OnlineConfig):
    needs_reference = False
    per_device_eval_batch_size: int = 256  # the completions that a process samples and scores at a time

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pure_bf16 = bool(self.bf16)  # nothing is updated, so no weight needs float32

    def describe(self, sizes: object) -> str:
        return f"Sampling {count(self.num_generations, 'completion')} for each prompt."

    def describe_precision(self) -> str:
        return "Precision: bf16." if self.bf16 else super().describe_precision()


class _Sampler(OnlineTrainer):
    """A trainer that only collects rollouts, so that they are those of an evaluation during training."""

    config_class = _SamplingConfig
    _takes_images = True

    def create_algorithm(self) -> NoReturn:
        raise NotImplementedError("An evaluation does not train.")

    def collect(self, dataset: Dataset) -> Iterator[Rollouts]:
        loader, collector = self._eval_loader("", dataset), self._create_collector()
        order = Order(math.ceil(_COMPLETIONS_PER_EXCHANGE / self.args.num_generations))
        with deterministic_kernels(self.args.full_determinism):
            for index in itertools.count():
                if (batch := loader.batch(order, 0, index)) is None:
                    return
                if not batch.skipped:
                    yield collector.collect(batch.items, self.state, evaluation=True)


def _sample(saved: SavedModel, args: _SamplingConfig, dataset: Dataset, reward_funcs: RewardFuncs) -> _Groups:
    gc.collect()  # the previous model has reference cycles
    logger.info(f"Evaluating {saved.name}.")
    args.model_init_kwargs = dict(saved.options)
    sampler = _Sampler(saved.name, reward_funcs, args, eval_dataset=dataset, processing_class=saved.load_tokenizer())
    saved.restore_weights_beside_adapter(sampler.model)
    groups: _Groups = {}
    for rollouts in sampler.collect(dataset):
        for sample in _to_samples(rollouts):
            groups.setdefault(sample.row, []).append(sample)
        logger.info(f"{count(len(groups), 'prompt')} done.")
    if not groups:
        raise InputError("The data has no row to evaluate on.")
    return groups


def _to_samples(rollouts: Rollouts) -> Iterator[_Sample]:
    def scored(reward: float) -> float | None:
        return None if math.isnan(reward) else reward

    group_size = rollouts.rewards.shape[1]
    totals, rewards = rollouts.total_rewards.flatten().tolist(), rollouts.rewards.flatten(0, 1).tolist()
    for index, completion in enumerate(rollouts.completions):
        record = rollouts.prompts[index // group_size].record
        yield _Sample(
            row=record.number,
            prompt=prompt_without_pixels(record.fields),
            completion=rollouts.replies[index],
            reward=scored(totals[index]),
            rewards=dict(zip(rollouts.reward_names, map(scored, rewards[index]), strict=True)),
            tokens=len(completion.tokens),
            truncated=completion.truncated,
            extra={column: values[index] for column, values in rollouts.extra.items()},
            images=[] if index % group_size else thumbnails(record.fields),
        )


class _Measure(NamedTuple):
    by_row: dict[int, float]
    is_share: bool

    def estimate(self) -> results.Estimate | None:
        return (results.estimate_share if self.is_share else results.estimate_mean)(np.array([*self.by_row.values()]))


def _measure(groups: _Groups, pass_threshold: float) -> dict[str, _Measure]:
    """Each measure's value for each prompt."""
    if not groups:
        return {}
    samples = [sample for group in groups.values() for sample in group]

    def table(values: list[float | None]) -> np.ndarray:
        return np.array(values, float).reshape(len(groups), -1)

    def by_row(values: np.ndarray) -> dict[int, float]:
        return dict(zip(groups, values.tolist(), strict=True))

    def mean(values: np.ndarray) -> _Measure:
        is_binary = bool(np.isin(values[~np.isnan(values)], (0, 1)).all())
        return _Measure(by_row(np.ma.masked_invalid(values).mean(1).filled(math.nan)), is_binary)

    totals, names = table([sample.reward for sample in samples]), samples[0].rewards
    measures = {"reward": mean(totals)}
    if len(names) > 1:
        measures |= {f"rewards/{name}": mean(table([sample.rewards[name] for sample in samples])) for name in names}
    size = totals.shape[1]
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}):
        measures[f"pass@{k}"] = _Measure(by_row(results.pass_at_k(totals, pass_threshold, k)), is_share=True)
    measures["tokens"] = mean(table([sample.tokens for sample in samples]))._replace(is_share=False)
    measures["truncated"] = mean(table([sample.truncated for sample in samples]))
    return measures


def _compare(measures: dict[str, _Measure], base_measures: dict[str, _Measure]) -> dict[str, Score]:
    scores = {name: Score(measure.estimate()) for name, measure in measures.items()}
    for name, base in base_measures.items():
        pairs = [value - base.by_row[row] for row, value in measures[name].by_row.items() if row in base.by_row]
        scores[name] = dataclasses.replace(
            scores[name], base=base.estimate(), difference=results.estimate_mean(np.array(pairs))
        )
    return scores


def _write_samples(file: Path, groups: _Groups, base_groups: _Groups) -> None:
    """A prompt's completions are followed by the base's."""
    lines = (
        json.dumps({"format": results.FORMAT, "model": model, **sample._asdict()}, default=str) + "\n"
        for row in sorted(groups.keys() | base_groups.keys())
        for model, by_row in (("trained", groups), ("base", base_groups))
        for sample in by_row.get(row, ())
    )
    with file.open("w") as stream:
        stream.writelines(lines)
