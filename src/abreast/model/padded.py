"""Helpers for code that works on padded batches and whole logits, such as a script's own `compute_loss`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from abreast.errors import InputError


def pad(
    tensors: Sequence[Tensor],
    padding_value: float = 0,
    padding_side: str = "right",
    pad_to_multiple_of: int | None = None,
) -> Tensor:
    """Stack tensors [length, ...] as [tensors, longest, ...]. Later dimensions are always padded on the right."""
    if padding_side not in ("left", "right"):
        raise InputError(f"padding_side={padding_side!r} is refused. Use 'left' or 'right'.")
    length, *others = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    length += -length % (pad_to_multiple_of or 1)
    padded = tensors[0].new_full((len(tensors), length, *others), padding_value)
    for index, tensor in enumerate(tensors):
        start = length - len(tensor) if padding_side == "left" else 0
        place: list[slice] = [slice(start, start + len(tensor)), *(slice(size) for size in tensor.shape[1:])]
        padded[index][tuple(place)] = tensor
    return padded


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """Float32 log-probs of the tokens `index`, [...] or [..., k], under `logits` [..., vocabulary].

    They are 0 where `row_mask` [...] is.
    """
    if temperature <= 0:
        raise InputError(f"temperature={temperature!r} is refused. Use a number above 0.")
    tokens = index.reshape(*logits.shape[:-1], -1)
    # A row at a time, so that only one is ever held twice.
    rows = zip(torch.atleast_2d(logits), torch.atleast_2d(tokens), strict=True)
    picked = torch.stack([(row.float() / temperature).log_softmax(-1).gather(-1, ids) for row, ids in rows])
    if row_mask is not None:
        picked = picked.masked_fill(row_mask[..., None] == 0, 0)
    return picked.reshape(index.shape)


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    """The entropy [...] of `logits` [..., vocabulary], in nats, computed `chunk_size` positions at a time."""
    chunks = logits.reshape(-1, logits.shape[-1]).split(chunk_size)
    entropies = [torch.distributions.Categorical(logits=chunk, validate_args=False).entropy() for chunk in chunks]
    return torch.cat(entropies).reshape(logits.shape[:-1])


def disable_dropout_in_model(model: nn.Module) -> None:
    """Set the rate of every `nn.Dropout` to 0."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
