"""The training loop, for every method. All ranks run the same sequence of exchanges, whatever their data.

`Loop` goes through epochs and batches, and logs, evaluates and saves. `Learner` makes one step: it runs the algorithm,
and applies or skips each gradient that the algorithm asks for.
"""

import copy
import functools
import itertools
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, NamedTuple

import torch
from transformers import TrainerState

from abreast import timing
from abreast.algorithms.interface import Algorithm, Item, Result, Update
from abreast.callbacks.display import ENDLESS
from abreast.callbacks.spikes import History, rows_by_loss
from abreast.checkpoint import Checkpointer, from_plain, to_plain
from abreast.configs.base import Config, ReferenceConfig
from abreast.context import DistributedContext
from abreast.data.provenance import locate
from abreast.errors import InputError
from abreast.guard import rescue
from abreast.loader import Batch, DataLoader, Order, digest_tokens
from abreast.log import count, logger
from abreast.metrics import Mean, Metrics, Sum, combine, report
from abreast.model.oom import Fit, OutOfMemory
from abreast.model.saving import first_not_finite
from abreast.parallel.memory import Recut
from abreast.parallel.optimizer import OptimizerWrapper
from abreast.parallel.tensors import local_tensor, shard_like
from abreast.ranks.sync import run_on_all_ranks

PATIENCE = 10  # steps in a row that may be lost to a gradient that is not finite
_ROWS_NAMED = 3
_LOWER_THE_RATE = "Lower learning_rate, and check the optimizer's settings and the model that the run starts from."


class Schedule(NamedTuple):
    """How long a run is. What is not known or not limited is `ENDLESS`."""

    steps: int
    epochs: int
    steps_per_epoch: int | None  # None for a stream


@dataclass
class Progress:
    """Where a run stands after its last complete step. Nothing in it depends on the rank."""

    epoch: int = 0
    batch: int = 0
    step_in_batch: int = 0
    steps_in_epoch: int = 0
    used_ahead: int = 0  # batches after this one that a step has used up already
    unlogged: Metrics = field(default_factory=dict)  # merged since the last log entry
    latest: dict[str, float] = field(default_factory=dict)  # logged as they last stood, like the learning rate
    overall: Metrics = field(default_factory=dict)  # merged over the whole run
    # A data set that is not held whole is known to a resume by the last batch's rows, and by the tokens of the
    # "first" and the "last" batch.
    batch_fingerprint: str = ""
    token_digests: dict[str, str] = field(default_factory=dict)


@dataclass
class Health:
    """Whether the run learns. An overflow that a smaller loss scale may mend is normal in fp16, and loses no step."""

    updates: int = 0
    overflows: int = 0
    lost_steps: int = 0  # since the last update
    last_lost: int = 0  # the last one's number. A PPO step tries many updates, and counts once.
    cause: str = ""  # of the first one
    history: History = field(default_factory=History)


