"""Supervised losses."""

import torch


def nll(log_probs: torch.Tensor) -> torch.Tensor:
    return -log_probs


def dft(log_probs: torch.Tensor) -> torch.Tensor:
    """Dynamic fine-tuning: each token counts by its own probability."""
    return -log_probs * log_probs.detach().exp()


LOSSES = {"nll": nll, "dft": dft}
