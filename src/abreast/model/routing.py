"""Which experts a mixture's routers choose: recorded while sampling, and compared or replayed in training.

A router keeps its own forward. Only its `topk` over the experts is watched, and under replay gives the recorded experts
with their present scores. So the router weighs them as it would its own choice, and gets its gradient.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from abreast.model.introspection import find_blocks
from abreast.model.kernels import Forward, Forwards
from abreast.model.kernels.anatomy import names_used

FREE = -1  # in place of an expert, at a token for which none was recorded


def find_routers(model: PreTrainedModel) -> dict[nn.Module, int]:
    """Each mixture's router, and its number of experts. Empty unless every mixture has one that chooses by `topk`."""
    routers = {}
    for module in model.get_decoder().modules():
        if isinstance(experts := getattr(module, "experts", None), nn.Module):
            parts = (getattr(module, name, None) for name in ("gate", "router"))
            inner = (inner for part in parts if isinstance(part, nn.Module) for inner in part.modules())
            router = next((candidate for candidate in inner if "topk" in names_used(candidate)), None)
            if router is None or not hasattr(experts, "num_experts"):
                return {}
            routers[router] = cast(int, experts.num_experts)
    return routers


class Choices:
    """The routing of one pass, which its blocks get as `abreast_choices`.

    `replayed` is [token, layer, k]: the experts to take in place of the routers' own choice, except where it is `FREE`.
    """

    def __init__(self, replayed: Tensor | None = None) -> None:
        self.replayed = replayed
        self.by_layer: dict[int, Tensor] = {}

    @property
    def own(self) -> Tensor:
        """[token, layer, k]: what the routers chose, or would have."""
        return torch.stack([*self.by_layer.values()], 1)


def mismatch(experts: Tensor, others: Tensor) -> Tensor:
    """[token]: the share of layers in which two of [token, layer, k] have other experts, in whatever order."""
    return (experts.sort().values != others.sort().values).any(-1).float().mean(-1)


def routing_forwards(model: PreTrainedModel) -> Forwards:
    """Forwards around the present ones. A block tells its router of the pass, so that holds when it is recomputed."""
    current = _Current()
    routers = {
        router: functools.partial(current.route, router.forward, layer, num_experts)
        for layer, (router, num_experts) in enumerate(find_routers(model).items())
    }
    return {**routers, **{block: functools.partial(current.enter, block.forward) for block in find_blocks(model)}}


@dataclass
class _Current:
    choices: Choices | None = None

    def enter(
        self, forward: Forward, /, *args: object, abreast_choices: Choices | None = None, **kwargs: object
    ) -> object:
        self.choices = abreast_choices
        try:
            return forward(*args, **kwargs)
        finally:
            self.choices = None

    def route(self, forward: Forward, layer: int, num_experts: int, /, *args: object, **kwargs: object) -> object:
        if self.choices is None:
            return forward(*args, **kwargs)
        with _WatchTopK(self.choices, layer, num_experts):
            return forward(*args, **kwargs)


class _WatchTopK(TorchFunctionMode):
    def __init__(self, choices: Choices, layer: int, num_experts: int) -> None:
        super().__init__()
        self._choices, self._layer, self._num_experts = choices, layer, num_experts

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Tensor, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = function(*args, **(kwargs or {}))
        # A router may first choose among groups of experts.
        if not (isinstance(result, torch.return_types.topk) and args[0].shape[1:] == (self._num_experts,)):
            return result
        own = self._choices.by_layer[self._layer] = result.indices
        if self._choices.replayed is None:
            return result
        replayed = self._choices.replayed[:, self._layer]
        experts = torch.where(replayed == FREE, own, replayed)
        return torch.return_types.topk((args[0].gather(1, experts), experts))
