"""A causal language model, seen as a function from sequences to the scores of their targets."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from abreast.data.sequence import Sequence
from abreast.model import attention, blocks
from abreast.model.head import Head
from abreast.model.layout import Segment, lay_out
from abreast.model.tree import Prefix, TreeView


class Routing(NamedTuple):
    """What the routers of a mixture of experts did, summed over tokens and layers."""

    probabilities: torch.Tensor
    choices: torch.Tensor
    decisions: int


class Scores(NamedTuple):
    """One entry for each target of each sequence, end to end."""

    log_probs: torch.Tensor
    entropy: torch.Tensor
    correct: torch.Tensor
    routing: Routing | None


@dataclass(frozen=True)
class Policy:
    """`flat` and `head` say which fast paths serve the model. `abreast.model.probe` finds them out."""

    model: Any
    flat: bool = False
    head: Head | None = None
    dtype: torch.dtype = torch.float32
    temperature: float = 1.0
    dropout: bool = False
    routed: bool = False
    recompute_every: int = 0
    compiler: Callable[[blocks.Forward], blocks.Forward] | None = None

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
        """Set the model up for the methods below, and for their backward passes."""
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
        self._forward(self._flat_inputs(tokens, np.arange(len(tokens)), view), self._tensor([]))
        return prefix

    def next_logits(self, tokens: np.ndarray, positions: np.ndarray, view: attention.View) -> torch.Tensor:
        """The logits after each of `tokens`, whose past `view` holds."""
        head, hidden, _ = self._forward(self._flat_inputs(tokens, positions, view), None)
        return head.logits(hidden)

    def score(self, sequences: list[Sequence], prefix: Prefix | None = None) -> Scores:
        """Score sequences that all start with `prefix`."""
        start = prefix.length if prefix else 0
        inputs, paths = self._tree(sequences, prefix) if self.flat else self._padded(sequences)
        places = [path[sequence.places - start] for path, sequence in zip(paths, sequences, strict=True)]
        head, hidden, output = self._forward(inputs, self._tensor(np.concatenate(places)))
        targets = self._tensor(np.concatenate([sequence.targets for sequence in sequences]))
        routing = self._routing(output.router_logits, self._tensor(np.concatenate(paths))) if self.routed else None
        log_probs, entropy, correct = head.score(hidden, targets, self.temperature)
        return Scores(log_probs, entropy, correct, routing)

    def _tree(self, sequences: list[Sequence], prefix: Prefix | None) -> tuple[dict[str, Any], list[np.ndarray]]:
        start = prefix.length if prefix else 0
        layout = lay_out([sequence.tokens[start:] for sequence in sequences], start)
        return self._flat_inputs(layout.tokens, layout.positions, TreeView(layout.segments, after=prefix)), layout.paths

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

    def _forward(self, inputs: dict[str, Any], places: torch.Tensor | None) -> tuple[Head, torch.Tensor, Any]:
        """Run the model. Returns the head that is still to be run, and its input at `places`."""
        if hasattr(self.model.config.get_text_config(), "output_router_logits"):
            inputs = {**inputs, "output_router_logits": self.routed}
        with self.autocast(), _intercepted(self.head) as caught:
            output = self.model(**inputs, use_cache=False, return_dict=True)
        hidden = (caught[0] if self.head else output.logits).flatten(0, -2)
        return self.head or Head(None), hidden if places is None else hidden.index_select(0, places), output

    def _routing(self, router_logits: tuple[torch.Tensor, ...], tokens: torch.Tensor) -> Routing:
        probabilities = torch.cat([logits.flatten(0, -2)[tokens].float().softmax(-1) for logits in router_logits])
        chosen = probabilities.topk(self.model.config.get_text_config().num_experts_per_tok).indices
        choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0).sum(0)
        return Routing(probabilities.sum(0), choices, len(probabilities))

    def _tensor(self, values: Any) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.device, non_blocking=True)


@contextmanager
def _intercepted(head: Head | None) -> Iterator[list[torch.Tensor]]:
    """Catch what the model gives its head, and let the head run on no tokens."""
    caught: list[torch.Tensor] = []

    def catch(_: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
        caught.append(arguments[0])
        return arguments[0][..., :0, :]

    with head.linear.register_forward_pre_hook(catch) if head and head.linear else ExitStack():
        yield caught
