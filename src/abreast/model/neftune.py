"""NEFTune: uniform noise on the token embeddings, in the passes that learn.

A token's noise is keyed by the step, its id and its position. So it is the same however rows are cut, padded or packed,
and rows that share a prefix can still compute it once.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from abreast.data.keys import splitmix64


@contextmanager
def embedding_noise(model: PreTrainedModel, alpha: float, length: float, step_key: int) -> Iterator[None]:
    """Add noise within `alpha / sqrt(length * hidden size)`, where `length` is that of a sequence."""
    inputs: dict[str, object] = {}

    def remember(_: nn.Module, __: object, kwargs: Mapping[str, object]) -> None:
        inputs.clear()
        inputs.update(kwargs)

    def add_noise(_: nn.Module, args: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
        ids, width = args[0], embeddings.shape[-1]
        if not torch.is_grad_enabled() or ids.ndim != 2:  # a multimodal model also embeds its placeholders alone
            return embeddings
        keys = splitmix64(splitmix64(step_key, ids.long()), _positions(ids, inputs))
        bits = splitmix64(keys[..., None], torch.arange(math.ceil(width / 4), device=ids.device))
        noise = (bits.view(torch.int16)[..., :width] + 0.5) * (alpha / math.sqrt(length * width) / 2**15)
        return embeddings + noise.to(embeddings.dtype)

    with (
        model.register_forward_pre_hook(remember, with_kwargs=True),
        model.get_input_embeddings().register_forward_hook(add_noise),
    ):
        yield


def _positions(ids: Tensor, inputs: Mapping[str, object]) -> Tensor:
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    if isinstance(positions, Tensor) and positions.shape == ids.shape:
        return positions
    attended = mask if isinstance(mask, Tensor) and mask.shape == ids.shape else torch.ones_like(ids)
    return attended.long().cumsum(1) - 1
