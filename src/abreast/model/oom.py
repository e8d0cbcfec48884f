"""Running out of memory: telling that error from others, freeing what is left, and what has been found to fit."""

import gc
from dataclasses import dataclass, field

import numpy as np
import torch

from abreast.errors import InputError


class OutOfMemory(InputError):
    """No remedy is left. `tokens` are those of the row at fault, which the message calls "{row}"."""

    @property
    def tokens(self) -> np.ndarray:
        return self.args[1]

    def __str__(self) -> str:
        return self.naming("a row")

    def naming(self, row: str) -> str:
        return self.args[0].replace("{row}", row)


class OutOfMemoryAlone(OutOfMemory):
    """Raised on one rank only, while the others may be waiting inside a collective."""


@dataclass
class Fit:
    """The remedies that are in use. A checkpoint holds them, so that a resume need not find them again."""

    recompute: bool = False  # every block
    offload: bool = False
    small_tiles: bool = False
    # The most that is computed at a time, by what it counts: "tokens", "tokens without gradients", "rows with hooks",
    # "rows in flight" and "rows for a reward model".
    limits: dict[str, int] = field(default_factory=dict)

    def limit(self, name: str, asked: int) -> int:
        return min(asked, self.limits.get(name, asked))


@dataclass
class LocalRetries:
    """For work that a rank does alone, such as sampling. The ranks share what it has found at their next exchange."""

    fit: Fit
    exact: bool  # whether only remedies that keep the bits may be used
    count: int = 0
    _last_tries: set[str] = field(default_factory=set)

    def halve(self, name: str, failed: int) -> bool:
        """Work on `failed` rows at a time has run out of memory. Returns whether to try again."""
        free_memory()
        if failed > 1 and not self.exact:
            self.fit.limits[name] = failed // 2
        elif name in self._last_tries:
            return False
        else:
            self._last_tries.add(name)  # a cache may have been in the way
        self.count += 1
        return True

    def succeeded(self, name: str) -> None:
        self._last_tries.discard(name)


def is_out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )


def free_memory() -> None:
    """Call it outside the `except` block, whose traceback holds the failed pass's tensors."""
    gc.collect()
    if torch.accelerator.is_available():
        torch.accelerator.empty_cache()
