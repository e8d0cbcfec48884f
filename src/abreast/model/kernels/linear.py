"""Linear layers and embeddings: oneDNN's products, float32 results from 16-bit operands, and in-place gradients.

In float32 on a CPU torch calls MKL, which on AMD's processors takes up to twice as long as oneDNN. The choice between
them never rests on a timing, so that every rank rounds alike.
"""

import functools
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.log import logger
from abreast.model.introspection import has_custom_forward
from abreast.model.kernels import AutogradContext, Forwards
from abreast.model.kernels.check import UNSUPPORTED_ERRORS, raise_if_fault

# oneDNN compiles a kernel for each new shape, which a smaller weight never repays.
ONEDNN_MIN_ELEMENTS = 2**13
# For a weight's gradient oneDNN needs a transposed copy and a second pass, which only wide vectors repay.
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_THIN = 8  # times as long as wide, as LoRA's matrices are
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`inputs @ weight.T + bias`. Not differentiable."""
    if suits_onednn(weight) and inputs.numel():
        return _onednn_linear(inputs, weight, bias)
    return nn.functional.linear(inputs, weight, bias)


def add_linear(output: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    """`output += inputs @ weight.T`, for matrices. The output may be float32 where the operands have 16 bits."""
    if output.dtype == inputs.dtype:
        onednn = suits_onednn(weight) and inputs.numel()
        return output.add_(_onednn_linear(inputs, weight, None)) if onednn else output.addmm_(inputs, weight.T)
    if output.dtype == torch.float32 and _supports_out_dtype(inputs.device, inputs.dtype):
        return torch.addmm(output, inputs, weight.T, out_dtype=torch.float32, out=output)
    return output.add_(matmul_float32(inputs, weight.T))


def add_weight_grad(grad_weight: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
    """`grad_weight += grad_output.T @ inputs`, for [out, in], [token, out] and [token, in]."""
    if inputs.dtype != grad_weight.dtype:
        add_linear(grad_weight, grad_output.T, inputs.T)
    elif not (HAS_AVX512 and suits_onednn(grad_weight) and len(inputs)):
        grad_weight.addmm_(grad_output.T, inputs)
    elif grad_output.shape[1] > _THIN * inputs.shape[1]:  # oneDNN copies its first operand, so that is the thin one
        grad_weight += _onednn_linear(inputs.T, grad_output.T, None).T
    else:
        grad_weight += _onednn_linear(grad_output.T, inputs.T, None)


def suits_onednn(weight: Tensor) -> bool:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32
    return plain and _HAS_ONEDNN and bool(torch.backends.mkldnn.enabled) and weight.numel() >= ONEDNN_MIN_ELEMENTS


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # Any other strides would fall to a reference kernel, a hundred times slower.
    dense = weight if weight.T.is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(inputs, dense, bias, "none", [], "")


# Float32 results


def matmul_float32(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for [..., m, k] and [..., k, n] of one dtype. The result is never rounded to 16 bits."""
    if left.dtype != torch.float32:
        return _MatmulFloat32.apply(left, right)
    return linear(left, right.T) if left.ndim == 2 else left @ right


class _MatmulFloat32(torch.autograd.Function):
    """Its backward pass multiplies in the operands' dtype, as a fused attention kernel's does."""

    @staticmethod
    def forward(ctx: AutogradContext, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        with torch.autocast(left.device.type, enabled=False):
            if not _supports_out_dtype(left.device, left.dtype):
                return matmul_float32(left.float(), right.float())
            if left.ndim == 2:
                return torch.mm(left, right, out_dtype=torch.float32)
            result = torch.bmm(left.flatten(0, -3), right.flatten(0, -3), out_dtype=torch.float32)
            return result.unflatten(0, left.shape[:-2])

    @staticmethod
    def backward(ctx: AutogradContext, *grad_outputs: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        grad_output = grad_outputs[0].to(left.dtype)
        return grad_output @ right.mT, left.mT @ grad_output


@functools.cache
def _supports_out_dtype(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies 16-bit operands into float32, and so needs no float32 copy of them."""
    if device.type != "cuda":
        return False
    square = torch.ones(1, 8, 8, dtype=dtype, device=device)
    try:
        total = torch.mm(square[0], square[0], out_dtype=torch.float32)
        torch.addmm(total, square[0], square[0], out_dtype=torch.float32, out=total)
        if not torch.equal(total, 2 * torch.bmm(square, square, out_dtype=torch.float32)[0]):
            raise ValueError("the sums are wrong")
    except UNSUPPORTED_ERRORS as error:
        raise_if_fault(error, unless="NOT_SUPPORTED")
        logger.warning(f"Attention scores and weights' gradients take float32 copies, which is slower: {error!r:.200}")
        return False
    return True


# Training. Autograd would allocate a whole new gradient for each micro-batch, and then add it to `grad`.


def ensure_grad(weight: Tensor) -> Tensor:
    """The weight's `grad`, which is set to zeros if it has none."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


def has_grad_hooks(weight: Tensor) -> bool:
    """Whether a hook, such as one that masks some tokens' rows, would miss a gradient that is added in place."""
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def embedding_forwards(model: PreTrainedModel) -> Forwards:
    """A forward for the token embedding whose backward pass adds to `grad`, in only the rows that were read."""
    embedding = model.get_input_embeddings()
    if type(embedding) is not nn.Embedding or has_custom_forward(embedding):
        return {}
    if embedding.max_norm or embedding.scale_grad_by_freq or has_grad_hooks(embedding.weight):
        return {}
    return {embedding: functools.partial(_Embedding.apply, embedding, embedding.weight)}


class _EmbeddingContext(Protocol):
    embedding: nn.Embedding
    ids: Tensor


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _EmbeddingContext, embedding: nn.Embedding, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.embedding, ctx.ids = embedding, ids.flatten()
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: _EmbeddingContext, *grad_outputs: Tensor) -> tuple[None, None, None]:
        grad_output = grad_outputs[0].flatten(0, -2)
        if ctx.embedding.padding_idx is not None:
            grad_output = grad_output * (ctx.ids != ctx.embedding.padding_idx)[:, None]
        ensure_grad(ctx.embedding.weight).index_add_(0, ctx.ids, grad_output)
        return None, None, None
