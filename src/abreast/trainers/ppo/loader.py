"""`PPOTrainer.dataloader`: each rank's share of each global batch, for a script's own loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import send_to_device

from abreast.data.keys import key
from abreast.data.order import shuffled
from abreast.errors import InputError
from abreast.ranks import world
from abreast.ranks.together import require_same

# What remove_unused_columns=True keeps.
_USED = ("input_ids", "attention_mask", "label", "query", "response")


class Loader:
    """Every rank gets the same number of batches, and none is empty: a short tail joins the batch before it."""

    def __init__(
        self, dataset: Any, size: int, collate: Callable[[list[Any]], Any] | None, args: Any, device: torch.device
    ) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError("dataset has no length, which the dataloader needs. A stream works with train().")
        # Only the length: scripts often truncate their rows at random before they seed.
        require_same("compare the data sets", {"the length of dataset": len(dataset)}, "Give every rank as many rows.")
        if min(len(dataset), size) < world.size():
            raise InputError(
                f"A batch of {min(len(dataset), size)} rows leaves some of {world.size()} processes none. Use fewer."
            )
        self.dataset, self._size, self._collate, self._args, self._device = (
            dataset,
            size,
            collate or _columns,
            args,
            device,
        )
        self._epoch = 0

    def __len__(self) -> int:
        return max(1, len(self.dataset) // self._size)

    def __iter__(self) -> Iterator[Any]:
        seed = key(self._args.order_seed, "order", self._epoch)
        self._epoch += 1
        total = len(self.dataset)
        for number in range(len(self)):
            places = range(number * self._size, total if number == len(self) - 1 else (number + 1) * self._size)
            mine = places[world.share(len(places))]
            rows = [self._row(index) for index in (shuffled(mine, total, seed) if self._args.shuffle_dataset else mine)]
            yield send_to_device(self._collate(rows), self._device)

    def _row(self, index: int) -> Any:
        row = self.dataset[index]
        trims = self._args.remove_unused_columns and isinstance(row, Mapping)
        return {name: value for name, value in row.items() if name in _USED} if trims else row


def _columns(rows: list[Any]) -> Any:
    return {name: [row[name] for row in rows] for name in rows[0]} if isinstance(rows[0], Mapping) else rows
