"""The compatibility path, for scripts with hooks: padded micro-batches, the model's own forward pass, whole logits.

A step is cut into micro-batches of consecutive rows, which no number of ranks affects. Each rank collates its own, and
what the collator made of them is read back and shared. So the algorithm runs as ever, on the whole batch, and only its
loss is reached another way: through `compute_loss`. A hook runs as if one process computed every micro-batch.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import ModelOutput

from abreast import guard, timing, user_code
from abreast.algorithms.interface import Algorithm, Item, Loss, MicroBatch, Role, Update
from abreast.context import Compute, DistributedContext, LossTerm
from abreast.data.collators import Example, Inputs
from abreast.data.examples import Collator, Format, Placed, collate_completions, pad_samples
from abreast.data.images import has_images, token_ids
from abreast.data.keys import fork_rng, key
from abreast.data.plan import Limit, Unit, assign_to_ranks
from abreast.data.sample import Row, Sample, count_targets
from abreast.data.source import Items
from abreast.errors import InputError
from abreast.metrics import Mean, Metrics, combine
from abreast.model.network import Outputs
from abreast.model.whole_logits import PlainPolicy, PlainScorer, as_plain
from abreast.ranks import world
from abreast.ranks.sync import run_on_all_ranks
from abreast.trainers.accelerator import Accelerator
from abreast.trainers.predictions import Prediction, Predictions

T = TypeVar("T")
LossAndOutputs = Tensor | tuple[Tensor, ModelOutput]


class ComputeLoss(Protocol):
    def __call__(
        self, model: nn.Module, inputs: Inputs, return_outputs: bool = False, num_items_in_batch: Tensor | None = None
    ) -> LossAndOutputs: ...


class ComputeLossFunc(Protocol):
    def __call__(self, outputs: ModelOutput, labels: Tensor, num_items_in_batch: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Hooks(Generic[Item]):
    """A trainer's hooks, as they stand at one step.

    Attributes:
        format: None for a method that samples its rows, and so has no collator.
        keeps_columns: Whether the collator also gets the data set's own columns.
        overridden: Whether `compute_loss` is the user's.
        loss_is_scaled: Whether that returns a part of the step's loss, and not a micro-batch's mean. If None, it does
            so when it has used `num_items_in_batch`.
        enter: Tells the trainer which micro-batch its `compute_loss` is called for, or None.
    """

    format: Format[Item] | None
    collator: Collator | None
    keeps_columns: bool
    pad_token_id: int
    compute_loss: ComputeLoss
    overridden: bool
    compute_loss_func: ComputeLossFunc | None
    loss_is_scaled: bool | None
    accelerator: Accelerator
    enter: Callable[["Pass | None"], None]

    @property
    def counts_tokens(self) -> bool:
        """Whether the loss is a mean over tokens, of a collator's `labels`, and not over rows."""
        return self.format is not None and self.format.inputs is None


class _Padded(NamedTuple):
    """A collated micro-batch. `scored` is None if it has no `input_ids`, as a user's `compute_loss` allows."""

    inputs: Inputs
    scored: list[Placed] | None
    image_names: tuple[str, ...] = ()  # of the tensors that hold its images

    @classmethod
    def of(cls, samples: list[Sample], pad_token_id: int, network: PlainPolicy | PlainScorer) -> "_Padded":
        return cls(*pad_samples(samples, pad_token_id)).with_images(network)

    def with_images(self, network: PlainPolicy | PlainScorer) -> "_Padded":
        """With the ids and tensors that the model takes, in place of its images' own ids."""
        images = network.image_inputs(self.inputs["input_ids"])
        if images and "position_ids" in self.inputs:
            raise InputError("packing=True is refused for rows with images, under hooks. Turn it off.")
        others = {name: _plain_ids(ids) for name, ids in self.inputs.items() if name.endswith("_input_ids")}
        return _Padded({**self.inputs, **others, **images}, self.scored, tuple(images))

    def arguments(self, inputs: Inputs) -> Inputs:
        """Those of `inputs` that the model takes."""
        return {name: inputs[name] for name in ("input_ids", "attention_mask", *self.image_names) if name in inputs}


