"""Token embeddings whose backward pass touches only the rows that were read, and makes no second whole gradient."""

import functools
from typing import Any

import torch
from torch import nn

from abreast.model import blocks


def gradient_of(weight: torch.Tensor) -> torch.Tensor:
    """The weight's `grad`, ready to be added to."""
    weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return weight.grad


def unwatched(weight: torch.Tensor) -> bool:
    """Whether no hook expects to see the weight's gradient arrive, as one that masks some tokens' rows does."""
    return not (weight._backward_hooks or weight._post_accumulate_grad_hooks)


def in_place(model: Any) -> dict[nn.Module, blocks.Forward]:
    table = model.get_input_embeddings()
    if type(table) is not nn.Embedding or "forward" in vars(table) or table.max_norm or table.scale_grad_by_freq:
        return {}
    return {table: functools.partial(_Lookup.apply, table, table.weight)} if unwatched(table.weight) else {}


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: nn.Embedding, weight: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        ctx.table, ctx.ids = table, ids.flatten()
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[None, None, None]:
        rows = upstream[0].flatten(0, -2)
        if ctx.table.padding_idx is not None:
            rows = rows * (ctx.ids != ctx.table.padding_idx)[:, None]
        gradient_of(ctx.table.weight).index_add_(0, ctx.ids, rows)
        return None, None, None
