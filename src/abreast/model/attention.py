"""One attention function for training, shared prefixes and decoding, registered with transformers.

The model calls it with packed queries, keys and values. An `AttentionView`, which is passed down with the model's
keyword arguments, knows which tokens see which.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from abreast.model.dtypes import autocast_dtype
from abreast.model.introspection import text_modules
from abreast.model.kernels.indexer import Indexer

if TYPE_CHECKING:
    from abreast.model.states import StateView

PACKED_ATTENTION = "abreast"  # its name as an `attn_implementation`
# Any other tensor that a layer passes, such as a position bias, may change the result.
_IGNORED_TENSORS = {"position_ids", "cache_position", "abreast_positions", "abreast_output_indices"}


class UnsupportedAttentionError(Exception):
    """The model asks for something that packed attention does not do."""


@dataclass(frozen=True)
class AttentionParams:
    """How one layer attends. `sinks` has a logit a head.

    A query sees the last `window` tokens, itself included, or those in its own `chunk` of so many positions, or those
    that the `indexer` chooses. Within each `bidirectional` span of a pass's tokens, it also sees those after it.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    dropout: float = 0.0
    chunk: int | None = None
    indexer: Indexer | None = None
    bidirectional: tuple[tuple[int, int], ...] = ()

    def within(self, num_keys: int) -> Self:
        """Without a chunk or an indexer that hides none of so many keys. Fused kernels have neither."""
        chunk = self.chunk if self.chunk and self.chunk < num_keys else None
        indexer = self.indexer if self.indexer and not self.indexer.sees_all(num_keys) else None
        return self if chunk is self.chunk and indexer is self.indexer else replace(self, chunk=chunk, indexer=indexer)

    @property
    def is_plain(self) -> bool:
        """Whether the weights are a softmax and no more, which is all that fused kernels do."""
        return not self.softcap and self.sinks is None

    def softmax(self, products: Tensor, mask: Tensor) -> Tensor:
        """Attention weights from unscaled query-key products, [batch, head, query, key], and an additive mask.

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


class AttentionView(Protocol):
    """Which keys each query of a pass sees: those of a prefix tree in training, and of the KV cache in decoding."""

    @property
    def states(self) -> "StateView":
        """The same for the layers that carry a state."""

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, /) -> Tensor:
        """From [1, head, token, head_dim] to [1, token, head, head_dim]."""


@dataclass(frozen=True)
class Mask:
    """What layers get as their mask. The view says all the rest."""

    window: int | None = None
    chunk: int | None = None

    def __getitem__(self, _: object) -> Self:
        """Gemma 4 takes the rows of the tokens that it has to compute, which are all."""
        return self


def _create_mask(*, local_size: int | None = None, **_: object) -> Mask:
    return Mask(local_size)


@torch.compiler.disable
def packed_attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    *,
    abreast_view: AttentionView | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: object = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    """Has the signature of transformers' attention functions."""
    if abreast_view is None or not isinstance(attention_mask, Mask):
        raise UnsupportedAttentionError("its layers do not pass their arguments and mask on to attention")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _IGNORED_TENSORS:
            raise UnsupportedAttentionError(f"its attention takes `{name}`")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    indexer = None
    if isinstance(indices, tuple):  # from the indexer's adapter
        indexer, index_keys = indices
        key = torch.cat([key, index_keys.to(key.dtype).expand(*key.shape[:2], -1, -1)], -1)
    elif indices is not None:
        raise UnsupportedAttentionError("its attention takes `indices`")
    params = AttentionParams(scale, attention_mask.window, softcap, s_aux, dropout, attention_mask.chunk, indexer)
    # Under autocast, rotary embeddings and quantised layers put out float32.
    dtype = autocast_dtype(value)
    return abreast_view.attend(layer, query.to(dtype), key.to(dtype), value.to(dtype), params), None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _create_mask)


@contextmanager
def use_attention(model: nn.Module, implementation: str) -> Iterator[None]:
    """Set the model's `attn_implementation` for a while. Between steps, users get their model as they gave it."""
    configs = (getattr(module, "config", None) for module in text_modules(model))
    unique = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}.values()
    originals = [(config, config._attn_implementation) for config in unique]
    for config in unique:
        config._attn_implementation_internal = implementation
    try:
        yield
    finally:
        for config, original in originals:
            config._attn_implementation_internal = original
