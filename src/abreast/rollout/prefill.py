"""Prefill: the keys and values of prompts, before their first token is decoded."""

from dataclasses import dataclass

import numpy as np

from abreast.model.network import Policy
from abreast.model.packing import Prefix


@dataclass
class Prefiller:
    policy: Policy

    def compute(self, prompts: list[tuple[np.ndarray, Prefix | None]]) -> list[Prefix]:
        """A prefix for each prompt's tokens. With them comes a shorter prefix that is known already, or None."""
        return [self.policy.prefix(tokens, past) for tokens, past in prompts]