class Learner(Generic[Item]):
    """Makes steps. A signal interrupts only the work before an update, so the weights never hold half of one."""

    def __init__(self, algorithm: Algorithm[Item], context: DistributedContext, optimizer: OptimizerWrapper) -> None:
        self.algorithm, self.context, self.optimizer = algorithm, context, optimizer
        self.args, self.engine, self.callbacks = context.args, context.engine, context.callbacks
        self.health = Health()
        self.latest: dict[str, float] = {}  # the learning rate, the gradient's norm and the loss scale

    def step(self, batch: list[Item], step_in_batch: int = 0) -> Result:
        args, state, started = self.args, self.callbacks.state, time.perf_counter()
        self.callbacks.fire("on_step_begin")
        optimizer_step = functools.partial(self._optimizer_step, batch)
        context = replace(self.context, optimizer_step=optimizer_step, step_in_batch=step_in_batch)
        result = _run(self.algorithm, batch, context)

        rescue.begin_change()
        number = state.global_step + 1
        if context.collector:
            context.collector.check_sampling_gap(result.metrics, number)
        if isinstance(args, ReferenceConfig) and args.sync_ref_model and number % args.ref_model_sync_steps == 0:
            assert context.reference
            context.reference.sync(args.ref_model_mixup_alpha)
        if self.health.lost_steps >= PATIENCE:
            raise InputError(
                f"The gradient has not been finite for {PATIENCE} steps in a row, up to step {number}. "
                f"{self.health.cause}"
            )
        self.optimizer.step_scheduler()
        state.global_step = number
        state.num_input_tokens_seen += result.new_tokens
        if (
            args.torch_empty_cache_steps
            and number % args.torch_empty_cache_steps == 0
            and self.engine.device.type != "cpu"
        ):
            torch.accelerator.empty_cache()
        return replace(result, metrics={**result.metrics, "step_time": Mean(time.perf_counter() - started)})

    def require_progress(self, *, stopped_early: bool) -> None:
        """Raise on every rank if the run has failed to learn. One that a callback has stopped may yet go on."""
        health = self.health
        if name := self._weight_not_finite():
            raise InputError(f"Training has left the weight {name} not finite. {_LOWER_THE_RATE}")
        if health.lost_steps and not health.updates:
            raise InputError(f"The run made no update, because its gradient was never finite. {health.cause}")
        if health.overflows and not health.updates and not stopped_early:
            raise InputError(
                f"The run made no update: its gradient overflowed {count(health.overflows, 'time')} in fp16, and it "
                "ended while the loss scale was still falling. Train for more steps, or in bf16 or float32."
            )

    def _optimizer_step(self, batch: list[Item], update: Update, metrics: Metrics) -> Metrics:
        """Apply the gradient, unless there is none, it is not finite, or the algorithm vetoes it."""
        # As many as in transformers. The real micro-batches are no guide, since ranks have different numbers of them.
        for _ in range(self.args.gradient_accumulation_steps - 1):
            self.callbacks.fire("on_substep_end")
        with timing.phase("update"):
            norm, loss_scale = self.optimizer.clip_grad_norm(), self.engine.loss_scale
            loss = {"loss": metrics["loss"].value} if "loss" in metrics else {}
            if norm and math.isfinite(norm) and (spike := self.health.history.find_spike({**loss, "grad_norm": norm})):
                logger.warning(f"Step {self.context.step + 1} has {spike}.{self._name_rows(spike, batch, update)}")
            self.latest = {"learning_rate": self.optimizer.learning_rate}
            if norm is None:
                logger.warning(f"Step {self.context.step + 1} has no token to learn on any rank, and changes nothing.")
            elif not math.isfinite(norm):
                metrics = self._skip_non_finite(batch, update, metrics)
            elif update.veto and (reason := update.veto(metrics)):
                metrics = self._skip(reason, metrics)
            else:
                self.latest["grad_norm"] = norm
                self.callbacks.fire("on_pre_optimizer_step")
                rescue.begin_change()
                self.optimizer.step()
                self.health.history.add({**loss, "grad_norm": norm})
                self.health = replace(self.health, updates=self.health.updates + 1, lost_steps=0, cause="")
                self.callbacks.fire("on_optimizer_step")
            rescue.begin_change()
            if norm is not None and loss_scale:
                self.latest["loss_scale"] = loss_scale.value
                loss_scale.observe(overflowed=not math.isfinite(norm))
            self.optimizer.zero_grad()
        return metrics

    def _skip(self, reason: str, metrics: Metrics, remark: str = "") -> Metrics:
        logger.warning(f"Step {self.context.step + 1} has {reason}, so its update is skipped.{remark}")
        if self.args.logging_nan_inf_filter:
            metrics = {name: metric for name, metric in metrics.items() if _is_finite(metric.value)}
        return {**metrics, "skipped_steps": Sum(1)}

    def _skip_non_finite(self, batch: list[Item], update: Update, metrics: Metrics) -> Metrics:
        health, number, cause, remark = self.health, self.context.step + 1, "a gradient that is not finite", ""
        if self.engine.loss_scale and self.engine.loss_scale.value > 1:
            health.overflows += 1
            remark = " The loss scale is halved, as is usual now and then in fp16."
        elif health.last_lost != number:
            health.cause = health.cause or f"At step {number}, {self._diagnose(metrics)}"
            remark = self._name_rows(cause, batch, update)
            health.lost_steps, health.last_lost = health.lost_steps + 1, number
        return self._skip(cause, metrics, remark)

    def _name_rows(self, cause: str, batch: list[Item], update: Update) -> str:
        """The rows of highest loss, for a warning. `metrics.jsonl` gets them too. All ranks call it."""
        tokenizer = self.callbacks.handler.processing_class
        rows = rows_by_loss(self.engine, tokenizer, update, batch)[:_ROWS_NAMED]
        self.callbacks.note_bad_step(cause, [{"place": row.place, "loss": row.loss, "text": row.text} for row in rows])
        listed = "".join(f"\n  {row}" for row in rows)
        return f" Its rows of highest loss:{listed}" if rows else ""

    def _diagnose(self, metrics: Metrics) -> str:
        """Why the gradient that the weights still hold is not finite, and what to do. All ranks call it."""
        advice = "Train in bf16 or float32, since fp16 may be too narrow for this model. " if self.args.fp16 else ""
        if name := self._weight_not_finite():
            return f"the weight {name} was not finite itself. {_LOWER_THE_RATE}"
        if "loss" in metrics and not _is_finite(metrics["loss"].value):
            return f"the loss was {metrics['loss'].value}. {advice}Check the rows and the model's frozen weights."
        # From the output backwards, as a fault spreads.
        weights = reversed(list(self.engine.policy.model.named_parameters()))
        name = _not_finite_on_any_rank((name, weight.grad) for name, weight in weights if weight.grad is not None)
        where = f"the gradient of {name}" if name else "the gradient's norm"
        return (
            f"the loss was finite, but {where} was not. {advice}"
            "torch.autograd.set_detect_anomaly(True) shows the operation that fails."
        )

    def _weight_not_finite(self) -> str | None:
        weights = self.engine.policy.model.named_parameters()
        return _not_finite_on_any_rank((name, weight) for name, weight in weights if weight.requires_grad)


