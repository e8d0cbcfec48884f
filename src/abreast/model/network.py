"""A transformers model, run over a micro-batch of sequences: flat where it can be, and padded where not."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from abreast.data.sample import Sample
from abreast.data.stems import reach
from abreast.model import attention, blocks, embedding, experts, llama, products
from abreast.model.layout import Segment, lay_out
from abreast.model.tree import Prefix, TreeView


class Laid(NamedTuple):
    """The model's inputs. `places` and `paths` index its flattened outputs: the targets', and each sequence's."""

    inputs: dict[str, Any]
    places: torch.Tensor
    paths: list[np.ndarray]


@dataclass(frozen=True)
class Network(ABC):
    """Whether `flat` tokens and `lean` blocks serve a model is for `abreast.model.probe` to find out."""

    model: Any
    packed: bool = False
    fused: bool = False
    dtype: torch.dtype = torch.float32
    dropout: bool = False
    routed: bool = False
    # A sharding engine watches gradients arrive, so none is added in place. And it leaves no room for copies.
    sharded: bool = False
    recompute_every: int = 0
    compiler: Callable[[blocks.Forward], blocks.Forward] | None = None

    in_use: ClassVar[list[Any]] = []  # the models that are `running`

    @abstractmethod
    def score(self, sequences: list[Sample], prefix: Prefix | None = None) -> Any:
        """Score sequences that all start with `prefix`. The result's first field has a number for each place."""

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def shares_prefixes(self) -> bool:
        # A router's loss needs every token in a micro-batch, and a shared prefix lies outside them.
        return self.packed and not self.routed

    @property
    def lends_outputs(self) -> bool:
        """Whether a prefix may hold places that are scored."""
        return False

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32)

    @contextmanager
    def running(self, *, learn: bool, decode: bool = False) -> Iterator[None]:
        """Set the model up for `prefix` and `score`, and for their backward passes."""
        with ExitStack() as stack:
            self.in_use.append(self.model)
            stack.callback(self.in_use.remove, self.model)
            if hasattr(self.model, "reshard"):  # FSDP2 may keep weights gathered after a forward pass
                sharded: list[Any] = [self.model, *blocks.of(self.model)]
                for module in sharded:
                    stack.callback(module.reshard)
            stack.callback(self.model.train, self.model.training)
            self.model.train(learn and self.dropout)
            stack.enter_context(torch.set_grad_enabled(learn))
            if self.packed:
                stack.enter_context(attention.using(self.model, attention.FLAT))
            if self.dtype != torch.float32:
                stack.enter_context(blocks.replaced(experts.autocast(self.model, self.dtype, decode=decode)))
            if learn and self.compiler:
                stack.enter_context(blocks.wrapped(blocks.of(self.model), self.compiler))
            else:
                stack.enter_context(blocks.replaced(self._shortcuts(learn, decode)))
            if learn and self.recompute_every:
                stack.enter_context(blocks.wrapped(blocks.of(self.model)[:: self.recompute_every], blocks.recomputed))
            yield

    def prefix(self, tokens: np.ndarray, after: Prefix | None = None, *, scored: bool = False) -> Prefix:
        """Compute tokens that others will follow, but for those that `after` holds. If `scored`, keep their outputs."""
        prefix, start = Prefix(len(tokens)), after.length if after else 0
        view = TreeView([Segment(start, len(tokens) - start, ())], after=after, into=prefix)
        read = None if scored else np.zeros(0, np.int64)
        result = self._call(self._flat_inputs(tokens[start:], np.arange(start, len(tokens)), view, read))
        if scored:
            earlier: list[Any] = [after.outputs] if after else []
            prefix.outputs = prefix.lend(torch.cat([*earlier, result[0]]))
        return prefix

    def _shortcuts(self, learn: bool, decode: bool) -> dict[torch.nn.Module, blocks.Forward]:
        """Faster forwards for the model's modules, with the same results."""
        shortcuts = llama.leaner(self.model, self.dtype if decode and not self.sharded else None) if self.fused else {}
        if self.device.type == "cpu" and self.dtype == torch.float32:
            shortcuts |= products.faster(self.model, in_place=not self.sharded)
        if decode and (self.dtype != torch.float32 or not self.sharded):
            shortcuts |= products.for_decoding(self.model)
        return shortcuts | (embedding.in_place(self.model) if learn and not self.sharded else {})

    def _call(self, inputs: dict[str, Any]) -> Any:
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs = {**inputs, "output_router_logits": self.routed}
        with self.autocast():
            return self.model(**inputs, use_cache=False, return_dict=True)

    def _lay(self, sequences: list[Sample], prefix: Prefix | None) -> Laid:
        if not self.packed:
            inputs, paths = self._padded(sequences)
            return Laid(inputs, self._tensor(_places(sequences, paths)), paths)
        start = prefix.length if prefix else 0
        # No token after the last place is computed, unless the routers' loss counts it.
        layout = lay_out([one.tokens[start : len(one) if self.routed else reach(one)] for one in sequences], start)
        # The prefix's outputs, where it has them, come after the layout's.
        places = _places(sequences, [np.append(np.arange(start) + len(layout.tokens), path) for path in layout.paths])
        read = np.unique(places[places < len(layout.tokens)])
        inputs = self._flat_inputs(layout.tokens, layout.positions, TreeView(layout.segments, after=prefix), read)
        return Laid(inputs, self._tensor(places), layout.paths)

    def _padded(self, sequences: list[Sample]) -> tuple[dict[str, Any], list[np.ndarray]]:
        lengths = np.array([len(sequence) for sequence in sequences])
        real = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate([sequence.tokens for sequence in sequences])
        paths = np.split(np.flatnonzero(real), lengths.cumsum()[:-1])
        return {"input_ids": self._tensor(ids), "attention_mask": self._tensor(real)}, paths

    def _flat_inputs(
        self, tokens: Any, positions: Any, view: attention.View, read: np.ndarray | None = None
    ) -> dict[str, Any]:
        """Where only some outputs will be `read`, the others may be anything."""
        ids = self._tensor(tokens[None])
        # Without a mask, transformers would search the positions for packing, and wait for the device to do so.
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "abreast_view": view}
        if self.fused and read is not None and len(read) < len(tokens):
            inputs["abreast_read"] = self._tensor(read)
        return {**inputs, "position_ids": self._tensor(positions[None])}

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.device, non_blocking=True)


def _places(sequences: list[Sample], paths: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([path[sequence.loss_positions] for path, sequence in zip(paths, sequences, strict=True)])
