"""A fused block for Llama and its relatives, on the model's own weights. The probe compares it with the model's own.

Its norms and rotary embeddings take half the passes over memory that autograd would make. The last block computes only
the tokens whose outputs are read. While decoding, the query, key and value projections are one product, and the gate
and up projections another.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from abreast.model.attention import AttentionView, packed_attention
from abreast.model.introspection import find_blocks, has_custom_forward, is_unmodified
from abreast.model.kernels import AutogradContext, Forwards
from abreast.model.kernels.decoding import DecodingWeights

if TYPE_CHECKING:
    from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

_BLOCK_CLASSES = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}


def can_fuse_blocks(model: nn.Module) -> bool:
    blocks = find_blocks(model)
    return bool(blocks) and all(map(_is_llama_block, blocks))


def fused_block_forwards(model: nn.Module, dtype: torch.dtype, decode: DecodingWeights | None) -> Forwards:
    """A forward for each block that the user has not modified. With `decode`, projections are merged.

    The model must have passed `can_fuse_blocks`. That is not asked again, since FSDP2 changes the blocks' class.
    """
    blocks = cast("list[LlamaDecoderLayer]", find_blocks(model))
    return {
        block: _FusedBlock(block, is_last=block is blocks[-1], dtype=dtype, decode=decode)
        for block in blocks
        if not has_custom_forward(block) and is_unmodified(block.self_attn) and is_unmodified(block.mlp)
    }


def _is_llama_block(block: nn.Module) -> bool:
    """Whether it has one of those classes, or a subclass with the same forward."""
    return any(
        _is_from_transformers(cls) and cls.__name__ in _BLOCK_CLASSES and cls.forward is type(block).forward
        for cls in type(block).__mro__
        if issubclass(cls, nn.Module)
    )


def _is_from_transformers(cls: type) -> bool:
    return cls.__module__.startswith("transformers.models.")


class _FusedBlock:
    def __init__(
        self, block: "LlamaDecoderLayer", *, is_last: bool, dtype: torch.dtype, decode: DecodingWeights | None
    ) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._attention, self._is_last = attention, is_last
        self._input_norm = _fuse_norm(block.input_layernorm)
        self._qkv_proj = _merge_projections([attention.q_proj, attention.k_proj, attention.v_proj], dtype, decode)
        self._q_norm = _fuse_norm(getattr(attention, "q_norm", None))
        self._k_norm = _fuse_norm(getattr(attention, "k_norm", None))
        self._o_proj = attention.o_proj
        self._post_attention_norm = _fuse_norm(block.post_attention_layernorm)
        self._gate_up_proj = _merge_projections([mlp.gate_proj, mlp.up_proj], dtype, decode)
        self._activation, self._down_proj = mlp.act_fn, mlp.down_proj

    def __call__(
        self,
        hidden: Tensor,
        *,
        attention_mask: object,
        position_embeddings: tuple[Tensor, Tensor],
        abreast_view: AttentionView,
        abreast_output_indices: Tensor | None = None,
        **_: object,
    ) -> Tensor:
        """[1, token, hidden] in and out. The last block's output is right only at `abreast_output_indices`."""
        attended = self._attend(self._input_norm(hidden), attention_mask, position_embeddings, abreast_view)
        indices = abreast_output_indices
        if not self._is_last or indices is None:
            return self._after_attention(hidden, attended)
        output = self._after_attention(hidden.index_select(1, indices), attended.index_select(1, indices))
        return hidden.to(output.dtype).index_copy(1, indices, output)

    def _attend(
        self, hidden: Tensor, mask: object, position_embeddings: tuple[Tensor, Tensor], view: AttentionView
    ) -> Tensor:
        layer = self._attention
        cos, sin = (part.unsqueeze(2) for part in position_embeddings)
        query, key, value = (part.unflatten(-1, (-1, layer.head_dim)) for part in self._qkv_proj(hidden))
        query = apply_rotary(self._q_norm(query), cos, sin)
        key = apply_rotary(self._k_norm(key), cos, sin)
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        dropout = layer.attention_dropout if layer.training else 0.0
        output, _ = packed_attention(
            layer, query, key, value, mask, abreast_view=view, scaling=layer.scaling, dropout=dropout
        )
        return output.flatten(2)

    def _after_attention(self, residual: Tensor, attended: Tensor) -> Tensor:
        hidden = residual + self._o_proj(attended)
        gate, up = self._gate_up_proj(self._post_attention_norm(hidden))
        return hidden + self._down_proj(self._activation(gate) * up)


