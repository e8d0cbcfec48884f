"""An unsharded copy of a sharded model: empty, whole, or streamed, so that it holds one block at a time."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from abreast.model import blocks
from abreast.model.loading import saves_adapter
from abreast.model.network import Network

N = TypeVar("N", bound=Network)
Fetch = Callable[[str], torch.Tensor]  # gives the whole weight or buffer of that name
_LOADER = "abreast_loader"


def tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Weights and buffers by name. A tied one has only its first."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def is_streamed(model: nn.Module) -> bool:
    return any(hasattr(block, _LOADER) for block in blocks.of(model))


def loaded(module: nn.Module) -> AbstractContextManager[None]:
    """Inside, a block of a streamed model has its weights. Any other module has them anyway."""
    return getattr(module, _LOADER, nullcontext)()


class Shell:
    """Make it before the model is sharded. It shares the model's configs, so that later changes to them hold."""

    def __init__(self, source: Any) -> None:
        kept = [getattr(part, name, None) for part in source.modules() for name in ("config", "generation_config")]
        empty = {id(weight): nn.Parameter(weight.detach().to("meta"), False) for weight in source.parameters()}
        self.model = copy.deepcopy(source, {**empty, **{id(config): config for config in kept if config is not None}})
        self._source, self._streaming = source, ExitStack()
        first_names = {tensor: name for name, tensor in tensors(self.model).items()}
        self._aliases: dict[str, list[str]] = {name: [] for name in first_names.values()}
        for named in (self.model.named_parameters, self.model.named_buffers):
            for name, tensor in named(remove_duplicate=False):
                self._aliases[first_names[tensor]].append(name)

    def fill(self, fetch: Fetch) -> None:
        self.empty()
        for name in self._aliases:
            self._set(name, fetch(name))

    def stream(self, fetch: Fetch, later: Fetch | None = None) -> None:
        """Fill all but the `streamed` weights. A block gets those from `later` while it runs, or is `loaded`."""
        self.empty()
        by_block = self.streamed()
        skipped = {name for names in by_block.values() for name in names}
        for name in self._aliases:
            if name not in skipped:
                self._set(name, fetch(name))
        for block, names in by_block.items():
            setattr(block, _LOADER, functools.partial(self._loading, names, later or fetch))
            self._streaming.callback(delattr, block, _LOADER)
            self._load_while_running(block)

    def streamed(self) -> dict[nn.Module, list[str]]:
        """The names of each block's weights. An adapter's are left out, since it is small and is saved whole."""
        adapter = {name for name, weight in self._source.named_parameters() if weight.requires_grad}
        adapter = adapter if saves_adapter(self._source) else set()
        names = {weight: name for name, weight in self.model.named_parameters() if name not in adapter}
        return {block: [names[w] for w in block.parameters() if w in names] for block in blocks.of(self.model)}

    def empty(self) -> None:
        self._streaming.close()
        self._drop([name for name, _ in self.model.named_parameters()])

    @contextmanager
    def emptied_after(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.empty()

    def network(self, original: N) -> N:
        """The same way of running the copy."""
        return moved(original, self.model)

    def _load_while_running(self, block: nn.Module) -> None:
        held = ExitStack()
        self._streaming.enter_context(block.register_forward_pre_hook(lambda *_: held.enter_context(loaded(block))))
        self._streaming.enter_context(block.register_forward_hook(lambda *_: held.close(), always_call=True))

    @contextmanager
    def _loading(self, names: list[str], fetch: Fetch) -> Iterator[None]:
        try:
            for name in names:
                weight = fetch(name).to(self._source.get_parameter(name).dtype)
                self._set(name, weight, frozen=True)  # autocast would keep its copy of a trained one
            yield
        finally:
            self._drop(names)

    def _drop(self, names: list[str]) -> None:
        for name in names:
            own = self._source.get_parameter(name)
            self._set(name, torch.empty(own.shape, dtype=own.dtype, device="meta"))

    def _set(self, name: str, tensor: torch.Tensor, *, frozen: bool = False) -> None:
        if isinstance(getattr(*self._place(name)), nn.Parameter):
            tensor = nn.Parameter(tensor, self._source.get_parameter(name).requires_grad and not frozen)
        for alias in self._aliases[name]:
            setattr(*self._place(alias), tensor)

    def _place(self, name: str) -> tuple[nn.Module, str]:
        owner, _, attribute = name.rpartition(".")
        return self.model.get_submodule(owner), attribute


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
