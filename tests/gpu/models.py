"""Tiny models with the traits of real ones that matter in 16 bits."""

import torch

from tests import tiny


def with_large_biases(size=260.0, **options):
    """As in Qwen2, queries and keys have a huge bias on a pair that hardly rotates, which shifts all scores alike."""
    model = tiny.model("qwen2", **options)
    model.model.rotary_emb.inv_freq[-1] = 0
    layer = model.model.layers[0].self_attn
    with torch.no_grad():
        for part in (layer.q_proj, layer.k_proj):
            part.weight.unflatten(0, (-1, layer.head_dim))[:, -1] = 0
            part.bias.unflatten(0, (-1, layer.head_dim))[:, -1] = size
    return model
