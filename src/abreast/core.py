"""Helpers that PPO scripts import from `trl.core`."""

import numpy as np
import torch
import transformers
from transformers import set_seed

__all__ = ["LengthSampler", "respond_to_batch", "set_seed"]


class LengthSampler:
    """Draws a length from `min_value` up to, but not including, `max_value`, with NumPy's global generator."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(min_value, max_value))

    def __call__(self) -> int:
        return int(np.random.choice(self.values))


@torch.no_grad()
def respond_to_batch(
    model: torch.nn.Module, queries: torch.Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0
) -> torch.Tensor:
    """Sample `txt_len` tokens after each row of `queries`, whether or not one ends the text."""
    cuts = transformers.LogitsProcessorList()
    if top_k > 0:
        cuts.append(transformers.TopKLogitsWarper(int(top_k)))
    if top_p < 1:
        cuts.append(transformers.TopPLogitsWarper(top_p))
    tokens = queries.to(next(model.parameters()).device)
    for _ in range(txt_len):
        probabilities = cuts(tokens, model(tokens)[0][:, -1]).softmax(-1)  # type: ignore[arg-type]
        tokens = torch.cat([tokens, probabilities.multinomial(1)], 1)
    return tokens[:, queries.shape[1] :]