class _Cut(NamedTuple):
    """A step's micro-batches: the rows of each, which rank computes which, and a function that pads one."""

    indices: list[tuple[int, ...]]
    assignment: list[list[int]]
    pad: Callable[[int], _Padded]

    def rows(self, all_rows: list[Row], number: int) -> list[Row]:
        return [all_rows[index] for index in self.indices[number]]


@dataclass(frozen=True)
class CompatContext(DistributedContext):
    """Takes the compatibility path in any step for which `find_hooks` gives some."""

    find_hooks: Callable[[], Hooks[Any] | None] = lambda: None
    predictions: Predictions | None = None  # collects them, in an evaluation that needs them
    hooks: Hooks[Any] | None = None  # this step's
    cut: _Cut | None = None

    def for_batch(self, batch: list[Item]) -> tuple[list[Item], Self]:
        hooks = self.find_hooks()
        if hooks is None or hooks.format is None:
            return batch, replace(self, hooks=hooks)
        images = any(has_images(sample.tokens) for item in batch for sample in hooks.format.samples(item))
        if images and hooks.collator != hooks.format.collator():
            raise InputError(
                "data_collator is refused for rows whose images abreast has read. Remove it, or for SFT let it read "
                'the rows itself, with dataset_kwargs={"skip_prepare_dataset": True}.'
            )
        form, rows = hooks.format, batch.records() if hooks.keeps_columns and isinstance(batch, Items) else None
        spans = _consecutive([form.samples(item) for item in batch], self._limit)
        assignment = _assign(spans, [form.samples(item) for item in batch])

        @functools.cache
        def collate(number: int) -> tuple[_Padded, list[Item]]:
            items = [batch[index] for index in spans[number]]
            fields = [rows[index].fields if rows else {} for index in spans[number]]
            identity = ("collate", self.step) if self.training else ("collate for evaluation",)
            with fork_rng(key(self.args.seed, *identity, number), self.engine.device):
                return _collate(replace(hooks, format=replace(form, images=images)), items, fields)

        def pad(number: int) -> _Padded:
            padded = collate(number)[0]
            return padded.with_images(as_plain(self.engine.policy)) if images else padded

        def collate_own() -> dict[int, list[Item]]:
            return {number: collate(number)[1] for number in assignment[world.rank()]}

        with timing.phase("data"):
            by_rank = run_on_all_ranks("share the collated rows", collate_own)
        parts = [items for _, items in sorted(pair for own in by_rank for pair in own.items())]
        bounds = itertools.pairwise(itertools.accumulate(map(len, parts), initial=0))
        cut = _Cut([tuple(range(*pair)) for pair in bounds], assignment, pad)
        return [item for items in parts for item in items], replace(self, hooks=hooks, cut=cut)

    @property
    def _limit(self) -> Limit:
        limit = self.args.limit() if self.training else self.limit
        return replace(limit, rows=min(limit.rows, self.engine.recovery.fit.limits.get("rows with hooks", limit.rows)))

    def _run_forward(self, rows: list[Row], read: Callable[[tuple[int, ...], Outputs], T], model: Role) -> list[T]:
        """In the micro-batches of the loss, so that a reference that equals the policy also rounds like it."""
        hooks, cut = self.hooks, self.cut
        if not (hooks and cut and sum(map(len, cut.indices)) == len(rows)):
            return super()._run_forward(rows, read, model)
        network = as_plain(self._network(model))

        def run(number: int) -> tuple[Tensor, T]:
            samples, padded = self._micro_batch(rows, cut.indices[number]).samples, cut.pad(number)
            if [one.sample.digest() for one in padded.scored or ()] != [one.digest() for one in samples]:
                padded = _Padded.of(samples, hooks.pad_token_id, network)
            with network.autocast():
                outputs = network.call(network.model, padded.arguments(padded.inputs), padded.scored or ())[0]
            return torch.zeros(()), read(cut.indices[number], outputs)

        return self.engine.run_whole(network, cut.assignment, run, None, functools.partial(cut.rows, rows))

    def _run_passes(self, update: Update, compute: Compute) -> Metrics:
        if (hooks := self.hooks) is None:
            return super()._run_passes(update, compute)
        rows, cut = update.rows, self.cut or self._cut_completions(update.rows, hooks)
        if self.cut and sum(map(len, cut.indices)) != len(rows):
            raise InputError("Hooks need an algorithm whose update has one row for each item. Use loss_fn.")
        num_targets, network = count_targets(rows), as_plain(self.engine.policy)
        # Rows that only a user's collator and compute_loss can read have no samples.
        by_tokens = hooks.counts_tokens and any(rows)
        sizes = [count_targets(rows[i] for i in indices) if by_tokens else len(indices) for indices in cut.indices]
        total = num_targets if by_tokens else len(rows)
        # A mean over no tokens would be NaN.
        assignment = [[number for number in own if sizes[number] or self.predictions] for own in cut.assignment]

        def run(number: int) -> tuple[Tensor, tuple[Metrics, Prediction | None]]:
            batch, share = self._micro_batch(rows, cut.indices[number]), sizes[number] / max(total, 1)
            counts = max(num_targets, 1), len(cut.indices)
            work = Pass(hooks, network, cut.pad(number), batch, compute, self.router_coef, share, *counts)
            loss, prediction = work.run(self.predictions)
            return loss, (work.metrics, prediction)

        with ExitStack() as stack:
            if self.reference and hooks.overridden:  # it may call `ref_model`
                stack.enter_context(as_plain(self.reference.policy).running(learn=False))
                stack.enter_context(torch.enable_grad())
            results = self.engine.run_whole(
                network, assignment, run, self.step if self.training else None, functools.partial(cut.rows, rows)
            )
        for _, prediction in results:
            if self.predictions and prediction:
                self.predictions.add(prediction)
        return combine(metrics for metrics, _ in results)

    def _cut_completions(self, rows: list[Row], hooks: Hooks[Any]) -> _Cut:
        trained = [index for index, row in enumerate(rows) if count_targets([row])]
        spans = [tuple(trained[i] for i in span) for span in _consecutive([rows[i] for i in trained], self._limit)]

        def pad(number: int) -> _Padded:
            inputs = collate_completions([rows[index][0] for index in spans[number]], hooks.pad_token_id)
            prompts, completions = inputs["prompt_ids"], inputs["completion_ids"]
            images = as_plain(self.engine.policy).image_inputs(torch.cat([prompts, completions], 1))
            inputs |= {name: tensor for name, tensor in images.items() if name != "input_ids"}
            inputs |= {"prompt_ids": _plain_ids(prompts), "completion_ids": _plain_ids(completions)}
            return _Padded({**inputs, "num_items_in_batch": torch.tensor(count_targets(rows))}, None)

        return _Cut(spans, _assign(spans, rows), pad)


