"""Linear layers, plain or in 4 bits and with or without LoRA, as one autograd function for all that share an input.

It casts their weights in one launch, adds each adapter's product to its base's in place, and sums the input's gradient
inside the products. A 4-bit weight is unpacked for one product at a time.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor, nn

from abreast.model.dtypes import autocast_dtype
from abreast.model.introspection import has_custom_forward, is_unmodified
from abreast.model.kernels import AutogradContext
from abreast.model.kernels.linear import add_linear, add_weight_grad, has_grad_hooks, linear, matmul_float32

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear

_LORA_CLASSES = {"peft.tuners.lora.layer.Linear", "peft.tuners.lora.bnb.Linear4bit"}
_FOUR_BIT_CLASS = "bitsandbytes.nn.modules.Linear4bit"


class Weights(NamedTuple):
    """A layer computes `inputs @ (weight + scale * lora_b @ lora_a).T + bias`."""

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None


class Projection(NamedTuple):
    """A linear layer, taken apart. It holds modules, since FSDP2 swaps their weights for each pass."""

    base: nn.Linear
    lora: tuple[nn.Linear, nn.Linear] | None = None
    scale: float = 1.0
    dropout: float = 0.0  # on the adapter's input

    @classmethod
    def of(cls, layer: nn.Module, dtype: torch.dtype) -> Self | None:
        """None if the layer must run its own forward, to compute in `dtype`. Hooks on the layer itself do not count."""
        if has_custom_forward(layer):
            return None
        if type(layer) is nn.Linear:
            return cls(layer) if type(layer.weight) is nn.Parameter or hasattr(layer.weight, "to_local") else None
        if _class_name(layer) == _FOUR_BIT_CLASS:
            state = getattr(layer.weight, "quant_state", None)
            is_readable = state is not None and not getattr(state, "packing_format_for_cpu", False)
            in_dtype = dtype != torch.float32 or layer.compute_dtype in (None, dtype)
            return cls(cast(nn.Linear, layer)) if is_readable and in_dtype else None
        return cls._of_lora(cast("LoraLinear", layer), dtype) if _class_name(layer) in _LORA_CLASSES else None

    @classmethod
    def _of_lora(cls, layer: "LoraLinear", dtype: torch.dtype) -> Self | None:
        names, base = [name for name in layer.active_adapters if name in layer.lora_A], cls.of(layer.base_layer, dtype)
        if not base or len(names) != 1 or layer.disable_adapters or layer.merged or names[0] in layer.lora_variant:
            return None
        down, up, dropout = (modules[names[0]] for modules in (layer.lora_A, layer.lora_B, layer.lora_dropout))
        if not (type(down) is nn.Linear and type(up) is nn.Linear and up.bias is None):
            return None
        if not all(map(is_unmodified, (base.base, down, up, dropout))):
            return None
        return cls(base.base, (down, up), layer.scaling[names[0]], getattr(dropout, "p", 0.0) * dropout.training)

    @property
    def is_4bit(self) -> bool:
        return type(self.base) is not nn.Linear

    @property
    def out_features(self) -> int:
        """Resizing a model's vocabulary may change a weight and not its layer's attribute."""
        return self.base.out_features if self.is_4bit else len(self.base.weight)

    def weights(self) -> Weights:
        lora_a, lora_b = (layer.weight for layer in self.lora) if self.lora else (None, None)
        return Weights(self.base.weight, self.base.bias, lora_a, lora_b)

    def unpack(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The base's `weight` as [out, in], in `dtype`."""
        if self.is_4bit:
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(weight.data, self.base.weight.quant_state)  # type: ignore[attr-defined]
        return weight.to(dtype)


def _class_name(layer: nn.Module) -> str:
    return f"{type(layer).__module__}.{type(layer).__name__}"


def project(layers: Sequence[Projection], inputs: Tensor, *, in_place: bool) -> list[Tensor]:
    """Each layer's output, in autocast's dtype. With `in_place`, the backward pass adds to each `grad` by itself."""
    rows, learns = inputs.reshape(-1, inputs.shape[-1]).to(autocast_dtype(inputs)), torch.is_grad_enabled()
    originals = [layer.weights() for layer in layers]
    dropped = [nn.functional.dropout(rows, layer.dropout) if layer.dropout else None for layer in layers]
    with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
        stacked, operands = _cast(originals, rows.dtype)
        pairs = [*zip(layers, operands, strict=True)]
        reduced = [
            None if own.lora_a is None else linear(rows if part is None else part, own.lora_a).mul_(layer.scale)
            for (layer, own), part in zip(pairs, dropped, strict=True)
        ]
        if learns:
            # Before the products: activation checkpointing stops at the last saved tensor, and so skips a block's last.
            with torch.enable_grad():
                nodes = _Project.apply(
                    layers, in_place, operands, reduced, rows, *dropped, *itertools.chain(*originals)
                )
        if stacked is None:
            outputs = [linear(rows, layer.unpack(own.weight, rows.dtype), own.bias) for layer, own in pairs]
        else:
            outputs = [*linear(rows, stacked).split([len(own.weight) for own in operands], 1)]
        for index, (output, own, low_rank) in enumerate(zip(outputs, operands, reduced, strict=True)):
            if low_rank is not None and own.lora_b is not None:
                add_linear(output, low_rank, own.lora_b)
            if learns:
                nodes[index].data, outputs[index] = output, nodes[index]
    return [output.view(*inputs.shape[:-1], output.shape[1]) for output in outputs]


