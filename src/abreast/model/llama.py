"""A leaner block for Llama and its kin, on the model's own weights. The probe holds it to the model's own.

It fuses the element-wise work. In the last block it computes only the tokens whose outputs are read. While decoding,
it joins the query, key and value products into one, and the gate and up products into another.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from abreast.model import attention, blocks, products
from abreast.model.elementwise import rms_norm, rotate

_FAMILY = {f"{name}DecoderLayer" for name in ("Llama", "Mistral", "Qwen2", "Qwen3")}
_Projection = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def fits(model: nn.Module) -> bool:
    found = blocks.of(model)
    return bool(found) and all(
        any(kind.__name__ in _FAMILY and kind.forward is type(block).forward for kind in _own_classes(block))
        for block in found
    )


def leaner(model: nn.Module, joined: torch.dtype | None) -> dict[nn.Module, blocks.Forward]:
    """A new forward for each block that nobody has hooked into. With `joined`, weights are copied in that type."""
    found: list[Any] = blocks.of(model)
    return {
        block: _Block(block, last=block is found[-1], joined=joined)
        for block in found
        if "forward" not in vars(block) and blocks.untouched(block.self_attn) and blocks.untouched(block.mlp)
    }


class _Block:
    def __init__(self, block: Any, *, last: bool, joined: torch.dtype | None) -> None:
        self._attention, self._last = block.self_attn, last
        own, mlp = block.self_attn, block.mlp
        self._qkv = _projection([own.q_proj, own.k_proj, own.v_proj], joined)
        self._gate_up = _projection([mlp.gate_proj, mlp.up_proj], joined)
        self._out, self._activation, self._down = own.o_proj, mlp.act_fn, mlp.down_proj
        self._before, self._between = _norm(block.input_layernorm), _norm(block.post_attention_layernorm)
        self._head_norms = [_norm(getattr(own, name, None)) for name in ("q_norm", "k_norm")]

    def __call__(
        self,
        hidden: torch.Tensor,
        *,
        attention_mask: Any,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        abreast_view: attention.View,
        abreast_read: torch.Tensor | None = None,
        **_: Any,
    ) -> torch.Tensor:
        mixed = self._attend(self._before(hidden), attention_mask, position_embeddings, abreast_view)
        if not self._last or abreast_read is None:
            return self._finish(hidden, mixed)
        read = self._finish(hidden.index_select(1, abreast_read), mixed.index_select(1, abreast_read))
        return hidden.to(read.dtype).index_copy(1, abreast_read, read)

    def _attend(self, normed: torch.Tensor, mask: Any, angles: Sequence[torch.Tensor], view: Any) -> torch.Tensor:
        layer, (cos, sin) = self._attention, (part.unsqueeze(2) for part in angles)
        *turned, value = (part.unflatten(-1, (-1, layer.head_dim)) for part in self._qkv(normed))
        query, key = (rotate(norm(part), cos, sin) for norm, part in zip(self._head_norms, turned, strict=True))
        heads = (part.transpose(1, 2) for part in (query, key, value))
        dropout = layer.attention_dropout if layer.training else 0.0
        mixed, _ = attention.attend(layer, *heads, mask, abreast_view=view, scaling=layer.scaling, dropout=dropout)
        return mixed.flatten(2)

    def _finish(self, hidden: torch.Tensor, mixed: torch.Tensor) -> torch.Tensor:
        hidden = hidden + self._out(mixed)
        gate, up = self._gate_up(self._between(hidden))
        return hidden + self._down(self._activation(gate) * up)


def _own_classes(block: nn.Module) -> list[Any]:
    """Sharding gives a block a new class on top of its own."""
    return [kind for kind in type(block).__mro__ if kind.__module__.startswith("transformers.models.")]


def _norm(module: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    if module is None:
        return lambda inputs: inputs
    plain = type(module).__module__.startswith("transformers.models.") and blocks.untouched(module)
    return functools.partial(_fused_norm, module) if plain else module


def _fused_norm(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    weight = module.weight
    return rms_norm(inputs, weight, module.variance_epsilon) if weight.dtype == inputs.dtype else module(inputs)


def _projection(layers: list[Any], joined: torch.dtype | None) -> _Projection:
    # As in `products.for_decoding`, only trained weights are copied.
    plain = all(type(layer) is nn.Linear and layer.weight.requires_grad and blocks.untouched(layer) for layer in layers)
    if not (joined and plain):
        return lambda inputs: [layer(inputs) for layer in layers]
    together, widths = products.prepared(layers, joined), [layer.out_features for layer in layers]
    return lambda inputs: together(inputs).split(widths, -1)
