"""Operators that only a CUDA build has, or that take more types there, in plain operations on the CPU."""

import itertools

import torch
import torch.nn.attention.varlen

aten = torch.ops.aten


def _attention_weights(query, key, cu_seq_q, cu_seq_k, scale, window):
    """For each sequence: its queries, its keys, and its float32 weights as [head, query, key]."""
    assert query.dtype == key.dtype and query.element_size() == 2, "FlashAttention takes 16-bit inputs"
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32
    before, after = (torch.inf if reach < 0 else reach for reach in window)
    spans = ([slice(*pair) for pair in itertools.pairwise(bounds.tolist())] for bounds in (cu_seq_q, cu_seq_k))
    for queries, keys in zip(*spans, strict=True):
        scores = _by_head(query[queries], query) @ _by_head(key[keys], query).mT * scale
        # The last query stands at the last key.
        positions = torch.arange(scores.shape[2])
        distance = positions[-scores.shape[1] :, None] - positions
        yield queries, keys, scores.where((distance <= before) & (-distance <= after), -torch.inf).softmax(-1)


def _by_head(tokens, query):
    """From [token, head, width] to float32 [query head, token, width]."""
    return tokens.float().transpose(0, 1).repeat_interleave(query.shape[1] // tokens.shape[1], 0)


def _varlen(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, _, scale, window, *__):
    assert (cu_seq_q.diff().max(), cu_seq_k.diff().max()) == (max_q, max_k)
    output = torch.empty_like(query)
    for queries, keys, weights in _attention_weights(query, key, cu_seq_q, cu_seq_k, scale, window):
        output[queries] = (weights @ _by_head(value[keys], query)).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(grad_output, query, key, value, _, __, cu_seq_q, cu_seq_k, *others):
    scale, window = others[-2:]
    grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))

    def by_key_head(gradient):
        return gradient.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for queries, keys, weights in _attention_weights(query, key, cu_seq_q, cu_seq_k, scale, window):
        grad_heads = _by_head(grad_output[queries], query)
        grad_weights = grad_heads @ _by_head(value[keys], query).mT
        grad_products = aten._softmax_backward_data(grad_weights, weights, -1, torch.float32) * scale
        grad_query[queries] = (grad_products @ _by_head(key[keys], query)).transpose(0, 1)
        grad_key[keys] = by_key_head(grad_products.mT @ _by_head(query[queries], query))
        grad_value[keys] = by_key_head(weights.mT @ grad_heads)
    return grad_query, grad_key, grad_value


def _matmul_with_out_dtype(left, right, out_dtype):
    assert left.dtype == right.dtype
    return left.to(out_dtype) @ right.to(out_dtype)


def _add_matmul_with_out_dtype(total, left, right, out_dtype, *, out):
    return out.copy_(total + _matmul_with_out_dtype(left, right, out_dtype))


def _softmax(scores, dim, half_to_float):
    return scores.softmax(dim, torch.float32 if half_to_float else None)


def _softmax_backward(grad_output, output, dim, input_dtype):
    return aten._softmax_backward_data(grad_output, output, dim, output.dtype).to(input_dtype)


KERNELS = {
    torch.ops.torch_attn._varlen_attn.default: _varlen,
    torch.ops.torch_attn._varlen_attn_backward.default: _varlen_backward,
    aten.mm.dtype: _matmul_with_out_dtype,
    aten.addmm.dtype_out: _add_matmul_with_out_dtype,
    aten.bmm.dtype: _matmul_with_out_dtype,
    aten._softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten.histc.default: lambda values, *bins: torch.histc(values.double(), *bins).to(values.dtype),
}
