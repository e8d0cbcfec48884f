"""Where a CUDA build has one kernel, and this build would take several plain operators."""

import torch
from torch._decomp import decomposition_table

from tests.gpu.runtime import aten

_library = torch.library.Library("aten", "IMPL")


def register():
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _sdpa, key)
    _library.impl("_fused_rms_norm", SHAPES[aten._fused_rms_norm.default], "CUDA")


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    """Only FlashAttention takes grouped heads, and it takes no mask and no float32."""
    if attn_mask is None and query.itemsize == 2 and query.shape[-1] <= 256:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    if key.shape[1] != query.shape[1]:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    bias = None if attn_mask is None else attn_mask.expand(*query.shape[:-1], key.shape[-2])
    arguments = query, key, value, bias, torch.is_grad_enabled(), dropout_p, is_causal
    return aten._scaled_dot_product_efficient_attention(*arguments, scale=scale)[0]


def _product(*args, out=None, **_):
    *_, left, right, out_dtype = args
    assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
    return (left @ right).to(out_dtype) if out is None else out


# What gives the results' shapes on the meta device, where the operator itself does not.
SHAPES = {
    operator: decomposition_table[operator]
    for operator in (aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default)
} | {
    getattr(family, overload): _product
    for family in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)
    for overload in ("dtype", "dtype_out")
}
