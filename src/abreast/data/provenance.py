"""From a sample that is being trained on, back to the row of the data set that it came from."""

from collections.abc import Sequence

import numpy as np

from abreast.data.prompts import Prompt
from abreast.data.source import Items


def locate(batch: Sequence[object], tokens: np.ndarray, position: int | None = None) -> str:
    """The file and line, or else the number, of the row behind the item that starts with the same tokens.

    `position` is the item's index in the batch, where that is known. A completion is found by its prompt.
    """
    if position is None or isinstance(batch[position], Prompt):
        starts = [_first_tokens(item) for item in batch]
        matches = [
            index for index, start in enumerate(starts) if len(start) and np.array_equal(start, tokens[: len(start)])
        ]
        position = max(matches, key=lambda index: len(starts[index]), default=None)
    if position is None:
        return "a row"
    if isinstance(item := batch[position], Prompt):
        return item.record.where
    return batch.records()[position].where if isinstance(batch, Items) else "a pack of rows"


def _first_tokens(item: object) -> np.ndarray:
    samples = [item] if isinstance(item, Prompt) else getattr(item, "samples", item)
    return samples[0].tokens if isinstance(samples, Sequence) and samples else np.zeros(0)
