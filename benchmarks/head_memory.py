"""What the output head adds to its weights and their gradient: `python -m benchmarks.head_memory [BETA]`.

With BETA, it is the distillation loss against a teacher of the same size.
"""

import resource
import sys

import torch

from abreast.model.divergence import divergence
from abreast.model.head import Head

VOCAB_SIZE, HIDDEN_SIZE, TOKENS = 150_000, 896, 8192


def peak_mib(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main():
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    linear = torch.nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, bias=False, device=device)
    linear.weight.grad = torch.zeros_like(linear.weight)  # as after an earlier micro-batch
    hidden = torch.randn(TOKENS, HIDDEN_SIZE, device=device, requires_grad=True)
    targets = torch.randint(VOCAB_SIZE, [TOKENS], device=device)
    before, head = peak_mib(device), Head(linear, torch.bfloat16 if device.type == "cuda" else torch.float32)
    if beta := sys.argv[1:]:
        scores = divergence((head, head), (hidden, hidden.detach().flip(0)), targets, float(*beta), 1.0, in_place=True)
    else:
        scores = head.score(hidden, targets, 1.0, in_place=True)
    scores[0].sum().backward()
    logits_mib = TOKENS * VOCAB_SIZE * 4 / 2**20
    print(f"The head adds {peak_mib(device) - before:.0f} MiB on {device}. Whole logits would take {logits_mib:,.0f}.")


if __name__ == "__main__":
    main()
