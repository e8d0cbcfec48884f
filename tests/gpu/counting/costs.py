"""The model of time: a launch takes the longest of its bytes, its arithmetic, and a fixed least time.

An operator is one launch, and costs all that it reads and writes, once. Only products and attention have arithmetic.
Nothing overlaps, no cache helps, and the host takes no time. A copy to or from the host costs as any other copy.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from tests.gpu.runtime import aten, find_tensors

BYTES_PER_SECOND, FLOPS_PER_SECOND, LEAST_SECONDS = 2.8e12, 650e12, 2e-6


class Cost(NamedTuple):
    """`workspace` has the bytes that the operator holds only while it runs."""

    bytes: float
    flops: float = 0
    launches: int = 1
    workspace: int = 0

    @property
    def seconds(self):
        return max(self.bytes / BYTES_PER_SECOND, self.flops / FLOPS_PER_SECOND, self.launches * LEAST_SECONDS)


def size(*nested):
    """The bytes of tensors, without the repeats of an expanded one."""
    return sum(
        math.prod(length for length, step in zip(tensor.shape, tensor.stride(), strict=True) if step or not length)
        * tensor.itemsize
        for tensor in find_tensors(nested)
    )


def operator_cost(operator, args, kwargs, results, written):
    """`results` are the new tensors, and `written` the arguments that it changes."""
    name = operator.overloadpacket.__name__
    inputs = [args, [value for key, value in kwargs.items() if key != "out"]]
    everything = size(inputs, results, written)
    if name.endswith("_like") or name.startswith("new_") or name in _OVERWRITING:
        return Cost(everything - size(args[0]))
    if name in ("embedding", "gather", "index", "index_select"):
        return Cost(size(args[1:]) + size(results, written) + min(size(args[0]), size(results, written)))
    if name in ("index_put_", "_index_put_impl_", "index_copy_", "index_fill_", "scatter_"):
        return Cost(size(args[1:]) + _scattered(name, args))
    if name in ("index_add_", "scatter_add_"):
        return Cost(size(args[1:]) + 2 * _scattered(name, args))
    if name.rstrip("_") in ("mm", "bmm", "addmm", "baddbmm"):
        left, right = find_tensors(args)[-2:]
        unread = size(args[0]) if kwargs.get("beta") == 0 else 0
        return Cost(everything - unread, 2 * left.numel() * right.shape[-1])
    if name.startswith(("_foreach_", "_fused_adam")):
        return _foreach(name, args, everything)
    if name.startswith("_scaled_dot_product_"):
        return _sdpa(name, named(operator, args, kwargs), everything)
    if name == "gemm_4bit":
        return _gemm_4bit(named(operator, args, kwargs), everything)
    return Cost(everything)


_OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "exponential_", "bernoulli_"}


def named(operator, args, kwargs):
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False))
    return {argument.name: argument.default_value for argument in schema} | given | kwargs


def _scattered(name, args):
    """The bytes of the elements that it changes."""
    target = args[0]
    if name.startswith("scatter"):
        return args[2].numel() * target.itemsize
    if "put" in name:
        return aten.index(target, args[1]).nbytes if all(map(_is_positions, args[1])) else target.nbytes
    return target.nbytes // max(1, target.shape[args[1]]) * args[2].numel()


def _is_positions(index):
    return index is None or index.dtype != torch.bool


def _foreach(name, args, moved):
    """A launch takes 320 chunks of 65,536 elements, of as many tensors as its 4 KB of arguments can describe."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and find_tensors(arg)]
    most = (110, 64, 48, 36, 30)[min(len(lists), 5) - 1]
    chunks = sum(-(-tensor.numel() // 65_536) for tensor in args[0])
    # Adam writes the gradients only to unscale them, and a copy does not read its target.
    moved -= size(args[1]) if name.startswith("_fused") else size(args[0]) if "copy" in name or "zero" in name else 0
    return Cost(moved, launches=max(-(-len(args[0]) // most), -(-chunks // 320)))


def _gemm_4bit(arguments, moved):
    """bitsandbytes multiplies a few rows by the packed weight itself. For more, it first unpacks the weight."""
    inputs, weights = arguments["A"], math.prod(arguments["shapeB"])
    rows = inputs.numel() // inputs.shape[-1]
    if rows <= 32:
        return Cost(moved, 2 * rows * weights)
    unpacked, packed = weights * inputs.itemsize, size(arguments["B"], arguments["absmax"], arguments["absmax_8bit"])
    steps = [Cost(packed + unpacked), Cost(moved - packed + unpacked, 2 * rows * weights)]
    if (scales := arguments["absmax_8bit"]) is not None:
        steps += [Cost(5 * scales.numel()), Cost(8 * scales.numel())]
    seconds = sum(step.seconds for step in steps)
    return Cost(seconds * BYTES_PER_SECOND, 2 * rows * weights, len(steps), unpacked)


# Attention


def attention(query, key, pairs, moved, *, backward):
    """`pairs` of a query and a key are scored in each of the query's heads, which are its last dimension but one.

    The forward pass has two products and the backward pass five. That also holds the query's gradient in float32, and
    those of grouped keys and values for each query head.
    """
    heads, width = query.shape[-2:]
    if not backward:
        return Cost(moved, 4 * pairs * heads * width)
    repeats = heads // key.shape[-2]
    workspace = 4 * query.numel() + (2 * repeats * key.nbytes if repeats > 1 else 0)
    return Cost(moved, 10 * pairs * heads * width, workspace=workspace)


def visible_pairs(num_queries, num_keys, before, after):
    """The last query stands at the last key, and a reach of -1 has no limit."""
    positions = np.arange(num_keys - num_queries, num_keys)
    first = np.maximum(positions - before, 0) if before >= 0 else 0 * positions
    last = np.minimum(positions + after, num_keys - 1) if after >= 0 else num_keys - 1
    return int(np.maximum(last - first + 1, 0).sum())


def varlen_cost(operator, args, kwargs, results):
    """The lengths in `args` have their values."""
    arguments = named(operator, args, kwargs)
    query, key, used = arguments["query"], arguments["key"], arguments.get("seqused_k")
    window = arguments["window_size"] or (-1, 0 if arguments["is_causal"] else -1)
    keys = (arguments["cu_seq_k"].diff() if used is None else used).tolist()
    lengths = zip(arguments["cu_seq_q"].diff().tolist(), keys, strict=True)
    pairs = sum(visible_pairs(*pair, *window) for pair in lengths)
    unread = size(key, arguments["value"]) * max(0, 1 - sum(keys) / key.shape[:-2].numel())
    moved = size(args, results) - unread
    return attention(query, key, pairs, moved, backward="backward" in operator.__name__)


def _sdpa(name, arguments, moved):
    query, key = (arguments[part].transpose(1, 2) for part in ("query", "key"))
    pairs = len(query) * visible_pairs(query.shape[1], key.shape[1], -1, 0 if arguments["is_causal"] else -1)
    return attention(query, key, pairs, moved, backward="backward" in name)
