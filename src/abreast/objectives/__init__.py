"""Losses and advantages, as pure functions of tensors. See docs/extending.md.

Each loss has the signature of a trainer's `loss_fn`, and each advantage function that of `advantage_fn`.
"""

from abreast.objectives.advantages import group_advantages, leave_one_out_advantages
from abreast.objectives.likelihood import Tokens, dft_loss, nll_loss
from abreast.objectives.policy import PolicyTokens, cispo_loss, clipped_loss, sapo_loss, vespo_loss
from abreast.objectives.preference import Pairs, dpo_loss

__all__ = [
    "Pairs",
    "PolicyTokens",
    "Tokens",
    "cispo_loss",
    "clipped_loss",
    "dft_loss",
    "dpo_loss",
    "group_advantages",
    "leave_one_out_advantages",
    "nll_loss",
    "sapo_loss",
    "vespo_loss",
]
