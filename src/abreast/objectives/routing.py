"""The load-balancing loss of a mixture of experts."""

import torch


def balance(probabilities: torch.Tensor, choices: torch.Tensor, decisions: float) -> torch.Tensor:
    """A micro-batch's part of the loss of the whole batch.

    `probabilities` sums the router's over the micro-batch. `choices` counts how often the whole batch's
    `decisions` (tokens times layers) picked each expert.
    """
    return len(choices) * (choices / decisions * probabilities / decisions).sum()