def loss_outside_a_step(
    algorithm: Algorithm[Item], context: CompatContext, hooks: Hooks[Item], inputs: Inputs, num_items: Tensor | None
) -> tuple[Tensor, ModelOutput]:
    """For a script that calls `compute_loss` itself: the built-in loss, as if `inputs` were a whole step."""
    if hooks.format is None:
        raise InputError("This method's compute_loss works only inside a step, which samples the completions.")
    (items, scored), network = hooks.format.read(inputs), as_plain(context.engine.policy)
    padded, results = _Padded(tree_map_only(Tensor, Tensor.cpu, dict(inputs)), scored), []

    class OneMicroBatch(CompatContext):
        def _run_passes(self, update: Update, compute: Compute) -> Metrics:
            batch, targets = self._micro_batch(update.rows, tuple(range(len(items)))), count_targets(update.rows)
            work = Pass(hooks, network, padded, batch, compute, self.router_coef, 1.0, max(targets, 1), 1)
            with network.autocast():
                results.append(work.builtin_loss(network.model, inputs, num_items))
            return {}

    algorithm.step(items, OneMicroBatch(**vars(context)))
    return results[0]


@dataclass
class Pass:
    """One micro-batch, on its way through `compute_loss`.

    Attributes:
        compute: The algorithm's loss, which gives the micro-batch's part of the step's.
        share: The micro-batch's share of the step's trained tokens, or of its rows.
        num_targets: The step's trained tokens.
        logged: What a hook appends to `self._metrics`, as TRL's trainers do.
    """

    hooks: Hooks[Any]
    network: PlainPolicy | PlainScorer
    padded: _Padded
    batch: MicroBatch
    compute: Compute
    router_coef: float
    share: float
    num_targets: int
    micro_batches: int
    metrics: Metrics = field(default_factory=dict)
    logged: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def logged_by_mode(self) -> dict[str, defaultdict[str, list[float]]]:
        return {"train": self.logged, "eval": self.logged}

    def run(self, predictions: Predictions | None) -> tuple[Tensor, Prediction | None]:
        """The micro-batch's part of the step's loss, and its predictions if any are wanted."""
        hooks, device = self.hooks, self.network.device
        # A copy, since a hook may change it.
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), self.padded.inputs)
        count = _Count.of(self.num_targets, device)
        counted = count if hooks.counts_tokens or hooks.loss_is_scaled else None
        options = {"return_outputs": True} if predictions else {}
        ids = next((inputs[name] for name in inputs if isinstance(inputs[name], Tensor)), count)
        with ExitStack() as stack:
            for context in (guard.watch("compute_loss"), hooks.accelerator.alone(), self.network.called(ids)):
                stack.enter_context(context)
            if isinstance(self.network, PlainScorer):
                stack.enter_context(self.network.padded_with(hooks.pad_token_id))
            hooks.enter(self)
            stack.callback(hooks.enter, None)
            result = user_code.call(
                "compute_loss", hooks.compute_loss, self.network.model, inputs, num_items_in_batch=counted, **options
            )
            loss, outputs = _require_loss(result, with_outputs=predictions is not None)
            prediction = None
            if predictions:
                labels = self.padded.inputs.get(hooks.format.labels or "") if hooks.format else None
                prediction = predictions.of(outputs, labels, self.padded.inputs, device)

        if not (count.used if hooks.loss_is_scaled is None else hooks.loss_is_scaled):
            loss = loss * self.share
        self.metrics.pop("loss", None)
        self.metrics |= {name: Mean(sum(map(float, values)), len(values)) for name, values in self.logged.items()}
        if self.share:
            self.metrics = {"loss": LossTerm(loss.detach()), **self.metrics}
        return loss, prediction and prediction._replace(loss=loss.detach().float() / (self.share or 1))

    def builtin_loss(
        self, model: nn.Module, inputs: Inputs, num_items: Tensor | int | None
    ) -> tuple[Tensor, ModelOutput]:
        """What `super().compute_loss` returns, scaled as TRL's trainer of this method scales it."""
        if self.hooks.counts_tokens:
            return self._token_loss(model, inputs, num_items)
        form, collated = self.hooks.format, self.padded.inputs
        for name in (form and form.inputs) or collated:
            if name in collated and not (name in inputs and torch.equal(inputs[name].cpu(), collated[name])):
                raise InputError(
                    f"compute_loss has changed inputs[{name!r}] before super().compute_loss, which is refused: the "
                    "whole batch's references and counts are taken already. Use data_collator, loss_fn or advantage_fn."
                )
        arguments, scored = self.padded.arguments(inputs), self.padded.scored
        if form is None:  # padded on the right alone, as recurrent layers and virtual tokens need
            arguments, scored, _ = _Padded.of(self.batch.samples, self.hooks.pad_token_id, self.network)
        part, output = self._score(model, arguments, self.batch, scored)
        is_scaled = form is None and self.hooks.loss_is_scaled
        return part.value if is_scaled else part.value / self.share, output

    def _token_loss(
        self, model: nn.Module, inputs: Inputs, num_items: Tensor | int | None
    ) -> tuple[Tensor, ModelOutput]:
        """SFT's, which follows whatever a hook has done to the tokens and their labels."""
        assert self.hooks.format
        if "labels" not in inputs:
            raise InputError(f"The micro-batch has no 'labels', only {', '.join(map(repr, inputs))}. Collate them too.")
        rows, scored = self.hooks.format.read(inputs)
        arguments = {name: value for name, value in inputs.items() if name != "labels"}
        part, output = self._score(model, arguments, replace(self.batch, rows=rows), scored)
        value = part.value
        if function := self.hooks.compute_loss_func:
            count = _Count.of(self.num_targets, value.device)
            result = user_code.call("compute_loss_func", function, output, inputs["labels"], num_items_in_batch=count)
            value = _require_loss(result, "compute_loss_func")[0] * (1 if count.used else self.share)
            value = value + self.router_coef * part.terms.get("aux_loss", 0)
        return value * self.num_targets / (max(count_targets(rows), 1) if num_items is None else num_items), output

    def _score(
        self, model: nn.Module, arguments: Inputs, batch: MicroBatch, scored: list[Placed] | None
    ) -> tuple[Loss, ModelOutput]:
        if scored is None:
            raise InputError("super().compute_loss needs 'input_ids', which data_collator does not give.")
        outputs, output = self.network.call(model, arguments, scored)
        with torch.autocast(self.network.device.type, enabled=False):
            part, self.metrics = self.compute(batch, outputs)
        return part, output


