"""A copy of a model without its weights, to be filled when a sharded model is needed whole."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from abreast.model import blocks
from abreast.model.loading import has_adapter
from abreast.model.network import Network

N = TypeVar("N", bound=Network)
Fetch = Callable[[torch.Tensor, torch.dtype | None], torch.Tensor]


class Shell:
    """Make it before the model is sharded. It shares the model's configs, so that later changes to them hold."""

    def __init__(self, model: Any) -> None:
        kept = [getattr(part, name, None) for part in model.modules() for name in ("config", "generation_config")]
        empty = {id(weight): _empty(weight) for weight in model.parameters()}
        self.model = copy.deepcopy(model, {**empty, **{id(config): config for config in kept if config is not None}})

    def fill(self, source: nn.Module, fetch: Fetch, products_in: torch.dtype = torch.float32) -> None:
        """`fetch` makes a weight of the `source` whole. The blocks' matrices may come as narrow as they are used."""
        matrices = {m.weight for block in blocks.of(source) for m in block.modules() if isinstance(m, nn.Linear)}
        fetched: dict[torch.Tensor, nn.Parameter] = {}
        for name, weight in source.named_parameters(remove_duplicate=False):
            if weight not in fetched:
                narrow = products_in if weight in matrices and weight.element_size() > products_in.itemsize else None
                fetched[weight] = nn.Parameter(fetch(weight, narrow), weight.requires_grad)
            self._set(name, fetched[weight])
        for name, buffer in source.named_buffers(remove_duplicate=False):
            self._set(name, buffer)

    def fill_to_save(self, source: nn.Module, fetch: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """An adapter is saved without its base's blocks, so those stay empty."""
        inner = {weight for block in blocks.of(source) for weight in block.parameters()} if has_adapter(source) else ()
        self.fill(source, lambda w, _: _empty(w) if w in inner and not w.requires_grad else fetch(w))

    def empty(self) -> None:
        for name, weight in list(self.model.named_parameters(remove_duplicate=False)):
            self._set(name, _empty(weight))

    @contextmanager
    def emptied_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.empty()

    def network(self, original: N) -> N:
        """The same way of running the copy."""
        return moved(original, self.model)

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        owner, _, own_name = name.rpartition(".")
        setattr(self.model.get_submodule(owner), own_name, tensor)


def moved(network: Any, model: Any) -> Any:
    """The network on another model of the same build. A `model` of None leaves names, which can be sent."""
    head = getattr(network, "head", None)
    if head is None or head.linear is None:
        return dataclasses.replace(network, model=model)
    name = head.linear
    if not isinstance(name, str):
        name = next(name for name, module in network.model.named_modules() if module is head.linear)
    linear = name if model is None else model.get_submodule(name)
    return dataclasses.replace(network, model=model, head=dataclasses.replace(head, linear=linear))


def _empty(weight: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), weight.requires_grad)
