"""Copies of linear layers' weights for decoding: cast, concatenated and with any adapter merged, once for all tokens.

Autocast has a cache of its own, but another thread may empty that under a CUDA graph.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from abreast.model.dtypes import dither
from abreast.model.kernels.linear import suits_onednn
from abreast.model.kernels.projections import Projection

_PREPACKED_BATCH_SIZE = 16  # prepacked weights serve any other batch size too


class DecodingWeights:
    """A trained weight has no gradient now, which leaves room for its copy. Others need `copies_frozen`."""

    def __init__(self, *, copies_frozen: bool = False) -> None:
        self._copies_frozen = copies_frozen
        self._copies: dict[tuple[tuple[Projection, ...], torch.dtype], _Copy | None] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies.values() if copy)

    def product(
        self, layers: Sequence[Projection], dtype: torch.dtype, *, sharded: bool = False
    ) -> Callable[[Tensor], Sequence[Tensor]] | None:
        """What gives each layer's output in one product, or None if they run as they are.

        A `sharded` model has room only for the copies that its products could not do without.
        """
        key = tuple(layers), dtype
        if key not in self._copies:
            weights = [layer.base.weight for layer in layers]
            has_room = all(weight.requires_grad for weight in weights) or (self._copies_frozen and not sharded)
            needs_cast = weights[0].dtype != dtype
            gains = len(layers) > 1 or layers[0].lora or suits_onednn(weights[0])
            self._copies[key] = _Copy(layers, dtype) if has_room and (needs_cast or (gains and not sharded)) else None
        return self._copies[key]

    def refresh(self) -> None:
        """Copy a GPU's weights again, to the same addresses, so that CUDA graphs that read them still hold."""
        for copy in self._copies.values():
            if copy:
                copy.fill()


class _Copy:
    def __init__(self, layers: Sequence[Projection], dtype: torch.dtype) -> None:
        self._layers, self._sizes = layers, [layer.out_features for layer in layers]
        base = layers[0].base
        self._weight = torch.empty(sum(self._sizes), base.in_features, dtype=dtype, device=base.weight.device)
        has_bias = any(layer.base.bias is not None for layer in layers)
        self._bias = self._weight.new_zeros(len(self._weight)) if has_bias else None
        self.nbytes = self._weight.nbytes
        self.fill()
        if suits_onednn(self._weight):
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, _PREPACKED_BATCH_SIZE)

    def __call__(self, inputs: Tensor) -> Sequence[Tensor]:
        inputs = inputs.to(self._weight.dtype)
        if self._weight.is_mkldnn:
            output = torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")
        else:
            output = nn.functional.linear(inputs, self._weight, self._bias)
        return output.split(self._sizes, -1) if len(self._sizes) > 1 else [output]

    @torch.no_grad()
    def fill(self) -> None:
        for index, layer in enumerate(self._layers):
            weight, bias, lora_a, lora_b = layer.weights()
            if lora_a is not None and lora_b is not None:
                with torch.autocast(weight.device.type, enabled=False):
                    weight = layer.unpack(weight, torch.float32).addmm(
                        lora_b.float(), lora_a.float(), alpha=layer.scale
                    )
                weight = dither(weight) if self._weight.dtype == torch.bfloat16 else weight
            elif layer.is_4bit:
                weight = layer.unpack(weight, self._weight.dtype)
            self._weight.split(self._sizes)[index].copy_(weight)
            if self._bias is not None and bias is not None:
                self._bias.split(self._sizes)[index].copy_(bias)