@dataclass
class Loop(Generic[Item]):
    """One call of `train`. `log` and `evaluate` are the trainer's, which a subclass may override."""

    learner: Learner[Item]
    loader: DataLoader[Item]
    order: Order
    schedule: Schedule
    checkpointer: Checkpointer
    log: Callable[[dict[str, float]], None]
    evaluate: Callable[[], dict[str, float]]
    progress: Progress = field(default_factory=Progress)
    skipped: Collection[str] = ()  # requests that a replay passes over, such as "should_save"

    def __post_init__(self) -> None:
        self.args, self.callbacks = self.learner.args, self.learner.callbacks
        self._read_ahead: dict[tuple[int, int], Batch[Item] | None] = {}  # by epoch and index
        self.learner.context = replace(self.learner.context, upcoming=self._upcoming)
        self._being_saved: TrainerState | None = None  # the state at a save whose `on_save` is still due
        # Taken now, since under FSDP2 a rescue may find the reference in the middle of a pass.
        reference, syncs = self.learner.context.reference, getattr(self.args, "sync_ref_model", False)
        self._synced_reference = reference.state_dict() if reference and syncs else {}

    def run(self) -> None:
        callbacks = self.callbacks
        stopped = callbacks.control.should_training_stop  # `on_train_begin` clears it
        callbacks.fire("on_train_begin")
        callbacks.control.should_training_stop |= stopped
        if self.args.eval_on_start and not (callbacks.state.global_step or "should_evaluate" in self.skipped):
            self.evaluate()
        callbacks.sync_control()
        self._log_evaluate_save()
        while not self._should_stop() and self.progress.epoch < self.schedule.epochs:
            callbacks.fire("on_epoch_begin")
            callbacks.sync_control()
            self._epoch()
            self._end("on_epoch_end")
        self._finish_save(wait=True)
        self.learner.require_progress(stopped_early=callbacks.state.global_step < self.schedule.steps < ENDLESS)

    def _epoch(self) -> None:
        progress, callbacks = self.progress, self.callbacks
        while batch := self._next_batch():
            if batch.skipped:
                self._remember(batch)
                progress.batch += 1
                continue
            steps = self.learner.algorithm.steps_per_batch(len(batch.items), self.learner.context.global_batch_size)
            if progress.used_ahead and not progress.step_in_batch:
                self._remember(batch)
                progress.batch += 1
                progress.used_ahead -= 1
                progress.steps_in_epoch += steps
                continue
            for _ in range(progress.step_in_batch, steps):
                if self._should_stop() or callbacks.control.should_epoch_stop:
                    break
                self._step(batch, steps)
                self._end("on_step_end")
            if self._should_stop():
                return
            if callbacks.control.should_epoch_stop:
                break
        if not progress.steps_in_epoch and not callbacks.control.should_epoch_stop:
            logger.warning(f"train_dataset has no rows left for epoch {progress.epoch + 1}, so training ends.")
            callbacks.control.should_training_stop = True
        rescue.begin_change()
        progress.epoch += 1
        progress.batch = progress.step_in_batch = progress.steps_in_epoch = 0
        if self.schedule.steps_per_epoch is None:
            callbacks.state.epoch = float(progress.epoch)

    def _step(self, batch: Batch[Item], steps_in_batch: int) -> None:
        progress = self.progress
        result = self.learner.step(batch.items, progress.step_in_batch)
        self.callbacks.stopwatch.count(result.tokens, result.metrics)

        if not progress.step_in_batch:
            self._remember(batch)
        loss = {"train_loss": result.metrics["loss"]} if "loss" in result.metrics else {}
        progress.overall = combine([progress.overall, loss, {"rows": Sum(result.rows)}])
        progress.unlogged = combine([progress.unlogged, result.metrics])
        progress.latest = self.learner.latest
        progress.used_ahead += result.extra_batches
        progress.steps_in_epoch += 1
        progress.step_in_batch += 1
        if progress.step_in_batch == steps_in_batch:
            progress.batch, progress.step_in_batch = progress.batch + 1, 0
        self.callbacks.state.epoch = progress.epoch + progress.steps_in_epoch / (
            self.schedule.steps_per_epoch or math.inf
        )

    def _next_batch(self) -> Batch[Item] | None:
        position = self.progress.epoch, self.progress.batch
        self._read_ahead = {place: batch for place, batch in self._read_ahead.items() if place >= position}
        return self._read(*position)

    def _upcoming(self) -> Iterator[list[Item]]:
        epoch, index, found_rows = self.progress.epoch, self.progress.batch + 1, True
        while epoch < self.schedule.epochs:
            if batch := self._read(epoch, index):
                index += 1
                if not batch.skipped:
                    found_rows = True
                    yield batch.items
            elif found_rows:
                epoch, index, found_rows = epoch + 1, 0, False
            else:
                return

    def _read(self, epoch: int, index: int) -> Batch[Item] | None:
        """Each batch is read once, and in order, as a stream needs."""
        if (epoch, index) not in self._read_ahead:
            with timing.phase("data"):
                self._read_ahead[epoch, index] = self.loader.batch(self.order, epoch, index)
        return self._read_ahead[epoch, index]

    def _should_stop(self) -> bool:
        return self.callbacks.control.should_training_stop or self.callbacks.state.global_step >= self.schedule.steps

    def _end(self, event: str) -> None:
        """End a step or an epoch."""
        rescue.settle()
        self.callbacks.fire(event)
        self._finish_save(wait=False)
        self.callbacks.sync_control()
        self.callbacks.stopwatch.stop()
        self._log_evaluate_save()

    def _log_evaluate_save(self) -> None:
        """Do each at most once, if a callback on any rank asks for it. Each may bring new requests."""
        actions = {"should_log": self._log, "should_evaluate": self._evaluate, "should_save": self._save}
        actions |= dict.fromkeys(self.skipped, lambda: None)
        while request := next((name for name in actions if getattr(self.callbacks.control, name)), None):
            actions.pop(request)()
            setattr(self.callbacks.control, request, False)
            self.callbacks.sync_control()
        self.callbacks.stopwatch.start()

    def _log(self) -> None:
        if values := report(self.progress.unlogged):
            loss_first = {"loss": values["loss"]} if "loss" in values else {}
            tokens, times = self.callbacks.state.num_input_tokens_seen, self.callbacks.stopwatch.read()
            self.progress.unlogged = {}
            self.log({**loss_first, **self.progress.latest, **values, "num_tokens": tokens, **times})

    def _evaluate(self) -> None:
        metrics, state, name = self.evaluate(), self.callbacks.state, self.args.metric_for_best_model
        if name is None:
            return
        name = name if name.startswith("eval_") else f"eval_{name}"
        if name not in metrics:
            raise InputError(f"metric_for_best_model is {name!r}, but evaluation gave only {', '.join(metrics)}.")
        self.learner.optimizer.observe_metric(metrics[name])
        sign = 1 if self.args.greater_is_better else -1
        if sign * metrics[name] > (-math.inf if state.best_metric is None else sign * state.best_metric):
            state.best_metric, state.best_global_step = metrics[name], state.global_step
            self.callbacks.control.should_save |= self.args.save_strategy == "best"

    def _save(self) -> None:
        self.callbacks.control.should_save = False
        self._finish_save(wait=True)
        waits = self.callbacks.must_wait_for_saves()
        self.save_checkpoint(wait=waits)
        self._being_saved = self.callbacks.state if waits else copy.copy(self.callbacks.state)
        if waits:
            self._finish_save(wait=True)

    def _finish_save(self, *, wait: bool) -> None:
        if (state := self._being_saved) and self.checkpointer.is_written(wait=wait):
            control, should_save = self.callbacks.control, self.callbacks.control.should_save
            self._being_saved = None
            self.callbacks.fire("on_save", state=state)
            control.should_save |= should_save  # transformers clears it, but it may be a later step's request

    def save_checkpoint(self, *, wait: bool = True) -> Path:
        """Save this step. Without `wait`, it is copied, and written while the run goes on."""
        self.learner.algorithm.before_checkpoint(self.learner.context)
        return self.checkpointer.save(self.callbacks.state, self._state_dict, wait=wait)

    def rescue(self, all_alive: bool) -> None:
        self.checkpointer.rescue(self.callbacks.state, self._state_dict, all_alive)

    def _state_dict(self) -> dict[str, object]:
        """All that a resume needs besides the weights. All ranks call it, since DeepSpeed gathers its optimizer."""
        learner = self.learner
        return {
            "progress": to_plain(self.progress),
            "health": to_plain(learner.health),
            "optimizer": learner.optimizer.state_dict(),
            "loss_scale": to_plain(learner.engine.loss_scale) or {},
            "reference": self._synced_reference,
            "fit": to_plain(learner.engine.recovery.fit),
            "algorithm": to_plain(learner.algorithm.state),
            "callbacks": self.callbacks.state_dict(),
            "settings": self.callbacks.settings.changed(),
            "log_due": self.callbacks.control.should_log,
            "evaluation_due": self.callbacks.control.should_evaluate,
            "stop_due": self.callbacks.control.should_training_stop,
        }

    def resume(self) -> None:
        """Put the run where the checkpointer's `resume_path` left it."""
        learner, control = self.learner, self.callbacks.control
        saved = self.checkpointer.load(self.callbacks.state, learner.optimizer)
        self.progress = from_plain(Progress, saved["progress"])
        learner.health = from_plain(Health, saved["health"])
        learner.optimizer.load_state_dict(saved["optimizer"])
        if learner.engine.loss_scale:
            vars(learner.engine.loss_scale).update(saved["loss_scale"])
        if reference := learner.context.reference:
            parameter = reference.policy.model.get_parameter
            reference.load_state_dict(
                {name: shard_like(parameter(name), value) for name, value in saved["reference"].items()}
            )
        if learner.algorithm.state is not None:
            learner.algorithm.state = from_plain(type(learner.algorithm.state), saved["algorithm"])
        if self.args.restore_callback_states_from_checkpoint:
            self.callbacks.load_state_dict(saved["callbacks"])
        self.callbacks.settings.restore(saved.get("settings", {}))
        learner.engine.restore_fit(from_plain(Fit, saved.get("fit", {})))
        control.should_log = saved.get("log_due", False)
        control.should_evaluate, control.should_training_stop = saved["evaluation_due"], saved["stop_due"]
        self.checkpointer.check_tokens(self._reads_the_same_tokens())

    def _remember(self, batch: Batch[Item]) -> None:
        progress = self.progress
        progress.batch_fingerprint = batch.fingerprint
        if batch.fingerprint:
            progress.token_digests["last"] = digest_tokens(batch.items)
            if (progress.epoch, progress.batch) == (0, 0):
                progress.token_digests["first"] = progress.token_digests["last"]

    def _reads_the_same_tokens(self) -> bool:
        """Read a remembered batch again: the last, which a stream has to pass anyway, or between epochs the first."""
        progress, digests = self.progress, self.progress.token_digests
        if progress.batch_fingerprint and progress.steps_in_epoch:
            batch = self.loader.batch(self.order, progress.epoch, progress.batch - (progress.step_in_batch == 0))
            if batch is None or batch.fingerprint != progress.batch_fingerprint:
                raise InputError(
                    f"train_dataset has changed since {self.checkpointer.resume_path} was saved: "
                    "its last step read other rows."
                )
            return digests.get("last") in (None, digest_tokens(batch.items))
        if "first" in digests:
            batch = self.loader.batch(self.order, 0, 0)
            return batch is not None and digests["first"] == digest_tokens(batch.items)
        return True


