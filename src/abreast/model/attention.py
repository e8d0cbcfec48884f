"""One attention function for training, shared prompts and decoding, registered with transformers.

The model hands it flat queries, keys and values. A `View`, passed down with the model's keyword arguments,
knows which tokens see which.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

FLAT = "abreast"
_HARMLESS_TENSORS = {"position_ids", "cache_position", "abreast_read"}


class Unservable(Exception):
    """The model asks for something that flat attention does not do."""


@dataclass(frozen=True)
class Rule:
    """How one layer attends."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    dropout: float = 0.0

    @property
    def is_plain(self) -> bool:
        """Whether the weights are a softmax and no more, which is all that fused kernels do."""
        return not self.softcap and self.sinks is None

    def weigh(self, products: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Attention weights from query-key products of shape [batch, head, query, key]. The `mask` is added.

        The products must be float32: with biases as large as Qwen2's, 16 bits lose the differences between them.
        """
        if self.softcap:
            scores = mask + torch.tanh(products * (self.scale / self.softcap)) * self.softcap
        else:
            scores = mask.add(products, alpha=self.scale)
        if self.sinks is None:
            weights = scores.softmax(-1)
        else:
            sinks = self.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
            weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return nn.functional.dropout(weights, self.dropout) if self.dropout else weights


class View(Protocol):
    def attend(
        self, layer: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: Rule
    ) -> torch.Tensor:
        """From [1, head, token, width] to [1, token, head, width]."""


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask, and keeps the one thing about it that the layout does not say."""

    window: int | None


def _mask(*, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(local_size)


@torch.compiler.disable
def attend(
    layer: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any = None,
    *,
    abreast_view: View | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if abreast_view is None or not isinstance(attention_mask, _Mask):
        raise Unservable("its layers do not pass their arguments and mask on to attention")
    for name, other in others.items():
        if isinstance(other, torch.Tensor) and name not in _HARMLESS_TENSORS:
            raise Unservable(f"its attention takes `{name}`")
    rule = Rule(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.window, softcap, s_aux, dropout)
    # Under autocast, rotary embeddings and quantised layers put out float32.
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    return abreast_view.attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), rule), None


AttentionInterface.register(FLAT, attend)
AttentionMaskInterface.register(FLAT, _mask)


@contextmanager
def using(model: nn.Module, implementation: str) -> Iterator[None]:
    """Switch attention for a while. Between steps, users get their model as they gave it."""
    found = (getattr(module, "config", None) for module in model.modules())
    configs: dict[int, Any] = {id(config): config for config in found if hasattr(config, "_attn_implementation")}
    before = [(config, config._attn_implementation) for config in configs.values()]
    for config, _ in before:
        config._attn_implementation_internal = implementation
    try:
        yield
    finally:
        for config, previous in before:
            config._attn_implementation_internal = previous
