"""What all trainers share: the methods of `transformers.Trainer` that scripts call, on top of `train.py`."""

import copy
import math
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import transformers
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, trainer_pt_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler, DefaultFlowCallback
from transformers.trainer_utils import PredictionOutput, TrainOutput
from transformers.utils.quantization_config import QuantizationConfigMixin

from abreast import guard, timing
from abreast.algorithms.interface import Algorithm, Item
from abreast.callbacks.dispatcher import Callbacks, LiveSettings
from abreast.callbacks.display import Display
from abreast.callbacks.metrics_log import MetricsLog
from abreast.checkpoint import Checkpointer, lock_output_dir, require_same_model_setup, require_same_optimizer
from abreast.checkpoint.checkpointer import Command
from abreast.collector import Collector
from abreast.configs import options
from abreast.configs.base import Config, Sizes
from abreast.data.collators import Example
from abreast.data.fields import Messages
from abreast.data.pixels import Opener
from abreast.errors import InputError
from abreast.guard import rescue
from abreast.loader import DataLoader, Order, Preprocessor, create_loader
from abreast.log import logger
from abreast.metrics import report
from abreast.model import loading
from abreast.model.dtypes import narrowest_dtype
from abreast.model.introspection import has_adapter
from abreast.model.network import Network, Policy, Reference
from abreast.model.oom import OutOfMemory, OutOfMemoryAlone
from abreast.model.restoring import fingerprint
from abreast.model.tokenizer import attach_image_reader, load_tokenizer
from abreast.parallel import create_engine
from abreast.parallel.bf16_adamw import BF16AdamW
from abreast.parallel.optimizer import OptimizerWrapper, create_optimizer, create_scheduler
from abreast.parallel.tensors import full_tensor
from abreast.ranks import interrupts, world
from abreast.ranks.sync import require_same, run_on_all_ranks
from abreast.rollout.sampling import SamplingParams
from abreast.train import Learner, Loop, plan_schedule, run_evaluation
from abreast.trainers import attributes, setup
from abreast.trainers.accelerator import Accelerator
from abreast.trainers.attributes import Fixed
from abreast.trainers.compat import CompatContext
from abreast.trainers.generation import generate_texts
from abreast.trainers.hooks import Hooked
from abreast.trainers.hub import HubMixin
from abreast.trainers.predictions import Predictions
from abreast.trainers.replay import Replay, replay_step
from abreast.trainers.setup import ModelOrName
from abreast.trainers.views import View, create_dataloader, create_view

if TYPE_CHECKING:
    from peft import PeftConfig

Dataset = Iterable[Mapping[str, object]] | torch.utils.data.Dataset[Mapping[str, object]]
EvalDataset = Dataset | Mapping[str, Dataset]
Optimizers = tuple[Optimizer | None, LRScheduler | None]
OptimizerClassAndKwargs = tuple[type[Optimizer], dict[str, object]]
Checkpoint = bool | str | os.PathLike[str] | None

_EVALUATED_AT_ONCE = 256  # items