def run_evaluation(
    algorithm: Algorithm[Item], context: DistributedContext, loader: DataLoader[Item], batch_size: int
) -> tuple[Metrics, int, int]:
    """Run the algorithm over the data once, without learning. Returns the metrics, and how many rows and batches."""
    metrics: Metrics = {}
    rows = 0
    for index in itertools.count():
        if (batch := loader.batch(Order(batch_size), 0, index)) is None:
            break
        if not batch.skipped:
            scratch = copy.copy(algorithm)  # so that evaluating cannot change the run
            scratch.state = copy.deepcopy(algorithm.state)
            result = _run(scratch, batch.items, context)
            metrics, rows = combine([metrics, result.metrics]), rows + result.rows
            context.callbacks.fire("on_prediction_step")
    if "loss" not in metrics:
        logger.warning("Evaluation found no token to score, so it gives no loss.")
    return metrics, rows, index


def plan_schedule(
    args: Config, loader: DataLoader[Item], order: Order, algorithm: Algorithm[Item], global_batch_size: int
) -> Schedule:
    sizes = loader.sizes(order)
    if sizes is None and args.max_steps > 0:
        return Schedule(args.max_steps, ENDLESS, None)
    if sizes is None:
        counts = (args.warmup_steps, args.logging_steps, args.eval_steps, args.save_steps, args.num_train_epochs % 1)
        if not args.has_constant_schedule or any(0 < (value or 0) < 1 for value in counts):
            raise InputError(
                "train_dataset is a stream, so the number of steps is unknown. Set max_steps; or, to read it to its "
                "end, set lr_scheduler_type='constant' and count epochs and steps in whole numbers."
            )
        return Schedule(ENDLESS, int(args.num_train_epochs), None)

    full_batches, last_size = sizes
    per_epoch = full_batches * algorithm.steps_per_batch(order.size, global_batch_size)
    if last_size:
        per_epoch += algorithm.steps_per_batch(last_size, global_batch_size)
    if not per_epoch:
        raise InputError(
            f"dataloader_drop_last=True leaves nothing: train_dataset does not fill one batch of {order.size}."
        )
    if args.max_steps > 0:
        return Schedule(args.max_steps, ENDLESS, per_epoch)
    return Schedule(math.ceil(args.num_train_epochs * per_epoch), math.ceil(args.num_train_epochs), per_epoch)


def _run(algorithm: Algorithm[Item], batch: list[Item], context: DistributedContext) -> Result:
    try:
        result: object = algorithm.step(*context.for_batch(batch))
    except Recut:  # only with hooks, whose micro-batches are cut before the step
        return _run(algorithm, batch, context)
    except OutOfMemory as error:
        raise type(error)(error.naming(locate(batch, error.tokens)), error.tokens) from error.__cause__
    if not isinstance(result, Result):
        raise InputError(f"{type(algorithm).__name__}.step must return what context.update returns.")
    if retries := context.engine.recovery.take_retries():
        return replace(result, metrics={**result.metrics, "oom_retries": Sum(retries)})
    return result


def _not_finite_on_any_rank(tensors: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """The name of a tensor that is not finite in some rank's shard of it."""
    shards = ((name, local_tensor(tensor)) for name, tensor in tensors)
    names = run_on_all_ranks("check that tensors are finite", lambda: first_not_finite(shards), interruptible=False)
    return next(filter(None, names), None)


def _is_finite(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
