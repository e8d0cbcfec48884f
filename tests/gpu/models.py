"""Tiny models with the traits of real ones that matter in 16 bits."""

import torch
from torch import nn

from tests import tiny


def with_large_biases(size=260.0, kind="qwen2", **options):
    """As in Qwen2, queries and keys have a huge bias on a pair that hardly rotates, which shifts all scores alike."""
    model = tiny.model(kind, **options)
    model.model.rotary_emb.inv_freq[-1] = 0
    layer = model.model.layers[0].self_attn
    with torch.no_grad():
        for part in (layer.q_proj, layer.k_proj):
            part.weight.unflatten(0, (-1, layer.head_dim))[:, -1] = 0
            part.bias.unflatten(0, (-1, layer.head_dim))[:, -1] = size
    return model


class Quantised(nn.Module):
    """As bitsandbytes' layers: it computes in a type of its own, and gives back the type that it got."""

    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.abs().max().item() / 127
        self.register_buffer("codes", (linear.weight.detach() / self.scale).round().to(torch.int8))

    def forward(self, inputs):
        return nn.functional.linear(inputs.bfloat16(), (self.codes * self.scale).bfloat16()).to(inputs.dtype)


def quantised(model):
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, nn.Linear):
            model.model.layers.set_submodule(name, Quantised(module))
    return model