class _ProjectContext(AutogradContext, Protocol):
    layers: Sequence[Projection]
    originals: list[Weights]  # the parameters themselves: a saved tensor may be a copy
    in_place: bool


class _Project(torch.autograd.Function):
    """Its outputs have only a shape, until `project` gives them their data.

    `tensors` are each adapter's input where dropout has changed it, and then each layer's `Weights`.
    """

    @staticmethod
    def forward(
        ctx: _ProjectContext,
        layers: Sequence[Projection],
        in_place: bool,
        operands: list[Weights],
        reduced: list[Tensor | None],
        inputs: Tensor,
        *tensors: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.layers, ctx.originals, ctx.in_place = layers, _by_layer(tensors[len(layers) :]), in_place
        saved = (
            (own.weight, own.lora_a, own.lora_b, low_rank, dropped)
            for own, low_rank, dropped in zip(operands, reduced, tensors, strict=False)
        )
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[5:]) else None, *itertools.chain(*saved))
        ctx.set_materialize_grads(False)
        return tuple(inputs.new_empty_strided((len(inputs), layer.out_features), (0, 0)) for layer in layers)

    @staticmethod
    def backward(ctx: _ProjectContext, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, *saved = ctx.saved_tensors
        grad_input: Tensor | None = None
        grad_dropped: list[Tensor | None] = [None] * len(ctx.layers)
        grad_weights: list[Tensor | None] = []

        def add_input_grad(grad: Tensor, weight: Tensor) -> None:
            nonlocal grad_input
            grad_input = linear(grad, weight.T) if grad_input is None else add_linear(grad_input, grad, weight.T)

        weight_grad = functools.partial(_weight_grad, in_place=ctx.in_place)
        # Rounded for each micro-batch, as FSDP2 rounds it, so that an adapter trains alike on every engine.
        adapter_grad = functools.partial(weight_grad, rounded=True)
        for index, (layer, own, grad) in enumerate(zip(ctx.layers, ctx.originals, grad_outputs, strict=True)):
            weight, lora_a, lora_b, reduced, dropped = saved[5 * index : 5 * index + 5]
            if grad is None:
                grad_weights += [None] * len(own)
                continue
            grad_reduced = linear(grad, lora_b.T).mul_(layer.scale) if layer.lora else grad
            if ctx.needs_input_grad[4]:
                add_input_grad(grad, layer.unpack(weight, grad.dtype))
                if layer.dropout:
                    grad_dropped[index] = linear(grad_reduced, lora_a.T)
                elif layer.lora:
                    add_input_grad(grad_reduced, lora_a)
            grad_weights += [
                weight_grad(own.weight, grad, inputs),
                grad.sum(0, dtype=own.bias.dtype) if own.bias is not None and own.bias.requires_grad else None,
                adapter_grad(own.lora_a, grad_reduced, dropped if layer.dropout else inputs),
                adapter_grad(own.lora_b, grad, reduced),
            ]
        return None, None, None, None, grad_input, *grad_dropped, *grad_weights


def _weight_grad(
    weight: Tensor | None, grad_output: Tensor, inputs: Tensor, *, in_place: bool, rounded: bool = False
) -> Tensor | None:
    """None if it is not needed, or has been added to the weight's `grad`. If `rounded`, it is to the inputs' dtype."""
    if weight is None or not weight.requires_grad:
        return None
    in_place = in_place and weight.is_leaf and not has_grad_hooks(weight)
    # In fp16 every gradient is, so that all engines overflow, and skip, at the same steps.
    rounded = (rounded or inputs.dtype == torch.float16) and weight.dtype != inputs.dtype
    if in_place and weight.grad is not None:
        if rounded:
            weight.grad += grad_output.T @ inputs
        else:
            add_weight_grad(weight.grad, grad_output, inputs)
        return None
    matmul = matmul_float32 if weight.dtype == torch.float32 and not rounded else torch.matmul
    grad = matmul(grad_output.T, inputs).to(weight.dtype)
    if in_place:
        weight.grad = grad
    return None if in_place else grad


def _by_layer(tensors: Sequence[Tensor | None]) -> list[Weights]:
    return [Weights._make(tensors[start : start + 4]) for start in range(0, len(tensors), 4)]


def _cast(layers: list[Weights], dtype: torch.dtype) -> tuple[Tensor | None, list[Weights]]:
    """The weights in `dtype`. Where all bases need a copy anyway, those are also returned stacked, for one product."""
    tensors = [tensor for weights in layers for tensor in weights]
    sources = [t for t in tensors if t is not None and t.dtype != dtype and not hasattr(t, "quant_state")]
    if not sources:
        return None, layers
    stacked, copies, bases = None, {}, [weights.weight for weights in layers]
    if len(bases) > 1 and set(bases) <= set(sources) and all(weights.bias is None for weights in layers):
        stacked = bases[0].new_empty(sum(map(len, bases)), bases[0].shape[1], dtype=dtype)
        copies = dict(zip(bases, stacked.split([*map(len, bases)]), strict=True))
    copies |= {source: torch.empty_like(source, dtype=dtype) for source in sources if source not in copies}
    torch._foreach_copy_([*copies.values()], [*copies])
    return stacked, _by_layer([None if tensor is None else copies.get(tensor, tensor) for tensor in tensors])
