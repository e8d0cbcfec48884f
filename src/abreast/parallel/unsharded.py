"""An unsharded copy of a model that FSDP2 has sharded, which one rank can run or save by itself."""

import copy
import dataclasses
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.model.introspection import find_blocks, saves_adapter
from abreast.model.network import Policy
from abreast.model.streaming import BLOCK_LOADER, Fetch, loaded
from abreast.parallel.engine import N


class UnshardedCopy:
    """It is empty, full, or streamed, when it holds one block at a time.

    Make it before `source` is sharded. It shares the source's configs, so that later changes to them apply to both.
    """

    def __init__(self, source: PreTrainedModel) -> None:
        memo: dict[int, object] = {
            id(weight): nn.Parameter(weight.detach().to("meta"), requires_grad=False) for weight in source.parameters()
        }
        for module in source.modules():
            for attribute in ("config", "generation_config"):
                if (config := getattr(module, attribute, None)) is not None:
                    memo[id(config)] = config
        self.model = copy.deepcopy(source, memo)
        self._source = source
        self.source_weight: Fetch = source.get_parameter
        self._hooks = ExitStack()
        # A tied tensor has several names, and is known by the first.
        first_names = {tensor: name for name, tensor in named_tensors(self.model).items()}
        self._aliases: dict[str, list[str]] = {name: [] for name in first_names.values()}
        for name, tensor in named_tensors(self.model, remove_duplicate=False).items():
            self._aliases[first_names[tensor]].append(name)

    def fill(self, fetch: Fetch) -> None:
        self.close()
        for name in self._aliases:
            self._set(name, fetch(name))

    def stream(self, fetch: Fetch, fetch_later: Fetch | None = None) -> None:
        """Fill all but the `streamed_weights`. A block fetches those while it runs, or is `loaded`."""
        self.close()
        by_block = self.streamed_weights()
        streamed = {name for names in by_block.values() for name in names}
        for name in self._aliases:
            if name not in streamed:
                self._set(name, fetch(name))
        for block, names in by_block.items():
            setattr(block, BLOCK_LOADER, functools.partial(self._loading, names, fetch_later or fetch))
            self._hooks.callback(delattr, block, BLOCK_LOADER)
            self._load_during_forward(block)

    def streamed_weights(self) -> dict[nn.Module, list[str]]:
        """The names of each block's weights. An adapter's are left out, since it is small and is saved whole."""
        trainable = {name for name, weight in self._source.named_parameters() if weight.requires_grad}
        adapter = trainable if saves_adapter(self._source) else set()
        names = {weight: name for name, weight in self.model.named_parameters() if name not in adapter}
        return {
            block: [names[weight] for weight in block.parameters() if weight in names]
            for block in find_blocks(self.model)
        }

    def close(self) -> None:
        """Free all weights. The copy can be filled again."""
        self._hooks.close()
        self._free([name for name, _ in self.model.named_parameters()])

    def network_like(self, network: N) -> N:
        """A network that runs this copy as `network` runs the source."""
        return NetworkSpec(network).bind(self.model)

    def _load_during_forward(self, block: nn.Module) -> None:
        stack = ExitStack()
        self._hooks.enter_context(block.register_forward_pre_hook(lambda *_: stack.enter_context(loaded(block))))
        self._hooks.enter_context(block.register_forward_hook(lambda *_: stack.close(), always_call=True))

    @contextmanager
    def _loading(self, names: list[str], fetch: Fetch) -> Iterator[None]:
        try:
            for name in names:
                weight = fetch(name).to(self.source_weight(name).dtype)
                self._set(name, weight, frozen=True)  # autocast would cache its copy of a trainable weight
            yield
        finally:
            self._free(names)

    def _free(self, names: list[str]) -> None:
        for name in names:
            weight = self.source_weight(name)
            self._set(name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))

    def _set(self, name: str, tensor: Tensor, *, frozen: bool = False) -> None:
        if isinstance(getattr(*locate(self.model, name)), nn.Parameter):
            tensor = nn.Parameter(tensor, self.source_weight(name).requires_grad and not frozen)
        for alias in self._aliases[name]:
            setattr(*locate(self.model, alias), tensor)


class NetworkSpec(Generic[N]):
    """A network without its model. It can be sent to other ranks, and bound to any copy of that model."""

    def __init__(self, network: N) -> None:
        self._class = type(network)
        self._fields = {field.name: getattr(network, field.name) for field in dataclasses.fields(network)}
        del self._fields["model"]
        self._head_name: str | None = None
        if isinstance(network, Policy) and (linear := network.head.linear) is not None:
            self._head_name = next(name for name, module in network.model.named_modules() if module is linear)
            self._fields["head"] = dataclasses.replace(network.head, linear=None)

    def bind(self, model: PreTrainedModel) -> N:
        fields = dict(self._fields)
        if self._head_name is not None:
            fields["head"] = dataclasses.replace(fields["head"], linear=model.get_submodule(self._head_name))
        return self._class(model=model, **fields)


def named_tensors(module: nn.Module, prefix: str = "", *, remove_duplicate: bool = True) -> dict[str, Tensor]:
    """Weights and buffers by name."""
    weights = module.named_parameters(prefix, remove_duplicate=remove_duplicate)
    buffers = module.named_buffers(prefix, remove_duplicate=remove_duplicate)
    return dict([*weights, *buffers])


def locate(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that owns the tensor `name`, and the attribute that holds it."""
    owner, _, attribute = name.rpartition(".")
    return model.get_submodule(owner), attribute