class _Count(Tensor):
    """`num_items_in_batch`. It notes whether anything has been computed from it."""

    used = False

    @classmethod
    def of(cls, count: int, device: torch.device) -> Self:
        return torch.tensor(count, device=device).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, cls):
                argument.used = True
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def _collate(hooks: Hooks[Item], items: list[Item], rows: list[dict[str, object]]) -> tuple[_Padded, list[Item]]:
    """The collator's tensors, and the items that they hold."""
    form, collator = hooks.format, hooks.collator
    assert form and collator
    examples: list[Example] = [form.example(item, row) for item, row in zip(items, rows, strict=True)]
    with guard.watch("data_collator"), hooks.accelerator.alone():
        inputs = user_code.call("data_collator", collator, examples)
    who = f"The data_collator {user_code.name_of(collator)}"
    if not isinstance(inputs, Mapping):
        raise InputError(f"{who} returned a {type(inputs).__name__}. It must return a dict of tensors.")
    inputs = dict(inputs)
    if hooks.overridden and "input_ids" not in inputs:
        return _Padded(inputs, None), items
    if not hooks.overridden and (unread := sorted(inputs.keys() - (form.inputs or inputs))):
        raise InputError(f"{who} returned {unread[0]!r}, which nothing reads. Override compute_loss to use it.")
    try:
        items, scored = form.read(inputs)
    except InputError as error:
        raise InputError(f"{who} returned a micro-batch that cannot be used: {error}") from None
    return _Padded(inputs, scored), items


