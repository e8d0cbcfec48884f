"""The arithmetic limit: the products with the weights that a step cannot do without, at this machine's best rate."""

import json
import time
from typing import NamedTuple

import torch

from abreast.model.kernels.decoding import DecodingWeights
from abreast.model.kernels.projections import Projection


class Work(NamedTuple):
    """Floating-point operations in a step."""

    in_bulk: float
    decoding: float

    @classmethod
    def of(cls, model, method, steps):
        """Each step is a list of (prompt, answer) tokens. A start that texts share counts once."""
        head = 2 * model.get_output_embeddings().weight.numel()
        matrices = [weight for weight in model.get_decoder().layers.parameters() if weight.ndim == 2]
        body = 2 * sum(weight.numel() for weight in matrices)
        trained_head = head * model.get_output_embeddings().weight.requires_grad
        trained_body = 2 * sum(weight.numel() for weight in matrices if weight.requires_grad)
        in_bulk = decoding = 0
        for texts in steps:
            answers = sum(len(answer) for _, answer in texts)
            tokens = distinct([[*prompt, *answer[:-1]] for prompt, answer in texts])
            passes = 3 if method == "dpo" else 2  # forward, the inputs' gradients, and DPO's reference
            in_bulk += passes * (body * tokens + head * answers) + trained_body * tokens + trained_head * answers
            if method == "grpo":
                in_bulk += body * distinct([prompt[:-1] for prompt, _ in texts])
                decoding += (body + head) * answers
        return cls(in_bulk / len(steps), decoding / len(steps))

    def seconds(self, rates):
        return self.in_bulk / rates["1024"] + self.decoding / rates["16"]


def distinct(texts):
    """The tokens in the texts' tree."""
    root, count = {}, 0
    for text in texts:
        node = root
        for token in text:
            count += token not in node
            node = node.setdefault(token, {})
    return count


def rates():
    """Operations a second at many rows and at few, by the faster kernel, on more weights than the cache holds."""
    layers = [torch.nn.Linear(576, 3072, bias=False) for _ in range(60)]
    packed = [DecodingWeights().product([Projection(layer)], torch.float32) or layer for layer in layers]

    @torch.no_grad()
    def rate(kernels, rows):
        started = time.perf_counter()
        for kernel in kernels:
            kernel(rows)
        return 2 * len(rows) * layers[0].weight.numel() * len(layers) / (time.perf_counter() - started)

    return {n: max(rate(kernels, torch.randn(n, 576)) for kernels in [packed, layers] * 3) for n in (1024, 16)}


if __name__ == "__main__":
    print(json.dumps(rates()))
