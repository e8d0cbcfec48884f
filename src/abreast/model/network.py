"""A transformers model, run over a micro-batch of sequences: flat where it can be, and padded where not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from abreast.data.sequence import Sequence
from abreast.model import attention, blocks
from abreast.model.layout import Segment, lay_out
from abreast.model.tree import Prefix, TreeView


class Laid(NamedTuple):
    """The model's inputs. `places` and `paths` index its flattened outputs: the targets', and each sequence's."""

    inputs: dict[str, Any]
    places: torch.Tensor
    paths: list[np.ndarray]


@dataclass(frozen=True)
class Network(ABC):
    """Whether `flat` tokens serve a model is for `abreast.model.probe` to find out."""

    model: Any
    flat: bool = False
    dtype: torch.dtype = torch.float32
    dropout: bool = False
    routed: bool = False
    recompute_every: int = 0
    compiler: Callable[[blocks.Forward], blocks.Forward] | None = None

    @abstractmethod
    def score(self, sequences: list[Sequence], prefix: Prefix | None = None) -> Any:
        """Score sequences that all start with `prefix`. The result's first field has a number for each place."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def shares_prefixes(self) -> bool:
        # A router's loss needs every token in a micro-batch, and a shared prefix lies outside them.
        return self.flat and not self.routed

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)

    @contextmanager
    def running(self, *, learn: bool) -> Iterator[None]:
        """Set the model up for `prefix` and `score`, and for their backward passes."""
        with ExitStack() as stack:
            stack.callback(self.model.train, self.model.training)
            self.model.train(learn and self.dropout)
            stack.enter_context(torch.set_grad_enabled(learn))
            if self.flat:
                stack.enter_context(attention.using(self.model, attention.FLAT))
            if learn and self.compiler:
                stack.enter_context(blocks.wrapped(blocks.of(self.model), self.compiler))
            if learn and self.recompute_every:
                stack.enter_context(blocks.wrapped(blocks.of(self.model)[:: self.recompute_every], blocks.recomputed))
            yield

    def prefix(self, tokens: np.ndarray) -> Prefix:
        """Compute tokens that others will follow."""
        prefix = Prefix(len(tokens))
        view = TreeView([Segment(0, len(tokens), ())], into=prefix)
        self._call(self._flat_inputs(tokens, np.arange(len(tokens)), view))
        return prefix

    def _call(self, inputs: dict[str, Any]) -> Any:
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs = {**inputs, "output_router_logits": self.routed}
        with self.autocast():
            return self.model(**inputs, use_cache=False, return_dict=True)

    def _lay(self, sequences: list[Sequence], prefix: Prefix | None) -> Laid:
        start = prefix.length if prefix else 0
        if self.flat:
            layout = lay_out([sequence.tokens[start:] for sequence in sequences], start)
            view = TreeView(layout.segments, after=prefix)
            inputs, paths = self._flat_inputs(layout.tokens, layout.positions, view), layout.paths
        else:
            inputs, paths = self._padded(sequences)
        places = [path[sequence.places - start] for path, sequence in zip(paths, sequences, strict=True)]
        return Laid(inputs, self._tensor(np.concatenate(places)), paths)

    def _padded(self, sequences: list[Sequence]) -> tuple[dict[str, Any], list[np.ndarray]]:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate([sequence.tokens for sequence in sequences])
        paths = np.split(np.flatnonzero(real), lengths.cumsum()[:-1])
        return {"input_ids": self._tensor(ids), "attention_mask": self._tensor(real)}, paths

    def _flat_inputs(self, tokens: np.ndarray, positions: np.ndarray, view: attention.View) -> dict[str, Any]:
        ids = self._tensor(tokens[None])
        # Without a mask, transformers would search the positions for packing, and wait for the device to do so.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "abreast_view": view}
        return {**inputs, "position_ids": self._tensor(positions[None])}

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.device, non_blocking=True)
