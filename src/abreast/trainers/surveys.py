"""Figures per token, between a micro-batch's flat tensors and arrays for each sequence."""

from typing import Any

import numpy as np
import torch

from abreast.data.sample import Row
from abreast.loop.engine import Engine
from abreast.model.policy import Outputs, Policy

# By (row, place in the row): tensors in a micro-batch, and arrays once the survey has brought them to the host.
BySequence = dict[tuple[int, int], Any]


def survey(engine: Engine[Policy], rows: list[Row], *names: str, policy: Policy | None = None) -> list[np.ndarray]:
    """The named `Outputs` of every sequence in the rows, on all ranks: [target], or [name, target] for several."""

    def read(numbers: tuple[int, ...], scores: Outputs) -> BySequence:
        return by_sequence(rows, numbers, torch.stack([getattr(scores, name) for name in names]))

    label = f"survey the {'reference' if policy else 'policy'}"
    return [
        found[0] if len(names) == 1 else found
        for found in in_order(rows, engine.survey(label, rows, read, policy), len(names))
    ]


def by_sequence(rows: list[Row], numbers: tuple[int, ...], flat: torch.Tensor) -> BySequence:
    """Split a micro-batch's [figure, target] by (row, place in the row)."""
    lengths = {(n, place): len(sequence.targets) for n in numbers for place, sequence in enumerate(rows[n])}
    return dict(zip(lengths, flat.split(list(lengths.values()), 1), strict=True))


def in_order(rows: list[Row], parts: list[BySequence], figures: int) -> list[np.ndarray]:
    """A row without targets is in no micro-batch, and gets an empty array."""
    found = {key: values for part in parts for key, values in part.items()}
    nothing = np.zeros((figures, 0), np.float32)
    return [found.get((number, place), nothing) for number, row in enumerate(rows) for place in range(len(row))]


def flat(arrays: list[Any], scores: Outputs) -> torch.Tensor:
    """The arrays end to end, beside the scores."""
    return torch.from_numpy(np.concatenate(arrays)).to(scores.log_probs.device, non_blocking=True)
