"""GRPO's masks on padded tensors, under TRL's names, for a subclass's own `compute_loss` to call."""

import torch
from torch import Tensor


class GRPOMasks:
    """Tensors are [completion, token], and `mask` is 0 at padding. The built-in loss calls neither method."""

    def get_high_entropy_mask(self, entropies: Tensor, mask: Tensor, threshold: float) -> Tensor:
        """True for the tokens whose entropy reaches the quantile `threshold` of this micro-batch's."""
        real = mask.bool()
        if not real.any():
            return real
        return real & (entropies >= entropies[real].float().quantile(threshold))

    @staticmethod
    def get_off_policy_mask(
        advantages: Tensor,
        per_token_logps: Tensor,
        sampling_per_token_logps: Tensor,
        mask: Tensor,
        off_policy_threshold: float,
    ) -> Tensor:
        """[completion, 1], as `advantages`: 0 where that is negative, and the mean log-prob has fallen too far."""
        fallen = (sampling_per_token_logps - per_token_logps.detach()).nan_to_num(0.0) * mask
        drift = fallen.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
        return torch.logical_or(advantages >= 0, drift <= off_policy_threshold).to(mask.dtype)