def _merge_projections(
    layers: list[nn.Linear], dtype: torch.dtype, decode: DecodingWeights | None
) -> Callable[[Tensor], Sequence[Tensor]]:
    """A function that gives each layer's output."""
    merged = decode.product(layers, dtype) if decode and all(map(is_unmodified, layers)) else None
    if merged is None:
        return lambda inputs: [layer(inputs) for layer in layers]
    sizes = [layer.out_features for layer in layers]
    return lambda inputs: merged(inputs).split(sizes, -1)


def _fuse_norm(norm: "LlamaRMSNorm | None") -> Callable[[Tensor], Tensor]:
    if norm is None:
        return lambda inputs: inputs
    if _is_from_transformers(type(norm)) and is_unmodified(norm):
        return functools.partial(_norm_forward, norm)
    return norm


def _norm_forward(norm: "LlamaRMSNorm", inputs: Tensor) -> Tensor:
    weight = norm.weight
    return rms_norm(inputs, weight, norm.variance_epsilon) if weight.dtype == inputs.dtype else norm(inputs)


def rms_norm(inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
    """torch's `rms_norm` over the last dimension. torch fuses it on GPUs only."""
    if not (inputs.is_cpu and inputs.dtype == torch.float32):
        return nn.functional.rms_norm(inputs, weight.shape, weight, eps)
    if torch.is_grad_enabled():
        return _RMSNorm.apply(inputs, weight, eps)
    # The same steps as with gradients, so that a policy and its reference round alike.
    normalized, _ = _normalize(inputs, eps)
    return normalized.mul_(weight)


def _normalize(inputs: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    sum_of_squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
    inverse_rms = sum_of_squares.div_(inputs.shape[-1]).add_(eps).rsqrt_()
    return inputs * inverse_rms, inverse_rms


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, inputs: Tensor, weight: Tensor, eps: float) -> Tensor:
        normalized, inverse_rms = _normalize(inputs, eps)
        ctx.save_for_backward(normalized, inverse_rms, weight)
        return normalized * weight

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        normalized, inverse_rms, weight = ctx.saved_tensors
        product = grad_output * normalized
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        projection = (product @ weight)[..., None]
        grad_input = torch.mul(grad_output, weight, out=product)  # reuses its memory
        grad_input.addcmul_(normalized, projection, value=-1 / len(weight))
        return grad_input.mul_(inverse_rms), grad_weight, None


def apply_rotary(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embeddings for [..., head_dim], where a head's first half pairs with its second."""
    return _Rotary.apply(heads, cos, sin) if torch.is_grad_enabled() else _rotate(heads, cos, sin, direction=1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, *, direction: int) -> Tensor:
    output = heads * cos
    first_half, second_half = heads.chunk(2, -1)
    first_output, second_output = output.chunk(2, -1)
    sin, _ = sin.chunk(2, -1)  # its halves are equal
    first_output.addcmul_(second_half, sin, value=-direction)
    second_output.addcmul_(first_half, sin, value=direction)
    return output


class _Rotary(torch.autograd.Function):
    """Its gradient is the same rotation the other way."""

    @staticmethod
    def forward(ctx: AutogradContext, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(heads, cos, sin, direction=1)

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_outputs[0], cos, sin, direction=-1), None, None
