"""Operators that only a CUDA build has, or that take more types there, in plain operations on the CPU."""

import itertools

import torch
import torch.nn.attention.varlen

aten = torch.ops.aten


def _attention_runs(query, key, row_bounds, column_bounds, scale, window):
    """For each run: its queries, its keys, and its float32 weights as [head, query, key]."""
    assert query.dtype == key.dtype and query.element_size() == 2, "FlashAttention takes 16-bit inputs"
    assert row_bounds.dtype == column_bounds.dtype == torch.int32
    before, after = (torch.inf if reach < 0 else reach for reach in window)
    spans = ([slice(*pair) for pair in itertools.pairwise(bounds.tolist())] for bounds in (row_bounds, column_bounds))
    for rows, columns in zip(*spans, strict=True):
        scores = _by_head(query[rows], query) @ _by_head(key[columns], query).mT * scale
        # The last query stands at the last key.
        positions = torch.arange(scores.shape[2])
        back = positions[-scores.shape[1] :, None] - positions
        yield rows, columns, scores.where((back <= before) & (-back <= after), -torch.inf).softmax(-1)


def _by_head(tokens, query):
    """From [token, head, width] to float32 [query head, token, width]."""
    return tokens.float().transpose(0, 1).repeat_interleave(query.shape[1] // tokens.shape[1], 0)


def _varlen(query, key, value, row_bounds, column_bounds, most_rows, most_columns, _, scale, window, *__):
    assert (row_bounds.diff().max(), column_bounds.diff().max()) == (most_rows, most_columns)
    output = torch.empty_like(query)
    for rows, columns, weights in _attention_runs(query, key, row_bounds, column_bounds, scale, window):
        output[rows] = (weights @ _by_head(value[columns], query)).transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)


def _varlen_backward(grad_output, query, key, value, _, __, row_bounds, column_bounds, *others):
    scale, window = others[-2:]
    grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))

    def by_key_head(gradient):
        return gradient.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for rows, columns, weights in _attention_runs(query, key, row_bounds, column_bounds, scale, window):
        upstream = _by_head(grad_output[rows], query)
        grad_weights = upstream @ _by_head(value[columns], query).mT
        grad_products = aten._softmax_backward_data(grad_weights, weights, -1, torch.float32) * scale
        grad_query[rows] = (grad_products @ _by_head(key[columns], query)).transpose(0, 1)
        grad_key[columns] = by_key_head(grad_products.mT @ _by_head(query[rows], query))
        grad_value[columns] = by_key_head(weights.mT @ upstream)
    return grad_query, grad_key, grad_value


def _wide_product(left, right, out_dtype):
    assert left.dtype == right.dtype
    return left.to(out_dtype) @ right.to(out_dtype)


def _softmax(scores, dim, half_to_float):
    return scores.softmax(dim, torch.float32 if half_to_float else None)


def _softmax_backward(grad_output, output, dim, input_dtype):
    return aten._softmax_backward_data(grad_output, output, dim, output.dtype).to(input_dtype)


KERNELS = {
    torch.ops.torch_attn._varlen_attn.default: _varlen,
    torch.ops.torch_attn._varlen_attn_backward.default: _varlen_backward,
    aten.mm.dtype: _wide_product,
    aten.bmm.dtype: _wide_product,
    aten._softmax.default: _softmax,
    aten._softmax_backward_data.default: _softmax_backward,
    aten.histc.default: lambda values, *bins: torch.histc(values.double(), *bins).to(values.dtype),
}
