"""Copies of linear layers' weights for decoding. A trained weight has no gradient then, which leaves room for one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from abreast.model.kernels.linear import suits_onednn

Product = Callable[[Tensor], Tensor]
_PREPACKED_BATCH_SIZE = 16  # prepacked weights serve any other batch size too


class DecodingWeights:
    """Casts, concatenates and prepacks each weight once, for all tokens.

    Autocast has a cache of its own, but another thread may empty that under a CUDA graph.
    """

    def __init__(self) -> None:
        self._products: dict[tuple[tuple[nn.Module, ...], torch.dtype], Product | None] = {}

    def product(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> Product | None:
        """The layers as one product in `dtype`, with their outputs concatenated. None if they must run as they are."""
        key = tuple(layers), dtype
        if key not in self._products:
            plain = [layer for layer in layers if type(layer) is nn.Linear and layer.weight.requires_grad]
            self._products[key] = prepack(plain, dtype) if len(plain) == len(layers) else None
        return self._products[key]


def prepack(layers: Sequence[nn.Linear], dtype: torch.dtype) -> Product:
    weight = _concat([layer.weight for layer in layers], dtype)
    bias = None if layers[0].bias is None else _concat([layer.bias for layer in layers], dtype)
    if not suits_onednn(weight):
        return lambda inputs: nn.functional.linear(inputs.to(dtype), weight, bias)
    prepacked = torch.ops.mkldnn._reorder_linear_weight(weight, _PREPACKED_BATCH_SIZE)
    out_features = len(weight)

    def forward(inputs: Tensor) -> Tensor:
        if not inputs.numel():
            return inputs.new_empty(*inputs.shape[:-1], out_features)
        return torch.ops.mkldnn._linear_pointwise.default(inputs.to(dtype), prepacked, bias, "none", [], "")

    return forward


def _concat(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    weights = [weight.detach().to(dtype) for weight in weights]
    return weights[0] if len(weights) == 1 else torch.cat(weights)
