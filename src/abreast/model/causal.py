"""Attention of a sequence's last tokens to all of it, on any device. No mask is ever tokens by tokens."""

import functools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abreast.model.attention import Rule
from abreast.model.products import in_float32

# Where a kernel needs a mask, or there is no kernel, this many queries are taken at a time.
STRIPE = 256


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule) -> torch.Tensor:
    """All are [1, head, token, width]."""
    rows, columns = query.shape[2], key.shape[2]
    window = rule.window if rule.window and rule.window < columns else None
    if rule.is_plain and not window and rows == columns:
        return _kernel(query, key, value, None, rule)
    stripe = functools.partial(_stripe, window=window, rule=rule)
    if rows <= STRIPE and not window:
        return stripe(query, key, value)
    if torch.is_grad_enabled() and (not rule.is_plain or rows > 4 * STRIPE):
        # Kept for the backward pass, the stripes' masks or weights would add up to the whole square.
        stripe = functools.partial(checkpoint, stripe, use_reentrant=False)
    outputs, stop = [], columns - rows
    for queries in query.split(STRIPE, 2):
        seen = slice(max(0, stop - window + 1) if window else 0, stop := stop + queries.shape[2])
        outputs.append(stripe(queries, key[:, :, seen], value[:, :, seen]))
    return torch.cat(outputs, 2)


def _stripe(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, window: int | None, rule: Rule
) -> torch.Tensor:
    mask = _mask(query.shape[2], key.shape[2], window, query.dtype, query.device)
    if rule.is_plain:
        return _kernel(query, key, value, mask, rule)
    key, value = _for_each_head(query, key, value)
    return rule.weigh(in_float32(query, key.mT), mask).to(value.dtype) @ value


def _kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, rule: Rule
) -> torch.Tensor:
    if not query.is_cpu:  # a GPU's float32 kernel takes no grouped heads
        key, value = _for_each_head(query, key, value)
    grouped = key.shape[1] != query.shape[1]
    return nn.functional.scaled_dot_product_attention(
        query, key, value, mask, rule.dropout, mask is None, scale=rule.scale, enable_gqa=grouped
    )


def _for_each_head(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return (key, value) if repeats == 1 else (key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1))


@functools.lru_cache(16)  # so that the layers share one
def _mask(rows: int, columns: int, window: int | None, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """0 where a query sees a key, and -inf where not."""
    with torch.inference_mode(False):
        hidden = torch.full((rows, columns), -torch.inf, dtype=dtype, device=device)
        future = hidden.triu(columns - rows + 1)
        return future + hidden.tril(columns - rows - window) if window else future
