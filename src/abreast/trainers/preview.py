"""What a run would do, asked of the trainer's own preparation. Nothing is trained, and nothing is written."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from abreast.data import plan
from abreast.data.preferences import Item
from abreast.data.prompts import Prompt
from abreast.data.sample import Row, Sample
from abreast.data.source import Record, Stream, open_source
from abreast.log import logger
from abreast.loop import feed
from abreast.loop.schedule import ENDLESS, schedule
from abreast.model import loading
from abreast.trainers.online.rollouts import Rollouts
from abreast.trainers.preference.reward import RewardTrainer


class Fitting(NamedTuple):
    """A row's sequences as they are encoded, and what is `kept` of them once they fit the length."""

    record: Record
    whole: Row
    kept: Row


def on_processes(kind: Any, processes: int) -> Any:
    """A config whose batch is that of a run on this many processes."""

    class Supposed(kind):
        def _grown_batch(self) -> int:
            return super()._grown_batch() * processes

    return Supposed


def without_running(kind: Any, *, hollow: bool) -> Any:
    """A trainer that never runs its model. A `hollow` one has only the shapes of its weights."""

    class Idle(kind):
        def _load_model(self, model: Any, options: dict[str, Any]) -> Any:
            if not hollow or loading.find_file(model, "adapter_config.json", options):
                return super()._load_model(model, options)
            return _hollow(model, options, scores=issubclass(kind, RewardTrainer))

        def _place(self) -> None:
            self._policy = None

        def _precompute(self, *_: Any) -> None: ...

    return Idle


def _hollow(name: str, options: dict[str, Any], *, scores: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(name, **options, **{"num_labels": 1} if scores else {})
    kind = loading.auto_class(name, options, "SequenceClassification" if scores else "CausalLM")
    dtype = config.dtype if options.get("dtype") else torch.float32
    with torch.device("meta"):
        return kind.from_config(config, dtype=dtype, trust_remote_code=options["trust_remote_code"])


class Preview:
    def __init__(self, trainer: Any, processes: int) -> None:
        self._trainer, self.processes = trainer, processes
        self.args, self.model, self.tokenizer = trainer.args, trainer._network, trainer.processing_class
        self.sizes = self.args.sizes()
        self._recipe = trainer._recipe(evaluation=False)
        self._feed = trainer._feed("train_dataset", trainer.train_dataset)
        seed = self.args.order_seed if trainer._shuffles() else None
        self._order = feed.Order(self.sizes.items, seed, self.args.dataloader_drop_last)
        self._method = trainer._method(trainer._policy and trainer._engine(), self.sizes)
        batches = (self._feed.batch(self._order, 0, number) for number in itertools.count())
        self._batch = batch.items if (batch := next(one for one in batches if not (one and one.skipped))) else []
        self.skipped: list[str] = []  # the faults of the bad rows that `fittings` has met
        self.generates = hasattr(trainer, "reward_func_names")

    @property
    def max_length(self) -> int | None:
        return getattr(self._recipe, "max_length", None)

    @property
    def longest_completion(self) -> int:
        return self._method.collector.sampling.max_new_tokens if self.generates else 0

    def steps(self) -> tuple[int | None, int | None]:
        """In all, and in an epoch. A stream may have no known end."""
        length = schedule(self.args, self._feed, self._order, self._method)
        return None if length.steps == ENDLESS else length.steps, length.steps_per_epoch

    def fittings(self, most: int) -> list[Fitting]:
        """All rows, or `most` that are evenly spread, or a stream's first."""
        source = open_source("train_dataset", self._trainer.train_dataset)
        if isinstance(source, Stream):
            records = list(itertools.islice(source.read(0, None), most))
        else:
            records = source.take(range(0, len(source), math.ceil(len(source) / most)))
        disabled, logger.disabled = logger.disabled, True  # each row that is cut would get a warning of its own
        try:
            return [fitting for record in records if (fitting := self._fit(record))]
        finally:
            logger.disabled = disabled

    def first_update(self) -> tuple[list[Row], list[list[plan.Unit]]]:
        """Its rows, and each rank's units. Completions count as if they were as long as they may be."""
        rows = [row for item in self._batch for row in self._rows(item)][: self.sizes.step]
        rows = rows[: math.ceil(len(rows) / getattr(self.args, "updates_per_epoch", 1))]
        limit, policy = self.args.limit(), self._trainer._policy
        share = policy.shares_prefixes if policy else True
        units = plan.cut(rows, limit, share=share)
        if len(units) < self.processes and not (self.args.full_determinism or (policy and policy.dropout)):
            units = plan.spread(units, rows, limit, self.processes, share=share)
        return rows, [[units[number] for number in hand] for hand in plan.deal(units, self.processes)]

    def rollouts(self, prompts: int) -> tuple[Rollouts, torch.Tensor]:
        """What the first step would sample for its first prompts, and each completion's total reward."""
        return self._method._collect(self._batch[:prompts], evaluation=False)[:2]

    def reward_functions(self) -> dict[str, Any]:
        return dict(zip(self._trainer.reward_func_names, self._trainer._judges.functions, strict=True))

    def _fit(self, record: Record) -> Fitting | None:
        encoded = feed.encode("train_dataset", self._recipe, record, skip=self.args.skip_bad_rows)
        if isinstance(encoded, feed.Skipped):
            self.skipped.append(encoded.fault)
            return None
        items = self._recipe.finish([record], [encoded], "")
        return Fitting(record, self._sequences(encoded), tuple(one for item in items for one in self._sequences(item)))

    def _sequences(self, item: Any) -> Row:
        """Of what any recipe makes of a row, the sequences that are the row's own."""
        if isinstance(item, Prompt | np.ndarray):
            tokens = item.tokens if isinstance(item, Prompt) else item
            return (Sample.of(tokens, np.zeros(len(tokens), bool)),)
        if isinstance(item, Item):
            return item.sequences[:1] if self._recipe.regroups else item.sequences  # KTO adds a stranger's answer
        return item[0] if item and isinstance(item[0], tuple) else item  # and has labels beside its sequences

    def _rows(self, item: Any) -> list[Row]:
        if not isinstance(item, Prompt):
            return [self._sequences(item)]
        tokens = np.concatenate([item.tokens, np.zeros(self.longest_completion, np.int32)])
        return [(Sample.of(tokens, np.arange(len(tokens)) >= len(item.tokens)),)] * self.args.num_generations
