"""What all trainers have in common: from their arguments to a run of the loop."""

import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import transformers
from transformers.trainer_utils import TrainOutput

from abreast import guard, timing
from abreast.configs import options
from abreast.configs.base import Config, Sizes
from abreast.errors import InputError
from abreast.log import logger
from abreast.loop import feed
from abreast.loop.checkpoints import folder, output, restart, run
from abreast.loop.engine import Engine
from abreast.loop.learner import Learner
from abreast.loop.loop import Loop
from abreast.loop.optimizer import Updater, make_optimizer, make_scheduler
from abreast.loop.schedule import schedule
from abreast.loop.step import Method
from abreast.metrics import Metrics, Sum, combine, report
from abreast.model import loading, probe, weights
from abreast.model.network import Network
from abreast.model.reference import Reference
from abreast.ranks import interrupts, shards
from abreast.ranks.together import on_first, require_same, together
from abreast.trainers import engines, identity, resuming, setup
from abreast.trainers.accelerator import Accelerator
from abreast.trainers.interface import Interface


class Trainer(Interface, ABC):
    """A subclass says how rows are read, and which method turns them into steps."""

    _config: ClassVar[type[Config]]
    _policy: Any
    _reference: Reference | None = None
    _sizes: Sizes | None = None  # a resumed run keeps its own

    def __init__(
        self,
        model: Any,
        args: Any,
        processing_class: Any,
        callbacks: list[Any] | None,
        optimizers: tuple[Any, Any],
        quantization_config: Any,
        optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None = None,
    ) -> None:
        """Load the model and tokenizer. A subclass may change them before it calls `_prepare`."""
        setup.refuse_overrides(type(self), Trainer)
        args = setup.config_for(self._config, args, model)
        guard.install(output_dir=args.output_dir, timeout=args.ddp_timeout)
        setup.start_logging(args)
        self._settled = options.shaping(args)
        require_same("compare the configs", _settings(args), "Give every rank the same config.")
        if optimizers[0] is not None and optimizer_cls_and_kwargs is not None:
            raise InputError("optimizers and optimizer_cls_and_kwargs both give the optimizer. Pass only one.")
        self._optimizer_kind, self._own_scheduler = optimizer_cls_and_kwargs, None

        transformers.set_seed(args.seed)
        self._load_options = {"trust_remote_code": args.trust_remote_code, **args.mapping("model_init_kwargs")}
        quantized = {} if quantization_config is None else {"quantization_config": quantization_config}
        self._home = engines.choose(args)
        self.model = self._load_model(model, self._load_options | quantized | self._home.load_options(model))
        tokenizer = loading.load_tokenizer(processing_class, model, self._network, self._load_options)
        super().__init__(args, self.model, tokenizer, callbacks, optimizers)
        self.accelerator = Accelerator(args, setup.device_of(args))
        self._feeds: dict[str, tuple[Any, feed.Feed]] = {}

    def _prepare(self, train_dataset: Any, eval_dataset: Any, peft_config: Any) -> None:
        if eval_dataset is None and self.args.eval_strategy != "no":
            raise InputError("eval_strategy asks for evaluation, but eval_dataset is missing. Pass one.")
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        if train_dataset is not None:
            self._feed("train_dataset", train_dataset)
        for part, data in _parts(eval_dataset).items():
            self._feed(f"eval_dataset{part and [part]}", data)
        if peft_config is not None or loading.has_adapter(self.model):
            self.model = self.callback_handler.model = loading.add_adapter(self.model, peft_config)
        self._place()
        identity.require_same_on_all_ranks("compare the trainers", self._model_parts())
        self._callbacks.fire("on_init_end")

    @abstractmethod
    def _recipe(self, *, evaluation: bool) -> feed.Recipe: ...

    @abstractmethod
    def _method(self, engine: Engine[Any], sizes: Sizes) -> Method: ...

    def _load_model(self, model: Any, options: dict[str, Any]) -> Any:
        return loading.load_model(model, options)

    @property
    def _network(self) -> Any:
        """The transformers model that is trained."""
        return self.model

    def _make_policy(self) -> Network:
        return self._make_network(probe.serve)

    def _make_network(self, serve: Callable[[Any, Any], Any]) -> Any:
        return setup.make_network(self._network, self.args, lambda model: self._home.serve(model, serve))

    def _place(self) -> None:
        policy = self._make_policy()
        self._policy, self.callback_handler.model = (
            self._home.settle(policy, self._reference, self.optimizer),
            self.model,
        )

    def _shuffles(self) -> bool:
        """Whether each epoch has an order of its own. A stream is read as it comes."""
        streams = self._feed("train_dataset", self.train_dataset).streams
        return not streams and self.args.train_sampling_strategy != "sequential"

    def _evaluation_items(self, sizes: Sizes) -> int:
        """How many items are evaluated at a time. It must not depend on the number of processes."""
        return max(sizes.items, 256)

    def _facts(self) -> dict[str, Any]:
        """What shapes the run besides the config and the data."""
        return {}

    def train(self, resume_from_checkpoint: bool | str | os.PathLike[str] | None = None) -> TrainOutput:
        """Train. `resume_from_checkpoint` is a checkpoint's folder, or True for the newest in `output_dir`."""
        wanted = self.args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
        self.args.validate()
        options.refuse_late_changes(self.args, self._settled)
        require_same("start training", _settings(self.args), "Give every rank the same config.")
        with output.locked(Path(self.args.output_dir)):
            return self._train(*self._begin(wanted))

    def _train(self, loop: Loop, keeper: run.Keeper) -> TrainOutput:
        started, first_step = time.perf_counter(), self.state.global_step
        rows_before = loop.progress.overall.get("rows", Sum(0)).value
        with interrupts.listening(), self._home.training(), setup.deterministic_kernels(self.args.full_determinism):
            try:
                loop.run()
                together("end training", lambda: None)
            except interrupts.Interrupted as stop:
                saved = f"Its last complete step is saved in {keeper.save(loop)}." if self.state.global_step else ""
                self._home.rest()
                logger.warning(f"{stop.signal.name} stopped the run. {saved}".strip())
                raise SystemExit(128 + stop.signal) from None
            finally:
                self._display.close()
        if self.args.load_best_model_at_end and (best := self.state.best_model_checkpoint):
            on_first("verify the best checkpoint", lambda: folder.verify(Path(best)))
            weights.restore(self._network, Path(best), folder.listed(Path(best)), shards.like)
        self._home.rest()

        figures, seconds = report(loop.progress.overall), time.perf_counter() - started
        metrics = _speeds("train", seconds, figures.pop("rows", 0) - rows_before, self.state.global_step - first_step)
        self.state.total_flos = (
            6.0 * self._network.num_parameters(exclude_embeddings=True) * self.state.num_input_tokens_seen
        )
        metrics |= {"total_flos": self.state.total_flos, **figures}
        self.log(metrics)
        self._callbacks.fire("on_train_end")
        return TrainOutput(self.state.global_step, metrics.get("train_loss", math.nan), metrics)

    @timing.aside()
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Evaluate on every row once. All ranks must call it, and all get the same figures."""
        setup.refuse_arguments("evaluation keeps no model outputs", ignore_keys=ignore_keys)
        require_same("start evaluation", {"metric_key_prefix": metric_key_prefix}, "Make the same call on every rank.")
        if isinstance(eval_dataset, str):
            if eval_dataset not in _parts(self.eval_dataset):
                raise InputError(f"The trainer has no eval_dataset named {eval_dataset!r}.")
            return self._evaluate(eval_dataset, self.eval_dataset[eval_dataset], metric_key_prefix)
        parts = _parts(self.eval_dataset if eval_dataset is None else eval_dataset)
        if not parts:
            raise InputError("There is nothing to evaluate. Pass eval_dataset to the trainer or to evaluate().")
        metrics: dict[str, float] = {}
        for part, data in parts.items():
            metrics |= self._evaluate(part, data, f"{metric_key_prefix}_{part}" if part else metric_key_prefix)
        return metrics

    @timing.aside()
    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model, or its adapter, and the tokenizer. Rank 0 writes, and no rank waits for another."""
        self._home.save(self._network, self.processing_class, Path(output_dir or self.args.output_dir))

    def _model_parts(self) -> identity.Parts:
        return identity.of_model(self._network, self.processing_class)

    def _begin(self, wanted: bool | str | os.PathLike[str] | None) -> tuple[Loop, run.Keeper]:
        """Make the loop, and put it where the `wanted` checkpoint stood."""
        args, launch = self.args, restart.begin(Path(self.args.output_dir))
        checkpoint = run.locate(Path(args.output_dir), wanted, launch)
        data, engine = self._feed("train_dataset", self.train_dataset), self._engine()
        self._home.begin(engine.policy)

        optimizer = self._optimizer()
        parts = self._model_parts() | identity.of_optimizer(optimizer, self._network)
        given = self.lr_scheduler not in (None, self._own_scheduler)
        parts["the scheduler"] = {"type": type(self.lr_scheduler).__name__ if given else "lr_scheduler_type's"}
        now = resuming.describe(args, data, engine, {"method": self._config.__name__, **self._facts()}, parts)
        identity.require_same_on_all_ranks("compare the runs", now["parts"], now["run"])
        saved = run.read_identity(checkpoint) if checkpoint else {}
        sizes = resuming.continued_sizes(saved, now, checkpoint) if checkpoint else args.sizes()
        if checkpoint and now["tokens"] and saved.get("tokens") not in (None, now["tokens"]):
            resuming.refuse_other_tokens(checkpoint, self.processing_class)
        recorded = {**now, "sizes": sizes._asdict(), "launch": launch.record()}
        keeper = run.Keeper(args, self.processing_class, recorded, checkpoint)
        self._sizes, self.optimizer = sizes, optimizer

        order = feed.Order(sizes.items, args.order_seed if self._shuffles() else None, args.dataloader_drop_last)
        method = self._method(engine, sizes)
        length = schedule(args, data, order, method)
        self._callbacks.reset()
        self.state.max_steps, self.state.train_batch_size = length.steps, args.per_device_train_batch_size
        self.state.num_train_epochs = (
            math.ceil(length.steps / length.steps_per_epoch) if length.steps_per_epoch else length.epochs
        )
        self.state.compute_steps(args, length.steps)
        learner = Learner(args, method, engine, self._updater(length.steps), self._callbacks)
        loop = Loop(args, data, order, length, learner, self._callbacks, self.log, self.evaluate, keeper.save)
        if checkpoint:
            run.restore(loop, checkpoint, restarted=launch.restarted and launch.is_recorded_in(saved))
            if not run.reads_the_same_tokens(loop, checkpoint):
                resuming.refuse_other_tokens(checkpoint, self.processing_class)
            logger.info(f"Resumed from {checkpoint}, after step {self.state.global_step}.")
        if args.save_strategy != "no":
            keeper.claim()
        return loop, keeper

    def _evaluate(self, part: str, data: Any, prefix: str) -> dict[str, float]:
        started, rows = time.perf_counter(), self._feed(f"eval_dataset{part and [part]}", data)
        sizes, engine = self._sizes or self.args.sizes(), self._engine(evaluation=True)
        method, order = self._method(engine, sizes), feed.Order(self._evaluation_items(sizes))
        statistics: Metrics = {}
        batches = samples = 0
        with setup.deterministic_kernels(self.args.full_determinism):
            while batch := rows.batch(order, 0, batches):
                if batch.skipped:
                    batches += 1
                    continue
                step = method.evaluation(batch.items)
                statistics = combine([statistics, engine.evaluate(step)])
                batches, samples = batches + 1, samples + len(step.rows)
                self._callbacks.fire("on_prediction_step")
        if "loss" not in statistics:
            logger.warning("Evaluation found no token to score, so it gives no loss.")
        figures = {**report(statistics), "num_tokens": self.state.num_input_tokens_seen}
        metrics = {f"{prefix}_{name}": value for name, value in figures.items()}
        metrics |= _speeds(prefix, time.perf_counter() - started, samples, batches)
        self.log(metrics)
        self._callbacks.fire("on_evaluate", metrics=metrics)
        return metrics

    def _feed(self, name: str, data: Any) -> feed.Feed:
        if data is None:
            raise InputError(f"{name} is missing. Pass a `datasets` object or a list of dicts.")
        known = self._feeds.get(name)
        if known and known[0] is data:
            return known[1]
        recipe = self._recipe(evaluation=name != "train_dataset")
        prepared = feed.prepare(name, data, recipe, skip=self.args.skip_bad_rows)
        # Data given to one call of `evaluate` must not push the trainer's own out.
        if any(data is own for own in (self.train_dataset, *_parts(self.eval_dataset).values())):
            self._feeds[name] = data, prepared
        return prepared

    def _engine(self, *, evaluation: bool = False) -> Engine[Any]:
        if self._policy.model is not self._network:
            self._place()
        return self._home.engine(self._policy, evaluation=evaluation)

    def _optimizer(self) -> Any:
        return self.optimizer or make_optimizer(self._network, self.args, self._optimizer_kind)

    def _updater(self, steps: int) -> Updater:
        """A second `train` keeps the optimizer and starts the schedule anew, as in transformers."""
        self.optimizer = self._optimizer()
        if self.lr_scheduler is None or self.lr_scheduler is self._own_scheduler:
            self.lr_scheduler = self._own_scheduler = make_scheduler(self.optimizer, self.args, steps)
        parts = identity.of_schedule(self.optimizer, self.lr_scheduler, self._network, steps)
        identity.require_same_on_all_ranks("compare the optimizers", parts)
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = self.optimizer, self.lr_scheduler
        return self._home.updater(self._network, self.optimizer, self.lr_scheduler)


def _settings(args: Config) -> dict[str, Any]:
    """What all ranks must agree on."""
    engine = {name: getattr(args, name) for name in ("fsdp", "fsdp_config", "deepspeed")}
    return {**options.shaping(args), "the batch": args.sizes(), "the micro-batch": args.limit(), **engine}


def _parts(data: Any) -> dict[str, Any]:
    """Evaluation data sets by name. A single one has the name ""."""
    return {} if data is None else dict(data) if isinstance(data, Mapping) else {"": data}


def _speeds(prefix: str, seconds: float, samples: int, steps: int) -> dict[str, float]:
    figures = {"runtime": seconds, "samples_per_second": samples / seconds, "steps_per_second": steps / seconds}
    return {f"{prefix}_{name}": round(value, 4) for name, value in figures.items()}
