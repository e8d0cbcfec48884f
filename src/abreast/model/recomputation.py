"""Activation checkpointing: which blocks of a pass keep only their input, and run again in the backward pass.

The choice changes no number. Nor does it change a collective: only a block's `forward` runs again, and an engine's
hooks lie outside that. So each rank chooses for itself, for each pass.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from abreast.model.kernels import Forward, Forwards
from abreast.model.offloading import Offloader


@dataclass
class Budget:
    """Lets a pass's last blocks keep their activations, as many as fit. Those are freed before any block runs again.

    The device is asked before each block, so whatever else it holds counts, and a low estimate is corrected.

    Attributes:
        spare: The bytes that may still be allocated.
        reserve: The bytes that must be left when the forward pass ends.
        block_bytes: What one block keeps, by the estimate, or the most that one has been seen to.
        blocks_left: The blocks that have yet to run.
    """

    spare: Callable[[], int]
    reserve: int
    block_bytes: int
    blocks_left: int
    _spare_before: int | None = None

    def next_block_fits(self) -> bool:
        """Whether it and all that follow can keep their activations. Call it once before each block."""
        spare = self.spare()
        if self._spare_before is not None:
            self.block_bytes = max(self.block_bytes, self._spare_before - spare)
        needed = self.reserve + max(self.blocks_left, 1) * self.block_bytes
        self._spare_before, self.blocks_left = spare, self.blocks_left - 1
        return needed <= spare


def recomputing_forwards(blocks: list[nn.Module], budget: Budget | None, *, offload: bool) -> Forwards:
    """Forwards for one pass, in which each of `blocks` is recomputed unless it fits the `budget`."""
    offloader = Offloader() if offload else None
    return {block: functools.partial(_forward, block.forward, budget, offloader) for block in blocks}


def _forward(
    forward: Forward, budget: Budget | None, offloader: Offloader | None, /, *args: object, **kwargs: object
) -> object:
    if budget and budget.next_block_fits():
        return forward(*args, **kwargs)
    # transformers' own activation checkpointing needs training mode, which would turn dropout on with it.
    if not (offloader and args and isinstance(hidden := args[0], Tensor) and hidden.is_contiguous()):
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)
    others = args[1:]
    with offloader.offloading(hidden):
        return checkpoint(lambda hidden: forward(hidden, *others, **kwargs), hidden, use_reentrant=False)
