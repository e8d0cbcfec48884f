"""Noticing a step whose loss or gradient is far above its neighbours', and finding the rows behind it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from abreast.algorithms.interface import MicroBatch, Update
from abreast.data.plan import Limit
from abreast.data.provenance import locate
from abreast.data.sample import count_targets
from abreast.log import escape_controls, shorten
from abreast.model.network import Outputs
from abreast.parallel.engine import Engine

_WINDOW, _LEAST_HISTORY = 50, 8  # updates
# A spike is this many times the window's median, and this many of its median deviations above that.
_RATIOS, _DEVIATIONS = {"loss": 2, "grad_norm": 5}, 10
_TEXT_CHARACTERS = 400


class RowLoss(NamedTuple):
    """A row of an update. Its `loss` is its own, divided by its trained tokens."""

    number: int  # among the update's rows
    place: str
    text: str
    tokens: int
    loss: float
    grad_norm: float | None = None

    def __str__(self) -> str:
        return f"{self.place} ({self.loss:.3g} a token): {escape_controls(shorten(self.text, 80))}"


@dataclass
class History:
    """The last updates' values."""

    values: dict[str, list[float]] = field(default_factory=dict)

    def find_spike(self, latest: dict[str, float]) -> str | None:
        """As in "a loss of 9.1, where 1.2 is usual"."""
        for name, value in latest.items():
            past = self.values.get(name, [])
            if len(past) < _LEAST_HISTORY or min(past) <= 0:  # an RL loss swings around 0, and its size says nothing
                continue
            usual = statistics.median(past)
            deviation = statistics.median(abs(one - usual) for one in past)
            if value > max(_RATIOS[name] * usual, usual + _DEVIATIONS * deviation):
                return f"a {name} of {value:.3g}, where {usual:.3g} is usual"
        return None

    def add(self, latest: dict[str, float]) -> None:
        for name, value in latest.items():
            if value:  # a step without advantages says nothing of the others
                self.values[name] = [*self.values.get(name, []), value][-_WINDOW:]


def rows_by_loss(
    engine: Engine, tokenizer: PreTrainedTokenizerBase, update: Update, batch: Sequence[object]
) -> list[RowLoss]:
    """The update's rows, the highest loss first, from a pass over each alone. All ranks must call it."""
    rows = update.rows

    def read(indices: tuple[int, ...], outputs: Outputs) -> tuple[int, object]:
        return indices[0], update.loss(MicroBatch([rows[indices[0]]], indices, engine.device), outputs).value

    found = []
    for number, part in engine.forward("find each row's loss", rows, read, limit=Limit(1)):
        row, tokens = rows[number], count_targets([rows[number]])
        place = locate(batch, row[0].tokens, number if len(rows) == len(batch) else None)
        text = shorten("\n".join(str(tokenizer.decode(sample.tokens.tolist())) for sample in row), _TEXT_CHARACTERS)
        loss = float(part) * (update.denominator or len(rows)) / tokens  # type: ignore[arg-type]
        found.append(RowLoss(number, place, text, tokens, loss))
    return sorted(found, key=lambda row: (-row.loss if math.isfinite(row.loss) else -math.inf, row.number))
