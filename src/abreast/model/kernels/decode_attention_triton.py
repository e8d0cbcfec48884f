"""Decode attention in two launches. One attends to pieces of each prompt and of each completion, and one merges them.

A program takes a prompt's piece for all queries of its group at once, so the prompt is read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.model.attention import AttentionParams
from abreast.model.kernels.attention import KeysAndValues
from abreast.model.kernels.decode_attention import DecodeGrid

# Few rows are cut into more pieces, until there are so many programs.
_MIN_PROGRAMS, _MAX_PIECES = 512, 16
_KEY_BLOCK_BYTES = 2**14  # so that keys and values fit any GPU's shared memory


def decode_attention(
    query: Tensor, prompts: KeysAndValues, completions: KeysAndValues, grid: DecodeGrid, params: AttentionParams
) -> Tensor:
    (rows, heads, key_dim), (_, kv_heads, _, value_dim) = query.shape, completions[1].shape
    repeats, pieces = heads // kv_heads, _power_of_two(min(_MAX_PIECES, _MIN_PROGRAMS // (rows * kv_heads)), 1)
    key_block, value_block = _power_of_two(key_dim), _power_of_two(value_dim)
    query_block = max(_power_of_two(repeats), _power_of_two(min(grid.group_size * repeats, 4096 // key_block)))
    blocks_per_group = triton.cdiv(grid.group_size * repeats, query_block)

    query = query if query.stride(2) == 1 else query.contiguous()
    partial = query.new_empty(rows, heads, 2 * pieces, value_dim, dtype=torch.float32)
    log_sums = query.new_empty(rows, heads, 2 * pieces, dtype=torch.float32)
    attend_pieces[grid.groups * blocks_per_group + rows, kv_heads, pieces](
        query,
        *prompts,
        *completions,
        grid.cells,
        grid.row_of_cell,
        grid.prompt_lengths,
        grid.offsets,
        partial,
        log_sums,
        *query.stride()[:2],
        *(stride for cache in (*prompts, *completions) for stride in cache.stride()[:2]),
        rows,
        grid.group_size,
        blocks_per_group,
        params.scale,
        WINDOW=params.window or 0,
        SOFTCAP=params.softcap or 0.0,
        REPEATS=repeats,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_BLOCK=key_block,
        VALUE_BLOCK=value_block,
        QUERY_BLOCK=query_block,
        TOKEN_BLOCK=max(16, min(64, _KEY_BLOCK_BYTES // (key_block * query.itemsize))),
        num_stages=2,
    )
    output = query.new_empty(rows, heads, value_dim)
    merge_pieces[rows, heads](
        partial, log_sums, grid.prompt_lengths, params.sinks, output, pieces, value_dim, value_block, num_warps=1
    )
    return output


def _power_of_two(size: tl.tensor, least: int = 16) -> int:
    """`tl.dot` takes no side under 16."""
    return max(least, triton.next_power_of_2(size))


@triton.jit
def attend_pieces(
    query: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cells: tl.tensor,
    row_of_cell: tl.tensor,
    prompt_lengths: tl.tensor,
    offsets: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    prompt_key_slot_stride: tl.tensor,
    prompt_key_head_stride: tl.tensor,
    prompt_value_slot_stride: tl.tensor,
    prompt_value_head_stride: tl.tensor,
    key_slot_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_slot_stride: tl.tensor,
    value_head_stride: tl.tensor,
    num_rows: tl.tensor,
    group_size: tl.tensor,
    blocks_per_group: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    REPEATS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
) -> None:
    """The first `num_rows` programs take a completion each, and the others a block of one group's queries."""
    program, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    piece, pieces = tl.program_id(2), tl.num_programs(2)
    queries = tl.arange(0, QUERY_BLOCK).to(tl.int64)
    # For each query: its row, how many tokens of this cache it has, and where in that cache the new token would lie.
    if program < num_rows:
        live = queries < REPEATS
        rows = program + 0 * queries
        newest = tl.load(offsets + rows)
        lengths = newest + 1
        key_start = keys + program * key_slot_stride + kv_head * key_head_stride
        value_start = values + program * value_slot_stride + kv_head * value_head_stride
        part = piece
    else:
        group = (program - num_rows) // blocks_per_group
        queries += (program - num_rows) % blocks_per_group * QUERY_BLOCK
        cell = group * group_size + queries // REPEATS
        live = queries < group_size * REPEATS
        rows = tl.load(row_of_cell + cell, live, 0)
        live = live & (tl.load(cells + rows) == cell)
        lengths = tl.load(prompt_lengths + rows)
        newest = lengths + tl.load(offsets + rows)
        key_start = prompt_keys + group * prompt_key_slot_stride + kv_head * prompt_key_head_stride
        value_start = prompt_values + group * prompt_value_slot_stride + kv_head * prompt_value_head_stride
        part = pieces + piece

    end = tl.max(tl.where(live, lengths, 0))
    start = 0 * end
    if WINDOW:
        start = tl.minimum(end, tl.maximum(0, tl.min(tl.where(live, newest - WINDOW + 1, end))))
    piece_length = (end - start + pieces * TOKEN_BLOCK - 1) // (pieces * TOKEN_BLOCK) * TOKEN_BLOCK
    start += piece * piece_length
    end = tl.minimum(end, start + piece_length)

    heads = kv_head * REPEATS + queries % REPEATS
    key_dims, value_dims = tl.arange(0, KEY_BLOCK)[None, :], tl.arange(0, VALUE_BLOCK)[None, :]
    query_starts = query + rows * query_row_stride + heads * query_head_stride
    q = tl.load(query_starts[:, None] + key_dims, live[:, None] & (key_dims < KEY_DIM), 0.0)
    greatest = tl.full([QUERY_BLOCK], -1e30, tl.float32)
    total = tl.zeros([QUERY_BLOCK], tl.float32)
    output = tl.zeros([QUERY_BLOCK, VALUE_BLOCK], tl.float32)
    for first in range(start, end, TOKEN_BLOCK):
        tokens = first + tl.arange(0, TOKEN_BLOCK)
        cached = tokens[:, None] < end
        k = tl.load(key_start + tokens[:, None] * KEY_DIM + key_dims, cached & (key_dims < KEY_DIM), 0.0)
        v = tl.load(value_start + tokens[:, None] * VALUE_DIM + value_dims, cached & (value_dims < VALUE_DIM), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            x = scores / SOFTCAP  # near 0, a tanh from exponentials would cancel its digits away
            scores = SOFTCAP * tl.where(tl.abs(x) < 0.03, x - x * x * x / 3, 1 - 2 / (tl.exp(2 * x) + 1))
        visible = tokens[None, :] < end
        if WINDOW:
            visible = visible & (newest[:, None] - tokens[None, :] < WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        new_greatest = tl.maximum(greatest, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - new_greatest[:, None]), tl.exp(greatest - new_greatest)
        total = total * rescale + tl.sum(weights, 1)
        output = output * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        greatest = new_greatest

    places = (rows * tl.num_programs(1) * REPEATS + heads) * 2 * pieces + part
    output = output / tl.maximum(total, 1e-30)[:, None]
    tl.store(partial + places[:, None] * VALUE_DIM + value_dims, output, live[:, None] & (value_dims < VALUE_DIM))
    tl.store(log_sums + places, greatest + tl.log(total), live)


@triton.jit
def merge_pieces(
    partial: tl.tensor,
    log_sums: tl.tensor,
    prompt_lengths: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    PIECES: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    place, parts, dims = row * tl.num_programs(1) + head, tl.arange(0, 2 * PIECES), tl.arange(0, VALUE_BLOCK)
    written = (parts < PIECES) | (tl.load(prompt_lengths + row) > 0)  # a padding row is in no group
    places = place * 2 * PIECES + parts
    logs = tl.load(log_sums + places, written, -float("inf"))
    greatest = tl.max(logs)
    weights = tl.exp(logs - greatest)
    total = tl.sum(weights)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head).to(tl.float32) - greatest)
    values = tl.load(partial + places[:, None] * VALUE_DIM + dims[None, :], written[:, None] & (dims < VALUE_DIM), 0.0)
    merged = tl.sum(values * weights[:, None], 0) / total
    tl.store(output + place * VALUE_DIM + dims, merged.to(output.dtype.element_ty), dims < VALUE_DIM)
