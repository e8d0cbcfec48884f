"""The rows in flight, and the step that gives each its next logits."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from abreast.data.sample import common_length
from abreast.data.stems import LEAST_SHARED
from abreast.model.policy import Policy
from abreast.model.tree import Prefix
from abreast.rollout import graphs
from abreast.rollout.cache import DecodeView, Shape, Shelf
from abreast.rollout.sampling import Sequence

T = TypeVar("T")
_REMEMBERED = 16  # groups in flight with which a new prompt is compared
# The rest is for the shelves' spare room, a prompt's activations and the logits.
_SHARE_OF_FREE_MEMORY = 0.4


class _Group(NamedTuple):
    """Drafts that began alike. All but the last of the tokens they then had are `stored`: a row decodes that one."""

    drafts: list[Sequence]
    stored: np.ndarray


class Decoder:
    """Use it inside `policy.running`. Rows are in the order of their slots, and gain `longest` tokens at most."""

    def __init__(self, policy: Policy, most_rows: int, longest: int) -> None:
        self.rows: list[Sequence] = []
        self._policy, self._most_rows, self._longest = policy, most_rows, longest
        self._groups: list[_Group] = []
        self._prompts, self._own = Shelf(), Shelf()
        self._free = _free_bytes(policy.device) * _SHARE_OF_FREE_MEMORY
        self._graphs = graphs.Graphs(policy.model, policy.dtype) if graphs.available(policy.device) else None

    def has_room(self, group: list[Sequence]) -> bool:
        """Whether the group may join, and all rows then grow to their full length. The first always may."""
        rows = len(self.rows) + len(group)
        if not self.rows or rows > self._most_rows:
            return not self.rows
        prompt = max(len(_text(group[0])), *(len(other.stored) for other in self._groups))
        held = (tensor[0, :, :1] for pair in self._prompts.layers.values() for tensor in pair)
        per_token = sum(tensor.nbytes for tensor in held) if self._free < math.inf else 0
        return (rows * self._longest + (len(self._groups) + 1) * prompt) * per_token <= self._free

    def admit(self, group: list[Sequence], past: Prefix | None = None) -> None:
        """Take in drafts that have the same tokens so far. What `past` or another prompt holds is reused."""
        stored = _text(group[0])[:-1]
        known = past.first(min(past.length, len(stored))) if past else self._shared_start(stored)
        whole = self._policy.prefix(stored, known) if len(stored) > (known.length if known else 0) else known
        self._groups.append(_Group(list(group), stored))
        self.rows += group
        for layer, computed in whole.layers.items() if whole else ():
            shelved = self._prompts.view(layer, computed, len(self._groups), len(stored))
            for target, source in zip(shelved, computed, strict=True):
                target[-1] = source[0]

    def step(self) -> torch.Tensor:
        """The logits after each row's last token. They are valid until the next step."""
        seat = {row: (slot, n) for slot, group in enumerate(self._groups) for n, row in enumerate(group.drafts)}
        slots, seats = np.array([seat[row] for row in self.rows]).T
        stored = np.array([len(group.stored) for group in self._groups])[slots]
        ages = np.array([len(row.prompt) + len(row.tokens) - 1 for row in self.rows]) - stored
        last = [row.tokens[-1] if row.tokens else row.prompt[-1] for row in self.rows]
        shape = Shape(len(self.rows), len(self._groups), int(seats.max()) + 1, int(stored.max()), int(ages.max()) + 1)
        if self._graphs and self._graphs.working:
            shape = graphs.coarse(shape)
        table = np.zeros((4, shape.rows), np.int64)  # a row of zeros is harmless: it writes to a slot that is free
        table[:, : len(self.rows)] = last, slots * shape.seats + seats, stored, ages
        inputs = torch.from_numpy(table).to(self._policy.device, non_blocking=True)
        if not self._graphs:
            return self._logits(shape, inputs)
        logits = self._graphs.run(self._logits, shape, inputs, lambda: self._prompts.moves + self._own.moves)
        return logits[: len(self.rows)]

    def past(self, draft: Sequence) -> Prefix:
        """A copy of the keys and values of all its tokens but the last, which a step has just given it."""
        slot, group = next((slot, group) for slot, group in enumerate(self._groups) if draft in group.drafts)
        length = len(draft.prompt) + len(draft.tokens) - 1
        prompt = self._prompts.read(slot, len(group.stored))
        own = self._own.read(self.rows.index(draft), length - len(group.stored))
        joined = {layer: [torch.cat(pair, 2) for pair in zip(prompt[layer], own[layer], strict=True)] for layer in own}
        return Prefix(length, {layer: (keys, values) for layer, (keys, values) in joined.items()})

    def retire(self, leaves: Callable[[Sequence], bool]) -> None:
        if leaving := set(filter(leaves, self.rows)):
            for group in self._groups:
                group.drafts[:] = [draft for draft in group.drafts if draft not in leaving]
            _compact(self.rows, self._own, leaving.__contains__)
            _compact(self._groups, self._prompts, lambda group: not group.drafts)

    def _logits(self, shape: Shape, inputs: torch.Tensor) -> torch.Tensor:
        tokens, places, stored, ages = inputs
        view = DecodeView(self._prompts, self._own, shape, places, stored, ages)
        return self._policy.next_logits(tokens, stored + ages, view)

    def _shared_start(self, tokens: np.ndarray) -> Prefix | None:
        slots = range(len(self._groups))[-_REMEMBERED:]
        length, slot = max(((common_length(tokens, self._groups[slot].stored), slot) for slot in slots), default=(0, 0))
        return Prefix(length, self._prompts.read(slot, length)) if length >= LEAST_SHARED else None


def _text(draft: Sequence) -> np.ndarray:
    return np.concatenate([draft.prompt, np.array(draft.tokens, draft.prompt.dtype)])


def _free_bytes(device: torch.device) -> float:
    """Where results must be the same bit for bit, what happens to be free may not decide which rows go together."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return math.inf
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _compact(items: list[T], shelf: Shelf, leaves: Callable[[T], bool]) -> None:
    """Fill the slots of those that leave from the end, so that the rest stay where they are."""
    leaving = [leaves(item) for item in items]
    kept = leaving.count(False)
    holes = [slot for slot in range(kept) if leaving[slot]]
    movers = [slot for slot in range(kept, len(items)) if not leaving[slot]]
    if holes:
        shelf.copy(movers, holes)
    for hole, mover in zip(holes, movers, strict=True):
        items[hole] = items[mover]
    del items[kept:]
