"""The arithmetic limit: the products with the weights that a step cannot do without, at this machine's best rate."""

import json
import time
from typing import NamedTuple

import torch

from abreast.model.products import product


class Work(NamedTuple):
    """Floating-point operations in a step."""

    in_bulk: float
    decoding: float

    @classmethod
    def of(cls, model, method, steps):
        """Each step is a list of (prompt, answer) tokens. A start that texts share counts once."""
        head = 2 * model.get_output_embeddings().weight.numel()
        body = 2 * sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
        in_bulk = decoding = 0
        for texts in steps:
            answers = sum(len(answer) for _, answer in texts)
            forward = body * distinct([[*prompt, *answer[:-1]] for prompt, answer in texts]) + head * answers
            in_bulk += forward * (4 if method == "dpo" else 3)  # a backward pass is two, and DPO has a reference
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
    matrices = [torch.randn(1536, 576) for _ in range(120)]

    def rate(multiply, rows):
        started = time.perf_counter()
        for matrix in matrices:
            multiply(rows, matrix)
        return 2 * len(rows) * sum(map(torch.numel, matrices)) / (time.perf_counter() - started)

    kernels = [product, torch.nn.functional.linear] * 3
    return {n: max(rate(kernel, torch.randn(n, 576)) for kernel in kernels) for n in (1024, 16)}


if __name__ == "__main__":
    print(json.dumps(rates()))
