"""`scan.scan_step` in Triton. It reads and writes each state once, where plain torch takes five passes over it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from abreast.model.kernels.scan import NORM_EPS

_VALUE_BLOCK = 32  # a state's columns do not depend on each other


def scan_step(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor, commits: Tensor
) -> Tensor:
    rows, heads, key_dim, value_dim = state.shape
    assert state.is_contiguous()
    output = torch.empty(value.shape, dtype=value.dtype, device=value.device)
    rates = log_decay if beta is None else beta
    advance_state[rows, heads, triton.cdiv(value_dim, _VALUE_BLOCK)](
        *(query, key, value, log_decay, rates, state, commits, output),
        *(*query.stride(), *key.stride(), *value.stride(), *log_decay.expand(-1, -1, key_dim).stride()),
        *rates.stride()[:2],
        HEADS=heads,
        GROUP=heads // key.shape[1],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_BLOCK=triton.next_power_of_2(key_dim),
        VALUE_BLOCK=_VALUE_BLOCK,
        DELTA_RULE=beta is not None,
        EPS=NORM_EPS,
    )
    return output


@triton.jit
def advance_state(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    state: tl.tensor,
    commits: tl.tensor,
    output: tl.tensor,
    query_row: int,
    query_head: int,
    query_channel: int,
    key_row: int,
    key_head: int,
    key_channel: int,
    value_row: int,
    value_head: int,
    value_channel: int,
    decay_row: int,
    decay_head: int,
    decay_channel: int,
    beta_row: int,
    beta_head: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    DELTA_RULE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """One program for each row, head and block of value channels. The integers are strides."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    keys, values = tl.arange(0, KEY_BLOCK), tl.program_id(2) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    q = tl.load(query + row * query_row + head // GROUP * query_head + keys * query_channel, is_key, 0).to(tl.float32)
    k = tl.load(key + row * key_row + head // GROUP * key_head + keys * key_channel, is_key, 0).to(tl.float32)
    update = tl.load(value + row * value_row + head * value_head + values * value_channel, is_value, 0).to(tl.float32)
    decay = tl.exp(tl.load(log_decay + row * decay_row + head * decay_head + keys * decay_channel, is_key, 0))

    cells = state + ((row * HEADS + head) * KEY_DIM + keys[:, None]) * VALUE_DIM + values[None, :]
    is_cell = is_key[:, None] & is_value[None, :]
    new = tl.load(cells, is_cell, 0) * decay[:, None]
    if DELTA_RULE:
        q = q / tl.sqrt((tl.sum(q * q) + EPS) * KEY_DIM)
        k = k / tl.sqrt(tl.sum(k * k) + EPS)
        rate = tl.load(beta + row * beta_row + head * beta_head).to(tl.float32)
        update = rate * (update - tl.sum(new * k[:, None], 0))
    new += k[:, None] * update[None, :]
    tl.store(cells, new, is_cell & (tl.load(commits + row) != 0))
    tl.store(output + (row * HEADS + head) * VALUE_DIM + values, tl.sum(new * q[:, None], 0), is_value)