class Trainer(HubMixin, Hooked[Item], ABC):
    """A subclass says how rows become items, and which algorithm trains on those."""

    config_class: ClassVar[type[Config]]
    _peft_config: "PeftConfig | None" = None  # of a subclass that adds the adapter itself, in `_load_model`
    _command: Command | None = None  # where the `abreast` command has made the trainer
    _takes_images: ClassVar[bool] = False
    _live_fields: ClassVar[tuple[str, ...]] = ()  # of the config, which a callback may change: see `attributes.py`

    aux_loss_enabled = Fixed(lambda self: bool(self.router_aux_loss_coef), "Set router_aux_loss_coef in the config.")
    router_aux_loss_coef = Fixed(lambda self: setup.router_coef(self._trained_model, self.args), "Use the config.")

    def __init__(
        self,
        model: ModelOrName,
        args: Config | None,
        train_dataset: Dataset | None,
        eval_dataset: EvalDataset | None,
        processing_class: PreTrainedTokenizerBase | None,
        callbacks: list[TrainerCallback] | None,
        optimizers: Optimizers,
        quantization_config: QuantizationConfigMixin | None,
        peft_config: "PeftConfig | None",
        *,
        ref_model: ModelOrName | None = None,
        optimizer_cls_and_kwargs: OptimizerClassAndKwargs | None = None,
    ) -> None:
        attributes.refuse_overrides(self)
        self.args = args = setup.resolve_config(self.config_class, args, model)
        guard.install(output_dir=args.output_dir, timeout=args.ddp_timeout)
        setup.start_logging(args)
        self._original_settings = options.shaping(args)
        self._require_same_config("compare the configs")
        if optimizers[0] is not None and optimizer_cls_and_kwargs is not None:
            raise InputError("optimizers and optimizer_cls_and_kwargs both give the optimizer. Pass only one.")
        setup.refuse_optimizers(args, optimizers=optimizers[0], optimizer_cls_and_kwargs=optimizer_cls_and_kwargs)
        if eval_dataset is None and args.eval_strategy != "no":
            raise InputError("eval_strategy asks for evaluation, but eval_dataset is missing. Pass one.")
        if not args.needs_reference:
            setup.refuse_arguments("this method has no reference", ref_model=ref_model)

        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.optimizer, self.lr_scheduler = optimizers
        self._optimizer_cls_and_kwargs, self._ref_model = optimizer_cls_and_kwargs, ref_model
        self._default_scheduler: LRScheduler | None = None
        self._reference: Reference | None = None
        self._precomputed_ref_log_probs: dict[bytes, np.ndarray] = {}
        self._loaders: dict[str, tuple[object, DataLoader[Item]]] = {}
        self._sizes: Sizes | None = None  # a resumed run keeps its own

        transformers.set_seed(args.seed)
        self._engine = create_engine(args)
        self._load_options = {"trust_remote_code": args.trust_remote_code, **args.mapping("model_init_kwargs")}
        quantization = {} if quantization_config is None else {"quantization_config": quantization_config}
        dtype = setup.default_dtype(model, self._load_options, args, peft_config or self._peft_config)
        load_options = self._load_options | dtype | quantization | self._engine.load_options(model)
        self.model = self._load_model(model, load_options)
        self.processing_class = load_tokenizer(processing_class, model, self._trained_model, self._load_options)
        opener = Opener(args.max_image_pixels, args.fetch_image_urls) if self._takes_images else None
        attach_image_reader(self.processing_class, processing_class, self._trained_model, opener)
        self.accelerator = Accelerator(args, self._engine.device)

        self._display, self._metrics_log = Display(lambda: self._callbacks.stopwatch.latest), MetricsLog(args)
        trackers = get_reporting_integration_callbacks(args.report_to)
        listeners = [DefaultFlowCallback, *trackers, *(callbacks or ()), self._metrics_log, self._display]
        self.callback_handler = CallbackHandler(listeners, self.model, self.processing_class, *optimizers)
        self._callbacks = Callbacks(self.callback_handler, args)

        self._check_config(args)
        num_tokens = len(self.processing_class)
        self._configure()
        self._set_up_hooks()
        self._open_datasets()  # before the model is placed and probed, which takes longer
        if peft_config is not None:
            new_tokens = list(range(num_tokens, len(self.processing_class)))
            self.model = self.callback_handler.model = loading.add_adapter(self.model, peft_config, new_tokens)
        self._prepare_policy()
        require_same_model_setup(self._trained_model, self.processing_class)
        self._set_up_hub()
        self._callbacks.fire("on_init_end")

    @abstractmethod
    def create_algorithm(self) -> Algorithm[Item]:
        """The method to train with. It is called once."""

    def train(self, resume_from_checkpoint: Checkpoint = None) -> TrainOutput:
        """Train. `resume_from_checkpoint` is a checkpoint's folder, or True for the newest in `output_dir`."""
        args = self.args
        args.validate()
        self._check_config(args)
        options.refuse_late_changes(args, self._original_settings, self._live_fields)
        self._require_same_config("start training")
        self._callbacks.settings = LiveSettings(self._read_live_settings, self._change_setting)
        with lock_output_dir(Path(args.output_dir)):
            loop = self._create_loop(
                args.resume_from_checkpoint if resume_from_checkpoint is None else resume_from_checkpoint
            )
            started, first_step = time.perf_counter(), self.state.global_step
            rows_before = report(loop.progress.overall).get("rows", 0)
            self._run(loop)
            if args.load_best_model_at_end and (best := self.state.best_model_checkpoint):
                loop.checkpointer.load_best(Path(best))
            self._engine.pause()

            overall = {"train_loss": math.nan, **report(loop.progress.overall)}  # scripts count on that key
            rows, steps = overall.pop("rows", 0) - rows_before, self.state.global_step - first_step
            parameters = self._trained_model.num_parameters(exclude_embeddings=True)
            self.state.total_flos = 6.0 * parameters * self.state.num_input_tokens_seen
            metrics = {**_speeds("train", started, rows, steps), "total_flos": self.state.total_flos, **overall}
            if unlogged := report(loop.progress.unlogged):  # of the steps since the last entry
                unlogged.pop("loss", None)  # which `train_loss` covers
                metrics |= {**unlogged, "num_tokens": self.state.num_input_tokens_seen}
            self.log(metrics)
            self._callbacks.fire("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    @timing.aside()
    def evaluate(
        self,
        eval_dataset: EvalDataset | str | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> dict[str, float]:
        """Evaluate on every row once. All ranks must call it, and all get the same metrics."""
        _refuse_ignoring_logits(ignore_keys)
        require_same("start evaluation", {"metric_key_prefix": metric_key_prefix}, "Make the same call on every rank.")
        if isinstance(eval_dataset, str):
            if eval_dataset not in _named(self.eval_dataset):
                raise InputError(f"The trainer has no eval_dataset named {eval_dataset!r}.")
            return self._evaluate(eval_dataset, _named(self.eval_dataset)[eval_dataset], metric_key_prefix)
        datasets = _named(self.eval_dataset if eval_dataset is None else eval_dataset)
        if not datasets:
            raise InputError("There is nothing to evaluate. Pass eval_dataset to the trainer or to evaluate().")
        metrics: dict[str, float] = {}
        for name, dataset in datasets.items():
            metrics |= self._evaluate(name, dataset, f"{metric_key_prefix}_{name}" if name else metric_key_prefix)
        return metrics

    @timing.aside()
    def predict(
        self, test_dataset: Dataset, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """The logits, labels and metrics of every row, in order. All ranks must call it, and all get the same.

        A method that samples its rows gives only metrics.
        """
        _refuse_ignoring_logits(ignore_keys)
        require_same("start predicting", {"metric_key_prefix": metric_key_prefix}, "Make the same call on every rank.")
        loader = self._loader("test_dataset", test_dataset)
        output = self._run_evaluation(loader, metric_key_prefix, self._create_predictions(keep=True))
        self._callbacks.fire("on_predict", metrics=output.metrics)
        return output

    def replay(self, step: int) -> Replay:
        """Compute a step of the run in `output_dir` again, and list its rows. Print the result.

        Make the trainer as the run's was made. It starts from the nearest earlier checkpoint, and writes nothing.
        """
        if self._sizes is not None:
            raise InputError("replay() needs a trainer that has not trained. Make a new one, as the run's was made.")
        self._callbacks.settings = LiveSettings(self._read_live_settings, self._change_setting)
        return replay_step(self, step)

    def get_train_dataloader(self) -> torch.utils.data.DataLoader[Example]:
        """This rank's padded micro-batches of the first epoch, to look at. Training does not use it."""
        loader = self._loader("train_dataset", self.train_dataset)
        order = Order(self.args.per_device_train_batch_size, self._order(loader, self.args.sizes()).seed)
        return self._create_dataloader(self.train_dataset, loader, order)

    def get_eval_dataloader(self, eval_dataset: Dataset | str | None = None) -> torch.utils.data.DataLoader[Example]:
        """As `get_train_dataloader`, in the data's own order."""
        name = eval_dataset if isinstance(eval_dataset, str) else ""
        dataset = _named(self.eval_dataset).get(name) if isinstance(eval_dataset, str | None) else eval_dataset
        loader = self._eval_loader(name, dataset)
        return self._create_dataloader(dataset, loader, Order(self.args.per_device_eval_batch_size))

    get_test_dataloader = get_eval_dataloader

    def end(self) -> None:
        """Leave the process group. Call it last, on every rank."""
        self.accelerator.destroy_process_group()

    @timing.aside()
    def generate(
        self,
        prompts: Sequence[str | Messages],
        *,
        num_generations: int = 1,
        max_completion_length: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
    ) -> list[list[str]]:
        """Completions of each prompt, from the built-in sampler. All ranks must call it, and all get the same texts.

        A prompt is text, or a list of messages. At a `temperature` of 0, the likeliest token is taken.
        """
        params = SamplingParams(max_completion_length, frozenset(), temperature, top_k, top_p)
        with setup.deterministic_kernels(self.args.full_determinism):
            return generate_texts(
                self._engine, self._policy, self.processing_class, self.args, prompts, num_generations, params
            )

    @timing.aside()
    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model, or its adapter, and the tokenizer. Rank 0 writes, and no rank waits for another."""
        self._engine.save_model(self._trained_model, self.processing_class, Path(output_dir or self.args.output_dir))
        self._push_saved_model(Path(output_dir or self.args.output_dir))

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add an entry to `state.log_history` and `metrics.jsonl`, and hand it to the callbacks."""
        logs["epoch"] = self.state.epoch or 0
        if self.args.include_num_input_tokens_seen != "no":
            logs["num_input_tokens_seen"] = self.state.num_input_tokens_seen
        entry = {**logs, "step": self.state.global_step}
        self.state.log_history.append(entry)
        self._callbacks.fire("on_log", logs=logs)
        if self.is_world_process_zero():
            self._metrics_log.write(entry, self._callbacks.notes())

    @property
    def state(self) -> transformers.TrainerState:
        return self._callbacks.state

    @property
    def control(self) -> transformers.TrainerControl:
        return self._callbacks.control

    def add_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.add_callback(callback)

    def pop_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> TrainerCallback | None:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: TrainerCallback | type[TrainerCallback]) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.state.is_world_process_zero

    def is_local_process_zero(self) -> bool:
        return self.state.is_local_process_zero

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        trainer_pt_utils.log_metrics(self, split, metrics)

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        trainer_pt_utils.save_metrics(self, split, metrics, combined)

    def save_state(self) -> None:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        trainer_pt_utils.save_state(self)

    if not TYPE_CHECKING:  # which would take it to allow any attribute

        def __setattr__(self, name: str, value: object) -> None:
            attributes.refuse_uncalled(self, "trainer", name, value)
            super().__setattr__(name, value)

    # What subclasses vary.

    @abstractmethod
    def _create_preprocessor(self, *, evaluation: bool) -> Preprocessor[Any, Item]: ...

    def _load_model(self, model: ModelOrName, load_options: dict[str, object]) -> PreTrainedModel:
        return loading.load_model(model, load_options)

    def _check_config(self, args: Config) -> None:
        """Refuse what conflicts with the trainer's other arguments. It is called again when a setting changes."""

    def _configure(self) -> None:
        """Called once the model and the tokenizer are loaded, before any data is read."""
        setup.adapt_tokenizer(self.model, self.processing_class, self.args)

    def _probe(self, model: PreTrainedModel, dtype: torch.dtype) -> Network:
        return setup.probe_policy(model, dtype)

    def _create_collector(self) -> Collector | None:
        return None

    @property
    def _trained_model(self) -> PreTrainedModel:
        return self.model

    def _shuffles(self, loader: DataLoader[Item]) -> bool:
        """Whether each epoch has an order of its own. A stream is read as it comes."""
        return not loader.streams and self.args.train_sampling_strategy != "sequential"

    def _read_live_settings(self) -> dict[str, object]:
        return {field: getattr(self.args, field) for field in self._live_fields}

    def _change_setting(self, field: str, value: object) -> None:
        changed = copy.copy(self.args)
        setattr(changed, field, value)
        changed.validate()
        self._check_config(changed)
        setattr(self.args, field, value)

    def _identity(self) -> dict[str, object]:
        """What shapes the run besides its config, data and optimizer. Ranks and a resume must agree on it."""
        if self._reference is None or getattr(self.args, "sync_ref_model", False):
            return {}
        own = ((name, full_tensor(weight)) for name, weight in self._reference.unshared_weights().items())
        return {"the reference (the model that the run started from)": fingerprint(self._reference.policy.model, own)}

    # Building the parts of a run.

    @cached_property
    def _algorithm(self) -> Algorithm[Item]:
        return self.create_algorithm()

    def _prepare_policy(self) -> None:
        engine, args = self._engine, self.args
        if args.freeze_vision_tower:
            setup.freeze_towers(self._trained_model)
        policy = setup.create_policy(self._trained_model, args, lambda model: engine.probe(model, self._probe))
        policy = setup.add_vision(policy, self.processing_class)
        if args.needs_reference:
            assert isinstance(policy, Policy)
            self._reference = Reference(policy, self._load_reference())
        engine.prepare(policy, self._reference, self.optimizer)
        self.callback_handler.model = self.model

    def _load_reference(self) -> Policy | None:
        source, self._ref_model = self._ref_model, None
        if source is None:
            return None
        load_options = self._load_options if isinstance(source, str | os.PathLike) else {}
        if narrowest_dtype(self._trained_model) == self.args.compute_dtype:  # or the two would round differently
            frozen = has_adapter(self._trained_model)
            load_options = load_options | setup.default_dtype(source, load_options, self.args, frozen=frozen)
        model = loading.load_model(source, load_options | self._engine.load_options(source))
        setup.match_reference(model, self._trained_model, self.args)
        reference = self._engine.probe(model, self._probe)
        assert isinstance(reference, Policy)
        return reference

    @property
    def _policy(self) -> Network:
        if self._engine.policy.model is not self._trained_model:  # the script has put another in its place
            self._prepare_policy()
        return self._engine.policy

    def _create_context(
        self, sizes: Sizes, *, evaluation: bool = False, predictions: Predictions | None = None
    ) -> CompatContext:
        return CompatContext(
            args=self.args,
            engine=self._engine,
            callbacks=self._callbacks,
            global_batch_size=sizes.step,
            limit=self.args.limit(evaluation=evaluation),
            router_coef=setup.router_coef(self._policy.model, self.args),
            reference=self._reference,
            precomputed_ref_log_probs=self._precomputed_ref_log_probs,
            policy_is_untrained=self._sizes is None,
            collector=self._create_collector(),
            find_hooks=lambda: self._find_hooks(predicts=predictions is not None),
            predictions=predictions,
        )

    def _create_loop(self, resume_from: Checkpoint) -> Loop[Item]:
        checkpointer = Checkpointer(self.args, self._engine, self.processing_class, resume_from)
        loop = self._assemble_loop(checkpointer)
        checkpointer.record_run(self._command)
        if self.args.save_strategy != "no":
            checkpointer.claim_output_dir()
        return loop

    def _assemble_loop(self, checkpointer: Checkpointer) -> Loop[Item]:
        args = self.args
        loader, model = self._loader("train_dataset", self.train_dataset), self._policy.model
        self._engine.begin_training()

        optimizer = self.optimizer or create_optimizer(model, args, self._optimizer_cls_and_kwargs)
        scheduler_name = type(self.lr_scheduler).__name__ if self._has_users_scheduler else "lr_scheduler_type's"
        identity = {
            "method": self.config_class.__name__,
            **self._identity(),
            "the hooks": self._hook_names(training=True),
        }
        sizes = checkpointer.identify_run(loader, identity, optimizer, scheduler_name)
        self._sizes, self.optimizer = sizes, optimizer

        order, context = self._order(loader, sizes), self._create_context(sizes)
        schedule = plan_schedule(args, loader, order, self._algorithm, sizes.step)
        self._callbacks.reset()
        state, per_epoch = self.state, schedule.steps_per_epoch
        state.max_steps, state.train_batch_size = schedule.steps, args.per_device_train_batch_size
        state.num_train_epochs = math.ceil(schedule.steps / per_epoch) if per_epoch else schedule.epochs
        state.compute_steps(args, schedule.steps)

        learner = Learner(self._algorithm, context, self._wrap_optimizer(optimizer, schedule.steps))
        loop = Loop(learner, loader, order, schedule, checkpointer, self.log, self.evaluate)
        if checkpointer.resume_path:
            loop.resume()
            logger.info(f"Resumed from {checkpointer.resume_path}, after step {state.global_step}.")
        return loop

    def _run(self, loop: Loop[Item]) -> None:
        """Run the loop. A signal, a lost rank or a lack of memory ends it, after its last complete step is saved."""

        def save() -> str:
            return f" Its last complete step is saved in {loop.save_checkpoint()}." if self.state.global_step else ""

        with interrupts.defer(), self._engine.training(), setup.deterministic_kernels(self.args.full_determinism):
            rescue.register(loop.rescue)
            try:
                loop.run()
                run_on_all_ranks("end training", lambda: None)
            except interrupts.Interrupted as stop:
                saved = save()
                self._engine.pause()
                rescue.register(None)
                logger.warning(f"{stop.signal.name} stopped the run.{saved}")
                raise SystemExit(128 + stop.signal) from None
            except InputError as error:
                if isinstance(error, OutOfMemoryAlone) and world.size() > 1:
                    raise  # for the guard to report, which starts the rescue
                rescue.register(None)
                if isinstance(error, OutOfMemory):
                    raise OutOfMemory(f"{error}{save()}", error.tokens) from error.__cause__
                raise
            else:
                # After any other exception it stays, since the guard learns of that only when it ends the script.
                rescue.register(None)
            finally:
                self._display.close()
                loop.checkpointer.finish_alone()

    def _evaluate(self, name: str, dataset: Dataset, prefix: str) -> dict[str, float]:
        predictions = self._create_predictions(keep=False)
        metrics = self._run_evaluation(self._eval_loader(name, dataset), prefix, predictions).metrics or {}
        self.log(metrics)
        self._callbacks.fire_on_evaluate(metrics, self.log)
        return metrics

    def _run_evaluation(
        self, loader: DataLoader[Item], prefix: str, predictions: Predictions | None
    ) -> PredictionOutput:
        started, args, sizes = time.perf_counter(), self.args, self._sizes or self.args.sizes()
        context = self._create_context(sizes, evaluation=True, predictions=predictions)
        # With batch_eval_metrics, the ranks hold no more logits than those of one batch.
        size = sizes.items if args.batch_eval_metrics else max(sizes.items, _EVALUATED_AT_ONCE)
        size += -size % args.per_device_eval_batch_size if predictions else 0
        with setup.deterministic_kernels(args.full_determinism):
            merged, rows, batches = run_evaluation(self._algorithm, context, loader, size)
        logits: Any
        logits, labels, users_metrics = predictions.finish() if predictions else (None, None, {})
        values = {**report(merged), "num_tokens": self.state.num_input_tokens_seen}
        metrics = {f"{prefix}_{key}": value for key, value in values.items()}
        metrics |= {f"{prefix}_{key.removeprefix(f'{prefix}_')}": value for key, value in users_metrics.items()}
        return PredictionOutput(logits, labels, metrics | _speeds(prefix, started, rows, batches))

    def _open_datasets(self) -> None:
        """Check the trainer's own data sets, and put views in their place."""
        if self.train_dataset is not None:
            self.train_dataset = self._view(self.train_dataset, self._loader("train_dataset", self.train_dataset))
        named = _named(self.eval_dataset)
        views = {name: self._view(dataset, self._eval_loader(name, dataset)) for name, dataset in named.items()}
        if any(views[name] is not dataset for name, dataset in named.items()):
            self.eval_dataset = views if isinstance(self.eval_dataset, Mapping) else views[""]

    def _view(self, dataset: Dataset, loader: DataLoader[Item]) -> Dataset:
        form = self._create_format(loader.preprocessor)
        return dataset if form is None or self._skips_preparation else create_view(dataset, loader, form)

    def _loader(self, name: str, dataset: Dataset | None) -> DataLoader[Item]:
        if dataset is None:
            raise InputError(f"{name} is missing. Pass a `datasets` object or a list of dicts.")
        original = self._original(dataset)
        if name in self._loaders and self._loaders[name][0] is original:
            return self._loaders[name][1]
        preprocessor = self._create_preprocessor(evaluation=name != "train_dataset")
        loader = create_loader(name, original, preprocessor, skip_bad_rows=self.args.skip_bad_rows)
        # Data given to one call of `evaluate` must not push the trainer's own out.
        own = [self.train_dataset] if name == "train_dataset" else _named(self.eval_dataset).values()
        if any(dataset is one for one in own):
            self._loaders[name] = original, loader
        return loader

    def _original(self, dataset: Dataset | None) -> object:
        """The user's rows behind a view of this trainer's. Another trainer's view is read as token ids."""
        if isinstance(dataset, View) and any(dataset.loader is loader for _, loader in self._loaders.values()):
            return dataset.original
        return dataset

    def _eval_loader(self, name: str, dataset: Dataset | None) -> DataLoader[Item]:
        return self._loader(f"eval_dataset[{name!r}]" if name else "eval_dataset", dataset)

    def _create_dataloader(
        self, dataset: Dataset | None, loader: DataLoader[Item], order: Order
    ) -> torch.utils.data.DataLoader[Example]:
        form = self._create_format(loader.preprocessor)
        rows = dataset if form is None else create_view(dataset, loader, form, self._keeps_columns)
        return create_dataloader(rows, order, self.data_collator or list)

    def _order(self, loader: DataLoader[Item], sizes: Sizes) -> Order:
        return Order(
            sizes.items, self.args.order_seed if self._shuffles(loader) else None, self.args.dataloader_drop_last
        )

    @property
    def _has_users_scheduler(self) -> bool:
        return self.lr_scheduler is not None and self.lr_scheduler is not self._default_scheduler

    def _wrap_optimizer(self, optimizer: Optimizer, steps: int) -> OptimizerWrapper:
        """A second `train` keeps the optimizer and starts the schedule anew, as in transformers."""
        if not isinstance(optimizer, BF16AdamW):  # a script may have set `self.optimizer`
            setup.refuse_optimizers(self.args, optimizer=optimizer)
        if not self._has_users_scheduler:
            self.lr_scheduler = self._default_scheduler = create_scheduler(optimizer, self.args, steps)
        assert self.lr_scheduler
        require_same_optimizer(optimizer, self.lr_scheduler, self._trained_model, steps)
        self.callback_handler.optimizer, self.callback_handler.lr_scheduler = optimizer, self.lr_scheduler
        return self._engine.wrap_optimizer(optimizer, self.lr_scheduler)

    def _require_same_config(self, label: str) -> None:
        args = self.args
        engine = {name: getattr(args, name) for name in ("fsdp", "fsdp_config", "deepspeed")}
        settings = {**options.shaping(args), "the batch": args.sizes(), "the micro-batch": args.limit(), **engine}
        require_same(label, settings, "Give every rank the same config.")


def _named(datasets: EvalDataset | None) -> dict[str, Dataset]:
    """Evaluation data sets by name. A single one has the name ""."""
    if datasets is None:
        return {}
    return dict(datasets) if isinstance(datasets, Mapping) else {"": datasets}


def _refuse_ignoring_logits(ignore_keys: list[str] | None) -> None:
    """Every other output is always ignored."""
    if "logits" in (ignore_keys or ()):
        raise InputError("ignore_keys holds 'logits', which is refused: predictions are the logits alone.")


def _speeds(prefix: str, started: float, rows: float, steps: int) -> dict[str, float]:
    seconds = time.perf_counter() - started
    speeds = {"runtime": seconds, "samples_per_second": rows / seconds, "steps_per_second": steps / seconds}
    return {f"{prefix}_{name}": round(value, 4) for name, value in speeds.items()}
