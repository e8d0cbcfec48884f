"""The loss on tokens that older weights have sampled."""

import torch
from torch import Tensor

Bounds = tuple[float, float]


def is_within(ratio: Tensor, bounds: Bounds) -> Tensor:
    return (bounds[0] <= ratio) & (ratio <= bounds[1])


def expected_score(top_log_probs: Tensor, sampler_top_log_probs: Tensor, bounds: Bounds) -> Tensor:
    """[token], for score centering. It is 0, and has the gradient of the masked ratio's mean under the sampler.

    The arguments are [token, k], the policy's and the sampler's log-probs of the sampler's likeliest tokens. All other
    tokens count as one, whose probability is 1 less those. Without a mask the mean is 1, and has no gradient.
    """
    p, q = top_log_probs.exp(), sampler_top_log_probs.exp()
    rest_ratio = (1 - p.sum(-1, keepdim=True)) / (1 - q.sum(-1, keepdim=True)).clamp(min=torch.finfo(q.dtype).tiny)
    sign = is_within(p / q, bounds).float() - is_within(rest_ratio.clamp(min=0), bounds).float()
    return (sign * (p - p.detach())).sum(-1)