def _plain_ids(ids: Tensor) -> Tensor:
    return torch.from_numpy(token_ids(ids.flatten().numpy())).to(ids.dtype).view(ids.shape)


def _consecutive(rows: Sequence[Row], limit: Limit) -> list[tuple[int, ...]]:
    """Micro-batches of neighbouring rows. Padding counts towards their tokens."""
    spans: list[list[int]] = []
    for index in range(len(rows)):
        if spans and len(spans[-1]) < limit.rows and _padded_tokens(rows, [*spans[-1], index]) <= limit.tokens:
            spans[-1].append(index)
        else:
            spans.append([index])
    return [*map(tuple, spans)]


def _assign(spans: list[tuple[int, ...]], rows: Sequence[Row]) -> list[list[int]]:
    return assign_to_ranks([Unit((span,), 0, _padded_tokens(rows, span) or len(span)) for span in spans], world.size())


def _padded_tokens(rows: Sequence[Row], indices: Sequence[int]) -> int:
    return len(indices) * max(sum(map(len, rows[index])) for index in indices)


def _require_loss(result: object, who: str = "compute_loss", *, with_outputs: bool = False) -> tuple[Tensor, object]:
    if with_outputs and not (isinstance(result, tuple) and len(result) == 2):
        raise InputError(f"{who} was called with return_outputs=True, for predictions. It must return (loss, outputs).")
    loss, outputs = result if with_outputs and isinstance(result, tuple) else (result, None)
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise InputError(f"{who} returned {found}. It must return the loss as a tensor of one number.")
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise InputError(f"{who} returned a loss without a gradient. Compute it from the model's outputs, in torch.")
    return loss.reshape(()), outputs
