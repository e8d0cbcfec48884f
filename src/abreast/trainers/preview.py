"""What a run would do, asked of the trainer's own preparation. Nothing is trained, and nothing is written."""

import itertools
import math
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from abreast import loader
from abreast.algorithms.interface import Rollouts
from abreast.callbacks.display import ENDLESS
from abreast.configs.base import Config
from abreast.configs.online import OnlineConfig
from abreast.data.plan import Unit
from abreast.data.preferences import LabeledExample, LabeledRow, MarginPair
from abreast.data.prompts import Prompt
from abreast.data.sample import Row, Sample
from abreast.data.source import Record, Stream, open_source
from abreast.log import logger
from abreast.model import loading
from abreast.parallel.passes import make_plan
from abreast.rollout.user_calls import UserFunction
from abreast.train import plan_schedule
from abreast.trainers.base import Trainer
from abreast.trainers.online import OnlineTrainer
from abreast.trainers.preference import RewardTrainer
from abreast.trainers.setup import ModelOrName

C = TypeVar("C", bound=Config)
T = TypeVar("T", bound=Trainer[Any])


class EncodedRow(NamedTuple):
    """A row's samples as they are encoded, and as they are trained on."""

    record: Record
    original: Row
    truncated: Row


def on_processes(config_class: type[C], processes: int) -> type[C]:
    """A config whose batch is that of a run on this many processes."""

    def batch_size(config: C) -> int:
        return config_class._unpinned_batch_size(config) * processes

    return type(config_class.__name__, (config_class,), {"_unpinned_batch_size": batch_size})


def without_running(trainer_class: type[T], *, on_meta: bool) -> type[T]:
    """A trainer that never runs its model. With `on_meta`, the model has shapes and no weights."""

    def load_model(trainer: T, model: ModelOrName, options: dict[str, object]) -> PreTrainedModel:
        if not on_meta or loading.find_file(str(model), "adapter_config.json", options):
            return trainer_class._load_model(trainer, model, options)
        return _meta_model(str(model), options, classifier=isinstance(trainer, RewardTrainer))

    def skip(trainer: T) -> None: ...

    overrides = {"_load_model": load_model, "_prepare_policy": skip, "_precompute_ref_log_probs": skip}
    return type(trainer_class.__name__, (trainer_class,), overrides)


def _meta_model(name: str, options: dict[str, Any], *, classifier: bool) -> PreTrainedModel:
    config = transformers.AutoConfig.from_pretrained(name, **options, **({"num_labels": 1} if classifier else {}))
    model_class = loading.auto_class(name, options, "SequenceClassification" if classifier else "CausalLM")
    dtype = config.dtype if options.get("dtype") else torch.float32
    with torch.device("meta"):
        return model_class.from_config(config, dtype=dtype, trust_remote_code=options["trust_remote_code"])


class Preview:
    """Only a trainer that generates has its model ready to run."""

    def __init__(self, trainer: Trainer[Any], processes: int) -> None:
        samples = not getattr(trainer.args, "use_dataset_completions", False)
        self._trainer, self._online = trainer, trainer if samples and isinstance(trainer, OnlineTrainer) else None
        self.args, self.model, self.tokenizer = trainer.args, trainer._trained_model, trainer.processing_class
        self.processes, self.sizes, self.generates = processes, self.args.sizes(), self._online is not None
        self.skipped: list[str] = []  # the faults of the bad rows that `encode_rows` has met
        self._preprocessor = trainer._create_preprocessor(evaluation=False)
        self._loader = trainer._loader("train_dataset", trainer.train_dataset)
        self._order = trainer._order(self._loader, self.sizes)
        batches = (self._loader.batch(self._order, 0, index) for index in itertools.count())
        first = next(batch for batch in batches if not (batch and batch.skipped))
        self._first_batch = first.items if first else []

    @property
    def max_length(self) -> int | None:
        return getattr(self._preprocessor, "max_length", None)

    @property
    def teacher_bytes(self) -> int:
        return sum(model.get_memory_footprint() for model in getattr(self._trainer, "teacher_models", {}).values())

    @property
    def longest_completion(self) -> int:
        return self._online._sampling_params().max_new_tokens if self._online else 0

    def steps(self) -> tuple[int | None, int | None]:
        """In all, and in an epoch. A stream may have no known end."""
        schedule = plan_schedule(self.args, self._loader, self._order, self._trainer._algorithm, self.sizes.step)
        return None if schedule.steps == ENDLESS else schedule.steps, schedule.steps_per_epoch

    def encode_rows(self, limit: int) -> list[EncodedRow]:
        """All rows, or `limit` that are evenly spread, or a stream's first."""
        source = open_source("train_dataset", self._trainer._original(self._trainer.train_dataset))
        if isinstance(source, Stream):
            records = list(itertools.islice(source.read(0, None), limit))
        else:
            records = source.take(range(0, len(source), math.ceil(len(source) / limit)))
        disabled, logger.disabled = logger.disabled, True  # each row that is cut would get a warning of its own
        try:
            return [row for record in records if (row := self._encode(record))]
        finally:
            logger.disabled = disabled

    def first_update(self) -> tuple[list[Row], list[list[Unit]]]:
        """Its rows, and each rank's units. Completions count as if they were as long as they may be."""
        rows = [row for item in self._first_batch for row in self._training_rows(item)][: self.sizes.step]
        rows = rows[: math.ceil(len(rows) / getattr(self.args, "updates_per_epoch", 1))]
        policy = self._online._policy if self._online else None
        plan = make_plan(
            rows,
            self.args.limit(),
            self.processes,
            share_prefixes=policy.shares_prefixes if policy else True,
            fixed_units=self.args.full_determinism or bool(policy and policy.dropout),
        )
        return rows, [[plan.units[index] for index in indices] for indices in plan.assignment]

    def rollouts(self, prompts: int) -> Rollouts:
        """What the first step would sample for its first prompts."""
        assert self._online
        return self._online._create_collector().collect(
            self._first_batch[:prompts], self._trainer.state, evaluation=False
        )

    def reward_functions(self) -> dict[str, UserFunction]:
        assert self._online
        return dict(zip(self._online.reward_func_names, self._online._rewards.functions, strict=True))

    def _encode(self, record: Record) -> EncodedRow | None:
        skip = self.args.skip_bad_rows
        encoded, pictures = loader.encode_with_pictures("train_dataset", self._preprocessor, record, skip=skip)
        record = record._replace(pictures=pictures)
        if isinstance(encoded, loader.Skipped):
            self.skipped.append(encoded.fault)
            return None
        items = self._preprocessor.finish([record], [encoded], "")
        return EncodedRow(
            record, _own_samples(encoded), tuple(sample for item in items for sample in _own_samples(item))
        )

    def _training_rows(self, item: object) -> list[Row]:
        if not (isinstance(item, Prompt) and isinstance(self.args, OnlineConfig)):
            return [_own_samples(item)]
        tokens = np.concatenate([item.tokens, np.zeros(self.longest_completion, np.int32)])
        return [(Sample.of(tokens, np.arange(len(tokens)) >= len(item.tokens)),)] * self.args.num_generations


def _own_samples(item: object) -> Row:
    """Of what any preprocessor makes of a row, the samples that are the row's own."""
    match item:
        case Prompt(tokens=tokens) | (np.ndarray() as tokens):
            return (Sample.of(tokens, np.zeros(len(tokens), bool)),)
        case LabeledExample():
            return item.samples[:1]  # the second has another row's answer
        case MarginPair() | LabeledRow():
            return item.samples
    assert isinstance(item, tuple)
    return item
