"""A sequence classifier with one output, seen as a function from sequences to rewards."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from abreast.data.sample import Sample
from abreast.model.network import Network
from abreast.model.tree import Prefix


class Rewards(NamedTuple):
    rewards: torch.Tensor


@dataclass(frozen=True)
class Scorer(Network):
    """A decoder is read at a sequence's one place. An encoder pools for itself."""

    @property
    def token_head(self) -> nn.Module | None:
        """The layer with which a decoder scores every token."""
        return getattr(self.model, "score", None)

    def score(self, sequences: list[Sample], prefix: Prefix | None = None) -> Rewards:
        inputs, places, _ = self._lay(sequences, prefix)
        if self.token_head is None:
            with self.autocast():
                return Rewards(self.model(**inputs).logits[:, 0].float())
        caught = []
        with self.token_head.register_forward_hook(lambda _, __, output: caught.append(output)):
            self._call(inputs)
        return Rewards(caught[0].flatten()[places].float())
