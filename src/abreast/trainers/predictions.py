"""The predictions of an evaluation, for `compute_metrics` and `predict`. Every rank gets all, in the data's order."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import EvalPrediction
from transformers.trainer_utils import denumpify_detensorize

from abreast import guard, user_code
from abreast.configs.base import Config
from abreast.data.collators import Inputs
from abreast.data.keys import fork_rng, key
from abreast.data.sft import IGNORE_INDEX
from abreast.errors import InputError
from abreast.ranks.sync import run_on_all_ranks

ComputeMetrics = Callable[..., Mapping[str, Any]]
PreprocessLogits = Callable[[Any, Any], Any]


class Prediction(NamedTuple):
    """Of one micro-batch. Each field is a tensor or nested tensors, which become arrays when they leave their rank."""

    logits: Any
    labels: Any
    inputs: Any
    loss: Any = None  # the micro-batch's mean


@dataclass
class Predictions:
    """With `batch_eval_metrics`, it hands each micro-batch to `compute_metrics`, and keeps them only if `keep`."""

    args: Config
    compute_metrics: ComputeMetrics | None
    preprocess_logits: PreprocessLogits | None
    keep: bool
    _parts: list[Prediction] = field(default_factory=list)

    def of(self, outputs: object, labels: Tensor | None, inputs: Inputs, device: torch.device) -> Prediction:
        """On the rank that computed the micro-batch."""
        logits = outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs
        if self.preprocess_logits:
            on_device = None if labels is None else labels.to(device)
            logits = user_code.call("preprocess_logits_for_metrics", self.preprocess_logits, logits, on_device)
        logits = tree_map_only(Tensor, lambda part: part.float() if part.dtype == torch.bfloat16 else part, logits)
        return Prediction(logits, labels, inputs if "inputs" in self.args.include_for_metrics else None)

    def add(self, prediction: Prediction) -> None:
        """All ranks call it. The last micro-batch waits, since `compute_metrics` must be told that it is the last."""
        if self._parts and self._by_batch:
            self._call_on_batch(self._parts[-1] if self.keep else self._parts.pop(), last=False)
        self._parts.append(prediction)

    def finish(self) -> tuple[Any, Any, dict[str, Any]]:
        """All the logits and labels, and what `compute_metrics` makes of them."""
        join = _concatenate if self.args.eval_do_concat_batches else list
        whole = self._as_argument(self._parts, join, lambda inputs: inputs.get("input_ids"))
        if not (self.compute_metrics and self._parts):
            return whole.predictions, whole.label_ids, {}
        metrics = self._call_on_batch(self._parts[-1], last=True) if self._by_batch else self._call(whole)
        if not isinstance(metrics, Mapping):
            raise InputError(f"compute_metrics returned a {type(metrics).__name__}. It must return a dict of numbers.")
        return whole.predictions, whole.label_ids, denumpify_detensorize(dict(metrics))

    @property
    def _by_batch(self) -> bool:
        return self.args.batch_eval_metrics and self.compute_metrics is not None

    def _as_argument(
        self, parts: list[Prediction], join: Callable[[list[Any]], Any], inputs: Callable[[Inputs], object]
    ) -> EvalPrediction:
        wanted = self.args.include_for_metrics
        losses = [np.full(len(tree_leaves(part.logits)[0]), part.loss) for part in parts] if "loss" in wanted else None
        return EvalPrediction(
            join([part.logits for part in parts]),
            join([part.labels for part in parts]),
            inputs=join([inputs(part.inputs) for part in parts]) if "inputs" in wanted else None,
            losses=join(losses) if losses else None,
        )

    def _call_on_batch(self, part: Prediction, *, last: bool) -> object:
        def as_tensors(values: list[Any]) -> object:
            return tree_map_only(np.ndarray, torch.from_numpy, values[0])

        return self._call(self._as_argument([part], as_tensors, lambda inputs: inputs), compute_result=last)

    def _call(self, prediction: EvalPrediction, **options: bool) -> object:
        """Every rank calls the function, as in transformers, and all take rank 0's result."""

        def call() -> object:
            assert self.compute_metrics
            with fork_rng(key(self.args.seed, "compute_metrics"), torch.device("cpu")), guard.watch("compute_metrics"):
                return user_code.call("compute_metrics", self.compute_metrics, prediction, **options)

        return run_on_all_ranks("share the result of compute_metrics", call)[0]


def _concatenate(parts: list[Any]) -> Any:
    """Join nested arrays by their rows. Shorter ones are padded with -100, as in transformers."""

    def join(*arrays: np.ndarray | None) -> np.ndarray | None:
        present = [np.atleast_1d(array) for array in arrays if array is not None]
        if not present:
            return None
        shape = np.max([array.shape for array in present], 0)
        widths = ([(0, 0), *((0, missing) for missing in (shape - array.shape)[1:])] for array in present)
        filler = False if present[0].dtype == bool else IGNORE_INDEX
        return np.concatenate([np.pad(*pair, constant_values=filler) for pair in zip(present, widths, strict=True)])

    return tree_map(join, *parts) if parts else None
