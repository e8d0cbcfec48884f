"""A causal language model, seen as a function from sequences to the scores of their targets."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from abreast.data.sample import Sample
from abreast.model import attention
from abreast.model.head import Head
from abreast.model.network import Network
from abreast.model.tree import Prefix


class Routing(NamedTuple):
    """What the routers of a mixture of experts did, summed over tokens and layers."""

    probabilities: torch.Tensor
    choices: torch.Tensor
    decisions: int


class Outputs(NamedTuple):
    """One entry for each target of each sequence, end to end. The first five are those of `Head.score`."""

    log_probs: torch.Tensor
    entropy: torch.Tensor
    correct: torch.Tensor
    mean_logit: torch.Tensor
    collision: torch.Tensor
    hidden: torch.Tensor
    values: torch.Tensor | None
    routing: Routing | None


@dataclass(frozen=True)
class Policy(Network):
    """With `valued`, the model's `v_head` also gives a value at each place."""

    head: Head = Head(None)  # noqa: RUF009
    temperature: float = 1.0
    valued: bool = False

    @property
    def lends_outputs(self) -> bool:
        return self.head.linear is not None and not self.valued

    def next_logits(self, tokens: torch.Tensor, positions: torch.Tensor, view: attention.View) -> torch.Tensor:
        """The logits after each of `tokens`, whose past `view` holds."""
        return self.head.logits(self._call(self._flat_inputs(tokens, positions, view))[0])

    def score(self, sequences: list[Sample], prefix: Prefix | None = None) -> Outputs:
        inputs, places, paths = self._lay(sequences, prefix)
        hidden, output = self._call({**inputs, "output_hidden_states": self.valued})
        if prefix and prefix.outputs is not None:
            hidden = torch.cat([hidden, prefix.outputs])
        hidden = hidden.index_select(0, places)
        targets = self._tensor(np.concatenate([sequence.targets for sequence in sequences]))
        values = self.model.v_head(output.hidden_states[-1].flatten(0, -2)[places])[:, 0] if self.valued else None
        routing = self._routing(output.router_logits, self._tensor(np.concatenate(paths))) if self.routed else None
        figures = self.head.score(hidden, targets, self.temperature, in_place=not self.sharded)
        return Outputs(*figures, hidden, values, routing)

    def _call(self, inputs: dict[str, Any]) -> tuple[torch.Tensor, Any]:
        """Run the model but for its head, which gets no tokens. Returns what it would have got, and the output."""
        caught = []

        def catch(_: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor:
            caught.append(arguments[0])
            return arguments[0][..., :0, :]

        with self.head.linear.register_forward_pre_hook(catch) if self.head.linear else ExitStack():
            output = super()._call(inputs)
        return (caught[0] if self.head.linear else output.logits).flatten(0, -2), output

    def _routing(self, router_logits: tuple[torch.Tensor, ...], tokens: torch.Tensor) -> Routing:
        probabilities = torch.cat([logits.flatten(0, -2)[tokens].float().softmax(-1) for logits in router_logits])
        chosen = probabilities.topk(self.model.config.get_text_config().num_experts_per_tok).indices
        choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0).sum(0)
        return Routing(probabilities.sum(0), choices, len(probabilities))
